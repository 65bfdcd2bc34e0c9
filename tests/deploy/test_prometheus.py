import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.running import eventually
from tests.support.traffic import Stream

DEPLOY = Path(__file__).parents[2] / "deploy"
PROMETHEUS = DEPLOY / "prometheus"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/trustlora.json").read_text())
ALERTS = [
    rule
    for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]


@pytest.fixture
def prometheus(program, client, tmp_path):
    """A query function, on the shipped settings with only the address and the pace changed."""
    settings = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings["rule_files"] = [str(PROMETHEUS / name) for name in settings["rule_files"]]
    (scrape,) = settings["scrape_configs"]
    scrape["static_configs"] = [{"targets": [client.base_url.netloc.decode()]}]
    (tmp_path / "settings.yml").write_text(yaml.safe_dump(settings))
    options = ["--config.file=settings.yml", "--storage.tsdb.path=data"]
    command = [program("prometheus"), *options, "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "prometheus.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, stderr=file) as process:
        try:
            eventually(lambda: "ready to receive" in log.read_text() or process.poll() is not None)
            address = re.search(r"address=(127\.0\.0\.1:[1-9]\d*)", log.read_text())[1]

            def query(expression):
                url = f"http://{address}/api/v1/query"
                reply = httpx.get(url, params={"query": expression}, timeout=60, trust_env=False)
                found = reply.raise_for_status().json()["data"]["result"]
                return [series for series in found if series["value"][1] != "NaN"]

            yield query
        finally:
            process.kill()


@pytest.mark.parametrize("check", ["check config prometheus.yml", "test rules rules.test.yml"])
def test_promtool_passes(program, check):
    done = subprocess.run(
        [program("promtool"), *check.split()], cwd=PROMETHEUS, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_every_alert_says_what_to_do_and_has_a_unit_test():
    for alert in ALERTS:
        assert set(alert["annotations"]) == {"summary", "action"}
        assert alert["alert"] in (PROMETHEUS / "rules.test.yml").read_text()


def test_grafanas_panels_use_the_provisioned_source():
    sources = (DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text()
    (source,) = yaml.safe_load(sources)["datasources"]
    users = [*DASHBOARD["panels"], *DASHBOARD["templating"]["list"]]
    assert {user["datasource"]["uid"] for user in users} == {source["uid"]}


def test_every_grafana_query_returns_data_and_a_drifting_tenant_alerts(client, prometheus, program):
    client.policy("shop", audit_rate=1)
    stream = Stream(client, "shop")
    stream.send(30, trust=True)
    stream.label(stream.send(400, unknown=0.6, confusing=0.4))

    def has_data(expression):
        stream.send(1, unknown=1)  # Rates need counters that move between scrapes.
        return prometheus(expression.replace("$tenant", "shop"))

    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            eventually(lambda target=target: has_data(target["expr"]))
    (variable,) = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert {series["metric"][label] for series in prometheus(metric)} == {"default", "shop"}

    eventually(lambda: prometheus('ALERTS{alertname="TrustloraDrift", tenant="shop"}'))
    eventually(
        lambda: prometheus('ALERTS{alertname="TrustloraPromiseBroken", alertstate="firing"}')
    )
    assert not prometheus('ALERTS{tenant="default"}')
    panels = {panel["title"]: panel["targets"][0]["expr"] for panel in DASHBOARD["panels"]}
    for title, shop, default in (("Standing", "0", "1"), ("Warning", "3", "0")):
        found = prometheus(panels[title].replace("$tenant", ".*"))
        values = {series["metric"]["tenant"]: series["value"][1] for series in found}
        assert values == {"shop": shop, "default": default}
    for alert in ALERTS:
        for name in re.findall(r"[\w:]*trustlora_[\w:]+", alert["expr"]):
            assert prometheus(name), name
    exposition = client.get("/metrics").content
    assert (
        subprocess.run([program("promtool"), "check", "metrics"], input=exposition).returncode == 0
    )
