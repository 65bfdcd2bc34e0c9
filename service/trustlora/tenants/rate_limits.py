"""A token bucket for each tenant, in images a second."""

import math
import time
from collections.abc import Callable

from trustlora.errors import RateLimited


class RateLimits:
    """For the event loop's thread alone."""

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
        """A bucket holds a second's worth. A larger request needs it full, and leaves a debt."""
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
