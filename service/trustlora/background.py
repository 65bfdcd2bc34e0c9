"""The loop that every periodic background thread runs."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from trustlora.errors import Unavailable

_SECONDS_AFTER_DEFECT = 5

_log = logging.getLogger(__name__)


class BackgroundLoop:
    """A thread that calls `step` every `seconds`, for as long as it is entered as a context.

    It outlives any exception, since work such as revoking keys must not stop for good.
    """

    def __init__(self, name: str, step: Callable[[], object], seconds: float) -> None:
        self.stopping = threading.Event()
        """Set on leaving the context. A long step should look at it."""
        self._step = step
        self._seconds = seconds
        self._thread = threading.Thread(target=self._run, name=f"trustlora-{name}", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self.stopping.wait(self._seconds):
            try:
                self._step()
            except Unavailable:
                pass  # The database or the scheduler has logged it, and the next step tries again.
            except Exception:
                _log.exception("The thread %s failed, and will try again.", self._thread.name)
                self.stopping.wait(_SECONDS_AFTER_DEFECT)
