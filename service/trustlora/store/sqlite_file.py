"""The files of an open SQLite database, and whether those at its path are still they.

With a write-ahead log, SQLite does not notice that its file was deleted, moved or overwritten, and
it applies a log to whichever file lies beside it. See https://sqlite.org/howtocorrupt.html.
"""

import logging
import secrets
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal

from trustlora.errors import Unavailable

LOCK_SUFFIX = ".lock"

_LOG_SUFFIX, _INDEX_SUFFIX = "-wal", "-shm"
_STAMP_OFFSET = 60  # Of `user_version`, in the file's header.
_LOG_HEADER_BYTES = 32  # They hold random salts, which tell one log from another.
_CHECKPOINT_WAIT_MS = 100

_Fate = Literal["deleted or moved", "replaced", "overwritten"]

_log = logging.getLogger(__name__)


class FileDisplaced(Unavailable):
    """The outage of a database whose files are no longer the ones at its path."""


def connect_to_existing(path: Path, mode: Literal["rw", "ro"] = "rw") -> sqlite3.Connection:
    """A connection that never creates the file."""
    # The driver would leave schema changes outside transactions, so we issue BEGIN ourselves.
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


class SqliteFile:
    """An open SQLite database's hold on its files, which refuses their use once they are not its.

    Inodes tell of a file that was deleted, moved or renamed over. A copy in place keeps the inode,
    so the `exclusive` holder also stamps each write with a random `user_version`, and looks for
    that in the file's header. Other processes' writes leave the stamp as it is.

    Each write is moved from the log into the file at once. So a file that is carried off is whole,
    and no log is left for SQLite to apply to the one that takes its place.
    """

    def __init__(self, path: Path, *, exclusive: bool) -> None:
        self._path = path
        self._log_path = Path(f"{path}{_LOG_SUFFIX}")
        self._index_path = Path(f"{path}{_INDEX_SUFFIX}")
        self._lock_path = Path(f"{path}{LOCK_SUFFIX}")
        self._stamps_lock, self._checkpoint_lock = threading.Lock(), threading.Lock()
        if not path.exists():
            # A service whose file was deleted may still have this mapped, for that file.
            self._index_path.unlink(missing_ok=True)
            sqlite3.connect(path).close()
        with ExitStack() as stack:
            # Closed last, since closing any descriptor of a file drops the process's locks on it.
            self._file = stack.enter_context(path.open("rb", buffering=0)) if exclusive else None
            self._writer = stack.enter_context(closing(connect_to_existing(path)))
            self._writer.execute("PRAGMA journal_mode=WAL")
            self._writer.execute("PRAGMA synchronous=FULL")
            # The last stamp that was seen in the file, then those that may yet reach it.
            self._stamps = [self._stamp_in_file(), _read_stamp(self._writer)]
            # The last connection to close writes the log into the file, unless it is read-only.
            self._reader = stack.enter_context(closing(connect_to_existing(path, "ro")))
            _read_stamp(self._reader)
            held = [path, self._log_path, self._index_path, *[self._lock_path] * exclusive]
            self._inodes = {file: _inode(file) for file in held}
            self._log_header = self._read_log_header()
            stack.pop_all()

    def connect(self) -> sqlite3.Connection:
        """A new connection, whose commits are durable."""
        self.check()
        connection = connect_to_existing(self._path)
        try:
            self.check()
            connection.execute("PRAGMA synchronous=FULL")
            connection.execute("PRAGMA secure_delete=ON")  # An erased picture leaves no bytes.
            connection.execute("PRAGMA wal_autocheckpoint=0")  # It would skip the check.
        except BaseException:
            connection.close()
            raise
        return connection

    def check(self, outcome: str = "Nothing changed.") -> None:
        """Raises `FileDisplaced` unless the files at the path are the ones that were opened."""
        for file in self._inodes:
            if fate := self._fate(file):
                cure = "Restart" if fate == "overwritten" else "Put the original back, or restart"
                raise FileDisplaced(
                    f"The database's file {file.name} was {fate} while in use. {outcome} "
                    f"{cure} trustlora to use what is there now."
                )

    def stamp(self, execute: Callable[[str], object]) -> None:
        """Marks the file as this process's. Call it first in each write transaction."""
        # A write must build on the pages that are in the file, whatever this connection last read.
        execute("PRAGMA shrink_memory")
        if self._file:
            stamp = 1 + secrets.randbelow(2**31 - 1)
            execute(f"PRAGMA user_version={stamp}")
            with self._stamps_lock:
                self._stamps.append(stamp)

    def finish_write(self) -> None:
        """Moves a commit into the file, and raises `FileDisplaced` if that is not in place."""
        outcome = "The write may not have been stored."
        self._log_header = self._read_log_header()
        self.check(outcome)
        self._checkpoint(_CHECKPOINT_WAIT_MS)
        self.check(outcome)

    def probe(self) -> None:
        """As `check`. It also empties a log that a long read, or another process, left behind."""
        header = self._read_log_header()
        try:
            self.check()
        except FileDisplaced:
            self._set_log_aside()
            raise
        if header:
            self._log_header = header
            self._checkpoint(0)

    def close(self) -> None:
        """Call it once all other connections are closed."""
        fates = [self._fate(file) for file in (self._log_path, self._index_path)]
        if not self._fate(self._path) and set(fates) <= {None, "deleted or moved"}:
            self._reader.close()
        self._writer.close()
        self._set_log_aside()
        self._reader.close()
        if self._file:
            self._file.close()

    def _fate(self, file: Path) -> _Fate | None:
        try:
            status = file.stat()
        except OSError:
            return "deleted or moved"
        if (status.st_dev, status.st_ino) != self._inodes[file]:
            return "replaced"
        # The index is mapped, so to read it after it was emptied would kill the process.
        if file == self._index_path and not status.st_size:
            return "overwritten"
        if file == self._path and self._file:
            with self._stamps_lock:
                if (stamp := self._stamp_in_file()) not in self._stamps:
                    # A read beside a checkpoint's write can get some bytes of each stamp.
                    with self._checkpoint_lock:
                        stamp = self._stamp_in_file()
                if stamp not in self._stamps:
                    return "overwritten"
                del self._stamps[: self._stamps.index(stamp)]
        return None

    def _stamp_in_file(self) -> int:
        """It is read past SQLite, which would answer from its cache or from the log."""
        if not self._file:
            return 0
        self._file.seek(_STAMP_OFFSET)
        return int.from_bytes(self._file.read(4), "big", signed=True)

    def _checkpoint(self, wait_ms: int) -> None:
        # If a long read or a full disk stops it, the commit is durable in the log all the same.
        with self._checkpoint_lock, suppress(sqlite3.OperationalError):
            self._writer.execute(f"PRAGMA busy_timeout={wait_ms}")
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _read_log_header(self) -> bytes:
        try:
            with self._log_path.open("rb", buffering=0) as log:
                return log.read(_LOG_HEADER_BYTES)
        except OSError:
            return b""

    def _set_log_aside(self) -> None:
        """Takes this database's log, if it holds anything, away from another database's file."""
        is_beside_another = self._fate(self._path) in ("replaced", "overwritten")
        is_taken_over = self._file is not None and self._fate(self._lock_path) == "replaced"
        is_ours = self._log_header and self._log_header == self._read_log_header()
        if is_beside_another and is_ours and not is_taken_over:
            aside = f"{self._log_path}.orphaned-{secrets.token_hex(4)}"
            with suppress(OSError):
                self._log_path.rename(aside)
                _log.error("The earlier database's last writes were set aside in %s.", aside)


def _inode(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def _read_stamp(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchall()[0][0]
