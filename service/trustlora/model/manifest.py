"""model.json: what a model folder holds. Paths are relative to that folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trustlora.decision.scores import ScoreName
from trustlora.decision.traffic import Traffic
from trustlora.errors import InvalidModel, describe
from trustlora.images.preprocess import Preprocessing
from trustlora.model.archive import MANIFEST_FILE as MANIFEST_FILE

PREVIOUS_MANIFEST_FILE = "model.previous.json"
FORMAT_VERSION = 4
ROUNDING = 0.011
"""Three shares of 0.33 are meant as a whole."""

HeadKind = Literal["linear", "text", "neighbours"]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TrafficShares(_Section):
    """The shares of corrupted and of unknown-class images to expect. The rest are clean."""

    corrupted: float = Field(0.3, ge=0, le=1, strict=True)
    unknown: float = Field(0.1, ge=0, lt=1, strict=True)
    classes: dict[str, Annotated[float, Field(ge=0, le=1, strict=True)]] | None = Field(
        None,
        exclude_if=lambda classes: classes is None,
        description="Shares of the known images. Other classes divide the rest as in calibration.",
    )

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if self.corrupted + self.unknown > 1 + 1e-9:
            raise ValueError(
                f"corrupted ({self.corrupted}) and unknown ({self.unknown}) add up to more than 1"
            )
        if (total := sum((self.classes or {}).values())) > 1 + ROUNDING:
            raise ValueError(f"the shares in classes add up to {total:g}, which is more than 1")
        return self

    def mixture(self, labels: Sequence[str] = ()) -> Traffic:
        """These shares with classes by number. `labels` must hold every name in `classes`."""
        named = self.classes or {}
        total = sum(named.values())
        scale = 1 / total if total > 1 or (total and len(named) == len(labels)) else 1
        classes = sorted((labels.index(name), share * scale) for name, share in named.items())
        return Traffic(self.corrupted, self.unknown, tuple(classes))


class Defaults(_Section):
    """The policy that a new tenant starts with."""

    max_risk: float = Field(0.05, ge=1e-6, lt=1)
    traffic: TrafficShares = TrafficShares()
    score: ScoreName = "fused"


class BackboneReference(_Section):
    """Where the backbone's weights are, and the hash that they must have."""

    name: str
    """A hub name, or a folder when there is no `revision`."""
    revision: str | None
    sha256: str
    bundled: str | None = None
    """A copy inside the model folder, which is then all that is read."""
    is_classifier: bool = False
    """Whether the head is the checkpoint's own."""


class HeldOutReference(_Section):
    """Where the calibration images are, and the digest that they must have."""

    path: str
    digest: str


class Manifest(_Section):
    """The contents of model.json.

    An earlier format is this one without some of the fields that have defaults here.
    """

    format_version: Literal[1, 2, 3, 4] = 4
    backbone: BackboneReference
    labels: list[str] = Field(min_length=2)
    unknown_classes: list[str] = []
    """The data's classes that were held out as unknown."""
    preprocessing: Preprocessing
    head: str
    head_kind: HeadKind = "linear"
    task_delta: str | None
    adapters: dict[str, str]
    tables: list[str] = Field(min_length=1)
    held_out: HeldOutReference | None = None
    training_sample: str | None = None
    """A file of some training images of each class, which `improve` trains on again."""
    fingerprints: str | None = None
    defaults: Defaults
    training: dict[str, int | float | str] = {}
    """A record for people. Nothing reads it."""


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Writes model.json atomically, so that it is never seen half-written."""
    unfinished = folder / f"{MANIFEST_FILE}.tmp"
    unfinished.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    unfinished.replace(folder / MANIFEST_FILE)


def read_manifest(folder: Path, name: str = MANIFEST_FILE) -> Manifest:
    path = folder / name
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidModel(
            f"{folder} is not a model folder ({name}: {error.strerror}). "
            "Make one with `trustlora fit`."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"{path} is not valid JSON: {error}") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InvalidModel(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade trustlora."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise InvalidModel(f"{path} is invalid. {describe(error.errors())}") from None
