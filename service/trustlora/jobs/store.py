"""Stores jobs, which outlast the replica that runs them."""

import secrets
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sqlalchemy import delete, insert, select, update

from trustlora.errors import Conflict, NotFound
from trustlora.store.database import Database
from trustlora.store.tables import jobs

State = Literal["queued", "running", "done", "failed"]
Kind = Literal["improve", "certify"]

_UNFINISHED = jobs.c.state.in_(["queued", "running"])
_MOST_KEPT = 200


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as it is stored."""

    kind: Kind
    model: str
    tenants: list[str] | None
    """Whose pictures train, or for `certify` who is tested. None is all of the model's."""
    key: str | None
    quick: bool | None = None
    version: int | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created_at: float = field(default_factory=time.time)
    state: State = "queued"
    progress: float = 0
    step: str | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    certificates: list[dict[str, Any]] = field(default_factory=list)
    attempts: int = 0
    replica: str | None = None
    beat: int = 0


class JobStore:
    """The jobs in the database. A model has one unfinished job at most."""

    def __init__(self, database: Database) -> None:
        self.is_shared = database.is_shared
        self._database = database

    def add(self, job: Job) -> None:
        newest = select(jobs.c.id).order_by(jobs.c.created_at.desc()).limit(_MOST_KEPT)
        with self._database.transaction() as connection:
            if other := next((own for own in self.unfinished() if own.model == job.model), None):
                raise Conflict(
                    f"The job {other.id} is at work on {job.model}. Wait for it, or cancel it."
                )
            connection.execute(insert(jobs), asdict(job))
            connection.execute(delete(jobs).where(~_UNFINISHED, jobs.c.id.not_in(newest)))

    def get(self, id: str) -> Job:
        with self._database.reading() as connection:
            row = connection.execute(select(jobs).filter_by(id=id)).first()
        if row is None:
            raise NotFound("There is no job with that id.")
        return Job(**row._asdict())

    def latest(self, model: str | None, most: int) -> list[Job]:
        query = select(jobs).filter_by(**({} if model is None else {"model": model}))
        return self._read(query.order_by(jobs.c.created_at.desc()).limit(most))

    def unfinished(self) -> list[Job]:
        return self._read(select(jobs).where(_UNFINISHED).order_by(jobs.c.created_at))

    def change(self, id: str, only_if: dict[str, Any], **changes: Any) -> bool:
        """Changes an unfinished job, if its fields are as given. Returns whether it did."""
        own = update(jobs).filter_by(id=id, **only_if).where(_UNFINISHED)
        with self._database.transaction() as connection:
            return connection.execute(own.values(changes | {"beat": jobs.c.beat + 1})).rowcount > 0

    def _read(self, query: Any) -> list[Job]:
        with self._database.reading() as connection:
            return [Job(**row._asdict()) for row in connection.execute(query)]
