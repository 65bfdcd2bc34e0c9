"""TRUST references: calibration images' TRUST scores, which give a new score its percentile."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakKeyDictionary

from trustlora.calibration.provenance import is_sealed, seal
from trustlora.calibration.sets import CalibrationImages, CalibrationSet
from trustlora.calibration.tables import run_in_batches
from trustlora.decision.table import Table
from trustlora.decision.trust import TRUST, TrustReference
from trustlora.engine.jobs import Arrays
from trustlora.errors import TrustLoraError, Unavailable
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.table_file import parse_reference, serialise_reference
from trustlora.store.calibrations import content_digest

# References take minutes each on a CPU. A mix beyond these asks again with its next request.
_MOST_WAITING = 8
_MOST_KEPT = 1024

_log = logging.getLogger(__name__)


class TrustReferences:
    """One model's TRUST references, by mix. A missing one is made in the background, and stored."""

    def __init__(self, run: Callable[[Mix, list[Pixels]], Arrays], batch_size: int) -> None:
        self._run = run
        self._batch_size = batch_size
        self._references = WeakKeyDictionary[CalibrationImages, dict[str, TrustReference]]()
        self._waiting: set[tuple[CalibrationImages, str]] = set()
        self._failed: set[tuple[str, str]] = set()
        self._rejected: set[bytes] = set()
        self._lock = threading.Lock()
        self._maker = ThreadPoolExecutor(1, "trustlora-trust-reference")
        # It may wait for the database, which ordinary requests' threads must not.
        self._finder = ThreadPoolExecutor(1, "trustlora-trust-finder")
        self._is_closing = False

    def find(
        self, source: CalibrationSet, mix: Mix, table: Table, *, may_make: bool
    ) -> Future[TrustReference | None]:
        """The mix's own reference. Until that is made, the one of the `table` that it borrows."""
        return self._finder.submit(self._find, source.images, mix, table, may_make)

    def close(self) -> None:
        self._is_closing = True
        # The finder stays, for a request that outlasts its version. Its thread ends with it.
        self._maker.shutdown(cancel_futures=True)

    def _find(
        self, images: CalibrationImages | None, mix: Mix, table: Table, may_make: bool
    ) -> TrustReference | None:
        shipped = table.trust if table.trust and table.trust.settings == TRUST else None
        if images is None or (shipped and table.mix == mix.id):
            return shipped
        with self._lock:
            own = self._references.get(images, {}).get(mix.id)
            if own or (images, mix.id) in self._waiting or (images.name, mix.id) in self._failed:
                return own or shipped
        try:
            own = self._stored(images, mix)
        except Unavailable:
            return shipped
        with self._lock:
            if own:
                self._keep(images, mix.id, own)
            elif may_make and len(self._waiting) < _MOST_WAITING and not self._is_closing:
                self._waiting.add((images, mix.id))
                self._maker.submit(self._make, images, mix)
            return own or shipped

    def _keep(self, images: CalibrationImages, mix: str, reference: TrustReference) -> None:
        kept = self._references.setdefault(images, {})
        if len(kept) >= _MOST_KEPT:
            del kept[next(iter(kept))]
        kept[mix] = reference

    def _make(self, images: CalibrationImages, mix: Mix) -> None:
        def run(views: list[Pixels]) -> Arrays:
            if self._is_closing:
                raise Unavailable("The service is shutting down.")
            return self._run(mix, views)

        try:
            with images.open() as held_out:
                few = held_out.for_trust()
                scores, _ = run_in_batches(run, few.views(), self._batch_size)
            reference = TrustReference(TRUST, scores, few.kinds)
            with self._lock:
                self._keep(images, mix.id, reference)
            content = seal(serialise_reference(reference), images.name, mix.id)
            images.store.add_trust_reference(images.name, mix.id, content)
        except Unavailable:
            pass
        except Exception as error:
            is_defect = not isinstance(error, TrustLoraError)
            _log.error("The mix %s gets no TRUST reference: %s", mix.id, error, exc_info=is_defect)
            self._failed.add((images.name, mix.id))
        finally:
            with self._lock:
                self._waiting.discard((images, mix.id))

    def _stored(self, images: CalibrationImages, mix: Mix) -> TrustReference | None:
        """The stored reference, unless it is damaged, or was made from other inputs."""
        content = images.store.trust_reference(images.name, mix.id)
        if not content or (digest := content_digest(content)) in self._rejected:
            return None
        try:
            reference = parse_reference(content)
            if reference.settings != TRUST:
                return None
            if not is_sealed(content, images.name, mix.id):
                if not images.spot_check:
                    return None
                with images.open() as held_out:
                    images.spot_check.check_reference(reference, mix, held_out)
                sealed = seal(content, images.name, mix.id)
                with suppress(Unavailable):  # It is then checked again after a restart.
                    images.store.rewrite_trust_reference(images.name, mix.id, content, sealed)
        except Unavailable:
            raise
        except Exception as error:  # It can be made again, so a request need not fail.
            _log.warning("The stored TRUST reference of the mix %s is not used: %s", mix.id, error)
            self._rejected.add(digest)
            return None
        return reference
