"""Which kept pictures a certificate rests on, and the share of the 5% that its test takes."""

import time
from collections.abc import Sequence

import numpy as np
from sqlalchemy import func, select

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.audited import AuditedLabels, failure_chance
from trustlora.store.database import AnyRow, Database, upsert
from trustlora.store.tables import certificate_tests as tests
from trustlora.store.tables import kept_pictures as kept

MOST_PICTURES = 5000

_BEST_FIRST = ("labelled", "skipped", "open", "erased")


def reviewed_stretch(is_reached: Flags) -> slice:
    """The run of pictures, in order of arrival, that people have worked through.

    It has the most that were reached, less those that were not. So it leaves out a backlog at
    either end, and never a picture that was passed over among others.
    """
    balance = np.append(0, np.cumsum(np.where(is_reached, 1, -1)))
    gains = balance - np.minimum.accumulate(balance)
    end = len(gains) - 1 - int(gains[::-1].argmax())
    return slice(int(balance[: end + 1].argmin()), end)


def as_labels(
    scale: str,
    times: Floats,
    scores: Floats,
    predicted: Integers,
    is_right: Flags,
    chance: float,
) -> AuditedLabels:
    """A version's answers to some pictures, each array `(n,)`, as a sample that can certify.

    `is_right` is False for a picture with no label, and the score is NaN for one that is gone.
    """
    has_score = ~np.isnan(scores)
    columns = scores[has_score], predicted[has_score], ~is_right[has_score]
    span = float(times[0]), float(np.quantile(times, 0.1))
    return AuditedLabels(scale, *columns, chance, *span, int((~has_score).sum()), is_tight=True)


class CertifyingStore:
    """Reads a tenant's certifying pictures, and keeps the record of the tests on them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def pictures(self, tenant: str, since: float) -> list[AnyRow]:
        """One audited frame of each certifying picture in the reviewed stretch, oldest first."""
        query = select(kept).filter_by(tenant=tenant, audit=True, role="certify")
        query = query.where(kept.c.issued_at >= since).order_by(kept.c.issued_at)
        frames: dict[int, list[AnyRow]] = {}
        with self._database.reading() as connection:
            for row in connection.execute(query):
                frames.setdefault(row.picture, []).append(row)
        rows = sorted(map(_best, frames.values()), key=lambda row: row.issued_at)
        is_reached = np.array([row.status != "open" for row in rows], bool)
        return rows[reviewed_stretch(is_reached)][-MOST_PICTURES:]

    def chance(self, tenant: str, since: float, question: str | None = None) -> float:
        """The significance level for a test on pictures from `since` on.

        Each earlier test on any of them lowers it. The same question again is no new test.
        """
        same = select(tests.c.failure_chance).filter_by(tenant=tenant, question=question)
        earlier = select(func.count()).where(
            tests.c.tenant == tenant, tests.c.last_picture_at >= since
        )
        with self._database.reading() as connection:
            return connection.scalar(same) or failure_chance(connection.scalar(earlier) or 0)

    def record(self, **test: object) -> None:
        with self._database.transaction() as connection:
            upsert(connection, tests, [test | {"created_at": time.time()}])

    def latest_test(self, tenant: str, model: str) -> AnyRow | None:
        query = select(tests).filter_by(tenant=tenant, model=model)
        with self._database.reading() as connection:
            return connection.execute(query.order_by(tests.c.created_at.desc())).first()


def _best(frames: Sequence[AnyRow]) -> AnyRow:
    return min(frames, key=lambda row: _BEST_FIRST.index(row.status))
