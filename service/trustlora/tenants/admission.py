"""Admission: every limit that answers a tenant's request with 429 before work is spent on it."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trustlora.errors import Overloaded, RateLimited
from trustlora.settings import Settings

# The rest is kept for others, so that one tenant's flood cannot lock them out.
_TENANT_SHARE = 0.75

_log = logging.getLogger(__name__)


class Quota:
    """A bound on the images or bytes that requests hold at once, of which no tenant takes all."""

    def __init__(self, capacity: int, name: str, option: str, unit: str = "images") -> None:
        self.total = 0
        self._capacity = capacity
        self._name = name
        self._option = option
        self._unit = unit
        self._held: dict[str, int] = {}
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, tenant: str, amount: int) -> Iterator[None]:
        self.take(tenant, amount)
        try:
            yield
        finally:
            self.give_back(tenant, amount)

    def check(self, tenant: str, amount: int, begun_with: int = 0) -> None:
        """Raises if there is no room. `begun_with` is what this request holds already.

        A tenant's only request may pass its share.
        """
        own = self._held.get(tenant, 0)
        over_share = own > begun_with and own + amount > _TENANT_SHARE * self._capacity
        if over_share or self.total + amount > self._capacity:
            raise Overloaded(
                f"The {self._name} is full: {self.total:,} {self._unit} are waiting, {own:,} of "
                f"them this tenant's. Retry shortly, or raise {self._option}."
            )

    def take(self, tenant: str, amount: int, begun_with: int = 0) -> None:
        with self._lock:
            self.check(tenant, amount, begun_with)
            self._held[tenant] = self._held.get(tenant, 0) + amount
            self.total += amount

    def give_back(self, tenant: str, amount: int) -> None:
        with self._lock:
            self.total -= amount
            if left := self._held.pop(tenant, 0) - amount:
                self._held[tenant] = left


class RateLimiter:
    """A token bucket for each tenant, in images a second. For the event loop's thread alone."""

    def __init__(
        self,
        default: float | None,
        own_limit: Callable[[str], float | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._default = default
        self._own_limit = own_limit
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}

    def of(self, tenant: str) -> float | None:
        return self._own_limit(tenant) or self._default

    def check(self, tenant: str, images: int, *, spend: bool) -> None:
        """Raises if the tenant's bucket, which holds a second's worth, lacks so many images.

        A larger request needs the bucket full, and leaves a debt.
        """
        if not (rate := self.of(tenant)):
            return
        size, now = max(rate, 1), self._clock()
        tokens, then = self._buckets.get(tenant, (size, now))
        tokens = min(tokens + (now - then) * rate, size)
        if (lacking := min(images, size) - tokens) > 0:
            raise RateLimited(
                f"The tenant {tenant} is over its limit of {rate:g} images a second. Slow down, "
                f"or have the admin raise --rate-limit or PUT /v1/tenants/{tenant}/limits.",
                retry_after=math.ceil(lacking / rate),
            )
        if spend:
            self._buckets[tenant] = tokens - images, now


def body_quota(settings: Settings) -> Quota:
    """The quota for request bodies. Each process that reads them has its own."""
    most = max(settings.max_buffered_bytes, settings.max_request_bytes, settings.max_adapter_bytes)
    if most > settings.max_buffered_bytes:
        _log.warning(
            "--max-buffered-bytes is raised to %d, so that the largest body fits. "
            "Lower --max-request-bytes and --max-adapter-bytes with it.",
            most,
        )
    return Quota(most, "memory for requests", "--max-buffered-bytes", "bytes")


class AdmissionController:
    """The quotas and rate limits that all models share."""

    def __init__(self, settings: Settings, own_rate_limit: Callable[[str], float | None]) -> None:
        self.queue = Quota(settings.queue_size, "queue", "--queue-size")
        """It counts images from before decoding, which is work and memory too."""
        size = max(settings.trust_queue_size, settings.max_request_images)
        self.trust_queue = Quota(size, "TRUST queue", "--trust-queue-size")
        """Apart, so that slow TRUST requests never fill the queue of ordinary ones."""
        self.rate_limiter = RateLimiter(settings.rate_limit, own_rate_limit)
        self.trial_limiter = RateLimiter(settings.rate_limit, own_rate_limit)
        """For `explain`, so that trying a picture takes nothing from a tenant's traffic."""
        self._most_calls = settings.max_tenant_calls
        self._calls: Counter[str] = Counter()

    def check(self, tenant: str, images: int = 1, *, spend: bool = False) -> None:
        """Raises if the queue or the tenant's rate limit has no room for so many images.

        A request that the queue refuses does not count against the rate limit.
        """
        self.queue.check(tenant, images)
        self.rate_limiter.check(tenant, images, spend=spend)

    @contextmanager
    def call(self, tenant: str) -> Iterator[None]:
        """Holds a place for a call other than a prediction, which all share one pool of threads."""
        if self._calls[tenant] >= self._most_calls:
            raise Overloaded(
                f"The tenant {tenant} has {self._most_calls} calls under way, besides predictions. "
                "Retry shortly, or raise --max-tenant-calls."
            )
        self._calls[tenant] += 1
        try:
            yield
        finally:
            self._calls -= Counter([tenant])
