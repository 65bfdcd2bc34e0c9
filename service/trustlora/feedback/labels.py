"""Records people's labels for predictions."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trustlora.datasets.entries import fold
from trustlora.errors import (
    AlreadyLabelled,
    ForeignId,
    InvalidInput,
    NotFound,
    StaleId,
    TrustLoraError,
    UnknownLabel,
    describe,
    some,
)
from trustlora.feedback.audit import Audit
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.feedback.recalibration import Recalibrator
from trustlora.feedback.state import FeedbackState
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.policy import PLAIN_TEXT, Policy


class Item(BaseModel):
    """One prediction's true label."""

    model_config = ConfigDict(extra="forbid", strict=True)

    id: str = Field(description="From a prediction.")
    label: str | None = Field(description="The true class, or null for none of the model's.")
    new_class: str | None = Field(
        None,
        max_length=80,
        pattern=PLAIN_TEXT,
        description="With a null `label`: a class that the model lacks, for `improve` to add.",
    )

    @model_validator(mode="after")
    def _names_one_class(self) -> Self:
        if self.new_class is not None and self.label is not None:
            raise ValueError("With new_class, label must be null")
        if self.new_class is not None and not fold(self.new_class):
            raise ValueError("new_class is blank")
        return self


@dataclass(frozen=True)
class Recorded:
    """What became of an item that was taken."""

    id: str
    tenant: str
    correct: bool
    audit: bool
    """Only audited labels count towards error rates."""


def _checked(fields: Any) -> Item | InvalidInput:
    try:
        return Item.model_validate(fields)
    except ValidationError as error:
        return InvalidInput(
            f'An item is {{"id": "...", "label": "..." or null}}. {describe(error.errors())}'
        )


def _usual_spelling(name: str, labels: list[str], new_classes: dict[str, str]) -> str:
    """The class that a typed name means, so that "Metal " and "metal" never become two."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    same = (label for label in labels if fold(label) == fold(name))
    return name if name in labels else next(same, None) or new_classes.setdefault(fold(name), name)


class LabelRecorder:
    """Checks the items of a feedback request, and stores them. Each stands or falls alone."""

    def __init__(
        self,
        tenants: TenantManager,
        feedback: FeedbackState,
        recalibrator: Recalibrator,
        signer: PredictionIdSigner,
    ) -> None:
        self._tenants = tenants
        self._feedback = feedback
        self._recalibrator = recalibrator
        self._signer = signer
        self._catalog = tenants.registry.catalog

    def record(
        self,
        items: Sequence[Any],
        only_for: str | None,
        key: str | None = None,
        reviewer: str | None = None,
    ) -> tuple[list[Recorded | TrustLoraError], dict[str, Audit]]:
        """An outcome in each item's place, and the audits of the tenants that got labels.

        A `reviewer` may replace only their own label of a kept picture.
        """
        outcomes: list[Recorded | TrustLoraError] = []
        rows, checked = {}, list(map(_checked, items))
        spellings: dict[str, dict[str, str]] = {}
        store = self._feedback.label_store
        # So that no tenant is deleted between the check of an id and its write.
        with self._tenants.writing():
            if only_for is not None:
                self._tenants.get(only_for)
            for item in checked:
                if isinstance(item, InvalidInput):
                    outcomes.append(item)
                    continue
                try:
                    row = self._row(item, only_for, spellings)
                    row["key"] = key
                    if reviewer and store.is_labelled_by_another(
                        row["tenant"], row["nonce"], reviewer
                    ):
                        raise AlreadyLabelled("Someone else gave a label first, and it stays.")
                except TrustLoraError as error:
                    outcomes.append(error)
                    continue
                rows[row["nonce"]] = row
                outcomes.append(Recorded(item.id, row["tenant"], not row["wrong"], row["audit"]))
            by_tenant = defaultdict(list)
            for row in rows.values():
                by_tenant[row["tenant"]].append(row)
            for name, own in by_tenant.items():
                self._store(name, own, key, reviewer)
            audits = {name: self._feedback.audit(self._tenants.get(name)) for name in by_tenant}
        return outcomes, audits

    def follow(self, tenant: str) -> None:
        """Takes up a tenant's stored labels, and with them its standing."""
        self._feedback.follow_labels(tenant)
        self._tenants.follow(tenant)

    def _store(
        self, tenant: str, rows: list[dict[str, Any]], key: str | None, reviewer: str | None
    ) -> None:
        # The correction goes first, so that a failure between the two leaves no false certificate.
        audited = [row for row in rows if row["audit"]]
        self._recalibrator.correct(tenant, {row["image"]: row["label"] for row in audited}, key)
        self._feedback.label_store.add(rows, reviewer)
        if audited:
            self.follow(tenant)

    def _row(
        self, item: Item, only_for: str | None, spellings: dict[str, dict[str, str]]
    ) -> dict[str, Any]:
        """An item as it is stored. `spellings` gathers tenants' new classes, by folded name."""
        record = self._signer.open(item.id)
        if only_for not in (None, record.tenant):
            raise ForeignId(f"This id is another tenant's, not {only_for}'s.")
        try:
            is_stale = record.revision < self._tenants.get(record.tenant).first_revision
        except NotFound:
            is_stale = True
        if is_stale:
            raise StaleId(f"This id's tenant, {record.tenant}, has been deleted since.")
        if not (own_labels := self._catalog.labels(record.label_set)):
            raise StaleId(
                "This id is from a model that was served before the database kept versions. "
                "Upload that model as a version, and send the label again."
            )
        plan = self._tenants.get(record.tenant).plan
        known = self._known_labels(own_labels, plan.policy)
        if item.label is not None and item.label not in known:
            raise UnknownLabel(
                f"The model has no label {item.label[:80]!r}. Send null for an image of none of "
                f"its classes, with new_class to name another, or one of: {some(known)}."
            )
        answer, label = own_labels[record.predicted], item.label
        if item.new_class is not None:
            if record.tenant not in spellings:
                named = self._feedback.label_store.new_classes(record.tenant)
                spellings[record.tenant] = {fold(name): name for name in named}
            label = _usual_spelling(item.new_class, known, spellings[record.tenant])
        row = asdict(record) | {
            "answer": answer,
            "label": label,
            "wrong": label != answer,
            "is_new_class": label is not None and label not in known,
            "token": item.id,
            "labelled_at": time.time(),
        }
        del row["revision"], row["label_set"]
        if record.reference is None and record.promise == plan.promise:  # An earlier release's id.
            row |= {"reference": plan.reference, "max_risk": plan.policy.max_risk}
        return row

    def _known_labels(self, own: list[str], policy: Policy) -> list[str]:
        """An answer's own labels, and any that the tenant's present or shadow version adds."""
        numbers = [n for n in (policy.version, policy.shadow) if self._catalog.has(policy.model, n)]
        others = (self._catalog.version(policy.model, number).labels for number in numbers)
        return list(dict.fromkeys(chain(own, *others)))
