"""Impact: what a change does to each tenant, worked out in one way for every kind of change."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trustlora.decision.thresholds import Calibration
from trustlora.errors import Conflict, some
from trustlora.tenants.plan import Plan
from trustlora.tenants.standing import WarningName
from trustlora.tenants.tenant import Tenant


@dataclass(frozen=True)
class Outlook:
    """What a tenant can expect: its standing, and the share of answers that it accepts.

    `expected_coverage` is None where only another mix's table could tell.
    """

    calibration: Calibration
    expected_coverage: float | None
    warning: WarningName | None
    calibrating: bool

    @classmethod
    def of(cls, tenant: Tenant) -> Self:
        standing, (coverage, basis) = tenant.standing, tenant.coverage
        known = None if basis in ("borrowed", "unknown") else round(coverage, 4)
        return cls(standing.calibration, known, standing.warning, tenant.plan.awaits_table)


@dataclass(frozen=True)
class TenantImpact:
    """One tenant's outlook before and after a change. It is None where the tenant is not."""

    tenant: str
    before: Outlook | None
    after: Outlook | None

    def as_json(self) -> dict[str, Any]:
        """As the tenant's history keeps it."""
        before, after = self.before, self.after
        return {"before": before and vars(before), "after": after and vars(after)}


@dataclass(frozen=True)
class WriteContext:
    """Who makes a change, what they expect to be changing, and how carefully."""

    key: str | None = None
    if_match: Collection[str] | None = None
    """Revision numbers, or "*" for any."""
    may_create: bool = True
    dry_run: bool = False
    must_certify: bool = False
    """Whether the change goes live only once its tables certify."""


@dataclass(frozen=True)
class Proposal:
    """A change that has not been made yet."""

    action: str
    cause: str
    """A sentence for the history."""
    after: Mapping[str, Tenant | None]
    """Each tenant that it affects, as it would be. None deletes one."""
    subject: str
    """The tenant or the adapter that the change is about, as `tenant NAME` or `adapter NAME`."""
    is_revision: bool = False
    """Whether its one tenant gets a new revision."""
    store: Callable[[], object] = lambda: None
    """Writes whatever else changes, in the transaction that writes the history."""
    apply: Callable[[], object] = lambda: None
    """Makes that other change in memory."""
    is_cure: bool = False
    """Whether it is meant to end any alarm, so that it falls short if one stays up."""


class TablesPending(Exception):
    """A change must wait for these plans' tables, and then be proposed again."""

    def __init__(self, subject: str, plans: Sequence[Plan]) -> None:
        super().__init__(subject)
        self.subject, self.plans = subject, plans


class NotCertified(Conflict):
    """A change that was to go live only if certified, and would not have been."""

    code = "not_certified"

    def __init__(self, message: str, impact: list[TenantImpact]) -> None:
        super().__init__(message)
        self.details = {"impact": [{"tenant": own.tenant} | own.as_json() for own in impact]}


def assess(
    proposal: Proposal, present: Mapping[str, Tenant], *, must_certify: bool
) -> list[TenantImpact]:
    """A proposal's impact. With `must_certify` it raises unless the change is safe to make."""
    pairs = {name: (present.get(name), after) for name, after in sorted(proposal.after.items())}
    impact = [
        TenantImpact(name, *(Outlook.of(tenant) if tenant else None for tenant in pair))
        for name, pair in pairs.items()
    ]
    if must_certify:
        changed = {name: (before, after) for name, (before, after) in pairs.items() if after}
        if waiting := [after.plan for _, after in changed.values() if after.plan.awaits_table]:
            raise TablesPending(proposal.subject, waiting)
        if proposal.is_cure:
            changed = {name: (None, after) for name, (_, after) in changed.items()}
        is_about = {name: proposal.subject == f"tenant {name}" for name in changed}
        if hurt := [name for name in changed if _falls_short(*changed[name], is_about[name])]:
            raise NotCertified(
                f"Nothing changed, since {some(hurt)} would not be certified. "
                f"{_why_not(changed[hurt[0]][1])} To make the change all the same, do not wait "
                "for a certificate.",
                impact,
            )
    return impact


def _falls_short(before: Tenant | None, after: Tenant, is_subject: bool) -> bool:
    """The tenant that a change is about must get a certificate. Any other must lose nothing.

    An alarm that was up already stops no change, since the change may be the cure.
    """
    if before is None or before.standing.calibration == "certified":
        return after.standing.calibration != "certified"
    if is_subject or before.plan.calibration == "certified":
        return after.plan.calibration != "certified"
    return after.plan.threshold is None and before.plan.threshold is not None


def _why_not(tenant: Tenant) -> str:
    if tenant.plan.calibration != "certified":
        return tenant.plan.why_not_certified
    evidence = "audited labels" if tenant.is_broken else "recent scores"
    return f"The {evidence} of {tenant.name} speak against the promise that it would make."
