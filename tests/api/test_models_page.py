"""The dashboard's Models page, in real Chromium."""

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
