"""The calibrator, which makes the tables of the mixes that tenants use, behind requests."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from trustlora.background import BackgroundLoop
from trustlora.calibration.int8_tables import make_int8_table
from trustlora.calibration.sets import CalibrationSet
from trustlora.calibration.tables import make_table, run_in_batches
from trustlora.decision.table import Table
from trustlora.engine.jobs import Arrays
from trustlora.errors import Overloaded, TrustLoraError, Unavailable
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.folder import ModelInfo

_LOOK_SECONDS = 0.25
# A request that arrives meanwhile waits for at most this many images.
_SLICE = 8

_Key = tuple[CalibrationSet, str]

_log = logging.getLogger(__name__)


class TableUser(Protocol):
    """The part of a tenant's plan that says which table it needs."""

    @property
    def source(self) -> CalibrationSet: ...
    @property
    def mix(self) -> Mix: ...
    @property
    def coefficients(self) -> dict[str, float]: ...
    @property
    def awaits_table(self) -> bool: ...
    @property
    def awaits_int8_table(self) -> bool: ...
    @property
    def is_int8(self) -> bool: ...


class TableMaker(Protocol):
    """The model that a calibration set belongs to."""

    @property
    def model(self) -> ModelInfo: ...
    def run_in_background(self, mix: Mix, views: list[Pixels], *, int8: bool) -> Arrays: ...


class _Request(NamedTuple):
    plans: list[TableUser]
    twins: bool


class _Abandoned(Exception):
    """Nobody waits for the table any more, or another is needed sooner."""


def _key(plan: TableUser) -> _Key:
    return plan.source, plan.mix.id


class Calibrator:
    """Makes one table at a time, in the order in which they were first needed.

    Those for mixes in use go before those that were only requested. Twins in int8 come last, and
    give way to any other table, which a certificate waits for. `plans` gives the plans in use.
    `maker_of` gives None for a set that has been replaced, or whose version has been closed.
    `on_table` gets each table to store, or None for a mix whose table is there or is impossible.
    """

    def __init__(
        self,
        maker_of: Callable[[CalibrationSet], TableMaker | None],
        plans: Callable[[], Sequence[TableUser]],
        on_table: Callable[[CalibrationSet, str, Table | None], None],
        most_pending: int,
    ) -> None:
        self.loop = BackgroundLoop("calibrator", self._step, _LOOK_SECONDS)
        self._maker_of = maker_of
        self._plans = plans
        self._on_table = on_table
        self._most_pending = most_pending
        self._requested: dict[str, _Request] = {}
        self._waiting: dict[_Key, TableUser] = {}
        self._lacks_only_twin: dict[_Key, bool] = {}
        self._looked_at = 0.0

    @property
    def pending(self) -> int:
        return len(self._waiting)

    def request(self, purpose: str, plans: Iterable[TableUser], *, twins: bool = False) -> None:
        """Asks for the tables of mixes that are not in use yet, in place of this purpose's last.

        These are capped. The table for a tenant's present mix is not: each has only one. Without
        `twins`, a table in int8 is made only for a plan that no other would certify.
        """
        plans = list(plans)
        asked = (own.plans for name, own in self._requested.copy().items() if name != purpose)
        others = {_key(plan) for own in asked for plan in own}
        if others and len(others.union(map(_key, plans))) > max(self._most_pending, len(others)):
            raise Overloaded(
                f"{len(others)} calibration tables are being made for others. Retry later, "
                "or raise --max-pending-tables.",
                retry_after=60,
            )
        self._requested[purpose] = _Request([*{_key(plan): plan for plan in plans}.values()], twins)

    def is_working_on(self, purpose: str) -> bool:
        return purpose in self._requested

    def _step(self) -> None:
        self._look()
        while self._waiting and not self.loop.stopping.is_set():
            self._make(next(iter(self._waiting.values())))
            self._look()

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        plans = [plan for plan in self._plans() if plan.awaits_table or plan.awaits_int8_table]
        in_use = set(map(_key, plans))
        for name, requested in self._requested.copy().items():
            asked, twins = requested
            missing = [p for p in asked if self._maker_of(p.source) and _missing(p, twins)]
            if self._requested.get(name) is requested:  # It has not asked anew meanwhile.
                if missing:
                    self._requested[name] = _Request(missing, twins)
                else:
                    del self._requested[name]
            plans += missing
        wanted = {_key(plan): plan for plan in plans}
        self._lacks_only_twin = {key: key[0].table(key[1]) is not None for key in wanted}
        order = [key for key in (*self._waiting, *wanted) if key in wanted]
        order.sort(key=lambda key: (self._lacks_only_twin[key], key not in in_use))
        self._waiting = {key: wanted[key] for key in order}

    def _make(self, plan: TableUser) -> None:
        table, name = None, _missing(plan, twin=True)
        try:
            table = self._table_of(plan, name) if name else None
        except _Abandoned:
            return
        except Unavailable:
            raise
        except Exception as error:
            is_defect = not isinstance(error, TrustLoraError)
            _log.error("The mix %s gets no table: %s", name, error, exc_info=is_defect)
            plan.source.failed.add(name or plan.mix.id)
        self._on_table(plan.source, name or plan.mix.id, table)

    def _table_of(self, plan: TableUser, name: str) -> Table:
        """A mix's table or, where it has one, that table with its twin."""
        if not (maker := self._maker_of(plan.source)):
            raise _Abandoned
        table = None if name == plan.mix.id else plan.source.table(plan.mix.id)

        def run(views: list[Pixels]) -> Arrays:
            if time.monotonic() - self._looked_at > _LOOK_SECONDS:
                self._look()
            if self.loop.stopping.is_set() or _key(plan) not in self._waiting:
                raise _Abandoned
            if table and not all(self._lacks_only_twin.values()):
                raise _Abandoned
            return maker.run_in_background(plan.mix, views, int8=table is not None)

        assert plan.source.images is not None
        with plan.source.images.open() as held_out:
            if table:
                twin = make_int8_table(table, held_out, partial(run_in_batches, run, size=_SLICE))
                return replace(table, int8=twin)
            outputs = run_in_batches(run, held_out.views(), _SLICE)
            return make_table(maker.model, plan.mix, plan.coefficients, held_out, outputs)


def _missing(plan: TableUser, twin: bool) -> str | None:
    """The name of the next table that a plan needs, and that can be made."""
    source, name = plan.source, plan.mix.id
    if table := source.table(name):
        if not (plan.awaits_int8_table and (twin or plan.is_int8)) or source.int8_table(table):
            return None
        name = table.int8_key
    return name if source.can_make(name) else None
