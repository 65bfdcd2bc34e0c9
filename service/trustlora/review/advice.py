"""A tenant's queue in figures, and the next step that would automate more of its traffic."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import func, select

from trustlora.decision import certify
from trustlora.decision.audited import FEWEST_LABELS
from trustlora.feedback.label_store import LabelStore
from trustlora.review.certifying import CertifyingStore
from trustlora.review.roles import CERTIFYING_SHARE
from trustlora.review.store import PictureStore
from trustlora.store.tables import kept_pictures as kept
from trustlora.tenants.tenant import Tenant

# The estimate is the size at which half of all samples would pass.
_MARGIN = 1.5
_FEWEST_NEW_LABELS = 30

Action = Literal["keep", "audit", "label", "wait", "improve", "certify", "promote"]


@dataclass(frozen=True)
class Advice:
    """What to do next."""

    action: Action
    text: str
    version: int | None = None
    """The one to certify or to promote."""


@dataclass(frozen=True)
class QueueSummary:
    """A tenant's kept pictures, the classes that a reviewer can choose from, and the next step."""

    open: int
    open_audited: int
    skipped: int
    labelled: int
    labelled_audited: int
    size: int
    """Of all that is kept, in bytes."""
    dropped: int
    """Ever: to make room, or as a further copy of a picture that was waiting."""
    labels: list[str]
    new_classes: list[str]
    """Named by reviewers, and not yet the model's."""
    advice: Advice


class Advisor:
    """Sums up queues. It counts labels and reads none, since looking would spend the 5%."""

    def __init__(self, store: PictureStore, labels: LabelStore) -> None:
        self._store = store
        self._labels = labels
        self._certifying = CertifyingStore(store.database)

    def summary(self, tenant: Tenant, staged: list[int], *, is_busy: bool) -> QueueSummary:
        """`staged` has its model's versions after the present one. `is_busy` is for a job on it."""
        name, known = tenant.name, tenant.runtime.labels
        test = self._certifying.latest_test(name, tenant.plan.policy.model)
        kind = kept.c.audit, kept.c.status
        query = select(*kind, func.count()).filter_by(tenant=name).group_by(*kind)
        later = select(func.count()).select_from(kept).filter_by(tenant=name, status="labelled")
        later = later.where(kept.c.issued_at > (test.last_picture_at if test else 0))
        with self._store.database.reading() as connection:
            counts = Counter({(row[0], row[1]): row[2] for row in connection.execute(query)})
            fresh = connection.scalar(later) or 0

        def both(status: str) -> int:
            return counts[True, status] + counts[False, status]

        if is_busy:
            advice = Advice("wait", "A job is at work on the next version.")
        elif test and test.is_certified and test.version in staged:
            text = f"Version {test.version} is certified on this tenant's own pictures. "
            advice = Advice("promote", text + "Compare it, and promote it.", test.version)
        elif test and test.is_certified and _has_lost_it(tenant, test.version):
            text = (
                "Its certificate was for another mix or score. Test it on its kept pictures again."
            )
            advice = Advice("certify", text, tenant.serving_version)
        else:
            advice = self._to_improve(tenant, counts, fresh)
        totals = self._store.totals(name)
        return QueueSummary(
            open=both("open"),
            open_audited=counts[True, "open"],
            skipped=both("skipped"),
            labelled=both("labelled"),
            labelled_audited=counts[True, "labelled"],
            size=totals.size,
            dropped=totals.dropped,
            labels=known,
            new_classes=[own for own in self._labels.new_classes(name) if own not in known],
            advice=advice,
        )

    def _to_improve(self, tenant: Tenant, counts: Counter[tuple[bool, str]], fresh: int) -> Advice:
        """`counts` has its kept pictures, by whether they are audited and by their status."""
        policy, waiting = tenant.plan.policy, counts[True, "open"] + counts[False, "open"]
        if policy.keep_images == "none" and not (waiting or fresh):
            return Advice("keep", "Set keep_images to review, to label rejected pictures here.")
        if (more := self._labels_needed(tenant) - counts[True, "labelled"]) > 0:
            goal = f"{100 * policy.max_risk:g}%" if policy.max_risk else "its coverage"
            text = f"About {_rounded(more)} more audited labels would certify {goal}."
            if (to_come := more - counts[True, "open"]) <= 0:
                return Advice("label", f"{text} Enough audited pictures are waiting.")
            if not policy.audit_rate:
                return Advice("audit", f"{text} No answer is being audited: raise audit_rate.")
            answers = f"{_rounded(to_come / policy.audit_rate)} more answers"
            return Advice("label", f"{text} At this audit rate, that takes {answers}.")
        if fresh >= _FEWEST_NEW_LABELS:
            return Advice(
                "improve", f"{fresh:,} new labels are ready. Improve the model with them."
            )
        if waiting:
            return Advice("label", f"{waiting:,} pictures are waiting for a label.")
        return Advice("wait", "The queue is empty. More pictures come with more traffic.")

    def _labels_needed(self, tenant: Tenant) -> int:
        """The audited labels that a certificate would take, on traffic as good as calibration's."""
        decider, risk = tenant.plan.decider, tenant.plan.policy.max_risk
        if tenant.plan.policy.threshold is not None:
            return 0
        needed: float = FEWEST_LABELS
        if risk is not None:
            chance = self._certifying.chance(tenant.name, 0) / certify.STARTS
            usual = decider.table.everything(decider.rule)
            likely = certify.images_to_certify(usual, risk, chance) if len(usual) else None
            needed = max(needed, _MARGIN * max(likely or 0, certify.fewest_accepted(risk, chance)))
        return math.ceil(needed / CERTIFYING_SHARE)


def _has_lost_it(tenant: Tenant, tested: int) -> bool:
    """Whether a tenant has labels that certified its version, and that its plan cannot use."""
    is_current = tested >= (tenant.serving_version or 0)
    return is_current and tenant.basis[1] is not None and tenant.plan.decider.audited is None


def _rounded(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
