"""Groups of rejected pictures that look alike, so that a new class is seen and named at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import kmeans, vq
from sqlalchemy import false, select

from trustlora.review.store import WITH_FILE
from trustlora.store.database import AnyRow, Database
from trustlora.store.tables import kept_files as files
from trustlora.store.tables import kept_pictures as kept

MOST_PICTURES = 2000
_GROUPS = 8
_FEWEST_A_GROUP = 4
_TRIES = 4


@dataclass(frozen=True)
class Group:
    """Open, rejected pictures that look alike."""

    ids: list[str]
    """The most typical first."""
    novelty: float
    """Their mean cosine distance from the nearest class's mean features."""
    nearest_label: str
    """The model's commonest answer for them."""


def find_groups(database: Database, tenant: str) -> list[Group]:
    """k-means on the latest pictures' features, the least familiar group first.

    Audited pictures are left out, since a label given in bulk must not certify.
    """
    query = select(kept.c.token, kept.c.answer, files.c.trunk, files.c.features, files.c.novelty)
    query = query.join_from(kept, files, WITH_FILE).order_by(kept.c.issued_at.desc())
    is_open = kept.c.tenant == tenant, kept.c.audit == false(), kept.c.status == "open"
    by_trunk = defaultdict(list)
    with database.reading() as connection:
        for row in connection.execute(query.where(*is_open).limit(MOST_PICTURES)):
            by_trunk[row.trunk].append(row)
    groups = [group for rows in by_trunk.values() for group in _cluster(rows)]
    return sorted(groups, key=lambda group: -group.novelty)


def _cluster(rows: Sequence[AnyRow]) -> list[Group]:
    points = np.stack([np.frombuffer(row.features, np.float16) for row in rows]).astype(np.float32)
    count = min(_GROUPS, max(len(rows) // _FEWEST_A_GROUP, 1))
    # A fixed seed, so that a reload shows the same groups.
    centres, _ = kmeans(points, count, iter=_TRIES, thresh=1e-4, seed=0)
    # A stray picture is the least familiar of all, and must not take the first place by itself.
    sizes = np.bincount(vq(points, centres)[0], minlength=len(centres))
    members, distances = vq(points, centres[sizes >= min(_FEWEST_A_GROUP, sizes.max())])
    groups = []
    for number in np.unique(members):
        own = [rows[row] for row in np.argsort(distances) if members[row] == number]
        ((nearest, _),) = Counter(row.answer for row in own).most_common(1)
        novelty = float(np.mean([row.novelty for row in own]))
        groups.append(Group([row.token for row in own], novelty, nearest))
    return groups
