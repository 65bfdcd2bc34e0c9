import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from trustlora.settings import Settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def config(program):
    def run(**variables):
        options = ["--env-file", ".env.example", "--profile", "gpu", "config", "--format", "json"]
        command, env = (
            [program("docker-compose", from_conda=True), *options],
            os.environ | variables,
        )
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    return run


def test_the_example_is_refused_until_its_admin_key_is_set(config):
    done = config()
    assert done.returncode != 0
    assert "TRUSTLORA_ADMIN_KEY" in done.stderr


def test_its_mounts_targets_and_settings_exist(config, monkeypatch):
    done = config(TRUSTLORA_ADMIN_KEY="s3cret")
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    assert set(services) == {"trustlora", "trustlora-gpu", "postgres", "prometheus", "grafana"}
    for service in services.values():
        assert all(Path(v["source"]).is_dir() for v in service["volumes"] if v["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
    for name in ("trustlora", "trustlora-gpu"):
        assert f" AS {services[name]['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
        for variable, value in services[name]["environment"].items():
            assert variable.removeprefix("TRUSTLORA_").lower() in {
                "pgpassword",
                *Settings.model_fields,
            }
            monkeypatch.setenv(variable, value)
        assert Settings(host="0.0.0.0").admin_key.get_secret_value() == "s3cret"


def test_prometheus_accepts_the_containers_settings(program, tmp_path):
    folder = shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "prometheus")
    (key := tmp_path / "key").write_text("s3cret")
    text = (folder / "compose.yml").read_text().replace("/etc/prometheus/trustlora-key", str(key))
    (folder / "compose.yml").write_text(text)
    done = subprocess.run([program("promtool"), "check", "config", folder / "compose.yml"])
    assert done.returncode == 0
