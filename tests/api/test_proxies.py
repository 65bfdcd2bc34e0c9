"""The service behind real nginx, with TLS and under a prefix."""

import re
import socket

import pytest
from playwright.sync_api import expect

from tests.support.certificates import write_certificate
from tests.support.nginx import SHIPPED, nginx
from tests.support.pictures import samples
from tests.support.postgres import free_port
from tests.support.review import Shop
from tests.support.running import ADMIN_KEY, Client, assert_refused, bearer, serving
from trustlora import client as python
from trustlora.api.http_protocol import uvicorn_config
from trustlora.settings import Settings

(IMAGE,) = samples(1)
# As Caddy, Traefik and most ingresses forward a request: with its own path and its own Host.
UNCHANGED = SHIPPED.replace(":8000/;", ":8000; proxy_set_header Host $host;")


@pytest.fixture
def files(tmp_path):
    return write_certificate(tmp_path)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def proxy(program, tmp_path, files, port):
    def start(client, location=SHIPPED):
        place = {"port": port, "pem": files.both, "upstream": client.base_url}
        return nginx(program, tmp_path, location=location, **place)

    return start


@pytest.fixture
def outside(port):
    with Client(base_url=f"https://127.0.0.1:{port}/vision", timeout=120, trust_env=False) as own:
        yield own


def test_with_no_key_a_proxied_caller_is_never_the_admin(client, proxy, outside):
    with proxy(client):
        assert_refused(outside.put("v1/tenants/a"), 403, "X-Forwarded-For", "--auth-proxy")
        assert_refused(outside.get("v1/whoami", headers=bearer("a guess")), 403, "ADMIN_KEY")
        assert outside.get("healthz").is_success
        issued = bearer(client.issue("default", "predict")["key"])
        assert outside.post("v1/predict", content=IMAGE, headers=issued).is_success
    for name in ("Forwarded", "X-Real-IP", "X-Forwarded-Proto", "X-Forwarded-Host", "Via"):
        assert_refused(client.get("/v1/whoami", headers={name: "127.0.0.1"}), 403, "proxy")
    assert_refused(client.get("/v1/tenants/a"), 404)


def test_a_proxy_that_checks_callers_may_let_them_in(model_folder, tmp_path, proxy, outside):
    (tmp_path / "users").write_text("ada:{PLAIN}s3cret\n")
    checking = "auth_basic trustlora; auth_basic_user_file users;"
    settings = {"auth_proxy": "https://ML.example:443/vision/", "root_path": "/vision"}
    with serving(model_folder, tmp_path, **settings) as client:
        for location in (SHIPPED, UNCHANGED):
            with proxy(client, checking + location):
                assert outside.put("v1/tenants/a").status_code == 401

                def put(host, origin):
                    headers = {"Host": host, "Origin": origin}
                    return outside.put("v1/tenants/a", auth=("ada", "s3cret"), headers=headers)

                assert put("ml.example", "https://ml.example").is_success
                assert_refused(put("ml.example", "https://shop.example"), 403, "Origin")
        assert_refused(client.get("/v1/whoami", headers={"Host": "shop.example"}), 403, "Host")


def test_under_a_prefix_every_link_and_redirect_keeps_it_and_the_scheme(
    model_folder, tmp_path, files, proxy, outside
):
    public = str(outside.base_url)
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY, root_path="vision/") as client:
        for location in (SHIPPED, UNCHANGED):
            with proxy(client, location):
                for path, end in (
                    ("", "dashboard"),
                    ("dashboard/", "dashboard"),
                    ("v1/tenants/?limit=1", "v1/tenants?limit=1"),
                ):
                    reply = outside.get(path, headers=bearer(ADMIN_KEY), follow_redirects=True)
                    assert (reply.status_code, str(reply.url)) == (200, public + end)
                links = re.findall(r"(?:href=|src=|url: )[\"']([^\"']+)", outside.get("docs").text)
                assert len(links) == 4
                for link in links:
                    assert outside.head(outside.base_url.join(link)).is_success, link
                assert outside.get("openapi.json").json()["servers"] == [{"url": "/vision"}]
                assert_refused(outside.get("v1/tenants"), 401)
                assert isinstance(outside.get("v2/models/default").json()["error"], str)
                with python.Client(public, key=ADMIN_KEY, verify=files.authority) as own:
                    # Over the megabyte that nginx allows by default.
                    assert own.predict(IMAGE + bytes(2 << 20)).results[0].label
        assert client.get("/vision", follow_redirects=True).url.path == "/vision/dashboard"
        assert (
            client.series()["trustlora_request_duration_seconds_count", "/v1/predict", "2xx"] == 2
        )


@pytest.mark.one_path
def test_the_dashboard_and_its_pictures_load_under_a_prefix(
    model_folder, tmp_path, proxy, outside, browser
):
    public, failed = str(outside.base_url), []
    with (
        serving(model_folder, tmp_path, auth_proxy=public, root_path="/vision") as client,
        proxy(client),
        browser.new_page(ignore_https_errors=True) as page,
    ):
        Shop(client, audit_rate=1).send(2)
        page.on("response", lambda reply: reply.status >= 400 and failed.append(reply.url))
        page.goto(f"{public}#/review/default", timeout=60_000)
        expect(page.locator("#review-image")).to_be_visible()
        assert page.locator("#review-image").evaluate("i => i.decode().then(() => i.naturalWidth)")
        assert page.url == f"{public}dashboard#/review/default"
    assert not failed


def test_head_is_answered_as_get_with_no_body(client):
    predicting = bearer(client.issue("default", "predict")["key"])
    for path, headers, status in (
        *((path, {}, 200) for path in ("/healthz", "/readyz", "/v2/health/live", "/dashboard")),
        ("/v1/model", predicting, 200),
        ("/v1/tenants", predicting, 403),
        ("/v1/predict", {}, 405),
    ):
        head, get = client.head(path, headers=headers), client.get(path, headers=headers)
        assert (head.status_code, get.status_code) == (status, status)
        assert head.headers["Content-Length"] == get.headers["Content-Length"]
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120) as raw:
        raw.sendall(b"HEAD /healthz HTTP/1.0\r\n\r\n")
        assert raw.makefile("rb").read().endswith(b"\r\n\r\n")


def test_an_idle_connection_stays_open_for_as_long_as_the_setting_says(model_folder, tmp_path):

    assert uvicorn_config(None, Settings()).timeout_keep_alive > 60
    with (
        serving(model_folder, tmp_path, keep_alive_timeout=1) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as raw,
    ):
        raw.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        # Reading to the end needs the service to close, which by default it would not do in time.
        assert raw.makefile("rb").read().startswith(b"HTTP/1.1 200")
