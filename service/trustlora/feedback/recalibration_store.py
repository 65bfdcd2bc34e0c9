"""Stores the labels that set a tenant's threshold, and the tries that came before."""

import json

import numpy as np
from safetensors.numpy import load, save
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from trustlora.decision.audited import AuditedLabels
from trustlora.errors import InvalidModel
from trustlora.feedback.label_store import Labels, latest_labels
from trustlora.lora.peft_files import metadata_of
from trustlora.store.database import Database, upsert
from trustlora.store.tables import feedback, recalibrations
from trustlora.store.tables import recalibration_tries as tries

_ARRAYS = {"scores": np.float64, "predicted": np.int32, "wrong": np.bool_}
_FACTS = ("scale", "failure_chance")


class RecalibrationStore:
    """The recalibrations of one base's tenants in the database."""

    def __init__(self, database: Database, base: str) -> None:
        self._database = database
        self._base = base

    def all(self) -> dict[str, AuditedLabels]:
        with self._database.reading() as connection:
            rows = connection.execute(select(recalibrations).filter_by(base=self._base))
            return {row.tenant: _parse(row.tenant, row.content) for row in rows}

    def of(self, tenant: str, known: AuditedLabels | None) -> AuditedLabels | None:
        """A tenant's stored recalibration. It is `known` itself, if that is what is stored."""
        query = select(recalibrations.c.content).filter_by(base=self._base, tenant=tenant)
        with self._database.reading() as connection:
            content = connection.scalar(query)
        if content is None:
            return None
        return known if known and _serialise(known) == content else _parse(tenant, content)

    def unused_labels(self, tenant: str, scale: str, since: float, most: int) -> Labels:
        """The latest unspent labels on one scale, less those of `?alpha=`, which have no series."""
        own = feedback.c.tenant == tenant, feedback.c.scale == scale, feedback.c.series != 0
        with self._database.reading() as connection:
            return latest_labels(
                connection, most, *own, ~feedback.c.used, feedback.c.issued_at >= since
            )

    def begin_try(self, tenant: str, scale: str, question: str) -> int:
        """Records a try, and returns the number before it. The same question is no new try."""
        own = {"tenant": tenant, "scale": scale}
        with self._database.transaction() as connection:
            rows = connection.execute(select(tries).filter_by(**own))
            earlier = {row.question: row.number for row in rows}
            if question not in earlier:
                row = own | {"question": question, "number": len(earlier)}
                connection.execute(insert(tries), row)
        return earlier.get(question, len(earlier))

    def save(
        self, tenant: str, audited: AuditedLabels, labels: Labels, connection: Connection
    ) -> None:
        """Spends the labels, and the older ones that were passed over."""
        row = {"tenant": tenant, "base": self._base, "content": _serialise(audited)}
        upsert(connection, recalibrations, [row])
        spend = update(feedback).where(feedback.c.tenant == tenant).values(used=True)
        taken = [{"taken": nonce} for nonce in labels.nonce.tolist()]
        connection.execute(spend.where(feedback.c.nonce == bindparam("taken")), taken)
        is_older = feedback.c.issued_at < float(labels.issued_at[0])
        connection.execute(
            spend.where(feedback.c.scale == audited.scale, is_older, ~feedback.c.used)
        )
        connection.execute(delete(tries).filter_by(tenant=tenant, scale=audited.scale))


def _serialise(audited: AuditedLabels) -> bytes:
    arrays = {name: getattr(audited, name).astype(kind) for name, kind in _ARRAYS.items()}
    return save(arrays, {"facts": json.dumps({name: getattr(audited, name) for name in _FACTS})})


def _parse(tenant: str, content: bytes) -> AuditedLabels:
    try:
        return AuditedLabels(**json.loads(metadata_of(content)["facts"]) | load(content))
    except Exception as error:  # Whatever is wrong with it, the operator needs the tenant's name.
        raise InvalidModel(
            f"The stored recalibration of the tenant {tenant} is damaged ({error}). "
            "Restore the database from a backup."
        ) from error
