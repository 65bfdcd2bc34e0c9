"""Many tenants and a long past: pages, shared plans and retention."""

import time
from unittest import mock

import pytest

from tests.support.running import assert_refused, eventually, serving
from tests.support.sites import KINDS, open_site
from tests.support.traffic import Stream
from trustlora import retention
from trustlora.tenants.plan import Planner

DAY = 86_400


def pages(client, path, key, **query):
    found, query = [], query | {"limit": 2}
    while True:
        page = client.get(path, params=query).json()
        assert 0 < len(page[key]) <= 2
        found += page[key]
        if page["next"] is None:
            return found
        query["after"] = page["next"]


@pytest.mark.parametrize("kind", KINDS[::2])
def test_pages_add_up_to_the_whole_list_which_is_as_it_was(
    request, kind, model_folder, uploads, tmp_path
):
    with open_site(request, kind, model_folder, tmp_path) as client:
        for name in ("b", "A", "c", "e.1", "z"):
            client.policy(name)
        client.upload("night", uploads[0])
        for number in range(3):
            client.upload("semantic", uploads[number])
            client.policy("b", coverage=0.5 + number / 10)
        for path, key, count in (
            ("/v1/tenants", "tenants", 6),
            ("/v1/adapters", "adapters", 3),
            ("/v1/tenants/b/history", "revisions", 7),
        ):
            whole = client.get(path).json()
            assert (list(whole), len(whole[key])) == ([key], count)
            assert pages(client, path, key) == whole[key]
            assert_refused(client.get(path, params={"limit": 0}), 422, "limit")
        assert [entry["revision"] for entry in whole[key]] == [1, 1, 2, 2, 3, 3, 4]
        assert pages(client, path, key, newest_first=True) == whole[key][::-1]
        assert_refused(client.get(path, params={"after": "x"}), 422, "after")


def test_a_swap_and_a_start_plan_once_for_each_distinct_policy(model_folder, uploads, tmp_path):
    counting = mock.patch.object(Planner, "plan", autospec=True, side_effect=Planner.plan)
    with serving(model_folder, tmp_path) as client:
        for number in range(30):
            client.policy(f"t{number}", coverage=0.5 + number % 3 / 10)
        with counting as plan:
            assert len(client.put("/v1/adapters/semantic", files=uploads[0]).json()["impact"]) == 31
        assert plan.call_count == 4
    with counting as plan, serving(model_folder, tmp_path):
        assert plan.call_count == 4 + 1  # The planner also tries the model's defaults.


def prune_after(client, days, **settings):
    service = client.service
    with mock.patch.object(retention.time, "time", return_value=time.time() + days * DAY):
        chosen = service.settings.model_copy(update=settings)
        retention.prune(chosen, service.database, service.tenants, service.feedback)


@pytest.mark.parametrize("kind", KINDS[::2])
def test_labels_and_history_go_only_when_asked_and_evidence_stays(
    request, kind, model_folder, uploads, tmp_path
):
    def lengths():
        return [len(client.get(f"/v1/tenants/{n}/history").json()["revisions"]) for n in streams]

    with open_site(request, kind, model_folder, tmp_path) as client:
        streams = {name: Stream(client, name) for name in ("healthy", "broken", "recalibrated")}
        for name, stream in streams.items():
            client.policy(name, alpha=1)
            client.delete(f"/v1/tenants/{name}")
            client.policy(name, alpha=1)
            client.policy(name, audit_rate=1)
            stream.label(stream.send(300, unknown=0.1, confusing=0.4 * (name == "broken")))
        client.post("/v1/tenants/recalibrated/recalibrate").raise_for_status()
        client.upload("covariate", uploads[0])
        client.post("/v1/adapters/covariate/rollback")
        before = client.get("/v1/tenants").json()

        prune_after(client, 1000)
        prune_after(client, 9, keep_labels_days=10, keep_history_days=10)
        assert (lengths(), streams["healthy"].stats()["audit"]["labels"]) == ([4, 4, 5], 300)
        prune_after(client, 11, keep_labels_days=10, keep_history_days=10)
        client.move()
        assert lengths() == [1, 1, 2]
        assert [streams[n].stats()["audit"]["labels"] for n in ("healthy", "broken")] == [0, 300]
        assert client.get("/v1/tenants").json() == before
        assert client.policy("healthy", alpha=0)["revision"] == 5


def test_an_unused_table_goes_after_its_time_and_is_made_again_when_it_is_wanted(
    model_with_images, tmp_path
):
    with serving(model_with_images, tmp_path) as client:
        for name, alpha in (("kept", 0.31), ("left", 0.32), ("left", 0.33)):
            client.put(
                f"/v1/tenants/{name}?wait=certified", json={"alpha": alpha}
            ).raise_for_status()
        client.policy("left")
        stream = Stream(client)
        prune_after(client, 0)
        prune_after(client, 100, keep_unused_tables_days=0)
        assert stream.claim(alpha=0.33)[0] == "certified"
        prune_after(client, 31)
        eventually(lambda: stream.claim(alpha=0.32)[0] == "estimated")
        assert [stream.claim(alpha=alpha)[0] for alpha in (0.31, 0.33)] == ["certified"] * 2
        client.policy("left", alpha=0.32)
        assert client.settled("left")["calibration"] == "certified"
