"""Real Chromium, as fixtures."""

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>x"
QUIET = [
    f"--disable-{name}"
    for name in ("gpu", "quic", "background-networking", "component-update", "sync")
]

# Only so that a failure does not hang.
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a page, which must throw nothing, break no content policy and call no other host."""
    problems, pages = [], []

    def open_page(client, place="", **context):
        page, origin = browser.new_page(**context), str(client.base_url)
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda note: "Content Security" in note.text and problems.append(note))
        own = origin, f"blob:{origin}"
        page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
        page.goto(f"{origin}/{place}")
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def answer(page, button, *words):
    """Presses a button of the dialog, which must say these words."""
    dialog = page.get_by_role("dialog")
    for word in words:
        expect(dialog).to_contain_text(word)
    dialog.get_by_role("button", name=button, exact=True).click()
    expect(dialog).to_have_count(0)
