"""What `trustlora fit` is asked to do."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from trustlora.model.manifest import Defaults
from trustlora.settings import Device


class FitOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    data: Path
    out: Path
    outliers: Path
    unknown: Path | None
    calibration: Path | None
    adapters_out: Path | None
    backbone: str
    image_size: int = Field(ge=16, le=1024)
    held_out: float = Field(gt=0, lt=1)
    epochs: float = Field(gt=0)
    adapter_epochs: float = Field(gt=0)
    alpha_step: float = Field(ge=0.01, le=1)
    table_share: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**31)
    defaults: Defaults
    device: Device
    overwrite: bool
