"""The API's tests run twice: on uvicorn alone, and through a front end."""

import pytest

from tests.support.browser import browser, visit  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def front_ends(request):
    """Every service that a test starts reads this variable."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUSTLORA_FRONT_ENDS", str(request.param))
        yield request.param


def pytest_generate_tests(metafunc):
    counts = [pytest.param(0, id="direct"), pytest.param(1, id="front end")]
    metafunc.parametrize("front_ends", counts, indirect=True, scope="module")


def pytest_collection_modifyitems(items):
    def is_repeat(item):
        given = getattr(item, "callspec", None) and item.callspec.params
        if not (given and given.get("front_ends")):
            return False
        return given.get("client") == "ray" or item.get_closest_marker("one_path")

    items[:] = [item for item in items if not is_repeat(item)]
