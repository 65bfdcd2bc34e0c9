"""Options that are also TRUSTLORA_* variables."""

from collections.abc import Mapping
from typing import Any, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from trustlora.errors import InvalidInput, describe

_Options = TypeVar("_Options", bound=BaseModel)


def option(name: str, text: str, **extra: Any) -> Any:
    variable = f"TRUSTLORA_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", help=text, envvar=variable, show_envvar=False, **extra)


def build(kind: type[_Options], values: Mapping[str, Any]) -> _Options:
    """Validate `values`, and name a bad one by its flag."""
    try:
        return kind(**values)
    except ValidationError as error:
        problems = [{**problem, "loc": _as_flag(problem["loc"])} for problem in error.errors()]
        raise InvalidInput(describe(problems)) from None


def _as_flag(place: tuple[int | str, ...]) -> tuple[int | str, ...]:
    return (f"--{str(place[0]).replace('_', '-')}", *place[1:]) if place else ()
