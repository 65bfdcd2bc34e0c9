import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController, threadpool_limits

from trustlora.decision.signals import unit
from trustlora.training.refit import Linear, _fit, refit, stand_ins


def clusters(random, classes, each):
    centres = np.random.default_rng(0).normal(size=(4, 12)) + 1
    labels = np.repeat(classes, each)
    return centres[labels] + 0.5 * random.normal(size=(len(labels), 12)), labels


def test_from_nothing_it_is_scikit_learns_balanced_regression():
    features, labels = clusters(np.random.default_rng(1), [0, 1, 2], [60, 30, 15])
    ours = _fit(Linear(np.zeros((3, 12)), np.zeros(3)), features, labels, 0.1)
    scaled = (features - features.mean(axis=0)) / np.sqrt(features.var(axis=0).mean())
    inputs = np.column_stack([scaled, np.full(len(scaled), np.sqrt(12))])
    theirs = LogisticRegression(class_weight="balanced", fit_intercept=False, tol=1e-8)
    theirs.fit(inputs, labels, sample_weight=np.full(len(labels), 0.1))
    assert np.abs(softmax(ours(features), axis=1) - theirs.predict_proba(inputs)).max() < 2e-3


def test_a_class_with_no_images_outlasts_the_addition_of_another():
    random = np.random.default_rng(2)
    features, labels = clusters(random, [0, 1, 2], 100)
    start = _fit(Linear(np.zeros((3, 12)), np.zeros(3)), features, labels, 0.1).with_classes(4)
    means = np.stack(
        [unit(features[labels == own]).mean(axis=0) for own in range(3)] + [np.zeros(12)]
    )
    seen, their_labels = clusters(random, [0, 3], 40)
    made, made_labels = stand_ins(start, means, seen, their_labels, 0)
    assert set(made_labels) == {1, 2}
    folds = np.append(np.arange(80) % 4, np.full(len(made), -1))
    head = refit(start, np.vstack([seen, made]), np.append(their_labels, made_labels), folds).head
    fresh, truths = clusters(random, [0, 1, 2, 3], 200)
    right = head(fresh).argmax(axis=1) == truths
    assert min(right[truths == own].mean() for own in range(4)) > 0.95


def test_the_optimiser_gets_one_blas_thread_and_the_rest_of_the_process_its_own(monkeypatch):
    libraries, seen = ThreadpoolController().select(user_api="blas").lib_controllers, set()

    def watched(*given, **named):
        seen.update(library.num_threads for library in libraries)
        return minimize(*given, **named)

    monkeypatch.setattr("trustlora.training.refit.minimize", watched)
    features, labels = clusters(np.random.default_rng(1), [0, 1], 8)
    with threadpool_limits(2, "blas"):
        refit(Linear(np.zeros((2, 12)), np.zeros(2)), features, labels, np.arange(16) % 4)
        assert (seen, {library.num_threads for library in libraries}) == ({1}, {2})
