"""Pages of a list. A request with no `limit` gets the whole list."""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from fastapi import Query
from pydantic import BaseModel, Field

_UNPAGED = ""
_Item = TypeVar("_Item")

Limit = Annotated[int | None, Query(ge=1, le=1000, description="Items a page. Default: all.")]
After = Annotated[str | None, Query(max_length=64, description="The `next` of the page before.")]


class Page(BaseModel):
    """The part that every list's reply shares."""

    next: str | None = Field(
        _UNPAGED,
        exclude_if=lambda cursor: cursor == _UNPAGED,
        description="Only with `limit`: the `after` for the next page, or null on the last.",
    )


def cut_page(
    items: Sequence[_Item], limit: int | None, cursor: Callable[[_Item], str]
) -> tuple[Sequence[_Item], dict[str, str | None]]:
    """The first `limit` of some items, and the `Page` field. Without a limit there is none."""
    if limit is None:
        return items, {}
    return items[:limit], {"next": cursor(items[limit - 1]) if len(items) > limit else None}
