"""A tenant's labelled pictures as a zip that `fit` reads."""

import json
import zipfile
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import IO

from sqlalchemy import select

from trustlora.csv_cells import csv_line
from trustlora.datasets.exported import CLASS_NAMES_FILE, folder_names
from trustlora.errors import Conflict
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.images.decode import file_type
from trustlora.review.store import PictureStore
from trustlora.store.database import AnyRow
from trustlora.store.tables import kept_pictures as kept

_COLUMNS = "path", "label", "split", "answer", "decision", "audit", "created_at", "reference", "id"


def labelled_pictures(
    store: PictureStore, tenants: Iterable[str], roles: Sequence[str]
) -> list[AnyRow]:
    """The labelled pictures of some roles, newest first."""
    query = select(kept).filter_by(status="labelled").where(kept.c.role.in_(roles))
    with store.database.reading() as connection:
        rows = [row for own in tenants for row in connection.execute(query.filter_by(tenant=own))]
    return sorted(rows, key=lambda row: -row.issued_at)


def write_export(
    store: PictureStore, signer: PredictionIdSigner, tenant: str, file: IO[bytes]
) -> None:
    """Writes a folder for each class, under `train` or, for the pictures that certify, `test`.

    Roles must have been assigned.
    """
    if not (rows := labelled_pictures(store, [tenant], ["train", "certify"])):
        raise Conflict(
            f"The tenant {tenant} has no kept picture with a label. Set keep_images to `review`, "
            "and label its queue."
        )
    folders = folder_names({row.label for row in rows} - {None})
    lines = [csv_line(_COLUMNS)]
    with zipfile.ZipFile(file, "w") as archive:
        for row in reversed(rows):
            if (content := store.content(tenant, row.nonce)) is None:  # It was erased meanwhile.
                continue
            split = "train" if row.role == "train" else "test"
            folder = f"unknown-{split}" if row.label is None else f"{split}/{folders[row.label]}"
            archive.writestr(path := f"{folder}/{row.nonce}{file_type(content).suffix}", content)
            answer = row.answer, "reject" if row.reason else "accept", row.audit
            time = datetime.fromtimestamp(row.issued_at, UTC).isoformat()
            reference = signer.open(row.token).caller_reference
            lines.append(csv_line([path, row.label, split, *answer, time, reference, row.token]))
        # The mark tells Excel that it is UTF-8.
        archive.writestr("labels.csv", "\n".join([*lines, ""]).encode("utf-8-sig"))
        names = {folder: label for label, folder in folders.items()}
        archive.writestr(CLASS_NAMES_FILE, json.dumps(names, indent=2))
