import socket

import pytest

from tests.support.running import run_cli


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--host", "0.0.0.0"], "TRUSTLORA_ADMIN_KEY"),
        (["--root-path", "/vision"], "--auth-proxy"),
        (["--root-path", "https://shop.example/vision"], "such as /vision"),
        (["--root-path", "/v1"], "own paths"),
        (["--auth-proxy", "yes"], "--auth-proxy: Input should be a valid URL"),
        (["--database-url", "postgresql://127.0.0.1,127.0.0.1/db?port=x"], "one:5432,two:5432"),
        (["--port", "70000"], "--port"),
        (["--front-ends", "many"], "--front-ends: It must be auto, or a number from 0 to 64"),
        (["--queue-size", "8"], "cannot hold one request"),
        (["--model", "nowhere"], "not a model folder"),
        (["--database-url", "nonsense"], "SQLite"),
    ],
)
def test_a_bad_setting_stops_it_with_the_cause(options, word, tmp_path):
    finished = run_cli("serve", "--port", 0, "--state-dir", tmp_path, *options)
    assert finished.code == 1
    assert word in finished.err.splitlines()[-1]


def test_a_taken_port_from_the_environment_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("TRUSTLORA_PORT", str(port))
        assert f"Cannot listen on 127.0.0.1:{port}" in run_cli("serve").err
