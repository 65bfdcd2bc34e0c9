"""Keeping pictures, the queue, and labels on their way out."""

import csv
import io

import numpy as np
import pytest
from PIL import Image

from tests.support import pictures
from tests.support.review import NEW, Shop
from tests.support.running import ADMIN_KEY, assert_refused, bearer, serving
from trustlora.datasets.listing import list_labelled

QUEUE = "/v1/tenants/default/review"


def ids(items):
    return [item["id"] for item in items]


def test_only_rejected_and_audited_pictures_are_kept_and_only_when_asked(client):
    shop = Shop(client, keep_images="none")
    shop.send(30)
    assert shop.get() == {"items": [], "next": None}
    client.patch(shop.path, json={"keep_images": "review"})
    client.policy(audit_rate=0.5)  # As a program from before the field would.
    results = shop.send(60, unknown=0.3)
    wanted = [own for own in results if own["reason"] or own["audit"]]
    assert 0 < len(wanted) < len(results)
    items, query = [], {"limit": 7}
    while query.get("after", True):
        page = shop.get(**query)
        items, query["after"] = items + page["items"], page["next"]
    assert sorted(ids(items)) == sorted(ids(wanted))
    by_id = {item["id"]: item for item in items}
    for own in wanted:
        item = by_id[own["id"]]
        assert [item[k] for k in ("decision", "reason")] == [own["decision"], own["reason"]]
        assert item["answer"] == (None if own["audit"] else own["label"])
    picture = client.get(f"/v1/review/{wanted[0]['id']}/image")
    assert (picture.content, picture.headers["content-type"]) == (wanted[0]["file"], "image/png")
    unkept = next(own for own in results if own not in wanted)
    assert_refused(client.get(f"/v1/review/{unkept['id']}/image"), 404, "not kept")
    assert_refused(client.get(QUEUE, params={"staus": "open"}), 422, "staus")


def test_a_label_comes_out_with_its_reference_in_order_and_again_when_corrected(client):
    reference = 'Größe 7, "=1+1"'
    files = [("file", own) for own in (b"broken", *pictures.samples(2))]
    reply = client.post("/v1/predict", files=files, headers={"X-Reference": reference.encode()})
    _, first, second = reply.json()["results"]
    (plain,) = client.predict(*pictures.samples(1, seed=5))["results"]
    items = [
        {"id": second["id"], "label": None, "new_class": " Metal  sheet "},
        {"id": plain["id"], "label": None, "new_class": "metal sheet"},
        {"id": first["id"], "label": None, "new_class": "BLUE"},
        {"id": first["id"], "label": "Metal sheet"},
        {"id": first["id"], "label": "red", "new_class": "x"},
        {"id": first["id"], "label": None, "new_class": " "},
    ]
    results = client.post("/v1/feedback", json={"items": items}).json()["results"]
    codes = [own["error"]["code"] for own in results[3:]]
    assert codes == ["unknown_label", "invalid_input", "invalid_input"]
    page = client.get("/v1/feedback", params={"limit": 2}).json()
    rest = client.get("/v1/feedback", params={"after": page["next"]}).json()
    fields = "id", "reference", "position", "label", "new_class"
    assert [[own[k] for k in fields] for own in page["items"] + rest["items"]] == [
        [second["id"], reference, 2, "Metal sheet", "Metal sheet"],
        [plain["id"], None, None, "Metal sheet", "Metal sheet"],
        [first["id"], reference, 1, "blue", None],
    ]
    assert rest["next"] is None
    client.post("/v1/feedback", json={"items": [{"id": second["id"], "label": "green"}]})
    later = client.get("/v1/feedback", params={"after": rest["items"][-1]["cursor"]}).json()
    assert [(own["id"], own["label"]) for own in later["items"]] == [(second["id"], "green")]
    for bad, words in ((b"x" * 201, "201 bytes"), (b"\xe9", "UTF-8")):
        refused = client.post("/v1/predict", files=files, headers={"X-Reference": bad})
        assert_refused(refused, 422, words)


@pytest.mark.one_path
def test_two_reviewers_get_different_pictures_and_each_gets_its_own_again(client):
    def claim(reviewer):
        reply = client.post(f"{QUEUE}/claim", json={"reviewer": reviewer, "count": 3})
        return ids(reply.json()["items"])

    shop = Shop(client, audit_rate=1)
    shop.send(8)
    one, two = claim("one"), claim("two")
    assert (len({*one, *two}), claim("one")) == (6, one)
    shop.give({one[0]: "red"})
    assert client.post(f"{QUEUE}/skip", json={"ids": one[:2]}).json() == {"changed": 1}
    assert (ids(shop.queue("labelled")), ids(shop.queue("skipped"))) == (one[:1], one[1:2])
    assert claim("one")[0] == one[2]
    assert claim("three") == []
    client.post(f"{QUEUE}/reopen", json={"ids": one[:2]}).raise_for_status()
    assert claim("three") == one[:2]


@pytest.mark.one_path
def test_a_new_class_fills_the_least_familiar_groups_and_no_audited_picture_is_in_any(client):
    shop = Shop(client, audit_rate=0.2, coverage=0.6)
    results = shop.send(300, unknown=0)
    groups = shop.get("/groups")["groups"]
    expected = [own["id"] for own in results if own["reason"] and not own["audit"]]
    assert sorted(id for group in groups for id in group["ids"]) == sorted(expected)
    novelties = [group["novelty"] for group in groups]
    assert novelties == sorted(novelties, reverse=True)
    assert max(np.mean([shop.truths[id] == NEW for id in own["ids"]]) for own in groups[:3]) > 0.8


@pytest.mark.one_path
def test_an_export_reads_back_with_its_names_whatever_they_are(client, tmp_path):
    shop = Shop(client, audit_rate=1)
    assert_refused(client.get(f"{shop.path}/export"), 409, "no kept picture")
    names = ["=SUM(A1)", "<b>x</b>", "../../up", "CON", "Crème; @x", "red", None]
    results = shop.send(70)
    labels = {own["id"]: names[n % len(names)] for n, own in enumerate(results)}
    shop.give(labels)
    archive = shop.export()
    assert all(path.isascii() and ".." not in path for path in archive.namelist())
    archive.extractall(tmp_path / "out")
    entries = list_labelled(tmp_path / "out", pytest.fail)
    expected = {own["file"]: labels[own["id"]] for own in results if labels[own["id"]]}
    assert {entry.path.read_bytes(): entry.label for entry in entries} == expected
    assert {entry.split for entry in entries} == {"train", "test"}
    rows = list(csv.DictReader(io.StringIO(archive.read("labels.csv").decode("utf-8-sig"))))
    assert len(rows) == 70
    assert {"'=SUM(A1)", "Crème;' @x"} <= {row["label"] for row in rows}
    assert shop.export().namelist() == archive.namelist(), "no picture changes its side"


@pytest.mark.one_path
@pytest.mark.parametrize("kind", ["TIFF", "GIF", "HEIF"])
def test_any_format_is_given_back_as_it_came_or_as_a_browser_shows_it(client, kind):
    Shop(client, audit_rate=1)
    file = pictures.encode(pictures.noise(300, 200), kind)
    path = f"/v1/review/{client.predict(file)['results'][0]['id']}/image"
    whole, small = client.get(path), client.get(path, params={"size": 150})
    assert (whole.content, whole.headers["content-type"]) == (file, f"image/{kind.lower()}")
    shown = Image.open(io.BytesIO(small.content))
    assert (shown.format, shown.size) == ("JPEG", (150, 100))


def test_no_key_reaches_another_tenants_pictures(model_folder, tmp_path):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        (theirs,) = ids(Shop(client, "rival", audit_rate=1).send(1))
        (ours,) = ids(Shop(client, "shop", seed=2, audit_rate=1).send(1))
        for scope in ("review", "tenant", "predict"):
            key = bearer(client.issue("shop", scope)["key"])
            for method, path, body in (
                ("GET", f"review/{theirs}/image", None),
                ("DELETE", f"review/{theirs}", None),
                ("GET", "tenants/rival/export", None),
                ("POST", "tenants/shop/review/skip", {"ids": [theirs]}),
                ("POST", "tenants/shop/review/reopen", {"ids": [theirs]}),
            ):
                assert_refused(client.request(method, f"/v1/{path}", json=body, headers=key), 403)
            own = client.get(f"/v1/review/{ours}/image", headers=key)
            assert own.status_code == (403 if scope == "predict" else 200)
        issued = client.post("/v1/tenants/shop/keys", json={"scope": "review", "name": "Desk 1"})
        items = [{"id": id, "label": "red"} for id in (ours, theirs)]
        given = client.post(
            "/v1/feedback", json={"items": items}, headers=bearer(issued.json()["key"])
        )
        assert (given.json()["recorded"], given.json()["audits"]) == (1, {})
        (label,) = client.get("/v1/feedback", headers={"X-Tenant": "shop"}).json()["items"]
        assert label["key"] == issued.json()["id"]
        assert client.get("/v1/tenants/shop/keys").json()["keys"][-1]["name"] == "Desk 1"


@pytest.mark.one_path
def test_a_reviewer_replaces_and_undoes_only_their_own_labels(client):
    shop = Shop(client, audit_rate=1)
    ids = [own["id"] for own in shop.send(4)]

    def label(chosen, label, **query):
        body = {"items": [{"id": id, "label": label} for id in chosen]}
        results = client.post("/v1/feedback", params=query, json=body).json()["results"]
        return [own.get("error", {}).get("code") for own in results]

    def reopen(**body):
        body |= {"ids": ids, "only_own": True}
        client.post(f"{QUEUE}/reopen", json=body).raise_for_status()
        return {own["id"] for own in shop.queue()}

    client.post(f"{QUEUE}/claim", json={"reviewer": "ann", "count": 4}).raise_for_status()
    label(ids[:1], "blue")
    label(ids[1:2], "green", reviewer="bob")
    for own in ("green", "red", "red"):
        assert label(ids[:3], own, reviewer="ann") == ["already_labelled"] * 2 + [None]
    given = client.get("/v1/feedback").json()["items"]
    assert [own["label"] for own in given] == ["blue", "green", "red"]
    client.post(f"{QUEUE}/skip", json={"ids": ids}).raise_for_status()
    assert reopen() == {ids[3]}
    assert reopen(reviewer="ann") == set(ids[2:])
    assert label(ids[1:2], "blue") == [None], "with no reviewer, the last label wins"
