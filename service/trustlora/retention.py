"""Retention: deletes old pictures, labels and history, and unused tables."""

import logging
import time
from datetime import UTC, datetime

from trustlora.feedback.state import FeedbackState
from trustlora.review.store import PictureStore
from trustlora.settings import Settings
from trustlora.store.database import Database
from trustlora.store.table_uses import find_unused_tables
from trustlora.tenants.manager import TenantManager

_DAY = 86_400

_log = logging.getLogger(__name__)


def prune(
    settings: Settings, database: Database, tenants: TenantManager, feedback: FeedbackState
) -> None:
    """Deletes what is past its age. Nothing that a standing or a threshold rests on is touched."""
    now, labels, entries, tables = time.time(), 0, 0, 0
    pictures = PictureStore(database, settings).expire(now - settings.keep_images_days * _DAY)
    with tenants.writing():
        if days := settings.keep_labels_days:
            # Their labels are the evidence against them, or come back if a recalibration is undone.
            sparing = [
                t.name for t in tenants.all() if t.is_broken or feedback.recalibrations.get(t.name)
            ]
            labels = feedback.label_store.prune(now - days * _DAY, sparing)
        if days := settings.keep_history_days:
            entries = tenants.store.prune(datetime.fromtimestamp(max(now - days * _DAY, 0), UTC))
        if days := settings.keep_unused_tables_days:
            used, tenants.other_alphas = tenants.other_alphas, set()
            used = used.copy() | {
                (p.source, name) for p in tenants.plans() for name in p.table_names
            }
            in_use = {(source.images.name, mix) for source, mix in used if source.images}
            unused = find_unused_tables(database, in_use, now, now - days * _DAY)
            for images, mixes in unused.items():
                tenants.registry.folder.calibrations.store.delete_tables(images, mixes)
                tables += len(mixes)
        tenants.registry.files.sweep()
    if any(counts := (pictures, labels, entries, tables)):
        _log.info("Deleted %d pictures, %d labels, %d history entries and %d tables.", *counts)
