"""Impact: what a change does to each tenant, worked out in one way for every kind of change."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trustlora.decision.thresholds import Calibration
from trustlora.errors import Conflict, some
from trustlora.tenants.plan import Plan, is_borrowed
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
    is_admin: bool = True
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
    """What the change is about: `tenant NAME`, `adapter NAME` or `model NAME`."""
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

    def __init__(self, hurt: Sequence[Tenant], impact: list[TenantImpact], override: str) -> None:
        names = [tenant.name for tenant in hurt]
        super().__init__(
            f"Nothing changed, since {some(names)} would not be certified. {_why_not(hurt[0])} "
            f"To make the change all the same, {override}."
        )
        rows = [{"tenant": own.tenant} | own.as_json() for own in impact]
        self.details = {"impact": rows, "hurt": names}


def assess(
    proposal: Proposal, present: Mapping[str, Tenant], *, must_certify: bool
) -> list[TenantImpact]:
    """A proposal's impact. With `must_certify` it raises unless the change is safe to make."""
    impact = [
        TenantImpact(
            name, *(Outlook.of(own) if own else None for own in (present.get(name), after))
        )
        for name, after in sorted(proposal.after.items())
    ]
    if must_certify:
        await_tables(proposal)
        if hurt := find_hurt(proposal, present):
            raise NotCertified(hurt, impact, "do not wait for a certificate")
    return impact


def await_tables(proposal: Proposal) -> None:
    """Raises `TablesPending` unless each tenant that a proposal affects would have its table."""
    if waiting := [own.plan for own in proposal.after.values() if own and own.plan.awaits_table]:
        raise TablesPending(proposal.subject, waiting)


def find_hurt(proposal: Proposal, present: Mapping[str, Tenant]) -> list[Tenant]:
    """The tenants that a proposal would leave without their certificate, or accepting nothing."""
    return [
        after
        for name, after in sorted(proposal.after.items())
        if after
        and _falls_short(
            None if proposal.is_cure else present.get(name),
            after,
            proposal.subject == f"tenant {name}",
        )
    ]


def _falls_short(before: Tenant | None, after: Tenant, is_subject: bool) -> bool:
    """The tenant that a change is about must get a certificate. Any other must lose nothing.

    An alarm that was up already stops no change, since the change may be the cure.
    """
    if before is None or before.standing.calibration == "certified":
        if after.standing.calibration != "certified":
            return True
    elif is_subject or before.plan.calibration == "certified":
        is_disproved = after.is_broken and not (before.is_broken or is_subject)
        if after.plan.calibration != "certified" or is_disproved:
            return True
    return not is_subject and _accepts_nothing(after) and not (before and _accepts_nothing(before))


def _accepts_nothing(tenant: Tenant) -> bool:
    plan = tenant.plan
    return plan.threshold is None or not (plan.expected_coverage or is_borrowed(plan.reference))


def _why_not(tenant: Tenant) -> str:
    if tenant.plan.threshold is not None and _accepts_nothing(tenant):
        return f"No calibration image reaches the threshold of {tenant.name}."
    if tenant.plan.calibration != "certified":
        return tenant.plan.why_not_certified
    evidence = "audited labels" if tenant.is_broken else "recent scores"
    return f"The {evidence} of {tenant.name} speak against the promise that it would make."
