"""Compares two versions on the same pictures of one tenant's traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import binomtest

from trustlora.decision.arrays import Flags
from trustlora.errors import Conflict, InvalidInput
from trustlora.feedback.audit import FEWEST_FOR_ERROR
from trustlora.feedback.shadow_store import Pair, ShadowStore
from trustlora.tenants.impact import Outlook
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.tenant import Tenant

_FEWEST_LABELS = 30
_LEVEL = 0.05

Verdict = Literal["too_little", "better", "worse", "mixed", "no_clear_difference"]
_VERDICTS: dict[frozenset[int], Verdict] = {
    frozenset(): "no_clear_difference",
    frozenset({1}): "better",
    frozenset({-1}): "worse",
    frozenset({1, -1}): "mixed",
}


@dataclass(frozen=True)
class Rate:
    """`count` of `total`, with its exact 95% interval. The share is None where `total` is 0."""

    count: int
    total: int
    share: float | None
    low: float
    high: float

    @classmethod
    def of(cls, flags: Flags) -> "Rate":
        count, total = int(flags.sum()), len(flags)
        if not total:
            return cls(0, 0, None, 0, 1)
        low, high = binomtest(count, total).proportion_ci()
        return cls(count, total, count / total, float(low), float(high))


@dataclass(frozen=True)
class Side:
    """One version on the pictures, under the tenant's present policy."""

    version: int
    outlook: Outlook
    """What its calibration promises the tenant."""
    accepted: Rate
    """Of all the pictures."""
    errors: Rate
    """Of the labelled pictures, accepted or not. One of none of its classes is always an error."""
    accepted_errors: Rate
    """Of the labelled pictures that it accepts. This is what `max_risk` bounds."""


@dataclass(frozen=True)
class ClassErrors:
    """Each version's errors on the pictures of one true class."""

    label: str | None
    """None for the pictures of none of the classes."""
    live: Rate
    staged: Rate
    live_accepted: Rate
    """The share of them that it gets wrong and also accepts."""
    staged_accepted: Rate


@dataclass(frozen=True)
class Comparison:
    """The version that serves a tenant, beside another, on the pictures that both have seen."""

    model: str
    tenant: str
    pictures: int
    """Near-copies count once."""
    labelled: int
    """The audited ones with a label. Other labels are no random sample, and are left out."""
    agreement: Rate
    """The share on which both give the same label."""
    live: Side
    staged: Side
    classes: list[ClassErrors]
    verdict: Verdict
    """Of the staged version."""
    summary: str


class _Answers:
    """One version's column of some pairs, each field shaped (pictures,)."""

    def __init__(self, tenant: Tenant, pairs: Sequence[Pair], column: int) -> None:
        numbers = {label: number for number, label in enumerate(tenant.plan.labels)}
        answers = np.array([numbers.get(pair.answers[column], -1) for pair in pairs], int)
        scores = np.array([pair.scores[column] for pair in pairs])
        self.tenant = tenant
        self.wrong = np.array([pair.answers[column] != pair.label for pair in pairs], bool)
        self.accepted = tenant.plan.decider.accepts(scores, answers)

    def side(self, labelled: Flags) -> Side:
        return Side(
            version=self.tenant.runtime.version.number,
            outlook=Outlook.of(self.tenant),
            accepted=Rate.of(self.accepted),
            errors=Rate.of(self.wrong[labelled]),
            accepted_errors=Rate.of(self.wrong[labelled & self.accepted]),
        )


def compare_versions(
    tenants: TenantManager, store: ShadowStore, model: str, number: int, name: str
) -> Comparison:
    """It raises `VersionPending` if the version is not loaded yet."""
    tenants.registry.catalog.version(model, number)
    tenant = tenants.get(name)
    if (own_model := tenant.plan.policy.model) != model:
        raise InvalidInput(f"The tenant {name} uses the model {own_model}, not {model}.")
    tenant.check_loaded()
    if number == tenant.serving_version:
        raise Conflict(f"Version {number} serves {name} already. Compare another with it.")
    other = tenants.with_changes(tenant, {"version": number}, checked=False)
    return _compare(tenant, other, store.pairs(name, tenant.plan.scale, other.plan.scale))


def _compare(tenant: Tenant, other: Tenant, pairs: Sequence[Pair]) -> Comparison:
    live, staged = _Answers(tenant, pairs, 0), _Answers(other, pairs, 1)
    labelled = np.array([pair.audit and pair.is_labelled for pair in pairs], bool)
    labels = np.array([pair.label for pair in pairs], object)
    classes = []
    for label in sorted(set(labels[labelled]), key=lambda own: (own is None, own)):
        own = labelled & (labels == label)
        errors = [Rate.of(each.wrong[own]) for each in (live, staged)]
        accepted = [Rate.of((each.wrong & each.accepted)[own]) for each in (live, staged)]
        classes.append(ClassErrors(label, *errors, *accepted))
    verdict, summary = _judge(live, staged, labelled)
    return Comparison(
        model=tenant.plan.policy.model,
        tenant=tenant.name,
        pictures=len(pairs),
        labelled=int(labelled.sum()),
        agreement=Rate.of(np.array([pair.answers[0] == pair.answers[1] for pair in pairs], bool)),
        live=live.side(labelled),
        staged=staged.side(labelled),
        classes=classes,
        verdict=verdict,
        summary=summary,
    )


def _judge(live: _Answers, staged: _Answers, labelled: Flags) -> tuple[Verdict, str]:
    number, policy = staged.tenant.runtime.version.number, live.tenant.plan.policy
    if (count := int(labelled.sum())) < _FEWEST_LABELS:
        cure = f"Label {_FEWEST_LABELS - count} more of its audited answers at least."
        if policy.shadow != number:
            cure = f'Set "shadow": {number} in its policy, and label its audited answers.'
        elif staged.tenant.plan.awaits_its_scale:
            cure = f"The shadow begins once version {number} has a table for its mix."
        seen = f"both versions have seen {len(labelled):,} pictures of {live.tenant.name}"
        return "too_little", f"Too little to tell: {seen}, and {count} have a label. {cure}"

    by_errors = _sign(live.wrong[labelled], staged.wrong[labelled])
    by_share = _sign(staged.accepted, live.accepted)
    findings = [
        f"makes {('no clearly different number of', 'fewer', 'more')[by_errors]} errors",
        f"accepts {('no clearly different share', 'more', 'less')[by_share]}",
    ]
    # Accepting more is no gain where it comes with more errors among the accepted.
    wrongly = [(own.wrong & own.accepted)[labelled] for own in (live, staged)]
    risk = Rate.of(staged.wrong[labelled & staged.accepted])
    is_over = risk.total >= FEWEST_FOR_ERROR and risk.low > (policy.max_risk or 1)
    signs = {by_errors, by_share}
    if is_over or staged.tenant.is_broken > live.tenant.is_broken:
        signs = {-1}
        findings.append("breaks the error budget")
    elif _sign(*wrongly) < 0 and not risk.high <= (policy.max_risk or 0):
        signs.add(-1)
        findings.append("accepts more wrong answers")
    summary = f"On {count:,} labelled pictures, version {number} {', and '.join(findings)}."
    return _VERDICTS[frozenset(signs - {0})], summary


def _sign(first: Flags, second: Flags) -> int:
    """1 if `first` is true clearly more often, -1 if `second` is, or 0: McNemar's exact test."""
    only_first, only_second = int((first & ~second).sum()), int((second & ~first).sum())
    if (
        only_first == only_second
        or binomtest(only_first, only_first + only_second).pvalue >= _LEVEL
    ):
        return 0
    return 1 if only_first > only_second else -1
