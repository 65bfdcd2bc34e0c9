"""What `trustlora fit` is asked to do."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trustlora.model.manifest import Defaults
from trustlora.settings import Device


class FitOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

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
    bundle: bool
    no_images: bool
    image_size: int | None = Field(ge=16, le=1024)
    held_out: float | None = Field(gt=0, lt=1)
    epochs: float = Field(gt=0)
    adapter_epochs: float = Field(gt=0)
    alpha_step: float = Field(ge=0.01, le=1)
    table_share: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**31)
    defaults: Defaults
    device: Device
    overwrite: bool
    dry_run: bool

    @model_validator(mode="after")
    def _no_option_is_idle(self) -> Self:
        if self.no_adapters and self.outliers:
            raise ValueError(
                "--outliers trains an adapter, so it cannot go with --no-adapters. "
                "Pass those images as --unknown"
            )
        if self.no_adapters and self.adapters_out:
            raise ValueError("--adapters-out cannot go with --no-adapters")
        return self
