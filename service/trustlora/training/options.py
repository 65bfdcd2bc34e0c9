"""What `trustlora fit` is asked to do."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trustlora.datasets.class_names import is_class_list
from trustlora.model.manifest import Defaults
from trustlora.settings import Device

MethodName = Literal["trustlora", "gacoop", "locoop", "coop", "zero-shot", "sagd"]
Recipe = Literal["default", "paper"]
"""How the covariate adapter is trained."""

_TUNED_PROMPTS = ("gacoop", "locoop", "coop")
_PROMPTS = (*_TUNED_PROMPTS, "zero-shot")
_ONLY_FOR = {
    "outliers": ("trustlora",),
    "adapters_out": ("trustlora",),
    "adapter_epochs": ("trustlora",),
    "recipe": ("trustlora",),
    "held_out": ("trustlora", "sagd"),
    "epochs": ("trustlora", "sagd", *_TUNED_PROMPTS),
    "shots": _TUNED_PROMPTS,
    "epsilon": ("sagd",),
}


class FitOptions(BaseModel):
    """The validated options of `trustlora fit`, with the chosen method's defaults filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: MethodName
    data: Path
    out: Path
    outliers: Path | None
    unknown: Path | None
    unknown_class: list[str]
    calibration: Path | None
    adapters_out: Path | None
    backbone: str
    head: Literal["auto", "keep", "new"]
    no_adapters: bool
    quick: bool
    recipe: Recipe
    bundle: bool
    no_images: bool
    image_size: int | None = Field(ge=16, le=1024)
    held_out: float | None = Field(gt=0, lt=1)
    epochs: float = Field(gt=0)
    adapter_epochs: float = Field(gt=0)
    shots: int = Field(ge=1)
    epsilon: int = Field(ge=1, le=64)
    alpha_step: float = Field(ge=0.01, le=1)
    table_share: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**31)
    defaults: Defaults
    device: Device
    overwrite: bool
    dry_run: bool

    @property
    def uses_prompt(self) -> bool:
        return self.method in _PROMPTS

    @property
    def has_names_alone(self) -> bool:
        return self.uses_prompt and is_class_list(self.data)

    @model_validator(mode="before")
    @classmethod
    def _with_the_methods_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        method = given["method"]
        for name, methods in _ONLY_FOR.items():
            if given[name] is not None and method not in methods:
                flag = f"--{name.replace('_', '-')}"
                raise ValueError(f"{flag} is for --method {' or '.join(methods)}, not {method}")
        if given["quick"]:
            _check_quick(given)
            given = given | {"no_adapters": True}
        if given["no_adapters"] and given["recipe"]:
            raise ValueError("--recipe is for an adapter, so it cannot go with --no-adapters")
        if method != "trustlora":
            if given["head"] == "keep":
                raise ValueError(f"--method {method} makes a new head, so it cannot keep one")
            given = given | {"head": "new", "no_adapters": True}
        is_prompt = method in _PROMPTS
        usual = {
            "backbone": "google/siglip-base-patch16-224" if is_prompt else "facebook/dinov2-small",
            "epochs": 50 if is_prompt else 5 if method == "sagd" else 2,
            "recipe": "default",
            "shots": 16,
            "epsilon": 8,
        }
        given = given | {name: value for name, value in usual.items() if given[name] is None}
        if given["adapter_epochs"] is None:
            given["adapter_epochs"] = given["epochs"] / 2
        return given

    @model_validator(mode="after")
    def _no_option_is_idle(self) -> Self:
        if self.no_adapters and self.outliers:
            raise ValueError(
                "--outliers trains an adapter, so it cannot go with --no-adapters. "
                "Pass those images as --unknown"
            )
        if self.no_adapters and self.adapters_out:
            raise ValueError("--adapters-out cannot go with --no-adapters")
        if self.has_names_alone and self.method != "zero-shot":
            raise ValueError(
                f"--method {self.method} needs images. With class names alone, use zero-shot"
            )
        if self.has_names_alone and (self.unknown or self.unknown_class or self.calibration):
            raise ValueError(
                "Class names alone are not calibrated. To use --unknown, --unknown-class or "
                "--calibration, give labelled images as DATA"
            )
        return self


def _check_quick(given: dict[str, Any]) -> None:
    if given["method"] != "trustlora":
        raise ValueError(f"--quick is for --method trustlora, not {given['method']}")
    for name in ("epochs", "adapter_epochs", "adapters_out", "recipe", "outliers"):
        if given[name] is not None:
            cure = ". Pass those images as --unknown" * (name == "outliers")
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"--quick trains only a head, so it cannot go with {flag}{cure}")
