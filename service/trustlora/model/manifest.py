"""model.json: what a model folder holds. Paths are relative to that folder."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trustlora.decision.traffic import Traffic
from trustlora.errors import InvalidModel, describe
from trustlora.images.preprocess import Preprocessing

MANIFEST_FILE = "model.json"
FORMAT_VERSION = 1


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TrafficShares(_Section):
    """The shares of corrupted and of unknown-class images to expect. The rest are clean."""

    corrupted: float = Field(0.3, ge=0, le=1, strict=True)
    unknown: float = Field(0.1, ge=0, lt=1, strict=True)

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if self.corrupted + self.unknown > 1 + 1e-9:
            raise ValueError(
                f"corrupted ({self.corrupted}) and unknown ({self.unknown}) add up to more than 1"
            )
        return self

    def mixture(self) -> Traffic:
        return Traffic(self.corrupted, self.unknown)


class Defaults(_Section):
    """Where a new tenant's policy starts."""

    max_risk: float = Field(0.05, ge=1e-6, lt=1)
    traffic: TrafficShares = TrafficShares()


class BackboneReference(_Section):
    name: str
    """A hub name, or a folder when there is no `revision`."""
    revision: str | None
    sha256: str


class Manifest(_Section):
    format_version: Literal[1] = 1
    backbone: BackboneReference
    labels: list[str] = Field(min_length=2)
    preprocessing: Preprocessing
    head: str
    task_delta: str
    adapters: dict[str, str]
    tables: list[str] = Field(min_length=1)
    defaults: Defaults
    training: dict[str, int | float] = {}
    """A record for people. Nothing reads it."""


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidModel(
            f"{folder} is not a model folder ({MANIFEST_FILE}: {error.strerror}). "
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
