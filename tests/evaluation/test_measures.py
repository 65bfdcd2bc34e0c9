from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap
from sklearn.metrics import roc_auc_score

from trustlora.datasets.views import Examples
from trustlora.evaluation.measures import measure, with_exact_bounds
from trustlora.evaluation.protocols import mixture_weights
from trustlora.evaluation.trial import Answers, Trial


def trial_of(known, unknown, copies):
    parts = (
        Examples.ungrouped(None, np.arange(start, start + count), np.full(count, label))
        for start, count, label in ((0, known, 0), (known, unknown, -1))
    )
    return Trial.arrange(*parts, copies, seed=0)


def answers_to(trial, error=0.2):
    """A picture's copies get its own answer, so they add no information."""
    random, pictures = np.random.default_rng(0), trial.rows.indices
    wrong = (random.random(1000) < error)[pictures] | (trial.rows.labels < 0)
    scores = random.normal(size=1000)[pictures] + 2 * ~wrong
    return Answers(trial, wrong.astype(int), scores, 1 / (1 + np.exp(-scores)), scores > 1)


def test_copies_cover_every_corruption_and_severity_evenly():
    def cells(trial, rows):
        return Counter(zip(trial.corruptions[rows], trial.severities[rows], strict=True))

    whole, few = trial_of(2, 1, 24), trial_of(16, 1, 3)
    assert len(cells(whole, (whole.rows.indices == 0) & (whole.kinds == 1))) == 24
    assert set(cells(few, few.kinds == 1).values()) == {2}


def test_each_name_has_its_own_metric():
    answers = answers_to(trial_of(400, 100, 0))
    known, scores = answers.trial.kinds == 0, answers.scores
    found = {k: v.value for k, v in measure(answers, np.ones(500), 20, 0).items()}
    assert found["accuracy"] == pytest.approx(1 - answers.wrong[known].mean())
    assert found["auc_sem"] == pytest.approx(roc_auc_score(known, scores))
    assert found["auc_cov"] == pytest.approx(roc_auc_score(~answers.wrong[known], scores[known]))
    assert found["fpr95_known"] == np.mean(scores[~known] >= np.sort(scores[known])[20])
    assert found["fpr95_unknown"] == np.mean(scores[known] <= np.sort(scores[~known])[94])
    assert found["risk"] == pytest.approx(answers.wrong[answers.accepted].mean())
    assert found["coverage"] == pytest.approx(answers.accepted.mean())


@pytest.mark.parametrize("copies", [0, 5])
def test_intervals_match_scipys_and_copies_do_not_narrow_them(copies):
    answers = answers_to(trial_of(500, 0, copies))
    found = measure(answers, np.ones(len(answers.trial)), 1500, 0)
    oracle = bootstrap([~answers.wrong[:500]], np.mean, method="percentile", rng=0)
    accuracy = found["accuracy"]
    assert (accuracy.low, accuracy.high) == pytest.approx(oracle.confidence_interval, abs=0.005)
    assert found["auc_sem"] is None


def test_a_risk_with_no_errors_still_has_an_upper_bound():
    answers = answers_to(trial_of(50, 0, 2), error=0)
    answers, weights = replace(answers, accepted=np.ones(150, bool)), np.ones(150)
    risk = with_exact_bounds(measure(answers, weights, 20, 0)["risk"], answers, weights)
    assert risk.high == pytest.approx(binomtest(0, 50).proportion_ci().high)


def test_the_two_mixtures():
    known = np.arange(100) < 60
    wrong = ~known | (np.arange(100) < 9)
    fixed, paper = (mixture_weights(m, known, ~known, wrong) for m in ("fixed", "paper"))
    assert fixed[~known].sum() / fixed.sum() == pytest.approx(0.2)
    assert paper[~known].sum() == pytest.approx(paper[known & wrong].sum())
