import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_1samp, uniform

from benchmarks import certificates
from benchmarks.monitoring.simulated import false_drift_alarms
from trustlora.monitoring import drift
from trustlora.monitoring.drift import LOW_SHARE, WINDOW, DriftTest
from trustlora.monitoring.onset import last_rise
from trustlora.monitoring.window import Window

LIMIT = drift.alarm_limit(2000)


def feed(test, percentiles, first=0):
    """The alarm after each. An image's number is also its time."""
    states = []
    for number, percentile in enumerate(percentiles, first):
        test.add(number, percentile, number, LIMIT)
        states.append(test.alarm)
    return np.array(states)


@pytest.mark.parametrize("images", [300, 2000])
def test_long_unshifted_runs_on_fresh_references_rarely_alarm(images):
    assert false_drift_alarms(certificates.simulated(known=20_000)[0.5], images, 300) <= 0.01


@given(st.integers(0, 2**32 - 1), st.floats(0.2, 0.5))
def test_the_alarm_first_goes_up_when_a_plain_moving_count_reaches_the_limit(seed, rate):
    test, low = DriftTest(), np.random.default_rng(seed).random(1200) < rate
    counts = np.convolve(low, np.ones(WINDOW))[: len(low)]
    ever = np.logical_or.accumulate(feed(test, np.where(low, 0.1, 0.6)))
    empty = np.pad(np.arange(WINDOW - 100, 0, -1), (99, len(low) - WINDOW + 1))
    assert (ever == np.logical_or.accumulate(counts + 0.2 * empty >= test.limit)).all()
    assert test.low == counts[-1]


def test_a_gross_shift_raises_it_as_soon_as_there_are_100_images():
    states = feed(DriftTest(), np.random.default_rng(0).random(300) / 4)
    assert states.tolist() == [False] * 99 + [True] * 201


def test_a_shift_raises_it_once_says_when_it_began_and_clears():
    test, random = DriftTest(), np.random.default_rng(0)
    assert not feed(test, random.random(2000)).any()
    shifted = feed(test, random.random(1000) * 0.45, first=2000)
    assert shifted[WINDOW:].all()
    assert np.count_nonzero(np.diff(shifted)) == 1
    assert test.onset == pytest.approx(2000, abs=60)
    assert not feed(test, random.random(1000), first=3000)[WINDOW:].any()


def test_scores_beside_a_thin_baseline_keep_its_limit_until_they_have_left():
    test, thin = DriftTest(), drift.alarm_limit(100)
    for number in range(WINDOW):
        test.add(-1 - number, 0.1 if number >= WINDOW - LIMIT - 10 else 0.5, 0, thin)
    assert not feed(test, np.full(WINDOW - 200, 0.5)).any()
    feed(test, np.full(WINDOW, 0.5), first=1000)
    assert test.limit == LIMIT < thin


def test_easier_traffic_and_repeats_of_a_bad_image_raise_none():
    test = DriftTest()
    assert not feed(test, np.random.default_rng(0).uniform(0.7, 1, 2000)).any()
    assert [test.add(-1, 0, 0, LIMIT) for _ in range(1000)].count(True) == 1
    assert not test.alarm


def test_a_smaller_reference_needs_more_evidence():
    limits = [drift.alarm_limit(size) for size in (1, 30, 300, 3000, 10**6)]
    assert limits == sorted(limits, reverse=True)
    assert LOW_SHARE * WINDOW < limits[-1] < limits[0] <= WINDOW


@given(st.lists(st.floats(0, 1), min_size=1, max_size=50))
def test_the_distance_is_scipys_one_sided_statistic(values):
    oracle = ks_1samp(values, uniform.cdf, alternative="greater").statistic
    assert drift.distance(np.array(values)) == pytest.approx(oracle)


@given(st.integers(1, 8), st.integers(0, 30))
def test_a_window_keeps_the_latest_in_order(capacity, count):
    window = Window(capacity, 1)
    for number in range(count):
        window.add(number, number)
    kept = list(range(count))[-capacity:]
    assert window.columns()[0].tolist() == kept
    assert [window.add(number, -1) for number in (*kept, count)] == [False] * len(kept) + [True]


def test_the_alarm_clears_even_if_the_good_traffic_has_few_distinct_images():
    test = DriftTest()
    assert feed(test, np.zeros(400))[-1]
    for _ in range(60):
        feed(test, np.full(100, 0.5), first=1000)
    assert (test.alarm, len(test.window)) == (False, 100)


def test_the_last_rise_is_found_and_a_fall_or_a_steady_rate_is_none():
    random = np.random.default_rng(0)

    def flags(*rates):
        return random.random(600 * len(rates)) < np.repeat(rates, 600)

    assert last_rise(flags(0.05, 0.3, 0.7)) == pytest.approx(1200, abs=40)
    assert last_rise(flags(0.5, 0.2)) == 0
    assert sum(last_rise(flags(0.2)) > 0 for _ in range(500)) <= 5
    assert last_rise(np.zeros(0, bool)) == 0


@given(st.lists(st.tuples(st.integers(0, 8), st.floats(0, 1)), max_size=200))
def test_a_window_counts_its_low_rows_through_repeats_and_forgetting(offers):
    window = Window(5, 1, low_under=0.5)
    for image, value in [*offers, *[(0, 0.0)] * 60]:
        window.add(image, value)
        assert window.low == (window.columns()[0] < 0.5).sum()
