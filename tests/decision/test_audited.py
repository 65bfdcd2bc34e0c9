import numpy as np
import pytest

from tests.support.tables import ERROR_RATES, SEPARATION, simulate, true_coverage_and_risk
from trustlora.decision.audited import AuditedLabels, failure_chance
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.traffic import Traffic

STATED, SHIFTED = Traffic(0.3, 0.1), Traffic(0.2, 0.4)
TABLE = simulate(np.random.default_rng(0), known=600, unknown=200)


def recalibrated(random, rule, count=1000):
    wrong = random.random(count) < SHIFTED.shares @ ERROR_RATES
    scores = random.normal(size=count) + SEPARATION * ~wrong
    return Decider(
        TABLE, rule, AuditedLabels("", scores, np.zeros(count, int), wrong, failure_chance(0))
    )


def test_a_threshold_from_shifted_labels_keeps_the_promise_that_the_tables_broke():
    random, rule = np.random.default_rng(1), Rule("max_risk", 0.05, "fused", STATED)
    assert true_coverage_and_risk(Decider(TABLE, rule).threshold.score, SHIFTED)[1] > 0.1
    thresholds = [recalibrated(random, rule).threshold.score for _ in range(400)]
    found = np.array([threshold for threshold in thresholds if threshold is not None])
    coverage, risk = true_coverage_and_risk(found, SHIFTED)
    assert len(found) > 300
    assert np.count_nonzero(risk > 0.05) <= 0.05 * 400
    any_coverage, any_risk = true_coverage_and_risk(np.linspace(0, 4, 400), SHIFTED)
    assert coverage.mean() > 0.75 * any_coverage[any_risk <= 0.05].max()


def test_the_other_rules_and_confidence_follow_the_labels_too():
    random = np.random.default_rng(2)
    by_coverage = recalibrated(random, Rule("coverage", 0.8, "fused", STATED), 3000)
    assert by_coverage.threshold.standing == "certified"
    assert 0.8 <= true_coverage_and_risk(by_coverage.threshold.score, SHIFTED)[0] < 0.84
    even_odds = recalibrated(random, Rule("threshold", 0.5, "fused", STATED), 3000).threshold.score
    wrong = SHIFTED.shares @ ERROR_RATES
    assert even_odds == pytest.approx(
        SEPARATION / 2 + np.log(wrong / (1 - wrong)) / SEPARATION, abs=0.1
    )


def test_any_number_of_tries_spends_at_most_five_percent():
    assert 0.0499 < sum(map(failure_chance, range(10_000))) <= 0.05
