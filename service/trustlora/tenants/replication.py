"""Replication: keeps memory in step with the database, which others write to as well."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from trustlora.background import BackgroundLoop
from trustlora.errors import TrustLoraError, Unavailable
from trustlora.monitoring.metrics import Metrics
from trustlora.store.changes import Change, ChangeStore, Kind
from trustlora.store.database import Database

_LOOK_SECONDS = 0.1
_REPORT_SECONDS = 1
_RETRY_SECONDS = 5
_LONGEST_WAIT_FOR_OTHERS = 1

_log = logging.getLogger(__name__)


class Replication:
    """Follows the database's log of changes, and holds the lock that every write takes.

    Make it before any state is read, so that no change falls between reading and following.
    """

    def __init__(self, database: Database, metrics: Metrics) -> None:
        self.state_lock = threading.RLock()
        """While it is held, nothing in this process's memory changes."""
        self.count = 1
        """Of living replicas."""
        self._database = database
        self._store = ChangeStore(database)
        self._seen = self._store.latest()
        self._followers: Mapping[Kind, Callable[[str], None]] = {}
        self._stuck: set[Change] = set()
        self._is_writing = False
        self._reported = self._retried_at = 0.0
        self._reported_seen = -1
        metrics.replicas.set_function(lambda: self.count)

    @contextmanager
    def following(self, followers: Mapping[Kind, Callable[[str], None]]) -> Iterator[None]:
        """Follows changes in the background, with a function for each kind, called in that order.

        Each function is given the name of a thing that may have changed.
        """
        self._followers = followers
        self._report()  # From now on, writers wait for this replica.
        self._look()
        try:
            with BackgroundLoop("follower", self._look, _LOOK_SECONDS):
                yield
        finally:
            if self._database.is_shared:
                with suppress(Unavailable):
                    self._store.leave()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The write lock. Inside it memory is current, and no other replica writes.

        On leaving, it waits up to a second for all replicas to serve what was written.
        """
        self._database.check_up()  # Before the lock, which a writer may hold through a time-out.
        with self.state_lock:
            if self._is_writing:
                yield
                return
            self._is_writing = True
            try:
                with self._database.turn():
                    self._catch_up()
                    yield
                    with suppress(Unavailable):
                        self._catch_up()
            finally:
                self._is_writing = False
            written = self._seen
        if self._database.is_shared:
            deadline = time.monotonic() + _LONGEST_WAIT_FOR_OTHERS
            with suppress(Unavailable):
                while min(self._store.others(), default=written) < written:
                    if time.monotonic() > deadline:
                        break
                    time.sleep(_LOOK_SECONDS / 5)

    def _look(self) -> None:
        has_news = self._store.latest() > self._seen
        if has_news or (self._stuck and time.monotonic() > self._retried_at + _RETRY_SECONDS):
            with self.state_lock:
                self._catch_up()
        if self._seen != self._reported_seen or time.monotonic() > self._reported + _REPORT_SECONDS:
            self._report()

    def _report(self) -> None:
        self._reported, self._reported_seen = time.monotonic(), self._seen
        if self._database.is_shared:
            with suppress(Unavailable):  # A full disk, say, which must not stop the following.
                self._store.report(self._reported_seen)
                self.count = 1 + len(self._store.others())

    def _catch_up(self) -> None:
        if not self._followers:  # A write at start. The changes are kept for the first look.
            return
        changes, latest = self._store.after(self._seen)
        self._retried_at, order = time.monotonic(), list(self._followers)
        # A kind that only a newer release knows is passed over.
        known = [change for change in changes | self._stuck if change.kind in order]
        for change in sorted(known, key=lambda change: order.index(change.kind)):
            try:
                self._followers[change.kind](change.name)
                self._stuck.discard(change)
            except Unavailable:
                raise
            except TrustLoraError as error:
                if change not in self._stuck:
                    _log.error("A change to %s cannot be followed: %s", change.name, error)
                self._stuck.add(change)
        self._seen = latest
