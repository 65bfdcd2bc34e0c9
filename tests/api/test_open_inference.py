"""The Open Inference Protocol, against Triton's own client."""

import base64
import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import pictures
from tests.support.fuzzing import altered_bytes, altered_json
from tests.support.running import assert_refused

RANDOM = np.random.default_rng(0)
IMAGES = [*pictures.samples(20), *(pictures.encode(pictures.unknown(RANDOM)) for _ in range(10))]
INFER, LENGTH = "/v2/models/default/infer", "Inference-Header-Content-Length"
TENSOR = {"name": "image", "datatype": "BYTES", "shape": [1]}
AS_JSON = {
    "id": "7",
    "parameters": {"alpha": 0.5, "binary_data_output": True, "timeout": 0},
    "inputs": [TENSOR | {"data": [base64.b64encode(IMAGES[0]).decode()]}],
    "outputs": [{"name": "label", "parameters": {"binary_data": False}}],
}
PACKED = struct.pack("<I", len(IMAGES[0])) + IMAGES[0]
OPENING = {"inputs": [TENSOR | {"parameters": {"binary_data_size": len(PACKED)}}]}


@pytest.fixture
def standard(client):
    with triton.InferenceServerClient(client.base_url.netloc.decode(), network_timeout=120) as own:
        yield own


def inputs(*files):
    tensor = triton.InferInput("image", [len(files)], "BYTES")
    return [tensor.set_data_from_numpy(np.array(files, object))]


def column(result, name):
    return [v.decode() if isinstance(v, bytes) else v for v in result.as_numpy(name).tolist()]


@pytest.mark.on_ray
def test_tritonclient_gets_the_decisions_of_v1(client, standard):
    client.policy("shop", alpha=0.75, coverage=0.6)
    expected = client.predict(*IMAGES, tenant="shop")
    results = expected.pop("results")
    assert {result["decision"] for result in results} == {"accept", "reject"}
    key = {"Authorization": f"Bearer {client.issue('shop', 'predict')['key']}"}
    names = ("label", "decision", "reason", "score", "confidence", "id")
    for outputs in (None, [triton.InferRequestedOutput(n, binary_data=False) for n in names]):
        got = standard.infer("shop", inputs(*IMAGES), "1", outputs, "order-17", headers=key)
        for name in names[:3]:
            assert column(got, name) == [result[name] or "" for result in results]
        for name in names[3:5]:
            assert column(got, name) == pytest.approx([r[name] for r in results], abs=0.05)
        assert got.get_response()["id"] == "order-17"
        assert expected.pop("warning", None) is None  # The protocol's parameters have no null.
        assert expected.items() <= got.get_response()["parameters"].items()
    items = [{"id": own, "label": None} for own in column(got, "id")]
    assert client.post("/v1/feedback", json={"items": items}).json()["recorded"] == len(IMAGES)


def test_it_finds_health_metadata_parameters_and_errors(standard):
    assert standard.is_server_live()
    assert standard.is_server_ready()
    assert standard.is_model_ready("default", "1")
    assert not standard.is_model_ready("nobody")
    assert "binary_tensor_data" in standard.get_server_metadata()["extensions"]
    got = standard.infer("default", inputs(IMAGES[0], b"x"), parameters={"alpha": 1, "trust": True})
    assert got.get_response()["parameters"]["alpha"] == 1
    assert column(got, "decision")[1] == "error"
    assert [text[:12] for text in column(got, "error")] == ["", "Not an image"]
    assert column(got, "trust")[0] != 0
    described = standard.get_model_metadata("default")["outputs"]
    pairs = [
        [(t["name"], t["datatype"]) for t in own]
        for own in (described, got.get_response()["outputs"])
    ]
    assert pairs[0] == pairs[1]
    for words, arguments in (
        ("nobody", ("nobody", inputs(IMAGES[0]))),
        ("no such version", ("default", inputs(IMAGES[0]), "2")),
        ("Not an image", ("default", inputs(b"x"))),
        ("--max-request-images", ("default", inputs(*[b"x"] * 65))),
    ):
        with pytest.raises(triton.InferenceServerException, match=words):
            standard.infer(*arguments)


def test_parameters_of_others_are_ignored_unless_they_ask_for_another_tensor(client, standard):
    expected = column(standard.infer("default", inputs(IMAGES[0])), "label")
    others = {"priority": 2, "sequence_id": 7, "parameters": {"camera": "left", "alpha": 0.5}}
    assert column(standard.infer("default", inputs(IMAGES[0]), **others), "label") == expected
    # As MLServer's client sends them.
    own = {"parameters": {"content_type": "str", "headers": None}}
    body = own | {"inputs": [AS_JSON["inputs"][0] | own], "outputs": [{"name": "label"} | own]}
    assert client.post(INFER, json=body).json()["outputs"][0]["data"] == expected

    ranked, shared = (triton.InferRequestedOutput("label", class_count=n) for n in (3, 0))
    shared.set_shared_memory("region", 64)
    for output, words in ((ranked, "classification"), (shared, "shared_memory_region")):
        with pytest.raises(triton.InferenceServerException, match=words):
            standard.infer("default", inputs(IMAGES[0]), outputs=[output])
    refusal = client.post(INFER, json=body | {"parameters": {"alpha": "1"}})
    assert_refused(refusal, 422, "alpha")
    assert "BYTES" not in refusal.text, "the input is not at fault"


def test_plain_json_works_and_a_mismatch_is_named(client):
    reply = client.post(INFER, json=AS_JSON).json()
    assert reply["outputs"][0]["data"] == [client.predict(IMAGES[0])["results"][0]["label"]]
    for change, words in (
        ({"shape": [2]}, "has 1 images"),
        ({"shape": [1, 3]}, "[n, 1]"),
        ({"datatype": "FP32"}, "BYTES"),
        ({"data": None}, "binary_data_size"),
    ):
        body = {"inputs": [AS_JSON["inputs"][0] | change]}
        assert_refused(client.post(INFER, json=body), 422, words)
    assert_refused(client.post(INFER, json=AS_JSON, headers={LENGTH: "99999"}), 422, LENGTH)
    assert_refused(client.post(INFER, content=b"[" * 100_000), 422)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.tuples(altered_json(AS_JSON), st.just(b""), st.none())
    | st.tuples(altered_json(OPENING), st.just(PACKED), st.just(0))
    | st.tuples(st.just(OPENING), altered_bytes(PACKED), st.integers(-3, 3))
)
def test_no_altered_body_is_a_defect(client, parts):
    text, binary, slip = json.dumps(parts[0]).encode(), *parts[1:]
    headers = {} if slip is None else {LENGTH: str(len(text) + slip)}
    response = client.post(INFER, content=text + binary, headers=headers)
    assert response.status_code in (200, 413, 422, 504), response.text
    assert response.is_success or isinstance(response.json()["error"], str)
