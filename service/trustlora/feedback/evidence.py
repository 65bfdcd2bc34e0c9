"""Which of a tenant's labels speak about a plan, and what they say.

Labels belong to the tenant's traffic, so they outlast the policy that answered. They are read in
two ways. As answered, each is held to the budget that was promised for it, whatever has changed
since. And where their scores are on the plan's scale, they are judged again by its threshold and
its budget, so that a new promise is not made against labels that already disprove it.
"""

from collections.abc import Iterable

import numpy as np

from trustlora.feedback import betting
from trustlora.feedback.audit import Audit, summarise
from trustlora.feedback.label_store import Labels, LabelStore, Run
from trustlora.tenants.plan import TABLES, Plan, is_borrowed
from trustlora.tenants.tenant import Tenant


def is_broken(
    store: LabelStore, tenant: str, plan: Plan, references: Iterable[str], since: float
) -> bool:
    """Whether the labels of answers after `since` show a budget broken, in a way that concerns
    this plan. `references` are those under which the tenant has labels."""
    if _shows_broken(store.promised(tenant, plan.reference, since)):
        return True
    if plan.threshold is not None and plan.policy.max_risk is not None:
        passing = store.passing(tenant, plan, since)
        budgets = np.full(len(passing.labels), plan.policy.max_risk)
        if _shows_broken(Run(passing.labels.with_budgets(budgets), passing.earlier)):
            return True
    # A recalibration is newer evidence than the others. And errors under a borrowed table may be
    # its mix's fault, which says nothing of the traffic.
    for reference in () if plan.decider.audited else references:
        if reference == plan.reference or is_borrowed(reference):
            continue
        if _shows_broken(run := store.promised(tenant, reference, since)):
            # Labels that have come since may have taken its evidence back.
            end, later = float(run.labels.issued_at[-1]), Labels.of([])
            for newer in {plan.reference, TABLES}:
                later = (later + store.promised(tenant, newer, end).labels).latest()
            if _shows_broken(Run(run.labels + later, run.earlier)):
                return True
    return False


def audit(store: LabelStore | None, tenant: Tenant) -> Audit:
    """The error rates that a tenant's latest labels give. With no `store` it has none."""
    plan, labels = tenant.plan, Labels.of([])
    if store:
        on_scale, others = store.recent(tenant.name, plan, tenant.monitor.alarms.ended_at)
        cut = np.inf if plan.threshold is None else plan.threshold
        passes = (on_scale.score >= cut) & plan.decider.rule.allows(on_scale.predicted)
        # Another mix's answers say what this one's would be like only under the same budget.
        is_alike = np.isin(np.nan_to_num(others.max_risk), [plan.policy.max_risk or 0])
        others = others.take(is_alike | tenant.is_broken)
        labels = (on_scale.with_passes(passes) + others).latest().distinct()
    return summarise(
        labels.wrong[labels.passed],
        labels.confidence,
        labels.wrong,
        plan.policy.max_risk,
        is_broken=tenant.is_broken,
    )


def _shows_broken(run: Run) -> bool:
    labels = run.labels
    wealth = betting.log_wealth(labels.wrong, labels.max_risk, run.earlier)
    return bool(len(labels)) and betting.is_broken(wealth)
