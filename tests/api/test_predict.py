import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.support import pictures
from tests.support.pictures import encode, noise, samples
from tests.support.running import assert_refused, serving
from trustlora.inference.decoder import DecoderPool

pytestmark = pytest.mark.on_ray
IMAGES = samples(8)
TRUNCATED = encode(noise(200, 200), "JPEG")[:1500]


@pytest.fixture(scope="module")
def own_client(model_folder, tmp_path_factory, front_ends):
    with serving(model_folder, tmp_path_factory.mktemp("state")) as client:
        yield client


@pytest.fixture
def client(request):
    """These tests can share a service."""
    if request.param == "uvicorn":
        yield request.getfixturevalue("own_client")
    else:
        with request.getfixturevalue("ray_cluster").serving(shared_by=__name__) as client:
            yield client


@pytest.fixture(scope="module")
def traffic():
    """(images, labels): fresh ones, of which a tenth are of no class."""
    random = np.random.default_rng(7)
    labels = [*pictures.COLOURS] * 192 + [None] * 64
    drawn = [pictures.known(name, random) if name else pictures.unknown(random) for name in labels]
    return [encode(picture) for picture in drawn], labels


def answer_all(client, images, **policy):
    client.policy("trial", traffic={"corrupted": 0, "unknown": 0.1}, **policy)
    replies = [client.predict(*images[i : i + 64], tenant="trial") for i in range(0, 640, 64)]
    return replies[0]["calibration"], [result for reply in replies for result in reply["results"]]


def test_the_reply_has_the_documented_shape(client):
    reply = client.predict(IMAGES[0], top_k=99)
    (result,) = reply.pop("results")
    mix = client.get("/v1/tenants/default").json()["mix"]
    assert reply == {
        "tenant": "default", "revision": 1, "alpha": 0.5, "mix": mix, "calibration": "certified",
        "calibrated_on": "model", "warning": None, "drift": False, "model": "default", "version": 1,
    }  # fmt: skip
    assert set(result) == {
        "id", "label", "decision", "reason", "confidence", "score", "threshold", "audit", "top",
        "trust", "image_warning",
    }  # fmt: skip
    probabilities = [candidate["probability"] for candidate in result["top"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    assert result["label"] == result["top"][0]["label"] == "blue"


def test_the_three_body_forms_give_one_answer(client):
    image = IMAGES[0]
    texts = [
        base64.b64encode(image).decode(),
        base64.encodebytes(image).decode(),
        base64.encodebytes(image).decode().replace("\n", "\u2028\u00a0"),
        base64.urlsafe_b64encode(image).decode().rstrip("="),
        "data:image/png;base64," + base64.b64encode(image).decode(),
    ]
    types = ["image/png", "application/octet-stream", "application/x-www-form-urlencoded"]
    responses = [
        client.post("/v1/predict", content=image),
        client.post("/v1/predict", content=iter([image[:50], image[50:]])),
        *(client.post("/v1/predict", content=image, headers={"Content-Type": t}) for t in types),
        *(client.post("/v1/predict", json={"images": [text]}) for text in texts),
    ]
    assert {r.json()["results"][0]["score"] for r in responses} == set(client.scores(image))


def test_seven_good_images_and_a_truncated_one_give_seven_answers(client):
    results = client.predict(*IMAGES[:3], TRUNCATED, *IMAGES[3:7])["results"]
    assert results.pop(3)["error"]["code"] == "invalid_image"
    assert [r["score"] for r in results] == pytest.approx(client.scores(*IMAGES[:7]), abs=1e-3)


def test_bad_base64_fails_only_its_own_item(client):
    images = ["photo.jpg", base64.b64encode(IMAGES[0]).decode(), "é"]
    results = client.post("/v1/predict", json={"images": images}).json()["results"]
    assert ["error" in result for result in results] == [True, False, True]


def test_scores_agree_across_batch_sizes(client):
    images = samples(40)
    assert client.scores(*images) == pytest.approx([client.scores(i)[0] for i in images], abs=1e-3)


@pytest.mark.parametrize("score", ["fused", "msp"])
def test_max_risk_holds_on_fresh_images(client, traffic, score):
    images, labels = traffic
    calibration, results = answer_all(client, images, max_risk=0.06, score=score)
    right = np.array([r["label"] == label for r, label in zip(results, labels, strict=True)])
    accepted = np.array([r["decision"] == "accept" for r in results])
    assert calibration == "certified"
    assert 1 - right.mean() > 0.1
    assert accepted.mean() > 0.5
    assert 1 - right[accepted].mean() <= 0.06
    assert roc_auc_score(right, [r["score"] for r in results]) > 0.9
    assert all((r["score"] >= r["threshold"]) == (r["decision"] == "accept") for r in results)
    assert all((r["reason"] is None) == (r["decision"] == "accept") for r in results)
    ranked = sorted(results, key=lambda result: result["score"])
    assert (np.diff([r["confidence"] for r in ranked]) > 0).all()


def test_the_coverage_rule_accepts_that_share_and_reasons_tell_causes_apart(client, traffic):
    images, labels = traffic
    _, results = answer_all(client, images, coverage=0.7)
    assert 0.66 < np.mean([r["decision"] == "accept" for r in results]) < 0.8
    reasons = {"unknown": [], "uncertain": []}
    for result, label in zip(results, labels, strict=True):
        if result["reason"] and result["label"] != label:
            reasons[result["reason"]].append(label is None)
    assert np.mean(reasons["unknown"]) > 0.5 > np.mean(reasons["uncertain"])


@pytest.mark.parametrize("threshold", [0, 0.9, 1])
def test_the_threshold_rule_is_on_confidence(client, traffic, threshold):
    calibration, results = answer_all(client, traffic[0], threshold=threshold, audit_rate=0.25)
    assert calibration == "none"
    assert all((r["confidence"] >= threshold) == (r["decision"] == "accept") for r in results)
    assert 0.15 < np.mean([r["audit"] for r in results]) < 0.35
    assert len({r["id"] for r in results}) == len(results)


def test_alpha_in_the_query_is_for_that_request_only(client):
    client.policy("dialled", alpha=1)
    once, dialled = (
        client.predict(IMAGES[0], alpha=0.999),
        client.predict(IMAGES[0], tenant="dialled"),
    )
    assert (once["alpha"], once["mix"]) == (1, dialled["mix"])
    for field in ("score", "threshold"):
        assert once["results"][0][field] == dialled["results"][0][field]
    assert client.predict(IMAGES[0])["mix"] != once["mix"]


JSON = {"Content-Type": "application/json"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.mark.parametrize(
    ("request_", "status", "word"),
    [
        ({}, 422, "no image"),
        ({"content": b"hello"}, 422, "known format"),
        ({"content": TRUNCATED}, 422, "truncated"),
        ({"content": b'{"images": []}'}, 422, "Content-Type"),
        ({"json": {"images": []}}, 422, "no image"),
        ({"json": {"image": "AAAA"}}, 422, "images"),
        ({"json": {"images": [1]}}, 422, "images.0"),
        ({"json": {"images": ["https://example.com/a.png"]}}, 422, "base64"),
        ({"json": {"images": [""] * 65}}, 413, "--max-request-images"),
        ({"json": dict.fromkeys(range(1000), 0)}, 413, "more values"),
        ({"content": b"[" * 100_000, "headers": JSON}, 422, "JSON"),
        ({"content": IMAGES[0] + b"," * 300, "headers": JSON}, 422, "Content-Type says JSON"),
        ({"files": {"image": IMAGES[0]}}, 422, "`file`"),
        ({"files": {"file": (None, "photo.jpg")}}, 422, "file=@"),
        ({"content": b"garbage", "headers": MULTIPART}, 422, "multipart"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 422, "boundary"),
        ({"content": IMAGES[0], "params": {"alpha": "nan"}}, 422, "alpha"),
        ({"content": IMAGES[0], "params": {"alpha": 1.5}}, 422, "alpha"),
        ({"content": IMAGES[0], "params": {"aplha": 1}}, 422, "aplha"),
        ({"content": IMAGES[0], "params": {"top_k": 0}}, 422, "top_k"),
        ({"content": IMAGES[0], "headers": {"X-Tenant": "nobody"}}, 404, "nobody"),
    ],
)
def test_a_bad_request_names_its_cause(client, request_, status, word):
    assert_refused(client.post("/v1/predict", **request_), status, word)


def test_a_cut_off_multipart_body_is_not_answered_in_part(client):
    request = client.build_request("POST", "/v1/predict", files=[("file", i) for i in IMAGES[:2]])
    headers = {"Content-Type": request.headers["Content-Type"]}
    response = client.post("/v1/predict", content=request.read()[:-200], headers=headers)
    assert_refused(response, 422, "multipart")


def test_each_limit_says_how_to_raise_it(model_folder, tmp_path):
    limits = {"max_image_bytes": 2000, "max_image_pixels": 900, "max_request_bytes": 10_000}
    with serving(model_folder, tmp_path, **limits) as client:
        for body in (bytes(2001), iter([bytes(1500)] * 2)):
            assert_refused(client.post("/v1/predict", content=body), 413, "--max-image-bytes")
        encoded = {"images": ["ab " * 2000]}
        assert_refused(client.post("/v1/predict", json=encoded), 413, "--max-image-bytes")
        wide = encode(noise(31, 30), "JPEG")
        assert_refused(client.post("/v1/predict", content=wide), 413, "--max-image-pixels")
        many = [("file", bytes(1900))] * 6
        assert_refused(client.post("/v1/predict", files=many), 413, "--max-request-bytes")
        large, small = client.predict(bytes(2001), IMAGES[0])["results"]
        assert (large["error"]["code"], small["label"]) == ("too_large", "blue")


@pytest.mark.one_path  # Its gate is in this process.
def test_a_full_queue_answers_429_while_health_is_still_answered(
    model_folder, tmp_path, monkeypatch
):
    with serving(model_folder, tmp_path, queue_size=4, max_request_images=4) as client:
        decoding, release = threading.Event(), threading.Event()
        prepare = DecoderPool._decode

        def held(*arguments):
            decoding.set()
            release.wait()
            return prepare(*arguments)

        monkeypatch.setattr(DecoderPool, "_decode", held)
        with ThreadPoolExecutor() as pool:
            admitted = pool.submit(client.predict, *IMAGES[:4])
            decoding.wait()
            refused, health = client.post("/v1/predict", content=IMAGES[0]), client.get("/healthz")
            release.set()
        assert_refused(refused, 429, "--queue-size")
        assert refused.headers["Retry-After"] == "1"
        assert health.status_code == 200
        assert len(admitted.result()["results"]) == len(client.scores(*IMAGES[:4])) == 4
