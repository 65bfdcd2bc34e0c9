"""The bound on the queue. It counts images from before decoding, which is work and memory too."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from trustlora.errors import Overloaded

# The rest is kept for others, so that one tenant's flood cannot lock them out.
_TENANT_SHARE = 0.75


class Admission:
    def __init__(self, capacity: int, name: str = "queue", option: str = "--queue-size") -> None:
        self._name = name
        self._option = option
        self._capacity = capacity
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.total = 0

    @contextmanager
    def hold(self, tenant: str, images: int) -> Iterator[None]:
        with self._lock:
            own = self._held[tenant]
            over_share = own > 0 and own + images > _TENANT_SHARE * self._capacity
            if over_share or self.total + images > self._capacity:
                raise Overloaded(
                    f"The {self._name} is full: {self.total} images are waiting, {own} of them "
                    f"this tenant's. Retry shortly, or raise {self._option}."
                )
            self._held[tenant] += images
            self.total += images
        try:
            yield
        finally:
            with self._lock:
                self.total -= images
                self._held[tenant] -= images
                if not self._held[tenant]:
                    del self._held[tenant]
