"""Loads stored versions and uploads, on threads of its own."""

import errno
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from trustlora.calibration.spot_check import SpotCheck
from trustlora.errors import InvalidInput, InvalidModel, TrustLoraError, Unavailable
from trustlora.lora.mix import Mix
from trustlora.model.archive import MANIFEST_FILE, model_files, unpack
from trustlora.model.manifest import read_manifest
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.engines import SERVICE, EnginePool, LoadedModel
from trustlora.store.model_files import Files, Listing, ModelFileStore, list_chunks
from trustlora.store.models import VersionRecord

_THREADS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_Value = TypeVar("_Value")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upload:
    """An uploaded model that has been checked and loaded, and is not stored yet."""

    loaded: LoadedModel
    files: Files
    listing: Listing


@contextmanager
def needing_room(what: str = "the model") -> Iterator[None]:
    """Turns a full temporary folder into an error that names the cure."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise Unavailable(
            f"The temporary folder has no room for {what}. Free some, or set TMPDIR."
        ) from error


class VersionLoader:
    """Turns a stored version, or a zip, into a loaded model. It takes no lock of the service."""

    def __init__(self, pool: EnginePool, files: ModelFileStore, metrics: Metrics) -> None:
        self._pool = pool
        self._files = files
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_THREADS, "trustlora-loader")

    def submit(self, work: Callable[[], _Value]) -> Future[_Value]:
        """Runs `work` on a loading thread. Many may wait for it, so none can cancel it."""
        future: Future[_Value] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self._threads.submit(run)
        return future

    def load(self, version: VersionRecord) -> LoadedModel:
        """A stored version, warm. It raises `InvalidModel` or `Unavailable`."""
        try:
            with _temporary_folder() as folder, ExitStack() as on_failure:
                self._files.extract(version.files or {}, folder)
                loaded = on_failure.enter_context(
                    closing(self._pool.load(folder, read_manifest(folder)))
                )
                _warm(loaded)
                on_failure.pop_all()
        except InvalidInput as error:
            self._metrics.version_loads.labels("failed").inc()
            _log.error("%s", message := f"The {version} cannot be loaded. {error}")
            raise InvalidModel(message) from None
        self._metrics.version_loads.labels("loaded").inc()
        return loaded

    @contextmanager
    def unpacked(self, file: IO[bytes], most_bytes: int) -> Iterator[Upload]:
        """A zip's model, whose files last until the exit. The caller closes `loaded`."""
        with _temporary_folder() as folder:
            unpack(file, folder, most_bytes)
            manifest, files = read_manifest(folder), model_files(folder, confined=True)
            # What is checked must be what is stored, and a library may read any file that is there.
            for path in {*folder.rglob("*")} - {*files.values(), folder / MANIFEST_FILE}:
                if path.is_file():
                    path.unlink()
            listing = list_chunks(files)
            with ExitStack() as on_failure:
                loaded = self._pool.load(folder, manifest, is_upload=True)
                on_failure.callback(loaded.close)
                _warm(loaded)
                _check_table(loaded)
                on_failure.pop_all()
            yield Upload(loaded, files, listing)

    def close(self) -> None:
        self._threads.shutdown()


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """A folder for one model's files. Errors from inside it name files as the model does."""
    with tempfile.TemporaryDirectory(prefix="trustlora-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        try:
            with needing_room():
                yield folder
        except (InvalidModel, OSError, RuntimeError, ValueError) as error:
            # torch raises the last two for parts that do not fit together.
            cause = str(error).replace(f"{folder}{os.sep}", "").replace(str(folder), "the model")
            if not isinstance(error, TrustLoraError):
                first_line, *_ = cause.splitlines() or [""]
                cause = f"The model cannot be run: {first_line[:300]}"
            raise InvalidModel(cause) from error


def _first_mix(loaded: LoadedModel) -> Mix:
    table = next(iter(loaded.info.tables.values()))
    return Mix.of(loaded.info.digest, loaded.info.adapters, table.coefficients)


def _warm(loaded: LoadedModel) -> None:
    if not loaded.engine.runs_finitely(_first_mix(loaded)):
        raise InvalidModel("The model's outputs are not finite. Train it again.")


def _check_table(loaded: LoadedModel) -> None:
    """Runs a few calibration images again, if the model keeps them, to see that they match."""
    if loaded.held_out:
        mix = _first_mix(loaded)
        spot_check = SpotCheck(partial(loaded.engine.run_views, SERVICE), lambda _: mix)
        try:
            spot_check.check_table(loaded.info.tables[mix.id], mix, loaded.held_out)
        except ValueError as error:
            raise InvalidModel(
                f"The table {loaded.info.manifest.tables[0]} does not match the model: {error}. "
                "Run `trustlora calibrate` on it."
            ) from None
