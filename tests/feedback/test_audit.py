import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import bernoulli, binomtest

from benchmarks.monitoring.simulated import labels_to_alarm
from trustlora.feedback import betting
from trustlora.feedback.audit import summarise


def audit(wrong, max_risk=0.05, earlier=0):
    wrong = np.array(wrong, bool)
    is_broken = bool(max_risk and betting.is_broken(betting.log_wealth(wrong, max_risk, earlier)))
    return summarise(wrong, np.full(len(wrong), 0.9), wrong, max_risk, is_broken=is_broken)


def steady(rate, count):
    return np.diff(np.floor(rate * np.arange(count + 1) + 1e-9)) > 0


def test_a_true_fifth_against_a_promised_twentieth_shows_within_a_hundred_labels():
    random = np.random.default_rng(0)
    verdicts = [audit(random.random(100) < 0.2).verdict for _ in range(1000)]
    assert verdicts.count("broken") >= 950


def test_a_promise_that_just_holds_rarely_alarms_however_often_one_looks():
    assert np.isfinite(labels_to_alarm(0.05, 0, 3000, 400)).mean() <= 0.05


@pytest.mark.parametrize("earlier", [0, 100, 10_000])
def test_the_evidence_is_the_weighted_sum_of_scipys_likelihood_ratios(earlier):
    wrong, total = np.random.default_rng(0).random(700) < 0.08, 0
    for number in range(1, 50):
        if 0 <= (start := 250 * (number - 1) - earlier) < len(wrong):
            rates = np.array([[0.075], [0.1], [0.2], [0.4]])
            ratios = bernoulli.pmf(wrong[start:], rates) / bernoulli.pmf(wrong[start:], 0.05)
            total += ratios.prod(axis=1).mean() / (number * (number + 1))
    evidence = logsumexp(betting.log_wealth(wrong, 0.05, earlier)[:, -1])
    assert evidence == pytest.approx(np.log(total))


def test_budgets_that_change_and_just_hold_rarely_alarm_and_each_label_is_held_to_its_own():
    random, alarms = np.random.default_rng(0), 0
    for _ in range(400):
        budgets = np.repeat(random.choice([0.02, 0.05, 0.2], 20), 100)
        evidence = logsumexp(betting.log_wealth(random.random(2000) < budgets, budgets), axis=0)
        alarms += evidence.max() >= betting.ALARM_LEVEL
    assert alarms <= 20
    wrong, lenient, strict = steady(0.2, 200), np.full(200, 0.25), np.full(200, 0.05)
    assert not betting.is_broken(betting.log_wealth(wrong, lenient))
    assert betting.is_broken(betting.log_wealth(wrong, strict))


def test_a_long_healthy_past_does_not_hide_a_fault_and_a_healthy_future_ends_the_alarm():
    healthy, faulty = steady(0.02, 4000), steady(0.3, 150)
    assert audit([*healthy, *faulty], earlier=50_000).verdict == "broken"
    assert audit([*faulty, *healthy[:100]]).verdict == "broken"
    assert audit([*faulty, *healthy]).verdict == "holds"


@given(st.lists(st.booleans(), min_size=20, max_size=200), st.sampled_from([1e-6, 0.05, 0.99]))
def test_the_interval_is_scipys_exact_one(wrong, max_risk):
    found, oracle = audit(wrong, max_risk), binomtest(sum(wrong), len(wrong))
    assert found.accepted_error == oracle.statistic
    interval = found.accepted_error_low, found.accepted_error_high
    assert interval == pytest.approx(tuple(oracle.proportion_ci()), abs=1e-9)


@pytest.mark.parametrize(
    ("rate", "have", "verdict"), [(0, 0, "holds"), (0.02, 100, "holds"), (0.1, 50, "broken")]
)
def test_the_labels_that_it_asks_for_bring_a_verdict_and_far_fewer_do_not(rate, have, verdict):
    needed = audit(steady(rate, have)).labels_needed
    assert audit(steady(rate, have + needed + 10)).verdict == verdict
    assert audit(steady(rate, have + needed // 2)).verdict == "undecided"


def test_what_cannot_be_said_is_absent():
    few = audit([False] * 19)
    assert (few.accepted_error, few.accepted_error_high, few.calibration_error) == (None,) * 3
    assert audit(steady(0.05, 1000)).labels_needed is None
    assert audit([True] * 200, max_risk=None).verdict is None
    assert audit(steady(0.3, 200)).calibration_error == pytest.approx(0.2)
