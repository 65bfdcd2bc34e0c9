"""A tenant at one moment: its plan, and the evidence on its traffic."""

from dataclasses import dataclass
from typing import Literal

from trustlora.calibration.sets import CalibrationSet
from trustlora.decision.audited import AuditedLabels
from trustlora.errors import Unavailable
from trustlora.registry.runtime import ModelRuntime
from trustlora.tenants.monitors import TrafficMonitor
from trustlora.tenants.plan import Plan, is_borrowed
from trustlora.tenants.standing import Standing

Basis = tuple[CalibrationSet, AuditedLabels | None]
"""What sets a tenant's thresholds: its calibration set, and any labels of a recalibration."""

CoverageBasis = Literal["measured", "interpolated", "observed", "borrowed", "unknown"]


@dataclass(frozen=True)
class Tenant:
    """A tenant as it is, or as a change would make it.

    Its plan never changes, so a request that holds one is whole. Only its `monitor` is live.
    """

    name: str
    revision: int
    first_revision: int
    """Lower ones were an earlier tenant's, of the same name."""
    runtime: ModelRuntime
    plan: Plan
    basis: Basis
    monitor: TrafficMonitor
    is_broken: bool
    """Whether audited labels speak against this plan."""
    load_error: str | None = None
    """Why its own version cannot be loaded. `runtime` is then another, which must not answer."""

    @property
    def serving_version(self) -> int | None:
        return None if self.load_error else self.runtime.version.number

    def check_loaded(self) -> None:
        if self.load_error:
            raise Unavailable(self.load_error)

    @property
    def standing(self) -> Standing:
        drift = self.monitor.alarms.against(self.plan) is not None
        repeats = self.monitor.is_stuck
        return Standing.of(self.plan, drift=drift, broken=self.is_broken, repeats=repeats)

    @property
    def coverage(self) -> tuple[float, CoverageBasis]:
        """The share of answers that it is expected to accept, and where that figure is from."""
        plan = self.plan
        if plan.threshold is None or self.standing.withholds_for:
            return 0.0, "measured"
        if not is_borrowed(plan.reference):
            is_measured = plan.is_exact or plan.decider.audited
            return plan.expected_coverage, "measured" if is_measured else "interpolated"
        # Another mix's table says nothing of how this one's scores lie beside the threshold.
        if (observed := self.monitor.observed_coverage(plan)) is not None:
            return observed, "observed"
        return (0.0, "unknown") if plan.awaits_table else (plan.expected_coverage, "borrowed")
