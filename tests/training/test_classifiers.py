"""A classifier that is already trained gains rejection and keeps its answers."""

import json
import shutil
import socket

import numpy as np
import pytest
from PIL import Image

from tests.support import backbones, pictures
from tests.support.running import assert_refused, run_cli, serving

LABELS = ["red", "blue", "green"]


@pytest.fixture(scope="module", params=["dinov2", "resnet", "timm"])
def classifier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return folder, backbones.save_classifier(request.param, folder, LABELS)


@pytest.fixture(scope="module")
def one_classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    backbones.save_classifier("dinov2", folder, LABELS)
    return folder


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return pictures.write_dataset(tmp_path_factory.mktemp("unseen"), 100, 60, seed=7)


def test_it_goes_through_fit_evaluate_and_serve_with_its_own_answers(
    classifier, small_dataset, unseen, tmp_path
):
    folder, probabilities_of = classifier
    finished = run_cli(
        *("fit", small_dataset / "data", "--out", tmp_path / "out", "--backbone", folder),
        *("--no-adapters", "--calibration", unseen / "data", "--unknown", unseen / "unknown"),
        *("--max-risk", 0.2),
    )
    assert "Nothing is trained" in finished.err
    fresh = pictures.write_dataset(tmp_path / "fresh", 10, 5, seed=8)
    tested = run_cli("evaluate", tmp_path / "out", "--data", fresh / "data", "--resamples", 20)
    assert "20% error" in tested.out.splitlines()[0], tested.err

    with serving(tmp_path / "out", tmp_path / "state") as client:
        assert client.get("/v1/model").json()["labels"] == LABELS
        files = sorted((fresh / "data").glob("*/[01].png"))
        reply = client.predict(*(file.read_bytes() for file in files), top_k=3)
        assert reply["calibration"] == "certified"
        served = [{t["label"]: t["probability"] for t in r["top"]} for r in reply["results"]]
        expected = probabilities_of([Image.open(file) for file in files])
        np.testing.assert_allclose([[p[n] for n in LABELS] for p in served], expected, atol=5e-3)
        assert client.policy(alpha=0.9)["coefficients_in_use"] == {}
        assert_refused(client.post("/v1/tenants/default/tune"), 409, "no adapters")


def test_adapters_train_on_it_and_leave_its_head_alone(classifier, small_dataset, tmp_path):
    folder, probabilities_of = classifier
    options = ("--out", tmp_path / "out", "--backbone", folder, "--alpha-step", 1)
    assert run_cli("fit", small_dataset / "data", *options).code == 0
    file = small_dataset / "unknown/0.png"
    with serving(tmp_path / "out", tmp_path / "state") as client:
        client.policy("bare", weights={"covariate": 0, "semantic": 0}, threshold=0)
        top = client.predict(file.read_bytes(), tenant="bare")["results"][0]["top"][0]
        expected = probabilities_of([Image.open(file)]).max()
        assert top["probability"] == pytest.approx(expected, abs=5e-3)
        assert client.scores(file.read_bytes(), alpha=0) != client.scores(
            file.read_bytes(), alpha=1
        )


def test_it_is_certified_only_on_images_declared_unseen(one_classifier, dataset, unseen, tmp_path):
    options = ("--backbone", one_classifier, "--no-adapters", "--max-risk", 0.2)
    unknown = ("--unknown", dataset / "unknown")
    finished = run_cli("fit", dataset / "data", "--out", tmp_path / "out", *options, *unknown)
    assert "may have been trained on these" in finished.err
    with serving(tmp_path / "out", tmp_path / "state") as client:
        assert client.policy(traffic={"unknown": 0})["calibration"] == "estimated"
        assert client.policy(coverage=0.5)["calibration"] == "estimated"
        assert_refused(client.put("/v1/tenants/a", json={"max_risk": 0.3}), 422, "never saw")
    assert "No readable" in run_cli("calibrate", tmp_path / "out", "--data", dataset / "data").err
    again = run_cli("calibrate", tmp_path / "out", "--data", unseen / "data", *unknown)
    assert "max_risk 0.2: certified" in again.err

    both = (unseen / "data", "--calibration", unseen / "data")
    assert (
        "0.2: certified" in run_cli("fit", *both, "--out", tmp_path / "b", *options, *unknown).err
    )


def test_of_split_folders_it_is_certified_only_on_the_one_that_is_named(
    one_classifier, small_dataset, unseen, tmp_path
):
    shutil.copytree(small_dataset / "data", tmp_path / "parts/train")
    shutil.copytree(small_dataset / "data", tmp_path / "parts/val")
    shutil.copytree(unseen / "data", tmp_path / "parts/test")
    shutil.copy(small_dataset / "data/red/0.png", tmp_path / "parts/test/red/trained.png")

    def fit(calibration):
        options = ("--backbone", one_classifier, "--no-adapters", "--calibration", calibration)
        return run_cli(
            "fit", tmp_path / "parts", "--out", tmp_path / "o", "--dry-run", *options
        ).err

    assert "Name the one that the classifier never saw" in fit(tmp_path / "parts")
    assert "Calibrating on 300 images" in fit(tmp_path / "parts/test")


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [({"do_normalize": False}, True), ({"crop_size": {"height": 28, "width": 14}}, False)],
)
def test_its_preprocessing_is_reproduced_or_refused(
    one_classifier, small_dataset, tmp_path, change, is_kept
):
    file = shutil.copytree(one_classifier, tmp_path / "changed") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    options = ("--out", tmp_path / "out", "--backbone", file.parent, "--dry-run")
    finished = run_cli("fit", small_dataset / "data", *options)
    assert (finished.code == 0, "answers would change" not in finished.err) == (is_kept, is_kept)


def test_other_labels_are_refused_unless_a_new_head_is_wanted(
    one_classifier, small_dataset, tmp_path
):
    data = shutil.copytree(small_dataset / "data", tmp_path / "data")
    (data / "red").rename(data / "crimson")
    (data / "blue").rename(data / "BLUE")

    def fit(*more):
        options = ("--out", tmp_path / "out", "--backbone", one_classifier, "--dry-run")
        return run_cli("fit", data, *options, *more)

    assert fit().code == 1
    assert "has the labels red, blue, green, but" in fit("--no-adapters").err
    assert "Keeping the head" in fit("--unknown-class", "crimson").err
    assert "own labels" in fit("--unknown-class", "crimson", "--unknown-class", "green").err
    assert fit("--head", "new", "--image-size", 28).code == 0
    assert "new head" in fit("--outliers", small_dataset / "outliers", "--image-size", 28).err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id2label": {str(i): f"LABEL_{i}" for i in range(3)}}, "Name its classes"),
        ({"problem_type": "multi_label_classification"}, "one label an image"),
        ({"architectures": ["Dinov2Model"]}, "has no head"),
    ],
)
def test_a_head_that_cannot_be_kept_is_refused(
    one_classifier, small_dataset, tmp_path, change, cause
):
    folder = shutil.copytree(one_classifier, tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    options = ("--out", tmp_path / "out", "--backbone", folder, "--head", "keep")
    assert cause in run_cli("fit", small_dataset / "data", *options).err


def test_a_bundle_serves_with_no_network_and_no_backbone_elsewhere(
    any_backbone, small_dataset, tmp_path, monkeypatch
):
    backbone = shutil.copytree(any_backbone, tmp_path / "backbone")
    options = ("--backbone", backbone, "--image-size", 28, "--no-adapters", "--bundle")
    assert run_cli("fit", small_dataset / "data", "--out", tmp_path / "out", *options).code == 0
    shutil.rmtree(backbone)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    finished = run_cli("predict", small_dataset / "data/red/0.png", "--model", moved)
    assert (finished.code, attempts) == (0, [])
