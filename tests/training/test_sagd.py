import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.special import logsumexp
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from tests.support import pictures
from tests.support.running import run_cli, serving
from trustlora.datasets.views import Examples
from trustlora.images.decode import decode
from trustlora.model.folder import load_model
from trustlora.training import resuming
from trustlora.training.sagd import geometry, neighbours
from trustlora.training.sagd.objective import Objective
from trustlora.training.sagd.sharpness import uphill

LABELS = torch.tensor([0, 1, 2, 0, 1, 0])


def _vectors(seed, count=6):
    return torch.tensor(np.random.default_rng(seed).normal(size=(count, 4)))


def _closed_form(x, y):
    return np.arccosh(1 + 2 * np.sum((x - y) ** 2) / ((1 - x @ x) * (1 - y @ y)))


@given(st.integers(0, 999))
def test_the_poincare_distance_is_its_closed_form(seed):
    points = geometry.into_ball(_vectors(seed) ** 3)
    assert (points.norm(dim=1) < 1).all()
    expected = [[_closed_form(x, y) for y in points.numpy()] for x in points.numpy()]
    off = ~np.eye(6, dtype=bool)
    np.testing.assert_allclose(geometry.poincare_distances(points)[off], np.array(expected)[off])


def test_along_a_diameter_it_is_the_integral_of_the_balls_metric():
    points = torch.tensor([[-0.3, 0], [0.9, 0]], dtype=torch.float64)
    length, _ = quad(lambda r: 2 / (1 - r**2), -0.3, 0.9)
    assert geometry.poincare_distances(points)[0, 1] == pytest.approx(length)


def test_the_hyperbolic_loss_is_supervised_contrast_with_finite_gradients_at_twins():
    features = _vectors(0)
    points, terms = geometry.into_ball(features).numpy(), []
    for i, x in enumerate(points):
        near = {j: -_closed_form(x, y) / 0.2 for j, y in enumerate(points) if j != i}
        own = [
            value - logsumexp([*near.values()])
            for j, value in near.items()
            if LABELS[j] == LABELS[i]
        ]
        terms.append(-np.mean(own) if own else 0)
    assert geometry.hyperbolic_loss(features, LABELS) == pytest.approx(np.mean(terms))
    twins = features.float().repeat(2, 1).requires_grad_()
    geometry.hyperbolic_loss(twins, LABELS.repeat(2)).backward()
    assert twins.grad.isfinite().all()


def test_the_sphere_loss_is_ciders_and_dispersion_reaches_the_features():
    points, before = (torch.tensor(normalize(_vectors(*given))) for given in ((0, 6), (1, 3)))
    prototypes = geometry.moved_prototypes(before, points.requires_grad_(), LABELS)
    z, mu = points.detach().numpy(), prototypes.detach().numpy()
    np.testing.assert_allclose(mu[2], normalize([0.95 * before[2].numpy() + 0.05 * z[2]])[0])
    compact = np.mean(
        [logsumexp(mu @ x / 0.1) - mu[y] @ x / 0.1 for x, y in zip(z, LABELS, strict=True)]
    )
    apart = np.mean([logsumexp(np.delete(mu, i, 0) @ mu[i] / 0.1, b=1 / 2) for i in range(3)])
    loss = geometry.sphere_loss(prototypes, points, LABELS)
    assert loss.item() == pytest.approx(compact + apart)
    without = geometry.sphere_loss(prototypes.detach(), points, LABELS)
    assert not torch.allclose(*(torch.autograd.grad(each, points)[0] for each in (loss, without)))


def test_a_sharpness_aware_step_takes_the_gradient_uphill_and_puts_the_weights_back():
    curvature, start = torch.tensor([1.0, 10, 100]), torch.tensor([3.0, -0.4, 0.01])
    parts = [part.clone().requires_grad_() for part in start.split(2)]

    def backward():
        (curvature * torch.cat(parts) ** 2 / 2).sum().backward()

    backward()
    with uphill(parts, 0.05):
        backward()
    slope = curvature * start
    expected = curvature * (start + 0.05 * slope / slope.norm())
    torch.testing.assert_close(torch.cat([part.grad for part in parts]), expected)
    assert torch.equal(torch.cat(parts), start)


def fit(dataset, backbone, out, *more):
    common = "--method", "sagd", "--backbone", backbone, "--image-size", 28, "--max-risk", 0.2
    return run_cli("fit", dataset / "data", "--out", out, *common, *more)


@pytest.fixture(scope="module")
def enough(tmp_path_factory):
    return pictures.write_dataset(tmp_path_factory.mktemp("enough"), per_class=90, unknowns=40)


def test_its_model_is_served_by_the_distance_to_its_neighbours(any_backbone, enough, tmp_path):
    more = "--epochs", 2, "--unknown", enough / "unknown", "--held-out", 0.6
    finished = fit(enough, any_backbone, tmp_path / "m", *more)
    assert finished.code == 0, finished.err
    network, files = load_model(tmp_path / "m", torch.device("cpu")).network, pictures.samples(30)
    steps = network.preprocessing
    features = network.backbone(
        network.normalise(steps.batch(steps.view(decode(f)) for f in files))
    )
    oracle = NearestNeighbors(n_neighbors=int(network.head.k)).fit(network.head.bank)
    with serving(tmp_path / "m", tmp_path / "state") as client:
        assert client.settled()["score"] == "knn"
        reply = client.predict(*files)
    assert reply["calibration"] == "certified"
    distances = oracle.kneighbors(normalize(features))[0][:, -1]
    np.testing.assert_allclose([r["score"] for r in reply["results"]], -distances, atol=1e-3)
    truth = np.resize(list(pictures.COLOURS), 30)
    assert np.mean([r["label"] for r in reply["results"]] == truth) > 0.8


def test_it_resumes_to_the_same_model(transformer, enough, tmp_path, monkeypatch):
    backward, calls = Objective.backward, iter(range(2))
    assert fit(enough, transformer, tmp_path / "whole", "--epochs", 1).code == 0
    with monkeypatch.context() as stopping:
        stopping.setattr(resuming, "_SECONDS_BETWEEN", 0)
        stopping.setattr(Objective, "backward", lambda *given: (next(calls), backward(*given))[1])
        with pytest.raises(StopIteration):
            fit(enough, transformer, tmp_path / "stopped", "--epochs", 1)
    assert (
        "epsilon"
        in fit(enough, transformer, tmp_path / "stopped", "--epochs", 1, "--epsilon", 2).err
    )
    assert "Resuming" in fit(enough, transformer, tmp_path / "stopped", "--epochs", 1).err
    heads = {(tmp_path / name / "head.safetensors").read_bytes() for name in ("whole", "stopped")}
    assert len(heads) == 1
    assert json.loads((tmp_path / "whole/model.json").read_text())["training"]["epsilon"] == 8


def test_a_rare_class_has_neighbours_of_its_own(model, monkeypatch):
    labels = np.repeat([0, 1, 2], [1400, 1400, 20])
    examples = Examples.ungrouped(None, np.arange(len(labels)), labels)
    features = np.eye(32, dtype=np.float32)
    monkeypatch.setattr(neighbours, "features_of", lambda _, own, *__: features[own.labels])
    head = neighbours.with_neighbours(model.network, examples, 0, None)
    scores = head.read(lambda images: images, torch.tensor(features[:4]))[2]
    assert scores.tolist() == pytest.approx([0, 0, 0, -(2**0.5)], abs=1e-3)


def test_too_few_images_for_neighbours_are_refused(transformer, small_dataset, tmp_path):
    finished = fit(small_dataset, transformer, tmp_path / "m")
    assert finished.code == 1
    assert "20 images a class" in finished.err
    assert not list(tmp_path.iterdir())
