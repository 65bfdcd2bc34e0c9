import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.api.front_ends import arena

pytestmark = pytest.mark.one_path


def opened(capacity):
    with arena.arena_file() as file:
        file.truncate(capacity)
        return arena.ArenaWriter(file.fileno()), arena.ArenaReader(file.fileno())


@given(st.lists(st.lists(st.binary(max_size=40), max_size=3) | st.integers(0, 9), max_size=40))
def test_parcels_keep_their_bytes_however_full_it_is_and_freeing_all_empties_it(steps):
    (writer, reader), held = opened(100), []
    for step in steps:
        if isinstance(step, list):
            held.append((writer.put(step), step))
        elif held:
            writer.free(held.pop(step % len(held))[0])
        assert all(reader.copies(parcel) == buffers for parcel, buffers in held)
    for parcel, _ in held:
        writer.free(parcel)
    assert writer.put([bytes(100)]) == (0, [100])


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_a_burst_gives_its_memory_back_but_for_what_is_still_held(monkeypatch):
    monkeypatch.setattr(arena, "_KEPT_WHEN_IDLE", 0)
    pixels = np.full((64, 64, 3), 7, np.uint8)
    with arena.arena_file() as file:
        writer, reader = arena.ArenaWriter(file.fileno()), arena.ArenaReader(file.fileno())
        kept, burst = writer.put([pixels]), writer.put([pixels] * 1000)
        during = os.fstat(file.fileno()).st_blocks
        writer.free(burst)
        writer.trim()
        assert os.fstat(file.fileno()).st_blocks < during / 4
    assert reader.copies(kept) == [pixels.tobytes()]
