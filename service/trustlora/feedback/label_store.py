"""Stores the labels that people gave to predictions."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    delete,
    func,
    or_,
    select,
    tuple_,
    update,
)

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.rule import Rule
from trustlora.feedback.audit import MOST_LABELS
from trustlora.store.changes import announce
from trustlora.store.database import AnyRow, Database, upsert
from trustlora.store.tables import feedback, kept_pictures
from trustlora.store.tables import shadow_answers as shadow
from trustlora.tenants.plan import TABLES, Plan

_COLUMNS = {
    "nonce": str,
    "issued_at": float,
    "predicted": int,
    "score": float,
    "confidence": float,
    "accepted": bool,
    "passed": bool,
    "wrong": bool,
    "max_risk": float,
    "image": int,
    "series": int,
    "accepted_so_far": int,
    "rejected_so_far": int,
}
_REPLACED = ("label", "wrong", "repeated", "is_new_class", "arrival", "labelled_at", "token", "key")
_PASSED = or_(feedback.c.accepted, feedback.c.withheld)
_Condition = ColumnElement[bool]

Kind = tuple[str | None, str]
"""A label's reference and scale. The reference is None if an earlier release stored it."""
SHADOW = ""
"""In the place of a reference, for a scale that a shadow has answered on."""


@dataclass(frozen=True)
class Labels:
    """Labels of n audited answers, each field shaped (n,).

    They are in the order of their predictions, which no labeller can choose.
    """

    nonce: NDArray[np.str_]
    issued_at: Floats
    predicted: Integers
    score: Floats
    confidence: Floats
    accepted: Flags
    passed: Flags
    """Accepted, or rejected only because an alarm was up."""
    wrong: Flags
    max_risk: Floats
    """The budget that the answer was given under, or NaN."""
    image: Integers
    """The picture, which near-copies share."""
    series: Integers
    accepted_so_far: Integers
    rejected_so_far: Integers

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]]) -> "Labels":
        columns = zip(*rows, strict=True) if rows else [()] * len(_COLUMNS)
        arrays: list[Any] = list(map(np.array, columns, _COLUMNS.values()))
        return cls(*arrays)

    def __len__(self) -> int:
        return len(self.nonce)

    def __add__(self, other: "Labels") -> "Labels":
        return Labels(*map(np.append, vars(self).values(), vars(other).values()))

    def take(self, rows: Integers | Flags | slice) -> "Labels":
        return Labels(**{name: column[rows] for name, column in vars(self).items()})

    def latest(self) -> "Labels":
        """As many as an audit covers, in order."""
        return self.take(np.argsort(self.issued_at, kind="stable")[-MOST_LABELS:])

    def distinct(self) -> "Labels":
        """Only each picture's last label."""
        _, from_the_end = np.unique(self.image[::-1], return_index=True)
        return self.take(np.sort(len(self) - 1 - from_the_end))

    def with_passes(self, passed: Flags) -> "Labels":
        return replace(self, passed=passed)

    def with_budgets(self, max_risk: Floats) -> "Labels":
        return replace(self, max_risk=max_risk)


class Run(NamedTuple):
    """The latest labels of a sequence, and how many came before them."""

    labels: Labels
    earlier: int


def latest_labels(connection: Connection, most: int, *chosen: _Condition) -> Labels:
    columns = (_PASSED if name == "passed" else feedback.c[name] for name in _COLUMNS)
    query = select(*columns).where(feedback.c.audit, *chosen)
    newest_first = query.order_by(feedback.c.issued_at.desc(), feedback.c.nonce.desc())
    return Labels.of(connection.execute(newest_first.limit(most)).all()[::-1])


def label_kept_pictures(
    connection: Connection, rows: Sequence[Mapping[Any, Any]], reviewer: str | None = None
) -> None:
    """Takes the pictures of these labels, where they are kept, out of the review queue."""
    kept, names = kept_pictures.c, ("tenant", "nonce", "label")
    own = kept.tenant == bindparam("own_tenant"), kept.nonce == bindparam("own_nonce")
    change = update(kept_pictures).where(*own, kept.status != "erased")
    connection.execute(
        change.values(status="labelled", label=bindparam("own_label"), reviewer=reviewer),
        [{f"own_{name}": row[name] for name in names} for row in rows],
    )


class LabelStore:
    """The labels in the database. Its readers see each picture once, and only audited answers."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, rows: Sequence[dict[str, Any]], reviewer: str | None = None) -> None:
        """Stores one tenant's labels. A later one for a prediction replaces the earlier one.

        Of the labels for one picture under one reference, the last to come is the one that counts.
        """

        def key_of(row: dict[str, Any]) -> tuple[Any, ...]:
            passed = row["accepted"] or row["withheld"]
            return row["tenant"], row["image"], row["reference"] or "", passed, row["audit"]

        last = {key_of(row): row for row in rows}
        names = ("own_tenant", "own_image", "own_reference", "own_passed", "own_audit")
        reference = func.coalesce(feedback.c.reference, "")
        key = feedback.c.tenant, feedback.c.image, reference, _PASSED, feedback.c.audit
        same = (column == bindparam(name) for column, name in zip(key, names, strict=True))
        outdate = update(feedback).where(*same, ~feedback.c.repeated).values(repeated=True)
        marked = [row | {"used": False, "repeated": last[key_of(row)] is not row} for row in rows]
        with self._database.transaction() as connection:
            connection.execute(outdate, [dict(zip(names, own, strict=True)) for own in last])
            # From the clock, so that no number comes again after the latest labels are pruned.
            latest = select(func.max(feedback.c.arrival)).filter_by(tenant=rows[0]["tenant"])
            first = max((connection.scalar(latest) or 0) + 1, time.time_ns() // 1000)
            numbered = [row | {"arrival": first + n} for n, row in enumerate(marked)]
            upsert(connection, feedback, numbered, *_REPLACED)
            label_kept_pictures(connection, rows, reviewer)
            if audited := [row["tenant"] for row in rows if row["audit"]]:
                announce(connection, "labels", audited)

    def is_labelled_by_another(self, tenant: str, nonce: str, reviewer: str) -> bool:
        """Whether a kept picture has a label that is not this reviewer's."""
        own = select(kept_pictures.c.nonce).filter_by(tenant=tenant, nonce=nonce, status="labelled")
        query = own.where(kept_pictures.c.reviewer.is_distinct_from(reviewer))
        with self._database.reading() as connection:
            return connection.scalar(query) is not None

    def arrived(self, tenant: str, after: tuple[int, str], most: int) -> Sequence[AnyRow]:
        """A tenant's labels, audited or not, in order of arrival. A corrected one comes again."""
        order = feedback.c.arrival, feedback.c.nonce
        query = select(feedback).filter_by(tenant=tenant).where(tuple_(*order) > after)
        with self._database.reading() as connection:
            return connection.execute(query.order_by(*order).limit(most)).all()

    def new_classes(self, tenant: str) -> list[str]:
        """The names that a tenant's labels have given to classes that the model lacked."""
        query = select(feedback.c.label).filter_by(tenant=tenant, is_new_class=True).distinct()
        with self._database.reading() as connection:
            return sorted(connection.scalars(query))

    def kinds(self, tenant: str | None = None) -> dict[str, set[Kind]]:
        """The references and scales that one tenant has labels under, or that each has."""
        query = select(feedback.c.tenant, feedback.c.reference, feedback.c.scale).distinct()
        chosen = {} if tenant is None else {"tenant": tenant}
        kinds = defaultdict(set)
        with self._database.reading() as connection:
            for row in connection.execute(query.filter_by(audit=True, **chosen)):
                kinds[row.tenant].add((row.reference, row.scale))
            shadows = select(shadow.c.tenant, shadow.c.scale).filter_by(audit=True, **chosen)
            for name, scale in connection.execute(shadows.distinct()):
                if name in kinds:
                    kinds[name].add((SHADOW, scale))
        return kinds

    def promised(self, tenant: str, reference: str, since: float) -> Run:
        """The answers under one reference that passed their threshold, and had a budget."""
        chosen = feedback.c.reference == reference, _PASSED, feedback.c.max_risk.is_not(None)
        return self._run(*_counting(tenant, since), *chosen)

    def passing(self, tenant: str, plan: Plan, rule: Rule, since: float) -> Run:
        """The answers on a plan's scale that it would accept, of the classes that `rule` is for."""
        cut = _threshold(plan, plan.decider.threshold.by_class, feedback.c.predicted)
        chosen = [feedback.c.scale.in_(plan.scales), feedback.c.score >= cut]
        if allowed := rule.accept_labels:
            chosen.append(feedback.c.predicted.in_(allowed))
        if labels := plan.decider.audited:
            chosen.append(feedback.c.issued_at >= labels.since if labels.since else _under(plan))
        run = self._run(*_counting(tenant, since), *chosen)
        return Run(run.labels.distinct(), run.earlier)

    def shadowed(self, tenant: str, plan: Plan, rule: Rule, since: float) -> Flags:
        """Which were wrong, of the answers that a plan would have accepted while in the shadow."""
        own = shadow.c.tenant == feedback.c.tenant, shadow.c.nonce == feedback.c.nonce
        cut = _threshold(plan, plan.label_thresholds, shadow.c.answer)
        chosen = [shadow.c.scale.in_(plan.scales), shadow.c.score >= cut]
        if allowed := rule.accept_labels:
            chosen.append(shadow.c.answer.in_([plan.labels[n] for n in allowed]))
        if labels := plan.decider.audited:
            chosen.append(feedback.c.issued_at >= labels.since)
        query = select(feedback.c.image, feedback.c.label, shadow.c.answer).where(
            *_counting(tenant, since), *own, *chosen, feedback.c.scale.not_in(plan.scales)
        )
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(feedback.c.issued_at, feedback.c.nonce))
            return np.array([*{row.image: row.label != row.answer for row in rows}.values()], bool)

    def confident(self, tenant: str, plan: Plan, rule: Rule, since: float) -> Run:
        """The answers of any mix whose own confidence put each within a budget."""
        chosen = [feedback.c.reference == TABLES, feedback.c.confidence >= 1 - rule.value]
        if allowed := rule.accept_labels:
            by_number = feedback.c.answer.is_(None) & feedback.c.predicted.in_(allowed)
            chosen.append(by_number | feedback.c.answer.in_([plan.labels[n] for n in allowed]))
        run = self._run(*_counting(tenant, since), *chosen)
        return Run(run.labels.distinct(), run.earlier)

    def recent(self, tenant: str, plan: Plan, since: float) -> tuple[Labels, Labels]:
        """The latest answers under a plan's reference: those on its scale, and the others."""
        own = *_counting(tenant, since), _under(plan)
        is_on_scale = feedback.c.scale.in_(plan.scales)
        with self._database.reading() as connection:
            return (
                latest_labels(connection, MOST_LABELS, *own, is_on_scale),
                latest_labels(connection, MOST_LABELS, *own, ~is_on_scale),
            )

    def spent(self, tenant: str, scale: str, images: Collection[int]) -> Labels:
        """The labels of these pictures that a recalibration on this scale has used."""
        own = feedback.c.tenant == tenant, feedback.c.scale == scale, feedback.c.used
        with self._database.reading() as connection:
            return latest_labels(connection, 2**31 - 1, *own, feedback.c.image.in_(images))

    def rescored(self, tenant: str, scale: str, images: Collection[int]) -> Sequence[AnyRow]:
        """The image, score and answer of these audited pictures, as another version saw them."""
        query = select(shadow.c.image, shadow.c.score, shadow.c.answer)
        own = query.filter_by(tenant=tenant, scale=scale, audit=True)
        with self._database.reading() as connection:
            return connection.execute(own.where(shadow.c.image.in_(images))).all()

    def adopt(self, tenant: str, plan: Plan) -> bool:
        """Gives a plan's reference and budget to its labels that have none. True if any had."""
        lacking = update(feedback).filter_by(tenant=tenant, promise=plan.promise, reference=None)
        filled = lacking.values(reference=plan.reference, max_risk=plan.policy.max_risk)
        with self._database.transaction() as connection:
            if is_changed := connection.execute(filled).rowcount > 0:
                announce(connection, "labels", [tenant])
        return is_changed

    def prune(self, before: float, sparing: Collection[str]) -> int:
        """Deletes the labels of older answers, less the audited ones of some tenants."""
        is_spared = feedback.c.audit & feedback.c.tenant.in_(sparing)
        chosen = feedback.c.issued_at < before, ~is_spared
        with self._database.transaction() as connection:
            audited = select(feedback.c.tenant).where(*chosen, feedback.c.audit).distinct()
            if tenants := connection.scalars(audited).all():
                announce(connection, "labels", tenants)
            return connection.execute(delete(feedback).where(*chosen)).rowcount

    def _run(self, *chosen: _Condition) -> Run:
        with self._database.reading() as connection:
            labels, count = latest_labels(connection, MOST_LABELS, *chosen), MOST_LABELS
            if len(labels) == MOST_LABELS:
                count = connection.scalar(select(func.count()).where(*chosen)) or count
        return Run(labels, count - MOST_LABELS)


def _threshold(
    plan: Plan, by_label: Mapping[Any, float], label: ColumnElement[Any]
) -> ColumnElement[float] | float | None:
    return case(by_label, value=label, else_=plan.threshold) if by_label else plan.threshold


def _counting(tenant: str, since: float) -> tuple[_Condition, ...]:
    is_later = feedback.c.issued_at > since
    return feedback.c.tenant == tenant, feedback.c.audit, ~feedback.c.repeated, is_later


def _under(plan: Plan) -> _Condition:
    """Labels with no reference, which an earlier release stored, are known by their promise."""
    is_old_one = feedback.c.reference.is_(None) & (feedback.c.promise == plan.promise)
    return or_(feedback.c.reference == plan.reference, is_old_one)
