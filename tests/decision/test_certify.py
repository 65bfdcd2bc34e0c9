import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from tests.support.tables import simulate, true_coverage_and_risk
from trustlora.decision import certify
from trustlora.decision.curve import Sample
from trustlora.decision.rule import Rule
from trustlora.decision.traffic import Traffic

TRAFFIC = Traffic(0.3, 0.1)
TRIALS = 300
MOST_FAILURES = binom.ppf(0.999, TRIALS, 0.05)

answers = st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=200)


def sample_of(pairs):
    scores, wrong = zip(*pairs, strict=True)
    return Sample.unweighted(np.array(scores, float), np.array(wrong))


@pytest.fixture(scope="module")
def tables():
    random = np.random.default_rng(0)
    return [simulate(random, known=2700) for _ in range(TRIALS)]


@pytest.mark.parametrize(("traffic", "max_risk"), [(TRAFFIC, 0.05), (Traffic(0.5, 0.3), 0.1)])
def test_a_certified_risk_holds_and_costs_little_coverage(tables, traffic, max_risk):
    rule = Rule("max_risk", max_risk, "fused", traffic)
    thresholds = [certify.certify_risk(t.guide(rule), t.certifying(rule), max_risk) for t in tables]
    coverage, risk = true_coverage_and_risk(np.array(thresholds, float), traffic)
    assert (risk > max_risk).sum() <= MOST_FAILURES
    possible, their_risk = true_coverage_and_risk(np.linspace(-3, 4, 2000), traffic)
    assert np.nan_to_num(coverage).mean() > possible[their_risk <= max_risk].max() - 0.05


def test_a_certified_coverage_holds_without_much_excess(tables):
    rule = Rule("coverage", 0.8, "fused", TRAFFIC)
    thresholds = [certify.certify_coverage(t.certifying(rule), 0.8) for t in tables]
    coverage, _ = true_coverage_and_risk(np.array(thresholds), TRAFFIC)
    assert (coverage < 0.8).sum() <= MOST_FAILURES
    assert coverage.mean() < 0.82


@pytest.mark.parametrize(("max_risk", "needed"), [(0.05, 59), (0.01, 299)])
def test_flawless_answers_certify_only_when_there_are_enough(max_risk, needed):
    def flawless(count):
        return sample_of([(score, False) for score in np.linspace(0, 1, count)])

    assert certify.fewest_accepted(max_risk) == needed
    assert certify.risk_floor(needed) <= max_risk < certify.risk_floor(needed - 1)
    assert certify.certify_risk(flawless(30), flawless(needed), max_risk) is not None
    assert certify.certify_risk(flawless(30), flawless(needed - 1), max_risk) is None


@given(answers, answers, st.floats(0.05, 0.9))
def test_any_threshold_passes_scipys_exact_test_with_ties_counted(guide, pairs, max_risk):
    threshold = certify.certify_risk(sample_of(guide), sample_of(pairs), max_risk)
    if threshold is not None:
        accepted = [wrong for score, wrong in pairs if score >= threshold]
        assert binomtest(sum(accepted), len(accepted), max_risk, "less").pvalue <= 0.05


@given(answers, st.integers(-1, 6))
def test_a_tally_equals_counting(pairs, threshold):
    accepted, errors = sample_of(pairs).tally(np.array([threshold], float))
    kept = [wrong for score, wrong in pairs if score >= threshold]
    assert (accepted[0], errors[0]) == (len(kept), sum(kept))


@pytest.mark.parametrize(
    "error_rate",
    [
        lambda s: 0.4 * s**2,
        lambda s: np.full_like(s, 0.1001),
        lambda s: 0.1 + 0.1 * np.sin(25 * s),
        lambda s: np.where(s < 0.3, 0.0, 0.25),
    ],
    ids=["rising", "flat", "waving", "step"],
)
def test_a_test_by_rank_holds_however_the_risk_varies_with_the_score(error_rate):
    random, depths, trials = np.random.default_rng(0), (np.arange(20_000) + 0.5) / 20_000, 1000
    risks = np.cumsum(error_rate(depths)) / np.arange(1, len(depths) + 1)
    exceeded = 0
    for _ in range(trials):
        drawn = random.random(200)
        sample = Sample.unweighted(-drawn, random.random(200) < error_rate(drawn))
        if (cut := certify.certify_by_rank(sample, 0.1)) is not None:
            exceeded += risks[min(np.searchsorted(depths, -cut), len(depths) - 1)] > 0.1
    assert 0 < exceeded <= binom.ppf(0.99, trials, 0.05)


@given(answers, st.floats(0.05, 0.9))
def test_a_threshold_by_rank_passes_scipys_exact_test_with_ties_counted(pairs, max_risk):
    if (threshold := certify.certify_by_rank(sample_of(pairs), max_risk)) is not None:
        accepted = [wrong for score, wrong in pairs if score >= threshold]
        assert binomtest(sum(accepted), len(accepted), max_risk, "less").pvalue <= 0.05


def test_by_rank_flawless_answers_need_no_more_images_and_barred_ones_do_not_count():
    def certified(count):
        scores = np.append(np.linspace(0, 1, count), np.full(500, -np.inf))
        return certify.certify_by_rank(Sample.unweighted(scores, scores < 0), 0.05)

    assert [certified(count) is None for count in (0, 58, 59)] == [True, True, False]
    assert certified(300) == 0
