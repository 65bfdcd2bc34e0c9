"""Requests that offer HTTP/2, as Java's HttpClient sends them."""

import http.client
import json
import socket

import pytest

from tests.support.pictures import samples
from tests.support.running import serving

OFFER = (
    "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAA\r\n"
)
IMAGE = samples(1)[0]


@pytest.fixture(scope="module")
def served(model_folder, tmp_path_factory, front_ends):
    with serving(model_folder, tmp_path_factory.mktemp("state")) as client:
        yield client


def connect(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120)


def offering(route, body, framing="length", more=""):
    """The head and the body of a request."""
    if framing == "chunked":
        more, body = (
            f"{more}Transfer-Encoding: chunked",
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
        )
    else:
        more += f"Content-Length: {len(body)}"
    return f"{route} HTTP/1.1\r\nHost: localhost\r\n{OFFER}{more}\r\n\r\n".encode(), body


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("body_comes_later", [False, True])
def test_the_body_is_kept_on_each_request_of_a_connection(served, framing, body_comes_later):
    with connect(served) as connection:

        def exchange(route, content):
            expect = "Expect: 100-continue\r\n" * body_comes_later
            head, body = offering(route, content, framing, expect)
            if body_comes_later:
                connection.sendall(head)
                assert connection.recv(25, socket.MSG_WAITALL) == b"HTTP/1.1 100 Continue\r\n\r\n"
                head = b""
            connection.sendall(head + body)
            return reply_on(connection)[1]

        assert exchange("PUT /v1/tenants/java", b'{"max_risk": 0.2}')["max_risk"] == 0.2
        assert exchange("POST /v1/tenants/java/keys", b'{"scope": "predict"}')["scope"] == "predict"
        for _ in range(2):
            assert exchange("POST /v1/predict", IMAGE)["results"][0]["label"] == "blue"
    assert served.get("/v1/tenants/java").json()["max_risk"] == 0.2


def test_offers_that_share_a_packet_are_all_answered(served):
    first = offering("PUT /v1/tenants/first", b'{"alpha": 0}')
    last = offering("PUT /v1/tenants/last", b'{"alpha": 1}', more="Connection: close\r\n")
    with connect(served) as connection:
        connection.sendall(b"".join([*first, *last]))
        assert connection.makefile("rb").read().count(b"HTTP/1.1 201") == 2
    assert [served.get(f"/v1/tenants/{n}").json()["alpha"] for n in ("first", "last")] == [0, 1]


def test_a_tunnel_is_refused(served):
    with connect(served) as connection:
        connection.sendall(b"CONNECT /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.one_path
@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_a_body_that_a_server_drops_is_not_taken_for_an_empty_one(
    model_folder, tmp_path, monkeypatch, framing
):
    # uvicorn's own protocol is what Ray's proxy runs.
    monkeypatch.setattr("trustlora.api.http_protocol.NoUpgradeProtocol", "httptools")
    with serving(model_folder, tmp_path) as client:
        for route in ("PUT /v1/tenants/java", "POST /v1/tenants/default/keys"):
            with connect(client) as connection:
                connection.sendall(b"".join(offering(route, b'{"max_risk": 0.2}', framing)))
                status, reply = reply_on(connection)
            assert (status, reply["error"]["code"]) == (400, "missing_body")
        assert client.get("/v1/tenants/java").status_code == 404
        assert client.get("/v1/tenants/default/keys").json() == {"keys": []}
        assert client.post("/v1/tenants/default/keys", content=iter([])).status_code == 201
