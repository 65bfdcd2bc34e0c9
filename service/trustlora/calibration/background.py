"""Makes exact tables for the mixes that tenants use, behind their requests."""

import logging
import threading
import time
from collections.abc import Iterable

import numpy as np

from trustlora.calibration.sets import CalibrationSet
from trustlora.calibration.tables import Outputs, make_table, run_in_batches
from trustlora.engine.scheduler import Scheduler
from trustlora.errors import Overloaded, TrustLoraError, Unavailable
from trustlora.images.preprocess import Pixels
from trustlora.model.folder import Model
from trustlora.monitoring.metrics import Metrics
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.plan import Plan

_LOOK_SECONDS = 0.25
# A request that arrives meanwhile waits for at most this many images.
_SLICE = 8

_Key = tuple[CalibrationSet, str]

_log = logging.getLogger(__name__)


class _Abandoned(Exception):
    """Nobody waits for the table any more."""


def _key(plan: Plan) -> _Key:
    return plan.source, plan.mix.id


class Calibrator:
    """One thread, and one table at a time, in the order in which they were first needed.

    Those for mixes in use go before those for tuning.
    """

    def __init__(
        self,
        model: Model,
        tenants: TenantManager,
        worker: Scheduler,
        metrics: Metrics,
        most_pending: int,
    ) -> None:
        self._most_pending = most_pending
        self._model = model
        self._tenants = tenants
        self._worker = worker
        self._requested: dict[str, list[Plan]] = {}
        self._waiting: dict[_Key, Plan] = {}
        self._looked_at = 0.0
        metrics.pending_tables.set_function(lambda: len(self._waiting))
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, name="trustlora-calibrator", daemon=True)
        self._thread.start()

    def request(self, tenant: str, plans: Iterable[Plan]) -> None:
        """Tables for mixes that it does not use yet. They replace those it asked for before.

        These are capped. The table for a tenant's present mix is not: each has only one.
        """
        plans = list(plans)
        asked = (own for name, own in self._requested.copy().items() if name != tenant)
        others = {_key(plan) for own in asked for plan in own}
        if others and len(others.union(map(_key, plans))) > max(self._most_pending, len(others)):
            raise Overloaded(
                f"{len(others)} calibration tables are being made for others' tuning. Retry later, "
                "or raise --max-pending-tables.",
                retry_after=60,
            )
        self._requested[tenant] = plans

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._stop.is_set():
            try:
                self._look()
                if self._waiting:
                    self._make(next(iter(self._waiting.values())))
                    continue
            except Exception:  # The thread must outlive a defect, or no table would ever come.
                _log.exception("Background calibration failed.")
            self._stop.wait(_LOOK_SECONDS)

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        tenants = self._tenants.all()
        plans = [tenant.plan for tenant in tenants if tenant.plan.awaits_table]
        in_use = set(map(_key, plans))
        sources = {tenant.name: tenant.plan.source for tenant in tenants}
        for name, requested in self._requested.copy().items():
            missing = [p for p in requested if p.source is sources.get(name) and _is_missing(p)]
            if self._requested.get(name) is requested:  # It has not asked anew meanwhile.
                if missing:
                    self._requested[name] = missing
                else:
                    del self._requested[name]
            plans += missing
        wanted = {_key(plan): plan for plan in plans}
        order = sorted([*self._waiting, *wanted], key=lambda key: key not in in_use)
        self._waiting = {key: wanted[key] for key in order if key in wanted}

    def _make(self, plan: Plan) -> None:
        try:
            if _is_missing(plan):
                self._add_table(plan)
        except (_Abandoned, Unavailable):
            self._stop.wait(_LOOK_SECONDS)
            return
        except Exception as error:
            is_defect = not isinstance(error, TrustLoraError)
            _log.error("The mix %s gets no table: %s", plan.mix.id, error, exc_info=is_defect)
            plan.source.failed.add(plan.mix.id)
        self._tenants.replan(lambda tenant: _key(tenant.plan) == _key(plan))

    def _add_table(self, plan: Plan) -> None:
        def run(views: list[Pixels]) -> Outputs:
            if time.monotonic() - self._looked_at > _LOOK_SECONDS:
                self._look()
            if self._stop.is_set() or _key(plan) not in self._waiting:
                raise _Abandoned
            pixels = list(map(self._model.manifest.preprocessing.enlarge, views))
            futures = self._worker.submit(None, plan.mix, pixels)
            return tuple(map(np.stack, zip(*(future.result() for future in futures), strict=True)))

        assert plan.source.images is not None
        with plan.source.images.open() as held_out:
            outputs = run_in_batches(run, held_out.views(), _SLICE)
            plan.source.add(make_table(self._model, plan.mix, plan.coefficients, held_out, outputs))


def _is_missing(plan: Plan) -> bool:
    return plan.source.can_make(plan.mix.id) and plan.source.table(plan.mix.id) is None
