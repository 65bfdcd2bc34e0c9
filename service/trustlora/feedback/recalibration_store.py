"""Stores the labels that set a tenant's threshold, and the tries that came before."""

import json

import numpy as np
from safetensors.numpy import load, save
from sqlalchemy import bindparam, delete, select, update

from trustlora.decision.audited import AuditedLabels
from trustlora.errors import InvalidModel
from trustlora.feedback.label_store import Labels, latest_labels
from trustlora.lora.peft_files import metadata_of
from trustlora.store.changes import announce
from trustlora.store.database import Database, upsert
from trustlora.store.tables import feedback, recalibrations
from trustlora.store.tables import recalibration_tries as tries

_ARRAYS = {"scores": np.float64, "predicted": np.int32, "wrong": np.bool_}
_FACTS = ("scale", "failure_chance", "since", "mostly_since", "unscored", "is_tight")


ByBase = dict[str, AuditedLabels | InvalidModel]
"""A tenant's recalibration for each base. A damaged one is an error, for whoever needs it."""


class RecalibrationStore:
    """Tenants' recalibrations in the database. Each is for one base, and never serves another."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, ByBase]:
        found: dict[str, ByBase] = {}
        with self._database.reading() as connection:
            for row in connection.execute(select(recalibrations)):
                found.setdefault(row.tenant, {})[row.base] = _parse(row.tenant, row.content)
        return found

    def of(self, tenant: str, known: ByBase) -> ByBase:
        """A tenant's stored recalibrations. Each is the `known` one, if that is what is stored."""
        same = {_serialise(own): own for own in known.values() if isinstance(own, AuditedLabels)}
        with self._database.reading() as connection:
            rows = connection.execute(select(recalibrations).filter_by(tenant=tenant)).all()
        return {row.base: same.get(row.content) or _parse(tenant, row.content) for row in rows}

    def unused_labels(self, tenant: str, scale: str, since: float, most: int) -> Labels:
        """The latest unspent labels on one scale, less those of `?alpha=`, which have no series."""
        own = feedback.c.tenant == tenant, feedback.c.scale == scale, feedback.c.series != 0
        with self._database.reading() as connection:
            return latest_labels(
                connection, most, *own, ~feedback.c.used, feedback.c.issued_at >= since
            )

    def earlier_tries(self, tenant: str, scale: str, question: str) -> int:
        """The number of tries before this one. Asking the same question again is no new try."""
        with self._database.reading() as connection:
            rows = connection.execute(select(tries).filter_by(tenant=tenant, scale=scale))
            earlier = {row.question: row.number for row in rows}
        return earlier.get(question, len(earlier))

    def record_try(self, tenant: str, scale: str, question: str, number: int) -> None:
        row = {"tenant": tenant, "scale": scale, "question": question, "number": number}
        with self._database.transaction() as connection:
            upsert(connection, tries, [row])

    def save(self, tenant: str, base: str, audited: AuditedLabels | None) -> None:
        """Stores a tenant's recalibration, or with None deletes it."""
        own = {"tenant": tenant, "base": base}
        with self._database.transaction() as connection:
            if audited:
                upsert(connection, recalibrations, [own | {"content": _serialise(audited)}])
            else:
                connection.execute(delete(recalibrations).filter_by(**own))
            announce(connection, "tenant", [tenant])

    def spend(self, tenant: str, scale: str, labels: Labels) -> None:
        """Uses up these labels, and the older ones that were passed over."""
        spend = update(feedback).where(feedback.c.tenant == tenant).values(used=True)
        taken = [{"taken": nonce} for nonce in labels.nonce.tolist()]
        is_older = feedback.c.issued_at < float(labels.issued_at[0])
        with self._database.transaction() as connection:
            connection.execute(spend.where(feedback.c.nonce == bindparam("taken")), taken)
            connection.execute(spend.where(feedback.c.scale == scale, is_older, ~feedback.c.used))
            connection.execute(delete(tries).filter_by(tenant=tenant, scale=scale))


def _serialise(audited: AuditedLabels) -> bytes:
    arrays = {name: getattr(audited, name).astype(kind) for name, kind in _ARRAYS.items()}
    facts = {name: value for name in _FACTS if (value := getattr(audited, name))}
    return save(arrays, {"facts": json.dumps(facts)})


def _parse(tenant: str, content: bytes) -> AuditedLabels | InvalidModel:
    try:
        return AuditedLabels(**json.loads(metadata_of(content)["facts"]) | load(content))
    except Exception as error:  # Whatever is wrong with it, the operator needs the tenant's name.
        return InvalidModel(
            f"The stored recalibration of the tenant {tenant} is damaged ({error}). "
            "Restore the database from a backup."
        )
