import contextlib
import threading

import numpy as np
import pytest

from tests.support.engines import engine_for, mix_at
from trustlora.engine.reference import ReferenceRunner
from trustlora.engine.scheduler import Scheduler
from trustlora.monitoring.metrics import Metrics

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 28, 28, 3), np.uint8)


def working(model, engine):
    return contextlib.closing(Scheduler(engine, ReferenceRunner(model.network), Metrics()))


@pytest.mark.parametrize(("lanes", "overlaps"), [(1, False), (2, False), (1, True)])
@pytest.mark.parametrize("way", ["merged", "either", "slices"])
def test_ten_mixes_at_once_in_room_for_two_get_their_solo_answers(
    model, way, lanes, overlaps, monkeypatch
):
    mixes = [mix_at(model, step / 10) for step in range(10)]
    solo = [ReferenceRunner(model.network).run(mix, PIXELS)[0] for mix in mixes]
    assert np.abs(solo[0] - solo[1]).max() > 1e-3
    if way == "slices":  # Merging then goes on beside the batches, and evicts at every chance.
        monkeypatch.setattr("trustlora.engine.executor._QUICK_TO_MERGE_BYTES", 0)
        monkeypatch.setattr("trustlora.engine.cache._SLICE_SECONDS", 0)
        monkeypatch.setattr("trustlora.engine.cache._KEPT_FOR_SECONDS", 0)
    engine = engine_for(model, "merged" if way == "merged" else "either", lanes=lanes)
    engine.overlaps, random = overlaps, np.random.default_rng(0)
    with working(model, engine) as worker:
        for _ in range(10):
            requests = zip(random.integers(0, 10, 8), random.integers(1, 9, 8), strict=True)
            sent = [(m, worker.submit(f"tenant{m % 3}", mixes[m], PIXELS[:n])) for m, n in requests]
            for m, futures in sent:
                answers = [future.result()[0] for future in futures]
                np.testing.assert_allclose(answers, solo[m][: len(futures)], atol=1e-4)


def test_requests_that_arrive_while_the_device_is_busy_share_a_batch(model, monkeypatch):
    engine = engine_for(model)
    busy, release, sizes, launch = threading.Event(), threading.Event(), [], engine.launch

    def held_launch(mixes, *more):
        sizes.append(len(mixes))
        busy.set()
        release.wait()
        return launch(mixes, *more)

    monkeypatch.setattr(engine, "launch", held_launch)
    with working(model, engine) as worker:
        worker.submit("a", mix_at(model, 0.5), PIXELS[:1])
        busy.wait()
        for number, image in enumerate(PIXELS[:11]):
            worker.submit(f"tenant{number}", mix_at(model, number / 20), [image])
        release.set()
    assert sizes == [1, 8, 3]


def test_two_lanes_divide_one_request(model, monkeypatch):
    engine = engine_for(model, lanes=2)
    both, sizes, launch = threading.Barrier(2, timeout=120), [], engine.launch

    def meeting(mixes, *more):
        sizes.append(len(mixes))
        both.wait()
        return launch(mixes, *more)

    monkeypatch.setattr(engine, "launch", meeting)
    with working(model, engine) as worker:
        worker.submit("a", mix_at(model, 0.5), PIXELS[:7])
    assert sorted(sizes) == [3, 4]
