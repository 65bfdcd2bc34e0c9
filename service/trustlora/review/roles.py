"""Gives each kept picture its role: to train or to certify, once and for good.

A picture is an image with its near-copies, in every tenant. Its role is drawn when it is first
needed, not as it comes, so that all its frames have come. Drawn at its first kept frame, a rejected
picture would seldom certify, since its unaudited frames are kept too, and the sample would flatter.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import bindparam, func, or_, select, update

from trustlora.datasets.duplicates import linked
from trustlora.decision.arrays import Flags, Integers
from trustlora.images.preprocess import Pixels
from trustlora.monitoring.near_copies import THUMBNAIL_SIDE, near_pairs
from trustlora.review.store import WITH_FILE
from trustlora.store.database import Database, upsert
from trustlora.store.tables import kept_files as files
from trustlora.store.tables import kept_pictures as kept
from trustlora.store.tables import training_thumbnails as trained

Role = Literal["train", "certify", "spare"]
"""A spare frame resembles pictures of both other roles, and so serves neither."""

CERTIFYING_SHARE = 0.75
"""Of the audited pictures. The rest teach what the model accepts wrongly, which is not rejected."""

_SHAPE = THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3


def draw_roles(
    pictures: Integers, roles: NDArray[np.str_], audited: Flags, random: np.random.Generator
) -> NDArray[np.str_]:
    """Fills in the roles that are "". Each array is `(frames,)`, and `pictures` counts from 0."""

    def any_frame(flags: Flags) -> Flags:
        return np.bincount(pictures, flags) > 0

    trains, certifies = any_frame(roles == "train"), any_frame(roles == "certify")
    drawn = any_frame(audited) & (random.random(len(trains)) < CERTIFYING_SHARE)
    kinds = [trains & certifies, trains, certifies | drawn]
    chosen = np.select(kinds, ["spare", "train", "certify"], "train")
    return np.where(roles == "", chosen[pictures], roles)


def find_pictures(
    images: Integers, thumbnails: Pixels, is_new: Flags, earlier: Integers, view_size: int
) -> Integers:
    """Each frame's picture, counted from 0.

    Frames are tied by their `images`, by their `earlier` pictures, and where one `is_new`, by their
    thumbnails. A frame whose thumbnail has been erased has one of noise.
    """
    count = len(images)
    ties = []
    for ids in (images, earlier):
        _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
        ties.append(np.column_stack([np.arange(count), firsts[places]]))
    # One frame of each image, or a picture's own copies would hide its other neighbours.
    firsts = np.unique(ties[0][:, 1])
    asking = np.flatnonzero(np.isin(images[firsts], images[is_new]))
    ties.append(firsts[near_pairs(thumbnails[firsts], asking, view_size)])
    return linked(count, np.concatenate(ties))


def assign_roles(database: Database, view_size: int) -> None:
    """Gives a role to every kept picture that is audited or labelled, and has none yet."""
    while not _try_to_assign(database, view_size):
        pass


def _try_to_assign(database: Database, view_size: int) -> bool:
    """The search takes no lock. It is False if another assignment came first."""
    matters = or_(kept.c.audit, kept.c.status == "labelled", kept.c.role.is_not(None))
    facts = kept.c.tenant, kept.c.nonce, kept.c.image, kept.c.audit, kept.c.role, kept.c.picture
    with database.reading() as connection:
        if not connection.scalar(select(func.count()).where(matters, kept.c.role.is_(None))):
            return True
        query = select(*facts, files.c.thumbnail).select_from(kept.outerjoin(files, WITH_FILE))
        rows = connection.execute(query.where(matters).order_by(kept.c.issued_at)).all()
        gone = connection.execute(select(trained.c.image, trained.c.thumbnail)).all()

    random, frames = np.random.default_rng(), [*rows, *gone]
    cells = b"".join(own.thumbnail or random.bytes(int(np.prod(_SHAPE))) for own in frames)
    images = np.array([own.image for own in frames], np.int64)
    earlier = images.copy()
    earlier[: len(rows)] = [row.image if row.picture is None else row.picture for row in rows]
    roles = np.array([row.role or "" for row in rows] + ["train"] * len(gone), "U7")
    thumbnails, is_new = np.frombuffer(cells, np.uint8).reshape(-1, *_SHAPE), roles == ""
    pictures = find_pictures(images, thumbnails, is_new, earlier, view_size)
    audited = np.array([row.audit for row in rows] + [False] * len(gone))
    roles = draw_roles(pictures, roles, audited, random)
    names = earlier[np.unique(pictures, return_index=True)[1]][pictures]

    new = [(rows[n], str(roles[n]), int(names[n])) for n in np.flatnonzero(is_new).tolist()]
    own = kept.c.tenant == bindparam("own_tenant"), kept.c.nonce == bindparam("own_nonce")
    with database.transaction() as connection:
        states = select(kept.c.tenant, kept.c.nonce, kept.c.role, kept.c.status).where(matters)
        now = {(row.tenant, row.nonce): row for row in connection.execute(states)}
        new = [entry for entry in new if entry[0][:2] in now]
        if any(now[row[:2]].role for row, *_ in new):
            return False
        changes = [
            {"own_tenant": row.tenant, "own_nonce": row.nonce, "role": role, "picture": picture}
            for row, role, picture in new
        ]
        if changes:
            connection.execute(update(kept).where(*own), changes)
        remembered = {
            (row.tenant, row.image): {own.name: getattr(row, own.name) for own in trained.c}
            for row, role, _ in new
            if role == "train" and now[row[:2]].status != "erased"
        }
        if remembered:
            upsert(connection, trained, list(remembered.values()))
    return True
