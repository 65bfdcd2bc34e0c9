"""A camera that writes 12 bits into 16-bit files, from `fit` to a kept picture's preview."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.deep_images import png, spread
from tests.support.running import run_cli, serving
from trustlora.client import Client
from trustlora.datasets.duplicates import fingerprint
from trustlora.model.fingerprints import read_fingerprints
from trustlora.model.folder import load_model
from trustlora.model.manifest import read_manifest


@pytest.fixture(scope="module")
def camera(tmp_path_factory, small_dataset):
    root = tmp_path_factory.mktemp("camera")
    for path in (small_dataset / "data").glob("*/*.png"):
        (root / path.parent.name).mkdir(exist_ok=True)
        (root / path.parent.name / path.name).write_bytes(png(spread(Image.open(path), 4095)))
    return root


def test_a_model_reads_them_on_the_range_that_fit_found(
    camera, small_dataset, transformer, tmp_path
):
    model, options = tmp_path / "model", ("--image-size", 28, "--epochs", 1, "--no-adapters")
    fitted = run_cli("fit", camera, "--out", model, "--backbone", transformer, *options)
    assert "read from 0 to 4,095" in " ".join(fitted.err.split())
    assert "nearly" not in fitted.err
    manifest = read_manifest(model)
    assert manifest.preprocessing.sample_range.white == 4095
    deep, twin = camera / "red/0.png", small_dataset / "data/red/0.png"

    # It knows the 8-bit twins by their views, so those are what it trained on.
    seen, steps = read_fingerprints(load_model(model, torch.device("cpu"))), manifest.preprocessing
    assert seen.has_seen(fingerprint(steps.view(Image.open(twin))))

    with serving(model, tmp_path / "state") as client:
        client.policy(keep_images="review", threshold=1, audit_rate=1)
        (first,) = client.predict(deep.read_bytes())["results"]
        assert [first["score"]] == pytest.approx(client.scores(twin.read_bytes()), abs=1e-4)
        assert first["image_warning"] is None
        preview = client.get(f"/v1/review/{first['id']}/image?size=16").raise_for_status()
    shown = np.asarray(Image.open(io.BytesIO(preview.content)), int)
    assert np.abs(shown - np.asarray(Image.open(twin))).mean() < 8


def test_any_other_model_says_that_they_are_nearly_black(
    camera, small_dataset, model_folder, client
):
    assert "sample_range" not in (model_folder / "model.json").read_text()
    deep, twin = camera / "red/0.png", small_dataset / "data/red/0.png"
    with Client(str(client.base_url)) as own:
        results = own.predict(deep, twin).results
    assert [result.image_warning for result in results] == ["nearly_black", None]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    inputs = [tensor | {"data": [base64.b64encode(deep.read_bytes()).decode()]}]
    reply = client.post("/v2/models/default/infer", json={"inputs": inputs}).json()
    assert reply["parameters"]["image_warning"] == "nearly_black"

    predicted = run_cli("predict", deep, twin, "--model", model_folder, "--format", "jsonl")
    rows = map(json.loads, predicted.out.splitlines())
    assert [row["image_warning"] for row in rows] == ["nearly_black", None]
    assert "0.png is nearly black" in " ".join(predicted.err.split())
    evaluated = run_cli("evaluate", model_folder, "--data", camera, "--resamples", 20)
    assert "59 more are nearly black" in " ".join(evaluated.err.split())
