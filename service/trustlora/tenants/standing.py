"""Standing: what a reply may claim, given the evidence that is held on the tenant's traffic.

A plan's certificate is about traffic like its `reference`: the calibration images, or the labels of
a recalibration. Evidence that the traffic is otherwise belongs to the tenant, so no edit, swap or
restart removes it. It ends with newer evidence, or when a person ends it. There are two kinds: the
drift alarms here, and audited labels, which `feedback` judges.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from trustlora.decision.thresholds import Calibration
from trustlora.tenants.plan import TABLES, Plan, is_borrowed
from trustlora.tenants.warning_names import WarningName as WarningName

_MOST_KEPT = 32


@dataclass(frozen=True)
class DriftAlarm:
    """A shift of the traffic, seen in its scores. Times are seconds since the epoch."""

    reference: str
    """What the scores were compared with."""
    onset: float
    raised_at: float
    cleared_for: tuple[str, ...] = ()
    """Other references, beside which the traffic has since looked normal."""

    def holds_against(self, plan: Plan) -> bool:
        if plan.reference == self.reference:
            return True
        # Scores that are low beside another mix's table may say more of the mix than of traffic.
        if is_borrowed(self.reference) or plan.reference in self.cleared_for:
            return False
        labels = plan.decider.audited
        return not (labels and labels.mostly_since >= self.onset)


@dataclass(frozen=True)
class Alarms:
    """A tenant's drift alarms, and when a person last ended its alarms of both kinds.

    An alarm that a recalibration has answered is kept, so that undoing that brings it back.
    """

    drift: tuple[DriftAlarm, ...] = ()
    ended_at: float = 0
    normal_at: float = 0
    """The middle of the window that last cleared an alarm. Older scores raise no new one."""

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        drift = (own | {"cleared_for": tuple(own["cleared_for"])} for own in content["drift"])
        alarms = tuple(DriftAlarm(**own) for own in drift)
        return cls(alarms, content["ended_at"], content["normal_at"])

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def against(self, plan: Plan) -> DriftAlarm | None:
        """The latest alarm that holds against a plan."""
        return next((own for own in reversed(self.drift) if own.holds_against(plan)), None)

    def raised(self, alarm: DriftAlarm, plan: Plan) -> Self:
        if self.against(plan) or alarm.raised_at <= self.ended_at:
            return self
        # Only alarms of a passing reference can pile up, and those of borrowed tables go first.
        kept = sorted(self.drift, key=lambda own: not is_borrowed(own.reference))[-_MOST_KEPT:]
        return replace(self, drift=(*(own for own in self.drift if own in kept), alarm))

    def cleared(self, plan: Plan, middle: float, now: float) -> Self:
        """After a window of traffic, up to `now`, has looked normal beside a plan's reference."""
        kept = []
        for alarm in self.drift:
            if alarm.raised_at > now or not alarm.holds_against(plan):
                kept.append(alarm)
            elif plan.reference not in (TABLES, alarm.reference):
                cleared_for = (*alarm.cleared_for[-_MOST_KEPT:], plan.reference)
                kept.append(replace(alarm, cleared_for=cleared_for))
        return replace(self, drift=tuple(kept), normal_at=max(self.normal_at, middle))


@dataclass(frozen=True)
class Standing:
    """What a tenant's replies claim at one moment."""

    calibration: Calibration
    warning: WarningName | None
    drift: bool
    withholds_for: Literal["broken", "drift"] | None
    """The alarm for which the policy has every answer rejected."""

    @classmethod
    def of(cls, plan: Plan, *, drift: bool, broken: bool, repeats: bool) -> Self:
        """The one place that decides whether `certified` may be said."""
        calibration = plan.calibration
        if calibration == "certified" and (drift or broken):
            calibration = "estimated"
        warning: WarningName | None = None
        if broken or drift or repeats:
            warning = "broken" if broken else "drift" if drift else "repeats"
        if broken and plan.policy.on_broken == "reject":
            return cls(calibration, warning, drift, "broken")
        rejects = drift and plan.policy.on_drift == "reject"
        return cls(calibration, warning, drift, "drift" if rejects else None)
