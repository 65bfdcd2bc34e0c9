import threading

import numpy as np
import pytest

from tests.support.engines import engine_for, mix_at, scheduler_for, submit
from trustlora.engine.reference import ReferenceRunner

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 28, 28, 3), np.uint8)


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
    room, random = 2 * engine_for(model).network.base.flat.nbytes, np.random.default_rng(0)
    with scheduler_for(lanes, overlaps=overlaps, cache_bytes=room) as scheduler:
        engine = engine_for(model, "merged" if way == "merged" else "either", scheduler=scheduler)
        for _ in range(10):
            requests = zip(random.integers(0, 10, 8), random.integers(1, 9, 8), strict=True)
            sent = [
                (solo[m][:n], submit(scheduler, engine, f"tenant{m % 3}", mixes[m], PIXELS[:n]))
                for m, n in requests
            ]
            for expected, future in sent:
                np.testing.assert_allclose(future.result().arrays[0], expected, atol=1e-4)


def test_requests_that_arrive_while_the_device_is_busy_share_a_batch(model, monkeypatch):
    busy, release, sizes = threading.Event(), threading.Event(), []
    with scheduler_for() as scheduler:
        engine = engine_for(model, scheduler=scheduler)
        launch = engine.launch

        def held_launch(mixes, *more):
            sizes.append(len(mixes))
            busy.set()
            release.wait()
            return launch(mixes, *more)

        monkeypatch.setattr(engine, "launch", held_launch)
        submit(scheduler, engine, "a", mix_at(model, 0.5), PIXELS[:1])
        busy.wait()
        for number, image in enumerate(PIXELS[:11]):
            submit(scheduler, engine, f"tenant{number}", mix_at(model, number / 20), [image])
        release.set()
    assert sizes == [1, 8, 3]


def test_two_lanes_divide_one_request(model, monkeypatch):
    both, sizes = threading.Barrier(2, timeout=120), []
    with scheduler_for(lanes=2) as scheduler:
        engine = engine_for(model, scheduler=scheduler)
        launch = engine.launch

        def meeting(mixes, *more):
            sizes.append(len(mixes))
            both.wait()
            return launch(mixes, *more)

        monkeypatch.setattr(engine, "launch", meeting)
        future = submit(scheduler, engine, "a", mix_at(model, 0.5), PIXELS[:7])
    assert sorted(sizes) == [3, 4]
    expected = ReferenceRunner(model.network).run(mix_at(model, 0.5), PIXELS[:7])[0]
    np.testing.assert_allclose(future.result().arrays[0], expected, atol=1e-4)


@pytest.mark.parametrize(("overlapped", "order"), [(3, "LLWLWWLW"), (1, "LWLWLWLW")])
def test_where_launches_overlap_each_comes_before_the_last_is_waited_for(
    model, monkeypatch, overlapped, order
):
    events = []
    with scheduler_for(overlaps=True, overlapped_batches=overlapped) as scheduler:
        engine = engine_for(model, scheduler=scheduler)
        launch = engine.launch

        def noting_launch(*arguments):
            events.append("L")
            wait = launch(*arguments)
            return lambda: events.append("W") or wait()

        monkeypatch.setattr(engine, "launch", noting_launch)
        submit(scheduler, engine, "a", mix_at(model, 0.5), PIXELS)
    assert "".join(events) == order


def test_a_quiet_tenant_is_served_while_a_flood_holds_every_lane(model, monkeypatch):
    busy, release = threading.Event(), threading.Event()
    with scheduler_for() as scheduler:
        engine = engine_for(model, scheduler=scheduler)
        launch = engine.launch

        def held_launch(mixes, images, lane):
            if lane == 0:
                busy.set()
                release.wait(120)
            return launch(mixes, images, lane)

        monkeypatch.setattr(engine, "launch", held_launch)
        flood = submit(scheduler, engine, "flood", mix_at(model, 0.5), PIXELS)
        busy.wait()
        assert submit(scheduler, engine, "quiet", mix_at(model, 0), PIXELS[:1]).result(60).size == 1
        assert not flood.done()
        release.set()
