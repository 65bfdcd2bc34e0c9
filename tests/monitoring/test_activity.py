import numpy as np
import pytest

from trustlora.errors import Unavailable
from trustlora.monitoring.activity import SPANS, ActivityLog, latency, of_kind, tally, total
from trustlora.store.activity import ActivityStore
from trustlora.store.copies import scratch_copy

NOW = 1_800_000_000
ONE = tally([("a:b", None)], 0.1, [0.01], "default/1", drift=False)


@pytest.fixture
def store():
    with scratch_copy(None) as database:
        yield ActivityStore(database)


def accepted(log, span, now):
    return of_kind(total(log.read(["t"], SPANS[span], now)["t"].values()), "accepted")


def test_processes_add_up_and_nothing_counts_twice(store):
    first, second = ActivityLog(store), ActivityLog(store)
    for moment in range(NOW, NOW + 100):
        for log in (first, second):
            log.add("t", ONE, moment)
            if moment % 3 == 0:
                log.flush(moment)
    second.flush(NOW + 100)
    assert [accepted(first, span, NOW + 100) for span in SPANS] == [{"a:b": 200}] * 4


def test_a_clock_that_steps_back_overwrites_nothing(store):
    log = ActivityLog(store)
    for moment in (NOW, NOW, NOW + 60, NOW):
        log.add("t", ONE, moment)
        log.flush(moment)
    assert accepted(ActivityLog(store), "10m", NOW + 60) == {"a:b": 4}


def test_old_periods_leave_the_database_and_memory(store):
    log = ActivityLog(store)
    for moment in (NOW, NOW + 7200):
        log.add("t", ONE, moment)
        log.flush(moment)
    assert [len(store.read(["t"], span.step, 0)) for span in SPANS.values()][:3] == [1, 1, 2]
    log.flush(NOW + 10**6)
    assert not log._periods


def test_while_the_database_fails_memory_is_bounded_and_counts_arrive_later(store, monkeypatch):
    def fail(*_):
        raise Unavailable("The disk is full.")

    log = ActivityLog(store)
    with monkeypatch.context() as broken:
        broken.setattr(store, "write", fail)
        for moment in range(NOW, NOW + 10_000, 5):
            log.add("t", ONE, moment)
            log.flush(moment)
    assert len(log._periods["t"]) <= sum(span.periods for span in SPANS.values())
    log.flush(NOW + 10_000)
    assert accepted(ActivityLog(store), "24h", NOW + 10_000) == {"a:b": 2000}


def test_latency_is_within_a_twentieth_of_numpys_quantile():
    seconds = np.random.default_rng(0).lognormal(-3, 1, 2000)
    counts = total(tally([], 0, [each], "default/1", drift=False) for each in seconds)
    for quantile in (0.5, 0.95):
        assert latency(counts, quantile) == pytest.approx(np.quantile(seconds, quantile), rel=0.05)
    assert latency({}, 0.5) is None
