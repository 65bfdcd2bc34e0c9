import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from tests.support.tables import simulate
from trustlora.decision.confidence import Confidence
from trustlora.decision.curve import Sample
from trustlora.decision.logistic import fit_logistic
from trustlora.decision.rule import Rule
from trustlora.decision.scorer import Scorer, fit_scorer
from trustlora.decision.signals import class_shapes
from trustlora.decision.traffic import Traffic


def msp(logits):
    return Scorer.unfitted(logits.shape[1], 2, ())("msp", logits, np.ones((len(logits), 2)))[0]


@given(st.lists(st.floats(-10, 10), min_size=2, max_size=8))
def test_msp_is_the_log_odds_of_the_top_softmax(logits):
    assert expit(msp(np.array([logits]))[0]) == pytest.approx(softmax(logits).max())


def test_msp_still_ranks_where_float32_softmax_is_one():
    logits = np.array([[40, 0, 0], [50, 0, 0]], np.float32)
    assert (softmax(logits, axis=1).max(axis=1) == 1).all()
    assert np.diff(msp(logits))[0] == pytest.approx(10)


@pytest.mark.parametrize("count", [300, 30])
def test_class_shapes_match_scikit_learns_components(count):
    random = np.random.default_rng(0)
    labels = np.arange(count) % 3
    features = random.normal(labels[:, None], np.arange(1, 41), (count, 40))
    means, directions = class_shapes(features, labels, classes=4)
    points = normalize(features)
    np.testing.assert_allclose(means[1], points[labels == 1].mean(axis=0), atol=1e-6)
    assert not means[3].any()
    oracle = PCA(3).fit(points - means[labels]).components_
    np.testing.assert_allclose(np.abs(directions[:3] @ oracle.T), np.eye(3), atol=1e-4)


def test_logistic_regression_matches_scikit_learn():
    random = np.random.default_rng(0)
    inputs = random.normal([0, 50, -3], [1, 10, 0.1], (2000, 3))
    outcome = random.random(2000) < expit(inputs @ [1, 0.1, 2])
    weights = random.uniform(0.1, 2, 2000)
    oracle = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10)
    oracle.fit(inputs, outcome, weights)
    fitted = fit_logistic(inputs, outcome, weights, ridge=0)
    assert fitted == pytest.approx([*oracle.coef_[0], *oracle.intercept_], abs=2e-3)


@pytest.mark.parametrize("traffic", [Traffic(0, 0), Traffic(0.3, 0.1), Traffic(0.2, 0.5)])
def test_confidence_is_the_share_that_is_right_on_that_traffic(traffic):
    random = np.random.default_rng(0)
    rule = Rule("threshold", 0, "fused", traffic)
    confidence = Confidence.fit(simulate(random, 20_000, 5000).everything(rule))
    fresh = simulate(random, 100_000, 50_000).everything(rule)
    stated = confidence.of(fresh.scores)
    for low, high in [(0.2, 0.6), (0.6, 0.9), (0.9, 1)]:
        weights = fresh.weights * ((low < stated) & (stated <= high))
        assert abs(np.average(stated - ~fresh.wrong, weights=weights)) < 0.04


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=1, max_size=30))
def test_confidence_rises_strictly_and_has_an_inverse_whatever_the_data(pairs):
    scores, wrong = map(np.array, zip(*pairs, strict=True))
    confidence = Confidence.fit(Sample.unweighted(scores.astype(float), wrong))
    assert (np.diff(confidence.of(np.unique(scores))) > 0).all()
    assert confidence.of(confidence.score_at(0.9)) == pytest.approx(0.9)


@pytest.mark.parametrize("real_unknowns", [True, False])
def test_a_score_fitted_on_unsure_unknowns_also_rejects_sure_ones_with_strange_features(
    real_unknowns,
):
    random = np.random.default_rng(0)

    def outputs(count, margin, strangeness):
        logits = np.zeros((count, 3))
        logits[:, 0] = random.normal(margin, 0.7, count).clip(0.1)
        return logits, random.normal(1, 0.1 * strangeness, (count, 200))

    rows = map(np.concatenate, zip(outputs(300, 6, 1), outputs(60, 1, 1), strict=True))
    labels, kinds = np.repeat([0, -1], [300, 60]), np.repeat([0, 2], [300, 60])
    scorer, _ = fit_scorer(
        *rows, labels, kinds, np.arange(360), traffic=Traffic(0, 0.1), real_unknowns=real_unknowns
    )
    known, unsure, strange = (
        scorer("fused", *outputs(300, *kind))[0] for kind in ((6, 1), (1, 1), (6, 2))
    )
    threshold = np.quantile(known, 0.1)
    assert min(np.mean(unsure < threshold), np.mean(strange < threshold)) > 0.95
