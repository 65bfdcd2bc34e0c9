"""The arena: memory in which a front end leaves images and bodies for the service to read."""

import logging
import mmap
import os
import tempfile
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import BinaryIO

from trustlora.images.preprocess import Pixels
from trustlora.settings import MIB

# Only the pages that are written take memory, so this bounds a burst and costs nothing before one.
_CAPACITY = 1024 * MIB
_KEPT_WHEN_IDLE = 16 * MIB

Parcel = tuple[int | bytes, list[int]]
"""Buffers that lie end to end: their offset in the arena, and each one's size.

Where the arena had no room, their bytes take the offset's place, and so go through the link.
"""

_log = logging.getLogger(__name__)


def arena_file() -> BinaryIO:
    """A sparse file with no name, which is gone with its last user however that ends.

    It is not in /dev/shm, of which a container often has only 64 MB.
    """
    if hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("trustlora-arena"), "r+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        file.truncate(_CAPACITY)
    except OSError as error:  # As under a limit on the size of files.
        _log.warning("A front end has no shared memory (%s), and so is slower.", error.strerror)
    return file


def _mapped(descriptor: int, access: int) -> mmap.mmap:
    """The file's memory. An empty file cannot be mapped, so it gets a page that is never used."""
    is_empty = not os.fstat(descriptor).st_size
    return mmap.mmap(-1, mmap.PAGESIZE) if is_empty else mmap.mmap(descriptor, 0, access=access)


class ArenaWriter:
    """A front end's side. It takes the lowest gap that fits, to touch as few pages as it can."""

    def __init__(self, descriptor: int) -> None:
        self._capacity = os.fstat(descriptor).st_size
        self._memory = _mapped(descriptor, mmap.ACCESS_WRITE)
        self._taken: list[tuple[int, int]] = []
        """Each parcel's start and end, in order."""
        self._highest = 0

    def put(self, buffers: Sequence[Pixels | bytes]) -> Parcel:
        """Copies the buffers in. They stay until `free`, which must wait for the service's word."""
        views = [
            memoryview(own) if isinstance(own, bytes) else own.data.cast("B") for own in buffers
        ]
        sizes = list(map(len, views))
        total, start, index = sum(sizes), 0, 0
        for taken_from, taken_to in self._taken:
            if start + total <= taken_from:
                break
            start, index = taken_to, index + 1
        if not total or start + total > self._capacity:
            return b"".join(views), sizes
        self._taken.insert(index, (start, start + total))
        self._highest = max(self._highest, start + total)
        self._memory.seek(start)
        for view in views:
            self._memory.write(view)
        return start, sizes

    def free(self, parcel: Parcel) -> None:
        start, sizes = parcel
        if isinstance(start, int):
            self._taken.remove((start, start + sum(sizes)))

    def trim(self) -> None:
        """Gives the system back the pages of a burst that has passed."""
        end = max(self._taken[-1][1] if self._taken else 0, _KEPT_WHEN_IDLE)
        end += -end % mmap.PAGESIZE
        if self._highest > end and hasattr(mmap, "MADV_REMOVE"):
            self._memory.madvise(mmap.MADV_REMOVE, end, self._highest - end)
            self._highest = end


class ArenaReader:
    """The service's side. The memory stays mapped for as long as any job holds a view of it."""

    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(_mapped(descriptor, mmap.ACCESS_READ))

    def views(self, parcel: Parcel) -> list[memoryview]:
        """The buffers, uncopied. They are valid until the front end is told that they were used."""
        place, sizes = parcel
        memory, start = (self._memory, place) if isinstance(place, int) else (memoryview(place), 0)
        return [memory[begin:end] for begin, end in pairwise(accumulate(sizes, initial=start))]

    def copies(self, parcel: Parcel) -> list[bytes]:
        return list(map(bytes, self.views(parcel)))

    def close(self) -> None:
        """Lets go of the memory now, and not when the collector finds whatever refers to this."""
        self._memory = memoryview(b"")
