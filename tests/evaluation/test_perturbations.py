import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.progress import Progress
from scipy.special import softmax

from tests.support import pictures
from trustlora.datasets.views import Examples, ViewFile
from trustlora.decision.scorer import fit_scorer
from trustlora.decision.scores import SCORE_NAMES, get_score
from trustlora.decision.traffic import Traffic
from trustlora.evaluation.perturbations import ViewNetwork, against_labels, jitter_loss
from trustlora.evaluation.robustness import Perturber
from trustlora.evaluation.score_gradients import differentiable_score


def _perturbed(model, kind, views, labels, epsilon, steps):
    file, scorer = ViewFile.temporary(pictures.SIZE), next(iter(model.tables.values())).scorer
    examples = Examples.ungrouped(file, np.array([*map(file.append, views)]), np.array(labels))
    perturb = Perturber(model.network, scorer, "fused", epsilon, steps, 0, Progress(disable=True))
    changed = np.stack([*perturb(kind, examples)])
    file.close()
    return changed


@settings(max_examples=25)
@given(st.sampled_from(["fgsm", "pgd", "jitter", "score"]), st.integers(1, 64), st.integers(1, 6))
def test_no_level_moves_further_than_epsilon_or_wraps_around(model, kind, epsilon, steps):
    shape = (3, pictures.SIZE, pictures.SIZE, 3)
    views = np.random.default_rng(epsilon).choice([0, 3, 128, 250, 255], shape).astype(np.uint8)
    moved = np.abs(_perturbed(model, kind, views, [0, 1, 2], epsilon, steps) - views.astype(int))
    assert moved.max() == epsilon


@pytest.mark.parametrize("kind", ["fgsm", "pgd"])
def test_on_a_linear_model_they_reach_the_worst_corner(kind):
    weight = torch.randn(2, 12, generator=(generator := torch.Generator().manual_seed(0))) / 100
    views = torch.full((1, 2, 2, 3), 100.0)

    def run(changed):
        return changed.flatten(1) @ weight.T, None

    changed = against_labels(kind, run, views, torch.tensor([0]), 8, 10, generator)
    assert torch.equal((changed - views).flatten(), 8 * (weight[1] - weight[0]).sign())


def test_jitters_loss_is_divided_by_the_change_only_once_the_label_is_wrong():
    logits, noise = np.random.default_rng(0).normal(size=(2, 3, 4))
    labels, change = [logits[0].argmax(), logits[1].argmin(), logits[2].argmin()], [0.02, 0.02, 0]
    scaled = softmax(10 * logits / np.abs(logits).max(axis=1, keepdims=True), axis=1)
    distances = ((scaled + 0.1 * noise - np.eye(4)[labels]) ** 2).mean(axis=1)
    found = jitter_loss(*map(torch.tensor, (logits, labels, change, noise)))
    np.testing.assert_allclose(found, distances / [1, 0.02, 1], rtol=1e-6)


def test_the_differentiable_network_sees_what_the_served_one_does(model):
    views = np.stack([np.asarray(pictures.noise(16, 16, seed)) for seed in range(4)])
    served = model.network(model.manifest.preprocessing.batch(views))[1]
    ours = ViewNetwork(model.network)(torch.tensor(views).float())[1]
    assert (ours - served).norm() < 0.01 * served.norm()


@pytest.mark.parametrize("name", [name for name in SCORE_NAMES if get_score(name).differentiable])
def test_the_score_that_is_aimed_at_is_the_one_that_decides(name):
    random, rows = np.random.default_rng(0), np.arange(300)
    logits, features = random.normal(size=(300, 4)), random.normal(size=(300, 12))
    labels = np.where(rows % 3 == 2, -1, (logits + features[:, :4]).argmax(axis=1))
    from_head = tuple(name for name in SCORE_NAMES if get_score(name).needs_head)
    more = {"traffic": Traffic(0.3, 0.1), "real_unknowns": True, "head_scores": from_head}
    scorer, _ = fit_scorer(logits, features, labels, rows % 3, rows, **more)
    outputs = logits, features, *random.normal(size=(len(from_head), 300))
    found = differentiable_score(scorer, name)(*map(torch.tensor, outputs))
    np.testing.assert_allclose(found, scorer(name, *outputs)[0], atol=1e-6)
