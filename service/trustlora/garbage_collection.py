"""Keeps Python's garbage collector from walking the half a million objects of torch's modules."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def loading() -> Iterator[None]:
    """For imports, of whose time collections would take almost a third."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def freeze_loaded_objects() -> None:
    """Or each full collection would stall every request."""
    gc.collect()
    gc.freeze()
