from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.errors import Overloaded, RateLimited
from trustlora.settings import Settings
from trustlora.tenants.admission import Quota, RateLimiter, body_quota

RATES = st.floats(0.01, 1000)
REQUESTS = st.lists(st.tuples(st.floats(0, 2), st.integers(1, 64)), min_size=1, max_size=60)


@given(RATES, REQUESTS)
def test_no_tenant_gets_more_than_its_rate_and_one_burst(rate, requests):
    now, granted = 0, 0
    limits = RateLimiter(rate, {}.get, lambda: now)
    for pause, images in requests:
        now += pause
        with suppress(RateLimited):
            limits.check("a", images, spend=True)
            granted += images
    assert 0 < granted <= rate * now + max(rate, 64) + 1e-6


@given(RATES, st.integers(1, 64))
def test_waiting_as_long_as_it_says_is_enough(rate, images):
    now = 0
    limits = RateLimiter(None, {"a": rate}.get, lambda: now)
    limits.check("a", 2000, spend=True)
    with pytest.raises(RateLimited) as refusal:
        limits.check("a", images, spend=True)
    now += refusal.value.retry_after + 1e-6
    limits.check("a", images, spend=True)
    limits.check("unlimited", 10**9, spend=True)


def test_a_flood_leaves_room_for_others_and_room_comes_back():
    quota = Quota(8, "queue", "--queue-size")
    with ExitStack() as held:
        held.enter_context(quota.hold("flood", 6))
        with pytest.raises(Overloaded):
            held.enter_context(quota.hold("flood", 1))
        held.enter_context(quota.hold("quiet", 2))
        with pytest.raises(Overloaded):
            held.enter_context(quota.hold("third", 1))
    with quota.hold("flood", 8):
        assert quota.total == 8


def test_a_buffer_too_small_for_the_largest_body_is_raised_aloud(caplog):
    body_quota(Settings())
    assert not caplog.text
    sizes = {"max_buffered_bytes": 2000, "max_request_bytes": 3000, "max_adapter_bytes": 5000}
    body_quota(Settings(**sizes)).take("a", 5000)
    assert "--max-buffered-bytes is raised to 5000" in caplog.text
