"""A deadline for PostgreSQL's replies.

The server's own time-outs cannot fire while it hangs, and its kernel still answers TCP's
keep-alives. So only the client can notice.
"""

import time
from typing import Any

import psycopg
from psycopg.abc import RV, PQGen
from sqlalchemy import Engine, event


class _Silence(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[Any]):
    """A connection that closes itself when the server stays silent for `timeout` seconds."""

    timeout: float

    def wait(self, gen: PQGen[RV], *arguments: Any, **options: Any) -> RV:
        try:
            return super().wait(self._watched(gen), *arguments, **options)
        except _Silence:
            # A server that wakes up finds the connection closed, and rolls its transaction back.
            self.pgconn.finish()
            raise

    def _watched(self, operation: PQGen[RV]) -> PQGen[RV]:
        """Relays an operation's steps. psycopg resumes it ten times a second, ready or not."""
        heard = time.monotonic()
        try:
            step = next(operation)
            while True:
                if ready := (yield step):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.timeout:
                    raise _Silence(
                        f"No answer for {self.timeout:g} s. If PostgreSQL is only slow, raise "
                        "--database-timeout."
                    )
                step = operation.send(ready)
        except StopIteration as end:
            return end.value


def limit_waits(engine: Engine, timeout: float) -> None:
    """From now on, an operation fails once the server has been silent for `timeout` seconds."""

    @event.listens_for(engine, "do_connect")
    def connect(_: object, __: object, arguments: Any, options: Any) -> _Connection:
        connection = _Connection.connect(*arguments, **options)
        connection.timeout = timeout
        return connection

    engine.dispose()  # The connections that it has made so far have no deadline.
