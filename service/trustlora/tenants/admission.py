"""A bound on what requests hold at once, of which no tenant can take all."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from trustlora.errors import Overloaded

# The rest is kept for others, so that one tenant's flood cannot lock them out.
_TENANT_SHARE = 0.75


class Admission:
    def __init__(self, capacity: int, name: str, option: str, unit: str = "images") -> None:
        self._name = name
        self._option = option
        self._unit = unit
        self._capacity = capacity
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.total = 0

    @contextmanager
    def hold(self, tenant: str, amount: int) -> Iterator[None]:
        self.take(tenant, amount)
        try:
            yield
        finally:
            self.give_back(tenant, amount)

    def check(self, tenant: str, amount: int, begun_with: int = 0) -> None:
        """A tenant's only request may pass its share. `begun_with` is what that holds already."""
        own = self._held[tenant]
        over_share = own > begun_with and own + amount > _TENANT_SHARE * self._capacity
        if over_share or self.total + amount > self._capacity:
            raise Overloaded(
                f"The {self._name} is full: {self.total:,} {self._unit} are waiting, {own:,} of "
                f"them this tenant's. Retry shortly, or raise {self._option}."
            )

    def take(self, tenant: str, amount: int, begun_with: int = 0) -> None:
        with self._lock:
            self.check(tenant, amount, begun_with)
            self._held[tenant] += amount
            self.total += amount

    def give_back(self, tenant: str, amount: int) -> None:
        with self._lock:
            self.total -= amount
            self._held[tenant] -= amount
            if not self._held[tenant]:
                del self._held[tenant]
