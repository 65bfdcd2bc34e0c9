"""Keeps Python's garbage collector from walking the half a million objects of torch's modules."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def loading() -> Iterator[None]:
    """Collects seldom while modules are imported, which would otherwise take a third longer."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def freeze_loaded_objects() -> None:
    """Exempts all present objects from collection, or each full one would stall requests."""
    gc.collect()
    gc.freeze()


def collect_seldom() -> None:
    """For a process that knows when it has made cycles, and then collects by itself."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
