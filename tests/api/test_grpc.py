"""The Open Inference Protocol over gRPC, against Triton's own client and against HTTP."""

import logging
import queue
import re
import signal
import socket
import sys
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from grpc import StatusCode
from hypothesis import given, settings
from tritonclient.grpc.service_pb2 import ModelInferRequest, ServerLiveRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.support import pictures
from tests.support.certificates import write_certificate
from tests.support.devices import admitted, before_each_batch, held
from tests.support.fuzzing import altered_bytes
from tests.support.running import ADMIN_KEY, eventually, run_cli, serving, serving_process

pytestmark = pytest.mark.one_path

RANDOM = np.random.default_rng(0)
IMAGES = [*pictures.samples(10), *(pictures.encode(pictures.unknown(RANDOM)) for _ in range(5))]
INFER, MOST_BYTES = "/inference.GRPCInferenceService/ModelInfer", 200_000
DIRECT = [("grpc.enable_http_proxy", 0)]


def keyed(key=ADMIN_KEY):
    return {"authorization": f"Bearer {key}"}


def inputs(*files, library=triton):
    tensor = library.InferInput("image", [len(files)], "BYTES")
    return [tensor.set_data_from_numpy(np.array(files, object))]


def infer_over_http(over_http, files, headers, **options):
    """It gets a copy of the headers, since it adds its own to them."""
    tensors = inputs(*files, library=triton_http)
    return over_http.infer(inputs=tensors, headers=dict(headers), **options)


def request(*files, model_name="default", tensor=None, **fields):
    """A request with its files in `contents`, where tritonclient never puts them."""
    usual = {"name": "image", "datatype": "BYTES", "shape": [len(files)]}
    own = usual | {"contents": {"bytes_contents": files}} | (tensor or {})
    return ModelInferRequest(model_name=model_name, inputs=[own], **fields)


@contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() == code, caught.value.details()
    assert words in caught.value.details()


@pytest.fixture(scope="module")
def client(model_folder, tmp_path_factory, front_ends):
    options = {"admin_key": ADMIN_KEY, "max_request_bytes": MOST_BYTES, "root_path": "/vision"}
    with serving(model_folder, tmp_path_factory.mktemp("grpc"), grpc_port=0, **options) as own:
        yield own


@pytest.fixture(scope="module")
def standard(client):
    with triton.InferenceServerClient(client.server.grpc_address, channel_args=DIRECT) as own:
        yield own


@pytest.fixture(scope="module")
def over_http(client):
    address = client.base_url.netloc.decode()
    with triton_http.InferenceServerClient(address, network_timeout=120) as own:
        yield own


@pytest.fixture(scope="module")
def channel(client):
    with grpc.insecure_channel(client.server.grpc_address, DIRECT) as own:
        yield own


@pytest.fixture(scope="module")
def infer(channel):
    def begin(message, headers=None, **options):
        data = message if isinstance(message, bytes) else message.SerializeToString()
        metadata = tuple((keyed() if headers is None else headers).items())
        return channel.unary_unary(INFER).future(data, metadata=metadata, **options)

    return begin


@pytest.fixture
def withheld(channel):
    """Begins a call whose message never comes."""
    ending = queue.SimpleQueue()
    yield lambda headers, on=channel: on.stream_unary(INFER).future(
        iter(ending.get, None), timeout=120, metadata=tuple(headers.items())
    )
    for _ in range(5):
        ending.put(None)


def test_its_answers_are_those_of_http(client, standard, over_http, channel):
    client.policy("shop", alpha=0.75, coverage=0.6)
    key, files = keyed(client.issue("shop", "predict")["key"]), [*IMAGES, b"x"]
    options = {"request_id": "order-17", "headers": key, "parameters": {"alpha": 0.5, "x": "y"}}
    expected = infer_over_http(over_http, files, model_name="shop", model_version="1", **options)
    reply = expected.get_response()
    assert set(expected.as_numpy("decision")) == {b"accept", b"reject", b"error"}
    message = request(
        *files, model_name="shop", id="order-17", parameters={"alpha": {"double_param": 0.5}}
    )
    typed = GRPCInferenceServiceStub(channel).ModelInfer(message, metadata=tuple(key.items()))
    for got in (standard.infer("shop", inputs(*files), "1", **options), triton.InferResult(typed)):
        response = got.get_response()
        assert (response.model_name, response.model_version) == ("shop", "1")
        assert response.id == "order-17"
        values = {name: own.ListFields()[0][1] for name, own in response.parameters.items()}
        assert values == reply["parameters"]
        assert [own.name for own in response.outputs] == [own["name"] for own in reply["outputs"]]
        for name in ("label", "decision", "reason", "error"):
            assert got.as_numpy(name).tolist() == expected.as_numpy(name).tolist()
        for name in ("score", "confidence"):
            assert got.as_numpy(name) == pytest.approx(expected.as_numpy(name), abs=0.05)
    items = [{"id": own.decode(), "label": None} for own in got.as_numpy("id")[:-1]]
    recorded = client.post("/v1/feedback", json={"items": items}, headers={"X-Tenant": "shop"})
    assert recorded.json()["recorded"] == len(IMAGES)


def test_it_gives_the_outputs_that_are_asked_for(standard):
    outputs = [triton.InferRequestedOutput(name) for name in ("trust", "audit")]
    got = standard.infer("default", inputs(IMAGES[0]), outputs=outputs, priority=2, headers=keyed())
    assert [own.name for own in got.get_response().outputs] == ["trust", "audit"]
    assert got.as_numpy("trust")[0] != 0
    assert got.as_numpy("audit").dtype == bool
    ranked = [triton.InferRequestedOutput("label", class_count=3)]
    with pytest.raises(triton.InferenceServerException, match="classification"):
        standard.infer("default", inputs(IMAGES[0]), outputs=ranked, headers=keyed())


def test_it_finds_health_and_metadata(standard, over_http):
    assert standard.is_server_live()
    assert standard.is_server_ready()
    assert standard.is_model_ready("default", "1", keyed())
    assert not standard.is_model_ready("default", "2", keyed())
    assert not standard.is_model_ready("nobody", headers=keyed())
    described = standard.get_server_metadata(keyed(), as_json=True)
    assert described == over_http.get_server_metadata(keyed())
    expected = over_http.get_model_metadata("default", headers=keyed())
    for tensor in (*expected["inputs"], *expected["outputs"]):
        tensor["shape"] = list(map(str, tensor["shape"]))  # As protobuf writes int64 in JSON.
    assert standard.get_model_metadata("default", headers=keyed(), as_json=True) == expected
    for ask in (standard.get_server_metadata, lambda: standard.is_model_ready("default")):
        with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
            ask()


def test_refusals_have_the_messages_of_http(client, standard, over_http):
    client.policy("other")
    foreign, reviewing = (keyed(client.issue("other", own)["key"]) for own in ("predict", "review"))
    usual = {"model_name": "default", "headers": keyed()}
    for code, files, change in (
        (StatusCode.UNAUTHENTICATED, IMAGES[:1], {"headers": keyed("wrong")}),
        (StatusCode.PERMISSION_DENIED, IMAGES[:1], {"headers": foreign}),
        (StatusCode.PERMISSION_DENIED, IMAGES[:1], {"headers": reviewing}),
        (StatusCode.NOT_FOUND, IMAGES[:1], {"model_name": "nobody"}),
        (StatusCode.NOT_FOUND, IMAGES[:1], {"model_version": "2"}),
        (StatusCode.INVALID_ARGUMENT, [b"x"], {}),
        (StatusCode.INVALID_ARGUMENT, IMAGES[:1], {"parameters": {"alpha": 2}}),
        (StatusCode.RESOURCE_EXHAUSTED, [b"x"] * 65, {}),
        (StatusCode.RESOURCE_EXHAUSTED, [b"x" * MOST_BYTES], {}),
        (StatusCode.DEADLINE_EXCEEDED, IMAGES[:1], {"timeout": 1}),
    ):
        with pytest.raises(triton.InferenceServerException) as expected:
            infer_over_http(over_http, files, **usual | change)
        with pytest.raises(triton.InferenceServerException) as got:
            standard.infer(inputs=inputs(*files), **usual | change)
        assert (got.value.status(), got.value.message()) == (str(code), expected.value.message())


def test_a_malformed_message_is_refused_with_the_cause(infer, channel):
    image = IMAGES[0]
    for message, words in (
        (b"\xff", "protobuf"),
        (request(image, model_name=""), "names no model"),
        (request(image, model_name="default/versions/1"), "name"),
        (request(image, raw_input_contents=[image]), "either"),
        (request(), "either"),
        (request(image, tensor={"shape": [2]}), "has 1 images"),
        (request(tensor={"datatype": "FP32", "contents": {"fp32_contents": [0] * 9000}}), "BYTES"),
        (request(tensor={"shape": [1]}, raw_input_contents=[image]), "after its length"),
    ):
        with refused(StatusCode.INVALID_ARGUMENT, words):
            infer(message).result()
    for message in (
        ModelInferRequest(inputs=[{}] * 5000),
        request(*[b""] * 5000),
        request(image, tensor={"shape": [1] * 5000}),
    ):
        with refused(StatusCode.RESOURCE_EXHAUSTED, "more values"):
            infer(message).result()
    with refused(StatusCode.RESOURCE_EXHAUSTED, "larger than max"):
        infer(request(bytes(2 << 20))).result()
    with refused(StatusCode.UNIMPLEMENTED, "gzip"):
        infer(request(bytes(9000)), compression=grpc.Compression.Gzip).result()
    with refused(StatusCode.INVALID_ARGUMENT, "no message"):
        channel.stream_unary(INFER)(iter(()), metadata=tuple(keyed().items()))


@settings(max_examples=150)
@given(altered_bytes(request(b"x", parameters={"alpha": {"double_param": 1}}).SerializeToString()))
def test_no_altered_message_is_a_defect(infer, data):
    assert infer(data).code() in (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND)


def test_the_rate_limit_is_shared_and_refusals_need_no_message(client, infer, withheld):
    client.policy("slow")
    client.put("/v1/tenants/slow/limits", json={"images_per_second": 0.01}).raise_for_status()
    key, before = keyed(client.issue("slow")["key"]), client.series()
    call = infer(request(IMAGES[0], model_name="slow"), key | {"x-request-id": "mine"})
    assert call.code() == StatusCode.OK
    assert dict(call.trailing_metadata()) == {"x-request-id": "mine"}
    assert client.post("/v2/models/slow/infer").status_code == 429
    with refused(StatusCode.RESOURCE_EXHAUSTED, "--rate-limit") as caught:
        withheld(key).result()
    assert 0 < int(dict(caught.value.trailing_metadata())["retry-after"]) <= 100
    with refused(StatusCode.UNAUTHENTICATED):
        withheld({}).result()
    after, timed = client.series(), "trustlora_request_duration_seconds_count"
    for series, count in (
        (("trustlora_refusals_total", "429"), 2),
        ((timed, "/v2/models/{name}/infer", "2xx"), 1),
        ((timed, "/v2/models/{name}/infer", "4xx"), 2),
    ):
        assert after[series] - before.get(series, 0) == count


def test_a_call_that_is_cancelled_or_late_never_reaches_the_device(client, infer, withheld, caplog):
    caplog.set_level(logging.INFO, "trustlora.api")
    with held(client) as gate:
        unsent, first = withheld(keyed()), infer(request(IMAGES[0]))
        gate.reached.wait(120)
        second = infer(request(*IMAGES[:2]))
        eventually(lambda: admitted(client) == 3)
        assert second.cancel()
        assert unsent.cancel()
        assert infer(request(*IMAGES[:4]), timeout=0.5).code() == StatusCode.DEADLINE_EXCEEDED
        eventually(lambda: admitted(client) == 1)
        gate.opened.set()
        assert first.code() == infer(request(IMAGES[0])).code() == StatusCode.OK
        assert gate.images == 2
    assert not caplog.messages, "A caller who leaves is no failure of the service."


def test_a_defect_is_not_shown(client, infer):
    def fail(_):
        raise ValueError("A secret.")

    with before_each_batch(client, fail), refused(StatusCode.INTERNAL, "Its log has the cause"):
        infer(request(IMAGES[0])).result()


def test_with_tls_a_front_end_and_no_key_it_serves_local_callers_and_drains(
    model_folder, tmp_path, withheld
):
    files = write_certificate(tmp_path)
    options = {"ssl_certfile": files.both, "front_ends": 1, "body_timeout": 2}
    trusting = grpc.ssl_channel_credentials(files.authority.read_bytes())
    with (
        serving(model_folder, tmp_path, grpc_port=0, **options) as client,
        grpc.secure_channel(client.server.grpc_address, trusting, DIRECT) as channel,
        held(client) as gate,
    ):
        stub = GRPCInferenceServiceStub(channel)
        with refused(StatusCode.PERMISSION_DENIED, "through a proxy"):
            stub.ModelInfer(request(IMAGES[0]), metadata=[("x-forwarded-for", "127.0.0.1")])
        with refused(StatusCode.DEADLINE_EXCEEDED, "--body-timeout"):
            withheld({}, channel).result()
        under_way = stub.ModelInfer.future(request(IMAGES[0]))
        gate.reached.wait(120)
        client.server.stop()
        eventually(lambda: stub.ServerLive.future(ServerLiveRequest()).exception())
        gate.opened.set()
        assert under_way.result().model_name == "default"


def test_the_command_names_its_port_and_serves_on_after_sigterm(model_folder, tmp_path):
    options = ("--model", model_folder, "--grpc-port", 0, "--backend", "torch")
    with serving_process(tmp_path, *options, "--drain-seconds", 3600) as (process, _, banner):
        address = re.search(r"gRPC +(\S+)", banner)[1]
        with triton.InferenceServerClient(address, channel_args=DIRECT) as standard:
            assert standard.is_server_ready()
            process.send_signal(signal.SIGTERM)
            eventually(lambda: not standard.is_server_ready())
            assert standard.is_server_live()
            assert len(standard.infer("default", inputs(IMAGES[0])).as_numpy("label")) == 1
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0


def test_a_taken_port_or_a_missing_extra_is_named_before_the_model_loads(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = ("serve", "--port", 0, "--grpc-port", port, "--model", tmp_path)
        assert re.search(f"listen on 127.0.0.1:{port} .* --grpc-port", run_cli(*command).err)
    monkeypatch.setitem(sys.modules, "grpc", None)
    assert "trustlora[grpc]" in run_cli(*command).err
