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
