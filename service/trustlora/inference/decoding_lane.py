"""A lane of the decoder pool: a queue in which tenants take turns at a budget of pixels."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class DecodingLane(Generic[_Item]):
    """A blocking queue that hands out an item only when its cost fits in what is left of a budget.

    Nothing overtakes the item whose turn it is, so cheap items cannot starve a costly one. An item
    that costs more than the whole budget goes when nothing else holds any of it.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held = 0
        self._waiting: OrderedDict[str, deque[tuple[_Item, int]]] = OrderedDict()
        self._changed = threading.Condition()
        self._is_closed = False

    @property
    def held(self) -> int:
        """The cost that has been taken and not yet released."""
        return self._held

    def resize(self, budget: int) -> None:
        with self._changed:
            self._budget = budget
            self._wake_next()

    def put(self, tenant: str, items: Sequence[_Item], cost: int = 0) -> None:
        """Queues one or more items, each of which costs `cost`."""
        with self._changed:
            self._waiting.setdefault(tenant, deque()).extend((item, cost) for item in items)
            self._changed.notify(len(items))

    def take(self) -> tuple[_Item, int] | None:
        """Waits for the next item, and holds its cost. None once the lane is closed and empty."""
        with self._changed:
            self._changed.wait_for(self._is_ready)
            taken = None
            if self._waiting:
                tenant, turns = self._waiting.popitem(last=False)
                taken = turns.popleft()
                self._held += taken[1]
                if turns:
                    self._waiting[tenant] = turns
            self._wake_next()
            return taken

    def try_hold(self, cost: int) -> bool:
        """Holds a cost that was learnt after its item was taken, if it fits now."""
        with self._changed:
            if fits := self._fits(cost):
                self._held += cost
            return fits

    def release(self, cost: int) -> None:
        with self._changed:
            self._held -= cost
            self._wake_next()

    def discard(self, tenant: str, is_unwanted: Callable[[_Item], bool]) -> None:
        """Drops those of a tenant's waiting items that are unwanted."""
        with self._changed:
            turns = self._waiting.get(tenant, ())
            if kept := deque(turn for turn in turns if not is_unwanted(turn[0])):
                self._waiting[tenant] = kept
            else:
                self._waiting.pop(tenant, None)
            self._wake_next()

    def close(self) -> None:
        """Lets the takers go, once they have taken all that waits."""
        with self._changed:
            self._is_closed = True
            self._wake_next()

    def _fits(self, cost: int) -> bool:
        return not self._held or self._held + cost <= self._budget

    def _is_ready(self) -> bool:
        if not self._waiting:
            return self._is_closed
        _, cost = next(iter(self._waiting.values()))[0]
        return self._fits(cost)

    def _wake_next(self) -> None:
        # One is enough, since each taker wakes the next in its turn.
        if self._is_ready():
            self._changed.notify()
