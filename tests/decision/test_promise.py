"""The promise itself: over many calibration sets, few certificates are wrong."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

from benchmarks.certificates import RULE, run_trials, simulated, starter
from trustlora.decision.traffic import Traffic


def assert_holds(outcome):
    assert outcome.exceeded <= binom.ppf(0.99, outcome.trials, 0.05)
    assert outcome.certified > 0.7 * outcome.trials


@pytest.fixture(scope="module")
def population():
    return simulated(known=50_000)


def test_on_simulated_scores_it_holds_and_costs_under_five_points(population):
    sample = population[0.5].everything(RULE)
    separation = roc_auc_score(~sample.wrong, sample.scores, sample_weight=sample.weights)
    assert separation == pytest.approx(0.95, abs=0.003)
    outcome = run_trials(population, RULE, 1000)
    assert_holds(outcome)
    assert outcome.best_coverage - outcome.coverage < 0.05


@pytest.mark.parametrize(
    "change", [{"accept_labels": (0,)}, {"traffic": Traffic(0.3, 0.1, ((2, 0.6), (0, 0.1)))}]
)
def test_it_holds_for_some_labels_and_for_other_class_shares(population, change):
    assert_holds(run_trials(population, replace(RULE, **change), 400, known=3000, unknown=600))


def test_a_threshold_for_all_labels_would_not_hold_for_the_weakest(population):
    table, cuts = population[0.5], np.linspace(-1, 3, 200)
    _, overall = table.everything(RULE).coverage_and_risk(cuts)
    _, weakest = table.everything(replace(RULE, accept_labels=(0,))).coverage_and_risk(cuts)
    assert weakest[overall <= 0.05].max() > 0.07


def test_it_holds_after_tuning():
    assert_holds(run_trials(simulated(alphas=3, known=50_000), RULE, 300))


@pytest.mark.parametrize(("alpha_step", "labels"), [(None, None), (None, (3, 4, 5)), (0.5, None)])
def test_it_holds_on_the_starters_real_scores(alpha_step, labels):
    assert_holds(run_trials(starter(alpha_step), replace(RULE, accept_labels=labels), 200))
