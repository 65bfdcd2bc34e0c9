import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hmean
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve

from trustlora.decision.reliability import ece
from trustlora.evaluation import metrics


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=6))
def test_aurc_is_the_average_over_every_order_of_ties(pairs):
    areas = []
    for shuffled in itertools.permutations(pairs):
        wrong = [is_wrong for _, is_wrong in sorted(shuffled, key=lambda pair: -pair[0])]
        areas.append(sum(sum(wrong[:k]) / k for k in range(1, len(wrong) + 1)) / len(wrong))
    scores, wrong = map(np.array, zip(*pairs, strict=True))
    assert metrics.aurc(scores, wrong) == pytest.approx(1000 * np.mean(areas))


answers = st.lists(
    st.tuples(st.integers(0, 6), st.booleans(), st.integers(1, 5)), min_size=2, max_size=60
).filter(lambda rows: len({flag for _, flag, _ in rows}) == 2)


def columns(rows):
    scores, flags, weights = map(np.array, zip(*rows, strict=True))
    return scores.astype(float), flags, weights.astype(float)


def brute_aurc(wrong_in_order):
    return 1000 * np.mean(np.cumsum(wrong_in_order) / np.arange(1, len(wrong_in_order) + 1))


@given(answers)
def test_auroc_matches_scikit_learn(rows):
    scores, positive, weights = columns(rows)
    oracle = roc_auc_score(positive, scores, sample_weight=weights)
    assert metrics.auroc(scores, positive, weights) == pytest.approx(oracle)


@given(answers)
def test_augrc_matches_its_closed_form_from_scikit_learns_auroc(rows):
    scores, wrong, weights = columns(rows)
    error = np.average(wrong, weights=weights)
    auroc = roc_auc_score(~wrong, scores, sample_weight=weights)
    oracle = 1000 * ((1 - auroc) * (1 - error) * error + error**2 / 2)
    assert metrics.augrc(scores, wrong, weights) == pytest.approx(oracle)


@given(answers)
def test_fpr95_matches_scikit_learns_curve(rows):
    scores, positive, weights = columns(rows)
    false, true, _ = roc_curve(positive, scores, sample_weight=weights, drop_intermediate=False)
    assert metrics.fpr95(scores, positive, weights) == pytest.approx(false[true >= 0.95][0])


@given(answers.map(lambda rows: rows[:6]))
def test_ause_is_the_excess_over_the_best_order_averaged_over_ties(rows):
    scores, wrong, _ = columns(rows)
    orders = [list(o) for o in itertools.permutations(range(len(rows)))]
    areas = [brute_aurc(wrong[o]) for o in orders if (np.diff(scores[o]) <= 0).all()]
    best = min(brute_aurc(wrong[o]) for o in orders)
    assert metrics.ause(scores, wrong) == pytest.approx(np.mean(areas) - best, abs=1e-9)


def test_a_weight_in_aurc_is_close_to_repeating_the_row():
    random = np.random.default_rng(0)
    wrong, repeats = random.random(3000) < 0.2, random.integers(0, 4, 3000)
    scores = random.normal(2.0 * ~wrong)
    repeated = np.repeat(wrong, repeats)[np.argsort(-np.repeat(scores, repeats))]
    weighted = metrics.aurc(scores, wrong, repeats.astype(float))
    assert weighted == pytest.approx(brute_aurc(repeated), abs=0.1)


def test_ece_matches_scikit_learns_calibration_curve():
    random = np.random.default_rng(0)
    confidence = np.append(random.beta(5, 1, 2000), [0, 1, 1])
    right = random.random(len(confidence)) < confidence**2
    real, stated = calibration_curve(right, confidence, n_bins=15)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    oracle = np.average(np.abs(real - stated), weights=counts[counts > 0])
    assert ece(confidence, ~right) == pytest.approx(oracle)


def test_f_auc_is_scipys_harmonic_mean():
    assert metrics.harmonic_mean(np.array(0.7), np.array(0.9)) == pytest.approx(hmean([0.7, 0.9]))


@pytest.mark.parametrize("name", ["aurc", "ause", "augrc", "auroc", "fpr95", "ece"])
@given(answers)
def test_a_matrix_of_weights_gives_each_rows_own_value(name, rows):
    scores, flags, weights = columns(rows)
    metric = ece if name == "ece" else getattr(metrics, name)
    matrix = np.stack([weights, weights[::-1], weights * flags])
    alone = [metric(scores / 6, flags, row) for row in matrix]
    np.testing.assert_allclose(metric(scores / 6, flags, matrix), alone, atol=1e-9)


def test_a_comparison_with_one_side_missing_is_undefined():
    for positive in (np.ones(3, bool), np.zeros(3, bool)):
        assert np.isnan(metrics.auroc(np.arange(3.0), positive))
        assert np.isnan(metrics.fpr95(np.arange(3.0), positive))
