import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load, save

from tests.support.backbones import adapter_files, features_of, load_plainly, peft_adapter
from tests.support.pictures import samples
from tests.support.running import assert_refused, serving
from trustlora.images.decode import decode
from trustlora.lora.adapter import Adapter

pytestmark = pytest.mark.on_ray
IMAGES = samples(4)


def changed(files, change):
    tensors = {key: change(tensor) for key, tensor in load(files["weights"]).items()}
    return files | {"weights": save(tensors)}


def test_an_upload_serves_the_probabilities_that_peft_gives(
    client, model, model_folder, transformer, tmp_path
):
    peft_adapter(transformer, tmp_path / "night")
    assert (
        client.put("/v1/adapters/night", files=adapter_files(tmp_path / "night")).status_code == 201
    )
    client.policy(weights={"night": 1, "covariate": 0, "semantic": 0}, threshold=0)

    base = PeftModel.from_pretrained(load_plainly(transformer), model_folder / "task")
    oracle = PeftModel.from_pretrained(base.merge_and_unload(), tmp_path / "night")
    preprocessing = model.manifest.preprocessing
    pixels = preprocessing.batch(preprocessing.view(decode(image)) for image in IMAGES)
    logits = model.network.head(features_of(oracle, model.network.normalise(pixels)))
    served = [
        [c["probability"] for c in r["top"]] for r in client.predict(*IMAGES, top_k=3)["results"]
    ]
    np.testing.assert_allclose(served, logits.softmax(1).sort(descending=True).values, atol=1e-5)


def test_a_hot_swap_on_warm_caches_equals_a_fresh_start(client, model_folder, uploads, tmp_path):
    client.upload("semantic", uploads[0])
    stale = client.scores(*IMAGES)
    client.upload("semantic", uploads[1])
    with serving(model_folder, tmp_path / "fresh") as fresh:
        fresh.upload("semantic", uploads[1])
        assert client.scores(*IMAGES) == fresh.scores(*IMAGES) != stale


@pytest.mark.one_replica
def test_a_swap_withdraws_the_certificate_and_a_rollback_restores_it(client, uploads):
    def state():
        reply = client.predict(*IMAGES)
        gauge = client.series()["trustlora_certified", "default"]
        return reply["calibration"], gauge, reply["mix"], [r["score"] for r in reply["results"]]

    original = state()
    assert client.upload("semantic", uploads[0])["version"] == 2
    assert client.upload("semantic", uploads[0])["version"] == 2, "a retry is no new version"
    second = state()
    assert (original[:2], second[:2]) == (("certified", 1), ("none", 0))
    client.upload("semantic", uploads[1])
    assert client.post("/v1/adapters/semantic/rollback").json()["version"] == 2
    assert state() == second

    assert client.upload("semantic", uploads[2])["version"] == 4
    versions = [client.post("/v1/adapters/semantic/rollback").json()["version"] for _ in range(2)]
    assert versions == [2, 1]
    assert state() == original
    assert_refused(client.post("/v1/adapters/semantic/rollback"), 409, "first version")


def test_uploading_the_models_own_files_restores_the_certificate(client, model_folder, uploads):
    client.upload("semantic", uploads[0])
    client.upload("semantic", adapter_files(model_folder / "adapters/semantic"))
    assert client.predict(IMAGES[0])["calibration"] == "certified"


def test_only_an_unused_upload_can_be_deleted(client, uploads):
    client.upload("night", uploads[0])
    assert_refused(client.put("/v1/tenants/default/negate/night"), 422, "`weights`")
    client.policy("shop", weights={"night": 0.5})
    assert client.get("/v1/adapters/night").json()["used_by"] == ["shop"]
    assert_refused(client.delete("/v1/adapters/night"), 409, "shop")
    assert_refused(client.delete("/v1/adapters/semantic"), 409, "part of the model")
    client.policy("shop")
    assert client.delete("/v1/adapters/night").status_code == 204
    for method, path in [("GET", ""), ("DELETE", ""), ("POST", "/rollback")]:
        assert_refused(client.request(method, f"/v1/adapters/night{path}"), 404, "night")


def test_a_bad_upload_names_its_cause_and_changes_nothing(client, uploads, convnet, tmp_path):
    peft_adapter(convnet, tmp_path / "conv")
    good = uploads[0]
    before = client.get("/v1/adapters").json(), client.scores(*IMAGES)
    for files, word in [
        (adapter_files(tmp_path / "conv"), "another backbone"),
        (changed(good, lambda tensor: tensor[1:].clone()), "shape"),
        (changed(good, lambda tensor: tensor * torch.nan), "non-finite"),
        (changed(good, lambda tensor: tensor * 1e18), "non-finite"),
        (good | {"weights": good["weights"][:-9]}, "safetensors"),
        ({"config": good["weights"], "weights": good["config"]}, "adapter_config.json"),
        ({"config": good["config"]}, "`weights`"),
        (None, "`config`"),
    ]:
        assert_refused(client.put("/v1/adapters/semantic", files=files), 422, word)
    assert (client.get("/v1/adapters").json(), client.scores(*IMAGES)) == before


def test_an_oversized_upload_is_refused(model_folder, uploads, tmp_path):
    with serving(model_folder, tmp_path, max_adapter_bytes=1000) as client:
        assert_refused(client.put("/v1/adapters/big", files=uploads[0]), 413, "--max-adapter-bytes")


@pytest.mark.one_path
def test_40_swaps_and_20_refused_uploads_leave_nothing_behind(model_folder, uploads, tmp_path):
    def alive():
        gc.collect()
        objects = gc.get_objects()
        return np.array([sum(type(o) is kind for o in objects) for kind in (Adapter, torch.Tensor)])

    def swap(number):
        client.upload("semantic", changed(uploads[0], lambda tensor: tensor * (1 + number / 1000)))
        client.predict(IMAGES[0])

    refused = changed(uploads[0], lambda tensor: tensor * 1e18)
    with serving(model_folder, tmp_path, cache_bytes=1) as client:
        swap(0)
        before = alive()
        for number in range(1, 41):
            if number % 2:
                assert client.put("/v1/adapters/semantic", files=refused).status_code == 422
            swap(number)
        assert (alive() <= before).all()


@pytest.mark.one_path
def test_under_load_every_answer_matches_the_mix_that_it_names(
    client, model_folder, uploads, tmp_path
):
    """16 clients on four tenants, during 25 changes of α and 5 hot swaps."""
    tenants, alphas = ["a", "b", "c", "d"], [0, 0.2, 0.5, 0.75, 1]
    for tenant in tenants:
        client.policy(tenant, coverage=0.8)
    stop, answered = threading.Event(), threading.Semaphore(0)

    def ask(number):
        seen = []
        for image in itertools.cycle(range(len(IMAGES))):
            try:
                reply = client.predict(IMAGES[image], tenant=tenants[number % 4])
            finally:
                answered.release(1)
            seen.append((reply["mix"], image, reply["results"][0]["score"]))
            if stop.is_set():
                break
        return seen

    with ThreadPoolExecutor(16) as pool:
        askers = [pool.submit(ask, number) for number in range(16)]
        try:
            for change in range(25):
                alpha = {"alpha": alphas[change % 5]}
                client.patch(f"/v1/tenants/{tenants[change % 4]}", json=alpha).raise_for_status()
                if change % 5 == 2:
                    client.upload("semantic", uploads[change % 4])
                for _ in range(16):
                    assert answered.acquire(timeout=60)
        finally:
            stop.set()
    answers = [answer for asker in askers for answer in asker.result()]

    expected = {}
    with serving(model_folder, tmp_path / "quiet") as quiet:
        for files in [None, *uploads]:
            if files:
                quiet.upload("semantic", files)
            for alpha in alphas:
                reply = quiet.predict(*IMAGES, alpha=alpha)
                expected[reply["mix"]] = [result["score"] for result in reply["results"]]
    assert len({mix for mix, _, _ in answers}) >= 12
    for mix, image, score in answers:
        assert score == pytest.approx(expected[mix][image], abs=1e-3)
