"""What the service and its training process tell each other."""

from pathlib import Path

from pydantic import BaseModel

from trustlora.settings import Device


class Picture(BaseModel):
    """A reviewed picture that may train."""

    path: Path
    label: str | None
    image: int
    picture: int


class Order(BaseModel):
    """The one line of the process's input. It ends when that input is closed."""

    parent: Path
    pictures: list[Picture]
    mixes: list[dict[str, float]]
    quick: bool
    device: Device
    out: Path
    """For the zip of the new version."""


class Report(BaseModel):
    """One line of its output."""

    progress: float | None = None
    step: str | None = None
    note: str | None = None
    error: str | None = None
