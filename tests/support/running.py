"""Ways to run the product."""

import contextlib
import io
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.certificates import trusting
from tests.support.forking import ForkedCommand, start_parent
from tests.support.shortcuts import timing_each_model_once
from tests.support.versions import zipped
from trustlora.api.server import HttpServer, bind, reserve_grpc_port
from trustlora.app import open_service
from trustlora.cli.main import main
from trustlora.settings import Settings

ADMIN_KEY = "the-admin-key"


@dataclass
class Finished:
    code: int
    out: str
    err: str


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["trustlora", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return Finished(code, out.getvalue(), err.getvalue())


def run_cli_process(*arguments):
    with tempfile.TemporaryFile("w+") as err, ForkedCommand(*arguments, stderr=err) as process:
        out, code = process.stdout.read(), process.wait()
        err.seek(0)
        return Finished(code, out, err.read())


def fit_arguments(dataset, backbone, out, *more):
    return [
        *("fit", dataset / "data", "--out", out, "--backbone", backbone, "--image-size", 28),
        *("--outliers", dataset / "outliers", "--unknown", dataset / "unknown", *more),
    ]


def eventually(condition):
    """For work in the background. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


@contextlib.contextmanager
def waiting_for_decoders(open_owner):
    """Enters what `open_owner` makes, and on leaving waits for the decoder threads that it started.

    A closed pool still decodes what waits, and the next test's patches would see that work.
    """
    before = set(threading.enumerate())
    with open_owner() as owner:
        started = set(threading.enumerate()) - before
        yield owner
    decoders = [thread for thread in started if thread.name == "trustlora-decoder"]
    assert decoders, "Their name has changed."
    for thread in decoders:
        thread.join(120)
        assert not thread.is_alive()


def bearer(key):
    return {"Authorization": f"Bearer {key}".encode()}


def without_impact(reply):
    return {name: value for name, value in reply.items() if name not in ("impact", "dry_run")}


class Client(httpx.Client):
    service = server = None

    def __init__(self, **options):
        super().__init__(verify=trusting(), **options)

    def predict(self, *images, tenant="default", **query):
        files = [("file", ("image", image)) for image in images]
        response = self.post("/v1/predict", files=files, params=query, headers={"X-Tenant": tenant})
        assert response.status_code == 200, response.text
        return response.json()

    def scores(self, *images, **options):
        return [result["score"] for result in self.predict(*images, **options)["results"]]

    def policy(self, tenant="default", **fields):
        """The tenant after a PUT, as a GET would give it."""
        response = self.put(f"/v1/tenants/{tenant}", json=fields)
        assert response.is_success, response.text
        return without_impact(response.json())

    def settled(self, tenant="default"):
        eventually(lambda: not self.get(f"/v1/tenants/{tenant}").json()["calibrating"])
        return self.get(f"/v1/tenants/{tenant}").json()

    def upload(self, name, files):
        response = self.put(f"/v1/adapters/{name}", files=files)
        assert response.is_success, response.text
        return without_impact(response.json())

    def push(self, folder, name="default"):
        response = self.put(f"/v1/models/{name}", content=zipped(folder))
        assert response.status_code == 201, response.text
        return without_impact(response.json())

    def promote(self, version, name="default", **fields):
        response = self.post(f"/v1/models/{name}/promote", json={"version": version} | fields)
        assert response.status_code == 200, response.text
        return response.json()

    def issue(self, tenant, scope="tenant"):
        response = self.post(f"/v1/tenants/{tenant}/keys", json={"scope": scope})
        assert response.status_code == 201, response.text
        return response.json()

    def series(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }


def assert_refused(response, status, *words):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    if not response.url.path.startswith("/v2"):
        assert set(error) == {"code", "message"}
        error = error["message"]
    assert isinstance(error, str)
    for word in words:
        assert word in error


def begun_request(client, start, length, route="POST /v1/predict", key=None):
    """A socket whose request the service has refused, or has read up to the end of `start`."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120)
    head = f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
    head += f"Authorization: Bearer {key}\r\n" if key else ""
    connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode() + start)
    going_on = b"HTTP/1.1 100 Continue\r\n\r\n"
    if connection.recv(len(going_on), socket.MSG_PEEK) == going_on:
        connection.recv(len(going_on))
    return connection


@contextlib.contextmanager
def serving(model, state_dir, **settings):
    """A client of real uvicorn in this process. `client.service` is what it serves.

    At the end it checks that each prediction came by the path that the settings name.
    """
    settings = Settings(model=model, state_dir=state_dir, **settings)
    if settings.front_ends:
        start_parent()
    answered, ordinary = [], []

    def note(response):
        if response.url.path == "/v1/predict" and response.is_success:
            answered.append(response.url)
            if not response.url.query and b'"trust":null' in response.read():
                ordinary.append(response.url)

    with bind("127.0.0.1", 0) as listener, contextlib.ExitStack() as opened:
        with timing_each_model_once():
            service = opened.enter_context(waiting_for_decoders(lambda: open_service(settings)))
        server = HttpServer(service, listener, opened.enter_context(reserve_grpc_port(settings)))
        options = {"timeout": 120, "trust_env": False, "event_hooks": {"response": [note]}}
        with Client(base_url=server.address, **options) as client:
            client.service, client.server = service, server
            if settings.admin_key:
                client.headers.update(bearer(settings.admin_key.get_secret_value()))
            thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
            thread.start()
            try:
                client.get("/readyz").raise_for_status()
                yield client
            finally:
                server.stop()
                thread.join()
        parsed = through_front_ends(service, "parsed")
        assert parsed >= len(answered) if settings.front_ends else parsed == 0
        # Only a request that had to wait for its version to load is left to the service.
        loads = service.metrics.registry.get_sample_value(
            "trustlora_version_loads_total", {"outcome": "loaded"}
        )
        scored = service.metrics.registry.get_sample_value("trustlora_front_end_images_total")
        assert scored >= len(ordinary) - loads if settings.front_ends else scored == 0


def through_front_ends(service, body):
    """How many requests' bodies a front end has `parsed`, or only `relayed`."""
    name = "trustlora_front_end_requests_total"
    return service.metrics.registry.get_sample_value(name, {"body": body}) or 0


@contextlib.contextmanager
def serving_process(state_dir, *arguments, new_interpreter=False):
    """(process, client, banner) of `trustlora serve` in a process of its own."""
    arguments = ["serve", "--port", "0", "--state-dir", state_dir, *arguments]
    if new_interpreter:
        command = [sys.executable, "-m", "trustlora", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    else:
        process = ForkedCommand(*arguments)
    with process:
        try:
            banner = ""
            while "curl" not in banner:
                line = process.stdout.readline()
                assert line, "The service stopped before it was ready."
                banner += line
            url = re.search(r"http://127\.0\.0\.1:\d+", banner)[0]
            with Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client, banner
        finally:
            process.kill()
