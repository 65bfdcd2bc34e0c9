"""The registry, which opens the versions that are needed, and unloads the idle ones."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from trustlora.calibration.sets import CalibrationSet
from trustlora.errors import InvalidModel, TrustLoraError, Unavailable
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.catalog import Catalog
from trustlora.registry.engines import EnginePool, LoadedModel, ModelEngine
from trustlora.registry.loader import VersionLoader
from trustlora.registry.runtime import ModelRuntime
from trustlora.settings import DEFAULT_MODEL, Settings
from trustlora.store.database import Database
from trustlora.store.model_files import Files, ModelFileStore
from trustlora.store.models import ModelEvent, ModelRecord, VersionRecord

_RETRY_SECONDS = 5
# With more busy versions than room, unloading one for another would only repeat the loading.
_LEAST_IDLE_SECONDS = 2

_Key = tuple[str, int]
_Value = TypeVar("_Value")


class VersionPending(Exception):
    """A change must wait for a version to load, with no lock held, and then be proposed again."""

    def __init__(self, loading: Future[Any]) -> None:
        super().__init__()
        self.loading = loading


async def once_loaded(attempt: Callable[[], Awaitable[_Value]]) -> _Value:
    """Repeats `attempt` until no version that it needs is pending. It waits on no thread."""
    while True:
        try:
            return await attempt()
        except VersionPending as pending:
            await asyncio.wrap_future(pending.loading)


@dataclass
class _Load:
    future: Future[LoadedModel]
    ended_at: float = field(default=float("inf"))

    @property
    def may_be_retried(self) -> bool:
        error = self.future.exception() if self.future.done() else None
        is_old = time.monotonic() > self.ended_at + _RETRY_SECONDS
        return error is not None and (is_old or isinstance(error, Unavailable))


def _key(version: VersionRecord) -> _Key:
    return version.model, version.number


class ModelRegistry:
    """The open versions of all models.

    Opening has two steps. A loading thread reads the files and puts them on the device, with no
    lock. Whoever needs the version then makes its `ModelRuntime` under the service's `state_lock`,
    so that it misses no change to its adapters and tables.
    """

    folder: ModelRuntime
    """That of `--model`. A tenant whose own version cannot be loaded is planned on it."""

    def __init__(
        self,
        database: Database,
        pool: EnginePool,
        state_lock: AbstractContextManager[object],
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        self.catalog = Catalog(database)
        self.files = ModelFileStore(database)
        self.pool = pool
        self.loader = VersionLoader(pool, self.files, metrics)
        self.is_folder_alone = False
        """Whether `folder` stands in for every version, as it does for some commands."""
        self._database = database
        self._state_lock = state_lock
        self._settings = settings
        self._runtimes: dict[_Key, ModelRuntime] = {}
        self._opening: dict[_Key, tuple[VersionRecord, _Load]] = {}
        self._reloading: dict[ModelRuntime, Future[ModelEngine]] = {}
        self._lock = threading.Lock()
        metrics.loaded_versions.set_function(lambda: sum(bool(r.engine) for r in self.runtimes()))

    def runtimes(self) -> list[ModelRuntime]:
        return list(self._runtimes.copy().values())

    def opened(self, version: VersionRecord) -> ModelRuntime | None:
        return self._runtimes.get(_key(version))

    def owner_of(self, source: CalibrationSet) -> ModelRuntime | None:
        return next((own for own in self.runtimes() if source in own.calibrations), None)

    def runtime(self, name: str = DEFAULT_MODEL, number: int | None = None) -> ModelRuntime:
        """A version, by default the live one. It waits for one that is not open yet."""
        if self.is_folder_alone:
            return self.folder
        version = self.catalog.version(name, number)
        while not (runtime := self.opened(version)):
            if loading := self.prefetch(version, retry=False):
                loading.result()
            self._attach(version)
        return runtime

    def require(self, name: str, number: int | None) -> ModelRuntime:
        """As `runtime`, and loaded too. It raises `VersionPending` where that would wait."""
        if self.is_folder_alone:
            return self.folder
        version = self.catalog.version(name, number)
        if (opening := self.prefetch(version)) and not opening.done():
            raise VersionPending(opening)
        runtime = self.runtime(name, number)
        if not (loading := runtime.load()).done():
            raise VersionPending(loading)
        loading.result()
        return runtime

    def prefetch(self, version: VersionRecord, *, retry: bool = True) -> Future[LoadedModel] | None:
        """Begins to load a version, unless it is open. A failure is remembered for a while."""
        with self._lock:
            if self.opened(version):
                return None
            _, load = self._opening.get(_key(version), (None, None))
            failure = load.future.exception() if load and load.future.done() else None
            if not load or (load.may_be_retried and (retry or isinstance(failure, Unavailable))):
                load = _Load(self.loader.submit(partial(self._load, version)))
                load.future.add_done_callback(lambda _: setattr(load, "ended_at", time.monotonic()))
                self._opening[_key(version)] = version, load
            return load.future

    def add(self, version: VersionRecord, loaded: LoadedModel) -> ModelRuntime:
        """Opens a version that is loaded already. The caller holds the state lock."""
        try:
            runtime = ModelRuntime(version, loaded, self._database, self._reload)
        except BaseException:
            loaded.close()
            raise
        self._runtimes[_key(version)] = runtime
        return runtime

    def store_version(
        self, version: VersionRecord, files: Files, model: ModelRecord, event: ModelEvent
    ) -> None:
        """Stores a version in one transaction, so that it is there whole or not at all.

        Its files should have been written already, or other writers would wait for them.
        """
        assert version.files is not None
        with self._database.transaction():
            if not self.files.has_all(version.files):  # A sweep came between.
                self.files.write(files, version.files)
            self.catalog.store.add_version(version, model, event)

    def tend(self, in_use: Collection[ModelRuntime]) -> None:
        """Opens what has been prefetched, and lets go of what is idle. It needs the state lock."""
        for version, load in self._opening.copy().values():
            if load.future.done() and not load.future.exception():
                with suppress(TrustLoraError):  # Whoever needs the version will hear of it.
                    self._attach(version)
        self._unload_surplus()
        for runtime in self.runtimes():
            idle, version = time.monotonic() - runtime.used_at, runtime.version
            is_deleted = not self.catalog.has(version.model, version.number)
            is_due = idle > (_LEAST_IDLE_SECONDS if is_deleted else self._settings.unload_seconds)
            if (is_due or not runtime.engine) and not self._is_needed(runtime, in_use):
                runtime.engine = None
                if runtime is not self.folder:
                    del self._runtimes[_key(version)]
                    runtime.close()
        self.pool.release_cache()

    def close(self) -> None:
        self.loader.close()
        for runtime in self.runtimes():
            runtime.close()
        for _, load in self._opening.values():
            if not load.future.exception():
                load.future.result().close()

    def _is_needed(self, runtime: ModelRuntime, in_use: Collection[ModelRuntime]) -> bool:
        return runtime in in_use or runtime in self._reloading or self._is_default(runtime)

    def _is_default(self, runtime: ModelRuntime) -> bool:
        return _key(runtime.version) == (DEFAULT_MODEL, self.catalog.model(DEFAULT_MODEL).live)

    def _attach(self, version: VersionRecord) -> None:
        with self._state_lock:
            _, load = self._opening.get(_key(version), (None, None))
            if not (load and load.future.done() and not load.future.exception()):
                return
            try:
                self.add(version, load.future.result())
            except InvalidModel as error:  # Its stored adapters or tables are damaged.
                load.future, load.ended_at = Future(), time.monotonic()
                load.future.set_exception(error)
                raise
            finally:
                if not load.future.exception():
                    del self._opening[_key(version)]

    def _load(self, version: VersionRecord) -> LoadedModel:
        self._unload_surplus(room=1)
        return self.loader.load(version)

    def _reload(self, runtime: ModelRuntime) -> Future[ModelEngine]:
        def load() -> ModelEngine:
            try:
                with closing(self._load(runtime.version)) as loaded:
                    runtime.engine, runtime.used_at = loaded.engine, time.monotonic()
                    return loaded.engine
            except InvalidModel as error:  # It has served before, so the fault is not the caller's.
                raise Unavailable(str(error)) from None
            finally:
                with self._lock:
                    del self._reloading[runtime]

        with self._lock:
            if runtime not in self._reloading:
                self._reloading[runtime] = self.loader.submit(load)
            return self._reloading[runtime]

    def _unload_surplus(self, room: int = 0) -> None:
        """Unloads the least recently used versions, as far as the limit asks and they are idle."""
        loaded = sorted((r for r in self.runtimes() if r.engine), key=lambda r: r.used_at)
        surplus = len(loaded) + room - self._settings.max_loaded_versions
        for runtime in [own for own in loaded if not self._is_default(own)][: max(surplus, 0)]:
            if time.monotonic() - runtime.used_at > _LEAST_IDLE_SECONDS:
                runtime.engine = None
