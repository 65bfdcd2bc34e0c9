import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from tests.support.certificates import trusting
from tests.support.devices import admitted, held
from tests.support.pictures import samples
from tests.support.running import ADMIN_KEY, eventually, serving
from trustlora.client import Answer, AsyncClient, Client, Failure, ServiceError, messages

IMAGES = samples(2)


class Awaited:
    """Lets one test drive either client."""

    def __init__(self, *arguments, **options):
        self._runner, self._client = asyncio.Runner(), AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def connect(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return lambda client, **options: request.param(str(client.base_url), **options)


def test_it_predicts_labels_and_sets_a_policy_with_a_tenants_key(connect, model_folder, tmp_path):
    (tmp_path / "photo.png").write_bytes(IMAGES[1])
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as admin:
        admin.policy("shop")
        with connect(admin, key=admin.issue("shop")["key"] + "\n") as own:
            assert own.update_policy(alpha=0.75).revision == 2
            assert (own.policy().name, own.policy().alpha) == ("shop", 0.75)
            prediction = own.predict(IMAGES[0], tmp_path / "photo.png", b"x", top_k=2)
            first, second, third = prediction.results
            assert [type(result) for result in prediction.results] == [Answer, Answer, Failure]
            expected = admin.predict(*IMAGES, tenant="shop")["results"]
            for answer, fields in zip((first, second), expected, strict=True):
                assert (answer.label, answer.accepted) == (fields["label"], not fields["reason"])
            assert (len(first.top), third.error.code) == (2, "invalid_image")
            assert own.predict(IMAGES[0], alpha=0).alpha == 0
            given = own.feedback({first.id: first.label, second.id: None, "forged": None})
            assert (given.recorded, given.refused, given.results[0].correct) == (2, 1, True)
            with pytest.raises(ServiceError, match=r"422 invalid_policy: .*alpha") as refusal:
                own.update_policy(alpha=2)
            assert refusal.value.request_id


def test_it_retries_a_429_as_often_as_it_is_told(connect, model_folder, tmp_path):
    with (
        serving(model_folder, tmp_path, queue_size=1, max_request_images=1) as admin,
        ThreadPoolExecutor() as pool,
        held(admin) as gate,
    ):
        pool.submit(admin.predict, IMAGES[0])
        eventually(lambda: admitted(admin))
        with connect(admin, retries=0) as own, pytest.raises(ServiceError, match="429 overloaded"):
            own.predict(IMAGES[0])

        def open_after_a_second_refusal():
            eventually(lambda: admin.series()["trustlora_refusals_total", "429"] >= 2)
            gate.opened.set()

        threading.Thread(target=open_after_a_second_refusal).start()
        with connect(admin) as own:
            assert isinstance(own.predict(IMAGES[0]).results[0], Answer)


@pytest.fixture
def flaky(client):
    """A relay that serves every request, and closes the connection on the next `losses` replies."""
    state = SimpleNamespace(losses=0, served=0)

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = client.request(
                self.command, self.path, content=body, headers=self.headers.items()
            )
            state.served += 1
            if state.losses:
                state.losses -= 1
                return
            self.send_response_only(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_PATCH = relay

    with HTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.base_url = f"http://127.0.0.1:{server.server_port}"
        yield state
        server.shutdown()


def test_after_a_lost_reply_it_repeats_only_what_is_safe(connect, flaky):
    with connect(flaky, tenant="default", retries=2, verify=trusting()) as own:
        answer = own.predict(IMAGES[0]).results[0]
        for call in (
            own.policy,
            lambda: own.predict(IMAGES[0]),
            lambda: own.feedback({answer.id: None}),
            lambda: own.update_policy(alpha=1, dry_run=True),
        ):
            flaky.losses, flaky.served = 2, 0
            assert call()
            assert flaky.served == 3
        for call, sent in (
            (own.policy, 3),
            (lambda: own.update_policy(alpha=1), 1),
            (lambda: own.rollback("default"), 1),
        ):
            flaky.losses, flaky.served = 9, 0
            with pytest.raises(httpx.RemoteProtocolError):
                call()
            assert flaky.served == sent
        flaky.losses = 0
        assert own.policy().revision == 2


def test_it_repeats_even_a_write_that_could_not_connect(connect, monkeypatch):
    pause, pauses = messages.pause_after_failure, []
    monkeypatch.setattr(messages, "pause_after_failure", lambda *a: pauses.append(a) or pause(*a))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = SimpleNamespace(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}")
        with (
            connect(closed, retries=2, verify=trusting()) as own,
            pytest.raises(httpx.ConnectError),
        ):
            own.rollback("default")
    assert len(pauses) == 3


@pytest.mark.parametrize(
    ("module", "too_large"),
    [
        ("trustlora.client", {"scipy"}),
        ("trustlora.api.front_ends.app", {"scipy.stats", "scipy.optimize", "fastapi"}),
    ],
)
def test_it_and_the_front_ends_import_without_torch(module, too_large):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded
    assert not {"torch", "sqlalchemy", *too_large} & set(loaded)
