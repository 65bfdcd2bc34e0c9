"""Command-line options that several commands share. Each is also a TRUSTLORA_* variable."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from trustlora.errors import InvalidInput, NotFound, describe
from trustlora.settings import Device, Settings

if TYPE_CHECKING:
    from trustlora.store.location import Location

_Options = TypeVar("_Options", bound=BaseModel)


def option(name: str, text: str, **extra: Any) -> Any:
    """A Typer option `--name` with the help `text`, which its TRUSTLORA_* variable can also set."""
    variable = f"TRUSTLORA_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=text, envvar=variable, show_envvar=False, **extra)


ModelFolder = Annotated[Path, typer.Argument(help="A model folder.", show_default=False)]
Unknown = Annotated[Path | None, option("unknown", "Images of none of the model's classes.")]
UnknownClass = Annotated[
    list[str] | None,
    option("unknown-class", "A class of the data to treat as unknown. Repeatable."),
]
NoImages = Annotated[
    bool, option("no-images", "Keep no images in the folder. New mixes then get no exact table.")
]
Recipe = Annotated[
    Literal["default", "paper"] | None,
    option("recipe", "For the covariate adapter. paper is AugMix with a consistency loss."),
]
AlphaStep = Annotated[float, option("alpha-step", "Spacing of calibration tables.")]
Seed = Annotated[int, option("seed", "For every random choice.", min=0, max=2**31 - 1)]
DeviceOption = Annotated[Device, option("device", "auto is CUDA if there is one.")]
StateDir = Annotated[Path | None, option("state-dir", "The service's. Default: .trustlora.")]
StoredTenant = Annotated[
    str | None,
    # With no variable, since TRUSTLORA_TENANT may be set for the commands that always had one.
    typer.Option("--tenant", help="Use this tenant's policy, from the service's database."),
]
DatabaseUrl = Annotated[str | None, option("database-url", "Instead of --state-dir.")]


def database_at(state_dir: Path | None, database_url: str | None) -> "Location":
    from trustlora.store.location import locate

    return locate(state_dir or Settings.model_fields["state_dir"].default, database_url)


def existing_database(state_dir: Path | None, database_url: str | None) -> "Location":
    location = database_at(state_dir, database_url)
    if isinstance(location, Path) and not location.is_file():
        raise NotFound(f"There is no database at {location}. Pass the service's --state-dir.")
    return location


def optional_database(state_dir: Path | None, database_url: str | None) -> "Location | None":
    """As `existing_database`, but None where none was named and the usual place has none."""
    try:
        return existing_database(state_dir, database_url)
    except NotFound:
        if state_dir or database_url:
            raise
        return None


def parse_shares(text: str) -> dict[str, float]:
    """The traffic shares in a text such as `corrupted=0.3,unknown=0.1`."""
    try:
        pairs = [item.split("=") for item in text.split(",")]
        return {name.strip().lower(): float(share) for name, share in pairs}
    except ValueError:
        raise InvalidInput(f"--traffic {text!r} is not like corrupted=0.3,unknown=0.1.") from None


def build(kind: type[_Options], values: Mapping[str, Any]) -> _Options:
    """The options `kind`, validated from `values`. An error names a bad one by its flag."""
    try:
        return kind(**values)
    except ValidationError as error:
        problems = [{**problem, "loc": _as_flag(problem["loc"])} for problem in error.errors()]
        raise InvalidInput(describe(problems)) from None


def _as_flag(place: tuple[int | str, ...]) -> tuple[int | str, ...]:
    return (f"--{str(place[0]).replace('_', '-')}", *place[1:]) if place else ()
