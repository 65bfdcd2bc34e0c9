"""The review page and the console, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import backbones
from tests.support.browser import MARKUP, answer
from tests.support.review import NEW, Shop
from tests.support.running import ADMIN_KEY, eventually, serving

pytestmark = pytest.mark.one_path

PHONE = {"viewport": {"width": 360, "height": 720}, "has_touch": True, "is_mobile": True}


def shown(page, but=None):
    image = page.locator("#review-image")
    expect(image).not_to_have_attribute("data-id", but or "")
    expect(image).to_be_visible()
    return image.get_attribute("data-id")


def labels(shop):
    return {item["id"]: item["label"] for item in shop.queue("labelled")}


def test_a_reviewer_works_by_keyboard_through_a_reload_and_an_outage(client, visit):
    shop = Shop(client, audit_rate=1)
    shop.send(12)
    page, other = (visit(client, "#/review/default") for _ in range(2))
    assert shown(page) != shown(other)
    expect(page.locator("#review-facts")).to_contain_text("answer is hidden")
    expect(page.locator("#classes button")).to_have_count(3)
    given, last = {}, None
    for keys, label in ((["2"], "green"), (["x"], None), (["/", "R", "e", "Enter"], "red")):
        given[last := shown(page, last)] = label
        for key in keys:
            page.keyboard.press(key)
    given[last := shown(page, last)] = MARKUP
    page.locator("#class-search").fill(MARKUP)
    page.keyboard.press("Shift+Enter")
    skipped = shown(page, last)
    page.keyboard.press("s")
    expect(page.locator("#review-outcome")).to_contain_text("counts as a wrong answer")
    eventually(lambda: page.wait_for_timeout(50) or shop.queue("skipped"))
    assert labels(shop) == given

    present = shown(page, skipped)
    page.reload()
    assert shown(page) == present
    page.keyboard.press("u")
    assert shown(page, present) == skipped
    page.route("**/v1/feedback?*", lambda route: route.abort())
    expect(page.locator("#classes button").last).to_contain_text(MARKUP)
    page.keyboard.press("4")
    expect(page.locator("#review-unsaved")).to_contain_text("1 decision not saved")
    page.unroute("**/v1/feedback?*")
    page.reload()
    eventually(lambda: page.wait_for_timeout(50) or labels(shop) == given | {skipped: MARKUP})
    assert page.locator("img[src=x], [onerror]").count() == 0


def test_a_review_key_names_a_group_on_a_phone(model_folder, tmp_path, visit):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        shop = Shop(client, "shop", audit_rate=0, threshold=1)
        shop.send(60)
        page = visit(client, **PHONE)
        page.locator("#key").fill(client.issue("shop", "review")["key"])
        page.keyboard.press("Enter")
        first = shown(page)
        expect(page.get_by_role("link", name="Its page")).to_be_hidden()
        page.locator("#agree").tap()
        eventually(lambda: page.wait_for_timeout(50) or first in labels(shop))
        group = shop.get("/groups")["groups"][0]["ids"]
        assert len(group) >= 4
        page.get_by_role("button", name="Groups").tap()
        expect(page.locator("#group-pictures img[src]")).to_have_count(len(group))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.get_by_role("button", name="Picture 1", exact=True).tap()
        page.locator("#class-search").fill(NEW)
        page.get_by_role("button", name=f"New class “{NEW}”").tap()
        expected = dict.fromkeys(group[1:], NEW).items()
        eventually(lambda: page.wait_for_timeout(50) or expected <= labels(shop).items())
        assert len(labels(shop)) == len(group)
        page.get_by_role("button", name="Undo").tap()
        eventually(lambda: page.wait_for_timeout(50) or list(labels(shop)) == [first])
        page.close()


def test_the_page_leads_from_keeping_pictures_to_a_promotion(client, visit):
    shop = Shop(client, keep_images="none", max_risk=0.2)
    page = visit(client, "#/tenants/default")
    advice = page.locator("#loop-advice")
    page.get_by_role("button", name="Keep pictures").click()
    answer(page, "Keep them", "stored in the database")
    expect(advice).to_contain_text("more audited labels would certify 20%")
    expect(advice).to_contain_text("more answers")
    shop.send(600)
    expect(advice).to_contain_text("Enough audited pictures are waiting")
    shop.label_queue()
    expect(advice).to_contain_text("Improve the model")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Export").click()
    assert saved.value.suggested_filename == "default.zip"
    page.get_by_role("button", name="Improve").dblclick()
    expect(page.locator("#loop-job")).to_contain_text("default: Certified on")
    client.put("/v1/tenants/another").raise_for_status()
    page.goto(f"{client.base_url}/dashboard#/tenants/another")
    expect(page.locator("#loop-advice")).to_contain_text("Set keep_images")
    expect(page.locator("#loop-job")).not_to_contain_text("Certified")
    page.get_by_role("link", name="Models").click()
    page.get_by_role("button", name="Compare version 2").click()
    expect(page.locator("#compared-tenant")).to_have_value("default")
    client.delete("/v1/tenants/another").raise_for_status()
    page.goto(f"{client.base_url}/dashboard#/tenants/default")
    page.get_by_role("link", name="Compare version 2").click()
    expect(page.locator("#comparison")).to_contain_text("makes fewer errors")
    page.get_by_role("button", name="Promote version 2").click()
    answer(page, "Promote", "certified")
    expect(page.locator("#model-outcome")).to_contain_text("is live")
    shop.send(50)
    page.go_back()
    expect(page.locator("#automated th")).to_contain_text(["default v1", "default v2"])


def test_a_tenant_is_created_given_keys_limits_and_every_field_and_deleted(client, visit, uploads):
    client.upload("night", uploads[0])
    page = visit(client)
    page.locator("#create-name").fill("default")
    page.keyboard.press("Enter")
    expect(page.locator("#create-outcome")).to_contain_text("already")
    page.locator("#create-name").fill("shop")
    page.keyboard.press("Enter")
    answer(page, "Create", "certified")
    expect(page.locator("#alpha-words")).to_contain_text("Certified at α 0, 0.25, 0.5")
    page.locator("#key-name").fill(MARKUP)
    page.get_by_role("button", name="Issue a key").dblclick()
    expect(page.locator("#new-key")).to_contain_text("tlk_")
    page.get_by_role("button", name=f"Revoke {MARKUP}").click()
    answer(page, "Revoke", MARKUP)
    expect(page.locator("#keys")).to_contain_text("no keys")
    page.locator("#rate-limit").fill("2.5")
    page.keyboard.press("Enter")
    expect(page.locator("#access-outcome")).to_contain_text("2.5 images a second")

    page.get_by_text("All other fields").click()
    typed = {"coverage": "40%", "audit_rate": "0,2", "traffic.unknown": "0", "version": "1"}
    for name, text in (typed | {"traffic.classes": "red = 50%"}).items():
        page.locator(f"[name='{name}']").fill(text)
    page.locator("[name=accept_labels]").select_option(["red", "blue"])
    page.locator("[name=score]").select_option("msp")
    page.locator("[name=trust]").check()
    page.get_by_role("button", name="Apply").dblclick()
    expect(page.locator("#preview")).to_contain_text("Expected to accept")
    tenant = client.get("/v1/tenants/shop").json()
    names = "revision", "max_risk", "coverage", "audit_rate", "version", "score", "trust"
    assert [tenant[name] for name in names] == [2, None, 0.4, 0.2, 1, "msp", True]
    assert tenant["traffic"] == {"corrupted": 0.3, "unknown": 0, "classes": {"red": 0.5}}
    assert tenant["accept_labels"] == ["blue", "red"]
    fields = page.evaluate("[...document.forms.policy.elements].map((own) => own.name)")
    policy = client.get("/openapi.json").json()["components"]["schemas"]["Policy"]["properties"]
    assert set(policy) - {name.split(".")[0] for name in fields} == {"weights", "negate"}

    expect(page.locator("#history-rows tr")).to_have_count(2)
    page.get_by_label("Weight of night").fill("0.2")
    page.keyboard.press("Enter")
    answer(page, "Apply anyway", "weight 0.2")
    expect(page.locator("#adapter-outcome")).to_contain_text("is set")
    assert client.get("/v1/tenants/shop").json()["weights"] == {"night": 0.2}
    page.get_by_role("button", name="Delete the tenant").click()
    answer(page, "Delete", "for good")
    expect(page.locator("#tenant-rows tr")).to_have_count(1)
    page.get_by_role("link", name="default").click()
    page.get_by_role("button", name="Delete night").click()
    answer(page, "Delete")
    expect(page.locator("#adapters li")).to_have_count(2)


def test_trouble_comes_first_is_counted_under_a_filter_and_names_its_cause(
    model_with_images, transformer, tmp_path, visit
):
    backbones.peft_adapter(transformer, poor := tmp_path / "poor", 9, strength=3)
    with serving(model_with_images, tmp_path / "state") as client:
        Shop(client, "zoo", new=0, alpha=0).send(40, unknown=1)
        page = visit(client)
        expect(page.locator("#tenant-rows tr").first).to_contain_text("Rejecting too much")
        page.locator("#filter").fill("def")
        expect(page.locator("#overview-summary")).to_contain_text(
            "1 tenant, 1 in trouble among all"
        )
        client.upload("semantic", backbones.adapter_files(poor))
        client.settled()
        page.get_by_role("link", name="default").click()
        expect(page.locator("#tenant-problem")).to_contain_text("semantic went from version 1 to 2")
        page.get_by_role("button", name="Undo the swap").click()
        answer(page, "Roll back", "from version 2 to 1", "certified")
        expect(page.locator("#tenant-problem")).to_be_hidden()
        page.route("**/v1/**", lambda route: None)
        page.reload()
        expect(page.locator("#loading")).to_be_visible()
        page.close()


def test_a_label_that_someone_else_gave_meanwhile_stays_in_both_views(client, visit):
    shop = Shop(client, audit_rate=0, threshold=1)
    shop.send(60)
    page = visit(client, "#/review/default")
    outcome, theirs = page.locator("#review-outcome"), {shown(page): "blue"}
    shop.give(theirs)
    page.keyboard.press("3")
    expect(outcome).to_contain_text("Not saved for 1 picture. Someone else")
    expect(page.locator("#review-undo")).to_be_disabled()

    group = shop.get("/groups")["groups"][0]["ids"]
    page.get_by_role("button", name="Groups").click()
    expect(page.locator("#group-pictures img[src]")).to_have_count(len(group))
    shop.give(theirs := theirs | dict.fromkeys(group[:2], "green"))
    page.keyboard.press("3")
    expect(outcome).to_contain_text("Not saved for 2 pictures")
    assert labels(shop) == dict.fromkeys(group, "red") | theirs
    shop.give(theirs := theirs | {group[2]: "blue"})
    page.keyboard.press("u")
    eventually(lambda: page.wait_for_timeout(50) or labels(shop) == theirs)


def test_keys_keep_their_meaning_and_no_decision_is_forgotten_unasked(
    model_folder, tmp_path, visit
):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        shop = Shop(client, "shop", audit_rate=0, threshold=1)
        shop.send(12)
        page = visit(client, viewport={"width": 375, "height": 667})
        page.locator("#key").fill(client.issue("shop", "review")["key"])
        page.keyboard.press("Enter")
        given = {(last := shown(page)): "zebra"}
        expect(page.locator("#classes button").first).to_be_in_viewport(ratio=1)
        page.locator("#class-search").fill("zebra")
        page.keyboard.press("Shift+Enter")
        given[last := shown(page, last)] = "ant"
        page.locator("#class-search").fill("ant")
        page.keyboard.press("Shift+Enter")
        eventually(lambda: page.wait_for_timeout(50) or labels(shop) == given)
        page.reload()
        given[last := shown(page, last)] = "zebra"
        page.keyboard.press("4")
        given[last := shown(page, last)] = "ant"
        page.get_by_role("button", name="ant", exact=True).click()
        last = shown(page, last)
        given[last] = next(own["answer"] for own in shop.queue() if own["id"] == last)
        page.keyboard.press("Enter")
        eventually(lambda: page.wait_for_timeout(50) or len(labels(shop)) == len(given))
        assert labels(shop) == given

        page.route("**/v1/feedback?*", lambda route: route.abort())
        shown(page, last)
        page.keyboard.press("x")
        page.get_by_role("button", name="Forget key").click()
        answer(page, "Cancel", "1 decision not saved")
        page.close()
