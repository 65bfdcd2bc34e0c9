"""The dashboard, in real Chromium."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import backbones, pictures
from tests.support.browser import MARKUP, answer
from tests.support.running import assert_refused, bearer, eventually, run_cli, serving
from tests.support.traffic import Stream
from trustlora.model.manifest import read_manifest, write_manifest

# A browser adds nothing to what the other tests show of a front end, and it is slow.
pytestmark = pytest.mark.one_path


def upload(page, name, files):
    page.locator("#upload-name").fill(name)
    for part, content in files.items():
        content = content[1] if isinstance(content, tuple) else content
        page.set_input_files(f"[name={part}]", {"name": part, "mimeType": "", "buffer": content})
    page.get_by_role("button", name="Upload", exact=True).click()


def charted_rejections(page):
    ratios = page.evaluate("document.getElementById('rejection-chart').data?.[0].y ?? []")
    return [ratio for ratio in ratios if ratio is not None]


def test_moving_alpha_by_keyboard_is_previewed_then_followed_and_the_chart_rises(client, visit):
    stream, page = Stream(client), visit(client)
    expect(page.locator("#overview-empty")).to_contain_text(f"{client.base_url}/v1/predict")
    stream.send(150, unknown=0)
    expect(page.locator("#overview-empty")).to_be_hidden()
    page.get_by_role("link", name="default").press("Enter")
    expect(page.locator("#tenant-name")).to_be_focused()
    eventually(lambda: charted_rejections(page))
    assert max(charted_rejections(page)) < 0.3

    page.get_by_role("slider").press("End")
    coverage = client.post("/v1/tenants/default/preview", json={"alpha": 1}).json()[
        "expected_coverage"
    ]
    expect(page.locator("#preview")).to_contain_text(f"Would accept {coverage:.1%}")
    image, _ = stream.picture(unknown=0)
    before = client.predict(image)
    assert before["alpha"] == 0.5
    for _ in range(5):
        page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Apply")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#preview")).to_contain_text("Expected to accept")
    after = client.predict(image)
    assert (after["alpha"], after["mix"] == before["mix"]) == (1, False)
    expect(page.locator("#rejection-chart")).to_contain_text("α 1")

    stream.send(400, unknown=1)
    eventually(lambda: max(charted_rejections(page)) > 0.35)  # All may fall in one period.
    expect(page.locator("#tenant-state")).to_contain_text("Drift alarm")
    expect(page.locator("#drift")).to_contain_text("harder than calibration")
    expect(page.locator("#rejection-chart")).to_contain_text("drift alarm")
    assert page.locator("#rejection-chart").evaluate(
        """(chart) => [...chart.querySelectorAll(".annotation")].every(
            (note) => note.getBoundingClientRect().right <= chart.getBoundingClientRect().right)"""
    )
    expect(page.get_by_role("button", name="Apply")).to_be_focused()


def test_max_risk_is_previewed_or_refused_with_the_cause_and_an_edit_outlasts_a_refresh(
    client, visit
):
    page = visit(client, "#/tenants/default")
    field, preview = page.get_by_label("max_risk"), page.locator("#preview")
    for typed, words in (
        ("five", "between 0 and 1"),
        ("0.0001", "cannot be certified"),
        ("20 %", "Would accept"),
    ):
        field.fill(typed)
        expect(preview).to_contain_text(words)
    client.patch("/v1/tenants/default", json={"alpha": 0.25})
    expect(page.get_by_role("slider")).to_have_value("0.25")
    field.press("Enter")
    expect(preview).to_contain_text("someone else changed this policy")
    assert client.get("/v1/tenants/default").json()["max_risk"] == 0.1
    field.press("Enter")
    expect(field).to_have_value("0.2")
    assert client.get("/v1/tenants/default").json()["max_risk"] == 0.2


def test_a_broken_promise_is_said_plainly_and_recalibrated_with_a_click(client, visit):
    client.policy(audit_rate=1)
    page, stream = visit(client, "#/tenants/default"), Stream(client)
    expect(page.locator("#audit")).to_contain_text("A verdict takes about 36 more")
    page.get_by_role("button", name="Recalibrate").click()
    expect(page.locator("#recalibration")).to_contain_text("at least 100 more")
    stream.label(stream.send(1000, unknown=0.7))
    expect(page.locator("#audit")).to_contain_text("The 10% promise is broken")
    page.get_by_role("button", name="Recalibrate").click()
    answer(page, "Cancel", "promise broken", "certified")
    assert client.get("/v1/tenants/default").json()["calibrated_on"] == "model"
    page.get_by_role("button", name="Recalibrate").click()
    answer(page, "Recalibrate")
    expect(page.locator("#recalibration")).to_contain_text("(certified)")
    expect(page.locator("#tenant-warning")).to_be_hidden()
    expect(page.locator("#audit")).to_contain_text("No verdict yet")
    page.get_by_role("button", name="Back to the model's tables").click()
    answer(page, "Go back", "promise broken")
    expect(page.locator("#tenant-warning")).to_contain_text("since about")


def test_a_labels_broken_budget_is_named(client, visit):
    client.policy(max_risk=0.3, label_risks={"red": 0.05}, audit_rate=1)
    stream = Stream(client)
    stream.label([r | {"truth": "blue"} for r in stream.send(30, unknown=0) if r["label"] == "red"])
    audit = visit(client, "#/tenants/default").locator("#audit")
    expect(audit).to_contain_text("The 5% promise for red is broken")
    expect(audit).to_contain_text("that said red")


def test_adapters_are_negated_uploaded_and_rolled_back(client, visit, uploads):
    client.policy(coverage=0.8)
    page = visit(client, "#/tenants/default")
    negate, outcome = (
        page.get_by_role("button", name="Negate semantic"),
        page.locator("#adapter-outcome"),
    )
    for button, pressed, negated in (
        ("Negate", "true", ["semantic"]),
        ("Restore", "false", []),
    ):
        negate.press("Space")
        answer(page, button)
        expect(negate).to_have_attribute("aria-pressed", pressed)
        expect(negate).to_be_focused()
        assert client.get("/v1/tenants/default").json()["negate"] == negated

    page.get_by_text("Upload an adapter").click()
    upload(page, "semantic", {"config": b"{", "weights": b"?"})
    expect(outcome).to_contain_text("JSON")
    upload(page, "night", uploads[1])
    answer(page, "Upload", "No tenant is affected")
    expect(outcome).to_contain_text("Name it in a policy's weights")
    upload(page, "semantic", uploads[0])
    answer(page, "Upload anyway", "no table", "Coverage unknown")
    expect(outcome).to_contain_text("version 2")
    page.get_by_role("button", name="Roll back semantic").click()
    answer(page, "Roll back", "for every tenant", "certified")
    expect(outcome).to_contain_text("back at version 1")
    assert client.get("/v1/adapters/semantic").json()["version"] == 1


def test_a_warning_shows_everywhere_until_a_person_ends_it(client, visit):
    client.policy(audit_rate=1)
    page, stream = visit(client), Stream(client)
    expect(page.locator("#tenant-rows")).to_contain_text("certified")
    stream.label(stream.send(120, unknown=0, confusing=0.45))
    expect(page.locator("#tenant-rows")).to_contain_text("Promise brokenestimated")
    page.get_by_role("link", name="default").click()
    warning, trial = page.locator("#tenant-warning"), page.locator("#trial-result")
    expect(warning).to_contain_text("no answer is certified. Recalibrate")
    image, _ = stream.picture(unknown=0)
    page.set_input_files("#trial-file", {"name": "a.png", "mimeType": "", "buffer": image})
    expect(trial).to_contain_text("estimated, with no bound; promise broken")
    expect(trial).to_contain_text("the threshold of")

    page.get_by_label("On broken").select_option("reject")
    expect(page.locator("#preview")).to_contain_text("Would accept 0.0%")
    page.get_by_role("button", name="Apply").click()
    expect(warning).to_contain_text("all are rejected")
    expect(trial).to_contain_text("Rejected: broken")
    stream.send(5, unknown=0)
    expect(page.locator("#reasons")).to_contain_text("Promise was broken")

    page.get_by_role("button", name="End alarms").click()
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#ending")).to_be_empty()
    assert stream.claim() == ("estimated", "broken")
    page.get_by_role("button", name="End alarms").click()
    answer(page, "End alarms", "fixes nothing")
    expect(warning).to_be_hidden()
    expect(trial).to_contain_text("certified")
    assert stream.claim() == ("certified", None)
    expect(page.locator("#history-rows tr").first).to_contain_text("A person ended its alarms")

    for _ in range(4):
        client.predict(*[image] * 50)
    expect(page.locator("#tenant-state")).to_contain_text("Repeated images")
    expect(warning).to_contain_text("stuck camera")


def test_a_drift_alarm_shows_after_a_restart_and_ends_without_a_certificate(
    model_folder, tmp_path, visit
):
    with serving(model_folder, tmp_path) as client:
        client.policy(threshold=0.5)
        Stream(client).send(250, unknown=0.9)
    with serving(model_folder, tmp_path) as client:
        page = visit(client, "#/tenants/default")
        expect(page.locator("#drift")).to_contain_text("The alarm is from earlier images")
        page.get_by_role("button", name="End alarms").click()
        answer(page, "End alarms", "drift alarm")
        expect(page.locator("#drift")).to_contain_text("Too few images")
        page.close()


def test_a_policy_that_would_not_be_certified_is_applied_only_on_request(client, visit):
    page = visit(client, "#/tenants/default")
    page.get_by_role("slider").fill("0.6")
    for button, alpha, words in (("Cancel", 0.5, "Would"), ("Apply anyway", 0.6, "Expected to")):
        page.get_by_role("button", name="Apply").click()
        answer(page, button, "would not be certified", "no table", "estimated")
        expect(page.locator("#preview")).to_contain_text(f"{words} accept")
        assert client.get("/v1/tenants/default").json()["alpha"] == alpha

    page.get_by_role("button", name="Negate semantic").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.evaluate("location.hash = '#/'")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert client.get("/v1/tenants/default").json()["negate"] == []


def test_changes_wait_for_their_tables_and_a_poor_adapter_shows_its_harm_first(
    model_with_images, transformer, tmp_path, visit
):
    backbones.peft_adapter(transformer, poor := tmp_path / "poor", 9, strength=3)
    with serving(model_with_images, tmp_path / "state") as client:
        page = visit(client, "#/tenants/default")
        page.get_by_text("Upload an adapter").click()
        upload(page, "semantic", backbones.adapter_files(poor))
        expect(page.get_by_role("dialog").locator("td").last).to_contain_text("0.0% accepted")
        answer(page, "Cancel", "default would not be certified", "Upload anyway")
        assert client.get("/v1/adapters/semantic").json()["version"] == 1

        page.get_by_role("slider").fill("0.6")
        page.get_by_role("button", name="Apply").click()
        expect(page.locator("#history-rows tr")).to_have_count(2)
        after = page.locator("#history-rows td[data-title=After] small").first
        expect(after).to_have_text("certified")
        page.close()


def test_no_other_mixs_coverage_is_shown_as_the_tenants(client, visit, uploads):
    client.upload("semantic", uploads[0])
    stream, page = Stream(client), visit(client)
    stream.send(5)
    assert client.get("/v1/tenants/default").json()["coverage_basis"] == "borrowed"
    expect(page.locator("td[data-title=Rejected] small")).to_have_text("\N{EN DASH} expected")
    page.get_by_role("link", name="default").click()
    expect(page.locator("#preview")).to_contain_text("Coverage is unknown")
    expect(page.locator("#figures")).to_contain_text("\N{EN DASH} expected")
    expect(page.locator("#rejection-chart")).not_to_contain_text("Expected")
    stream.send(50)
    expect(page.locator("#preview")).to_contain_text("on its answers so far (no guarantee)")
    expect(page.locator("#figures")).to_contain_text("\N{EN DASH} expected")


def test_long_lists_come_a_page_at_a_time(model_folder, tmp_path, visit, uploads):
    with serving(model_folder, tmp_path) as client:
        for number in range(20):
            client.policy(f"t{number}")
            client.upload(f"a{number:02}", uploads[0])
            client.policy(coverage=(50 + number) / 100)
        key = client.issue("default")
        headers, path = bearer(key["key"]), "/v1/tenants/default"
        client.patch(path, json={"alpha": 1}, headers=headers).raise_for_status()
        client.policy(alpha=0.25)
        client.upload("semantic", uploads[1])
        page, asked = visit(client, "#/tenants/default"), []
        page.on("request", lambda sent: asked.append(sent.url))
        rows = page.locator("#history-rows tr")
        expect(rows).to_have_count(10)
        for words in ("semantic went from version 1 to 2", "certified", "Coverage unknown"):
            expect(rows.first).to_contain_text(words)
        expect(rows.nth(2)).to_contain_text(key["id"])
        for button, revision in (("Older", 14), ("Older", 4), ("Newer", 14)):
            page.get_by_role("button", name=button).click()
            expect(rows.first.locator("th small")).to_have_text(f"Revision {revision}")

        expect(page.locator("#adapters li")).to_have_count(20)
        page.get_by_role("button", name="Next").click()
        expect(page.locator("#adapters b")).to_have_text(["covariate", "semantic"])
        expect(page.locator("#adapters li").last).to_contain_text("21 tenants")
        page.get_by_role("button", name="Roll back semantic").click()
        expect(page.get_by_role("dialog").locator("tbody tr")).to_have_count(6)
        answer(page, "Cancel", "of 21 tenants")
        assert all("limit=" in url for url in asked if "/history" in url or "/adapters?" in url)
        page.close()


def test_a_dropped_image_is_explained_and_markup_stays_text(model_folder, tmp_path, visit):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    manifest = read_manifest(folder)
    write_manifest(folder, manifest.model_copy(update={"labels": [MARKUP, "green", "red"]}))
    picture = Image.new("RGB", (40, 30), pictures.COLOURS["blue"])
    with serving(folder, tmp_path / "state") as client:
        client.predict(pictures.encode(picture))
        page = visit(client, "#/tenants/default")
        expect(page.locator("#labels")).to_contain_text(MARKUP)
        dropped = page.evaluate_handle(
            """([bytes, name]) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([new Uint8Array(bytes)], name));
                return transfer;
            }""",
            [list(pictures.encode(picture)), f"{MARKUP}.png"],
        )
        page.dispatch_event("#trial", "drop", {"dataTransfer": dropped})
        result = page.locator("#trial-result")
        expect(result.locator("figcaption")).to_contain_text(f"{MARKUP}.png")
        expect(result.locator(".lead")).to_have_text(MARKUP)
        expect(result.locator("tbody th")).to_have_text(["0", "0.25", "0.5 (now)", "0.75", "1"])
        seen = base64.b64decode(result.locator("img").get_attribute("src").partition(",")[2])
        assert (
            np.asarray(Image.open(io.BytesIO(seen)))
            == np.full((28, 28, 3), pictures.COLOURS["blue"])
        ).all()

        expect(result).not_to_contain_text("nearly black")
        dark = pictures.encode(Image.fromarray(np.full((16, 16), 3000, np.uint16)))
        page.set_input_files("#trial-file", {"name": "12.png", "mimeType": "", "buffer": dark})
        expect(result).to_contain_text("The picture is nearly black")

        page.set_input_files("#trial-file", {"name": MARKUP, "mimeType": "", "buffer": b"text"})
        expect(result).to_contain_text(f"{MARKUP}: ")
        client.policy(accept_labels=[MARKUP], coverage=0.2)
        expect(page.locator("#history-rows")).to_contain_text(MARKUP)
        assert page.locator("img[src=x], [onerror]").count() == 0


@pytest.mark.parametrize(("scheme", "is_bright"), [("light", True), ("dark", False)])
def test_a_phone_needs_no_sideways_scroll_in_either_theme(client, visit, scheme, is_bright):
    client.policy("n" * 64)
    Stream(client, "n" * 64).send(120)
    page = visit(client, color_scheme=scheme, viewport={"width": 340, "height": 700})
    for heading in ("Tenants", "n" * 64):
        expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert (np.asarray(Image.open(io.BytesIO(page.screenshot()))).mean() > 128) == is_bright
        page.evaluate(f"location.hash = '#/tenants/{'n' * 64}'")


def test_it_asks_for_the_key_and_says_when_the_service_is_gone(model_folder, tmp_path, visit):
    with serving(model_folder, tmp_path, admin_key="s3crét") as client:
        page = visit(client)
        for key, words in (("wrong", "That key is wrong"), ("s3crét", "1 tenant")):
            page.locator("#key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(words)).to_be_visible()
        page.evaluate("location.hash = '#/tenants/nobody'")
        expect(page.locator("#trouble")).to_contain_text("no tenant named 'nobody'")
        page.go_back()
        expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#trouble")).to_contain_text("out of date")


def test_a_tenants_key_shows_that_tenant_alone_until_it_is_forgotten(model_folder, tmp_path, visit):
    with serving(model_folder, tmp_path, admin_key="s3cret") as client:
        client.policy("shop")
        page = visit(client)
        page.locator("#key").fill(client.issue("shop")["key"])
        page.keyboard.press("Enter")
        page.get_by_role("link", name="shop").click()
        expect(page.get_by_role("slider")).to_be_visible()
        expect(page.get_by_role("link", name="default")).to_have_count(0)
        expect(page.locator("#uploading")).to_be_hidden()
        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#key")).to_be_visible()
        expect(page.get_by_role("slider")).to_be_hidden()


def test_only_its_own_files_are_served_and_unchanged_ones_only_once(client):
    script = client.get("/dashboard/main.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert (
        client.get("/dashboard/main.js", headers={"Accept-Encoding": "identity"}).text
        == script.text
    )
    assert (
        client.get(
            "/dashboard/main.js", headers={"If-None-Match": script.headers["etag"]}
        ).status_code
        == 304
    )
    for name in ("missing.js", "..%2Fapp.py"):
        assert_refused(client.get(f"/dashboard/{name}"), 404)


def test_a_model_that_has_seen_no_images_says_so(siglip, tmp_path, visit):
    (names := tmp_path / "names.txt").write_text("red\ngreen\n")
    run_cli("fit", names, "--out", tmp_path / "m", "--backbone", siglip, "--method", "zero-shot")
    with serving(tmp_path / "m", tmp_path / "state") as client:
        client.predict(*pictures.samples(3))
        page = visit(client)
        page.get_by_role("link", name="default").click()
        expect(page.locator("#drift-words")).to_contain_text("Nothing to compare with")
        expect(page.locator("#tenant-problem")).to_contain_text("seen no images")
        page.close()
