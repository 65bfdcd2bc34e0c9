"""Which of a tenant's labels speak about a plan, and what they say.

Labels belong to the tenant's traffic, so they outlast the policy that answered. They are read in
two ways. As answered, each is held to the budget that was promised for it, whatever has changed
since. And they are judged again by the plan's budget, so that a new promise is not made against
labels that already disprove it: by its threshold where their scores are on its scale, and by their
confidence, which means the same under every mix, where they are not. A version that saw the
same pictures as a shadow is judged by what it would have answered.
"""

from collections.abc import Collection

import numpy as np

from trustlora.decision.rule import Rule
from trustlora.feedback import betting
from trustlora.feedback.audit import Audit, LabelAudit, summarise, summarise_label, with_labels
from trustlora.feedback.label_store import SHADOW, Kind, Labels, LabelStore, Run
from trustlora.monitoring.onset import last_rise
from trustlora.tenants.plan import TABLES, Plan, borrowed_reference, is_borrowed
from trustlora.tenants.tenant import Tenant


def is_broken(
    store: LabelStore, tenant: str, plan: Plan, kinds: Collection[Kind], since: float
) -> bool:
    """Whether the labels of answers after `since` show a budget broken, in a way that concerns
    this plan. `kinds` are those of which the tenant has labels."""
    if _shows_broken(store.promised(tenant, plan.reference, since)):
        return True
    if plan.threshold is not None and plan.policy.max_risk is not None:
        whole = plan.decider.rule
        rules = [whole, *whole.parts(len(plan.labels))[0].values()]
        if any(_disproves(store, tenant, plan, rule, kinds, since) for rule in rules):
            return True
    # Errors under a borrowed table may be its mix's fault, which says nothing of any other mix.
    others = {reference for reference, _ in kinds if reference} - {plan.reference}
    others -= {r for r in others if is_borrowed(r)} - {borrowed_reference(plan.mix)}
    return any(_still_stands(store, tenant, plan, reference, since) for reference in others)


def _disproves(
    store: LabelStore, tenant: str, plan: Plan, rule: Rule, kinds: Collection[Kind], since: float
) -> bool:
    """Whether the labels, judged again, break a plan's `max_risk` or one label's."""
    if any((SHADOW, scale) in kinds for scale in plan.scales):
        wrong = store.shadowed(tenant, plan, rule, since)
        if len(wrong) and betting.is_broken(betting.log_wealth(wrong, rule.value)):
            return True
    runs = [store.passing(tenant, plan, rule, since)]
    if plan.reference == TABLES and any(r != SHADOW and s not in plan.scales for r, s in kinds):
        runs.append(store.confident(tenant, plan, rule, since))
    return any(
        _shows_broken(Run(labels.with_budgets(np.full(len(labels), rule.value)), earlier))
        for labels, earlier in runs
    )


def _still_stands(store: LabelStore, tenant: str, plan: Plan, reference: str, since: float) -> bool:
    """Whether a budget was broken under another reference, with no newer evidence for this plan."""
    if not _shows_broken(run := store.promised(tenant, reference, since)):
        return False
    if plan.decider.audited and plan.decider.audited.mostly_since >= _onset(run):
        return False
    end, later = float(run.labels.issued_at[-1]), Labels.of([])
    for newer in {plan.reference, TABLES}:
        later = (later + store.promised(tenant, newer, end).labels).latest()
    return _shows_broken(Run(run.labels + later, run.earlier))


def broken_since(store: LabelStore, tenant: Tenant) -> float:
    """When the errors began that last broke one of a tenant's budgets, or 0 if none has been."""
    references = {reference for reference, _ in store.kinds(tenant.name)[tenant.name] if reference}
    runs = (store.promised(tenant.name, own, tenant.monitor.alarms.ended_at) for own in references)
    return max((_onset(run) for run in runs if _shows_broken(run)), default=0)


def _onset(run: Run) -> float:
    return float(run.labels.issued_at[last_rise(run.labels.wrong)])


def audit(store: LabelStore | None, tenant: Tenant) -> Audit:
    """The error rates that a tenant's latest labels give. With no `store` it has none."""
    plan = tenant.plan
    labels = present = Labels.of([])
    if store:
        on_scale, others = store.recent(tenant.name, plan, tenant.monitor.alarms.ended_at)
        passes = plan.decider.accepts(on_scale.score, on_scale.predicted)
        # Another mix's answers say what this one's would be like only under the same budget.
        is_alike = np.isin(np.nan_to_num(others.max_risk), [plan.policy.max_risk or 0])
        others = others.take(is_alike | tenant.is_broken)
        present = on_scale.with_passes(passes)
        labels = (present + others).latest().distinct()
    whole = summarise(
        labels.wrong[labels.passed],
        labels.confidence,
        labels.wrong,
        plan.policy.max_risk,
        is_broken=tenant.is_broken,
    )
    return with_labels(whole, _label_audits(store, tenant, present.distinct()))


def _label_audits(
    store: LabelStore | None, tenant: Tenant, present: Labels
) -> dict[str, LabelAudit]:
    """Each label's figures, from the `present` mix's answers.

    Another mix's are left out, since an answer does not record its label's budget.
    """
    plan, since, audits = tenant.plan, tenant.monitor.alarms.ended_at, {}
    named, _ = plan.decider.rule.parts(len(plan.labels))
    may_be_broken = named and tenant.is_broken and plan.threshold is not None
    kinds = store.kinds(tenant.name)[tenant.name] if store and may_be_broken else set()
    for number, rule in named.items():
        wrong = present.wrong[present.passed & (present.predicted == number)]
        broken = bool(store and kinds and _disproves(store, tenant.name, plan, rule, kinds, since))
        audits[plan.labels[number]] = summarise_label(wrong, rule.value, is_broken=broken)
    return audits


def _shows_broken(run: Run) -> bool:
    labels = run.labels
    wealth = betting.log_wealth(labels.wrong, labels.max_risk, run.earlier)
    return bool(len(labels)) and betting.is_broken(wealth)
