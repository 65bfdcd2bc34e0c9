import asyncio
import socket
import threading

import httpx
import pytest
import uvicorn
from cryptography.hazmat.primitives import serialization
from starlette.responses import Response

from tests.support.certificates import trusting, write_certificate
from tests.support.pictures import samples
from tests.support.running import eventually, run_cli, serving
from trustlora.api.http_protocol import uvicorn_config
from trustlora.client import AsyncClient, Client
from trustlora.settings import Settings

(IMAGE,) = samples(1)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return write_certificate(tmp_path)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_clients_and_commands_reach_it_once_they_trust_its_issuer(
    model_folder, tmp_path, files, monkeypatch
):
    with serving(model_folder, tmp_path, ssl_certfile=files.cert, ssl_keyfile=files.key) as client:
        url, label = str(client.base_url), client.predict(IMAGE)["results"][0]["label"]
        assert url.startswith("https://")
        assert client.put("/v1/tenants/a", headers={"Origin": url}).is_success

        async def predict():
            async with AsyncClient(url, verify=trusting()) as own:
                return await own.predict(IMAGE)

        assert asyncio.run(predict()).results[0].label == label
        with Client(url, verify=files.authority) as own:
            assert own.predict(IMAGE).results[0].label == label
        with Client(url) as own, pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY"):
            own.policy()

        def promote(url):
            return run_cli("promote", "default", 1, "--url", url)

        assert "SSL_CERT_FILE" in promote(url).err
        monkeypatch.setenv("SSL_CERT_FILE", "nowhere.pem")
        assert "nowhere.pem" in promote(url).err
        monkeypatch.setenv("SSL_CERT_FILE", str(files.authority))
        assert "was live already" in promote(url).out
        assert "https://" in promote(url.removeprefix("https://")).err


@pytest.mark.one_path
def test_a_stop_does_not_cut_short_a_reply_that_is_still_being_sent(files):
    body, settings = bytes(16 << 20), Settings(ssl_certfile=files.both)
    server = uvicorn.Server(uvicorn_config(Response(body), settings, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        plain = socket.create_connection(listener.getsockname(), timeout=120)
        with trusting().wrap_socket(plain, server_hostname="127.0.0.1") as caller:
            caller.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            eventually(lambda: server.server_state.total_requests)
            (connection,) = server.server_state.connections
            server.should_exit = True
            eventually(connection.transport.is_closing)
            with caller.makefile("rb") as reply:
                assert len(reply.read().partition(b"\r\n\r\n")[2]) == len(body)
            thread.join()


@pytest.mark.one_path
def test_files_that_cannot_be_used_are_named_before_the_model_loads(files, tmp_path):
    (folder := tmp_path / "other").mkdir()
    key = serialization.load_pem_private_key(files.key.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = folder / "locked.pem"
    locked.write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"word")))
    for options, words in (
        (["--ssl-keyfile", files.key], "needs --ssl-certfile"),
        (["--ssl-certfile", "gone.pem"], "gone.pem cannot be used (No such file"),
        (["--ssl-certfile", files.cert], "its own key"),
        (["--ssl-certfile", files.key, "--ssl-keyfile", files.cert], "in PEM"),
        (
            ["--ssl-certfile", files.cert, "--ssl-keyfile", write_certificate(folder).key],
            "MISMATCH",
        ),
        (["--ssl-certfile", files.cert, "--ssl-keyfile", locked], "has a password"),
        (["--ssl-certfile", files.both], "not a model folder"),
    ):
        finished = run_cli("serve", "--port", 0, "--state-dir", tmp_path, "--model", "x", *options)
        assert (finished.code, words in finished.err) == (1, True), finished.err
