import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from trustlora.settings import Settings

FOLDER = Path(__file__).parents[2] / "deploy/kubernetes"
SECRET = yaml.safe_load((FOLDER / "secret.example.yaml").read_text())
OPERATORS = {"ServiceMonitor", "PrometheusRule"}


@pytest.fixture(params=["gpu", "cpu"])
def device(request):
    return request.param


@pytest.fixture
def built(program, device):
    command = [program("kustomize", from_conda=True), "build", {"gpu": ".", "cpu": "cpu"}[device]]
    return {d["kind"]: d for d in yaml.safe_load_all(subprocess.check_output(command, cwd=FOLDER))}


def test_they_fit_kubernetes_schemas(built):
    own = [SECRET, *(built[kind] for kind in built.keys() - OPERATORS)]
    assert len(own) == 6
    for manifest in own:
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_kube_prometheus_stack_selects_the_monitor_and_the_same_rules_as_compose(built):
    assert {built[k]["metadata"]["labels"]["release"] for k in OPERATORS} == {
        "kube-prometheus-stack"
    }
    selector = built["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert selector == built["Service"]["metadata"]["labels"]
    folder = FOLDER.with_name("prometheus")
    names = yaml.safe_load((folder / "compose.yml").read_text())["rule_files"]
    groups = [g for name in names for g in yaml.safe_load((folder / name).read_text())["groups"]]
    assert built["PrometheusRule"]["spec"] == {"groups": groups}, "Run `make rules`."


def test_they_name_what_the_service_has(built, device, client):
    pod = built["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["image"] == f"trustlora:{device}"
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (device == "gpu")
    assert built["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert client.get(container[probe]["httpGet"]["path"]).is_success
    (metric,) = built["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert (metric["pods"]["metric"]["name"],) in client.series()

    (endpoint,) = built["ServiceMonitor"]["spec"]["endpoints"]
    secrets = [variable["valueFrom"]["secretKeyRef"] for variable in container["env"]]
    assert endpoint["authorization"]["credentials"] in secrets
    assert {secret["key"] for secret in secrets} == SECRET["stringData"].keys()
    variables = built["ConfigMap"]["data"].items()
    settings = Settings(**{k[10:].lower(): v for k, v in variables if k.startswith("TRUSTLORA_")})
    needed = settings.drain_seconds + settings.request_timeout
    assert needed < pod["spec"]["terminationGracePeriodSeconds"]
