"""The dashboard's Models page, in real Chromium."""

from functools import partial

import pytest
from playwright.sync_api import expect

from tests.support.browser import answer
from tests.support.traffic import Stream
from tests.support.versions import zipped

pytestmark = pytest.mark.one_path


def upload(page, name, content):
    page.locator("#model-name").fill(name)
    page.set_input_files("#model-file", {"name": "m.zip", "mimeType": "", "buffer": content})
    page.get_by_role("button", name="Upload", exact=True).click()


def test_a_version_is_uploaded_compared_promoted_and_rolled_back(client, visit, good_version):
    client.policy(audit_rate=1)
    page = visit(client)
    page.get_by_role("link", name="Models").click()
    told, outcome = page.locator("#model-upload-outcome"), page.locator("#model-outcome")
    upload(page, "default", b"no zip")
    expect(told).to_contain_text("not a readable zip")
    upload(page, "default", zipped(good_version))
    expect(told).to_contain_text("version 2 of default, and staged")
    assert page.evaluate("document.getElementById('model-progress').value") == 1

    page.get_by_role("button", name="Compare version 2").click()
    expect(page.locator("#comparison")).to_contain_text("Too little to tell")
    page.get_by_role("button", name="Shadow its traffic").click()
    answer(page, "Shadow", "changes no answer")
    expect(page.locator("#shadow-outcome")).to_contain_text("shadows default")
    stream = Stream(client)
    stream.label(stream.send(60))
    expect(page.locator("#comparison")).to_contain_text("On 60 labelled pictures")
    expect(page.locator("#comparison")).to_contain_text("none of the classes")

    page.get_by_role("button", name="Promote version 2").click()
    answer(page, "Promote", "in place of version 1", "default", "certified")
    expect(outcome).to_contain_text("Version 2 of default is live")
    expect(page.locator("#comparison")).to_be_hidden()
    page.get_by_role("button", name="Roll back to version 1").click()
    answer(page, "Roll back")
    expect(outcome).to_contain_text("Version 1 of default is live")
    expect(page.locator("#model-history")).to_contain_text("went back from version 2 to 1")


def test_a_harmful_promotion_names_who_it_hurts_and_a_phone_can_delete_a_model(
    client, visit, bad_version, other_model
):
    client.push(bad_version)
    client.push(other_model, "signs")
    page = visit(client, "#/models", viewport={"width": 340, "height": 700})
    for button, live in (("Cancel", 1), ("Promote anyway", 2)):
        page.get_by_role("button", name="Promote version 2").click()
        answer(page, button, "default would lose the certificate", "0.0% accepted")
        expect(page.locator("#model-outcome")).not_to_contain_text("Working")
        assert client.get("/v1/models/default").json()["live"] == live
    expect(page.locator("#model-history")).to_contain_text("by force.It hurt default")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    page.get_by_role("link", name="signs").click()
    page.get_by_role("button", name="Delete the model").click()
    answer(page, "Delete", "erased for good")
    expect(page.locator("#model-links a")).to_have_text(["default"])


def test_a_question_that_someone_else_has_outdated_does_nothing(
    client, visit, good_version, uploads
):
    for number in (2, 3):
        client.push(good_version)
        client.promote(number)
    for files in (*uploads[:2], uploads[0]):
        client.upload("night", files)
    page = visit(client, "#/models")

    def outdate(button, verb, outcome, meanwhile):
        page.get_by_role("button", name=button).click()
        expect(page.get_by_role("dialog")).to_be_visible()
        meanwhile().raise_for_status()
        answer(page, verb)
        expect(page.locator(outcome)).to_contain_text("someone else changed this")

    for button, outcome, path, field in (
        ("Roll back to version 2", "#model-outcome", "/v1/models/default", "live"),
        ("Roll back night", "#adapter-outcome", "/v1/adapters/night", "version"),
    ):
        outdate(button, "Roll back", outcome, partial(client.post, f"{path}/rollback"))
        assert client.get(path).json()[field] == 2
        page.goto(f"{client.base_url}/dashboard#/tenants/default")

    page.get_by_role("navigation").get_by_role("link", name="Tenants").click()
    page.locator("#create-name").fill("shop")
    theirs = partial(client.put, "/v1/tenants/shop", json={"audit_rate": 0.4})
    outdate("Create", "Create", "#create-outcome", theirs)
    assert client.get("/v1/tenants/shop").json()["audit_rate"] == 0.4
