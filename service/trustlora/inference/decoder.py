"""The decoder pool, which turns a request's files into a model's inputs."""

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from trustlora.engine.inputs import Image
from trustlora.errors import TooLarge, TrustLoraError
from trustlora.images.decode import decode
from trustlora.images.plain_jpeg import as_plain_jpeg, file_fingerprint
from trustlora.registry.runtime import ModelRuntime
from trustlora.settings import Settings

_THREADS = min(os.cpu_count() or 1, 16)
# Hashing and reading more would hold up the event loop.
_MOST_BYTES_INLINE = 1 << 20

File = bytes | TrustLoraError
"""An image's bytes, or why the request gave none in its place."""


class Decoded(NamedTuple):
    """One file as a model's input."""

    image: Image
    fingerprint: int
    """Equal for equal files."""


class _Request:
    """One request's files. Threads put each one's outcome in its place."""

    def __init__(self, runtime: ModelRuntime, files: Sequence[File], on_device: bool) -> None:
        self.runtime, self.files, self.on_device = runtime, files, on_device
        self.outcomes: dict[int, Decoded | TrustLoraError] = {}
        self.future: Future[list[Decoded | TrustLoraError]] = Future()

    def finish_if_complete(self) -> None:
        if len(self.outcomes) == len(self.files):
            with suppress(InvalidStateError):  # It was cancelled, or another thread was first.
                self.future.set_result([self.outcomes[place] for place in range(len(self.files))])


class DecoderPool:
    """Threads that decode for all models. Tenants take turns, an image at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waiting: OrderedDict[str, deque[tuple[_Request, int, bytes]]] = OrderedDict()
        self._changed = threading.Condition()
        self._is_closed = False
        for _ in range(_THREADS):
            threading.Thread(target=self._work, name="trustlora-decoder", daemon=True).start()

    def submit(
        self, runtime: ModelRuntime, tenant: str, files: Sequence[File], *, needs_pixels: bool
    ) -> Future[list[Decoded | TrustLoraError]]:
        """Queues a request's files, and returns one future for an input or an error for each.

        Where the model's JPEGs are decoded on the device they stay bytes, unless `needs_pixels`.
        """
        request = _Request(runtime, files, runtime.decoder == "device" and not needs_pixels)
        slow = []
        for place, file in enumerate(files):
            if isinstance(file, TrustLoraError):
                request.outcomes[place] = file
            elif outcome := self._at_once(request, file):
                request.outcomes[place] = outcome
            else:
                slow.append((request, place, file))
        if slow:
            with self._changed:
                self._waiting.setdefault(tenant, deque()).extend(slow)
                self._changed.notify(len(slow))
        else:
            request.finish_if_complete()
        return request.future

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while turn := self._next_turn():
            self._serve(*turn)
            del turn  # Or an idle thread would keep its last request in memory.

    def _next_turn(self) -> tuple[_Request, int, bytes] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if not self._waiting:
                return None
            tenant, turns = self._waiting.popitem(last=False)
            if len(turns) > 1:
                self._waiting[tenant] = turns
            return turns.popleft()

    def _serve(self, request: _Request, place: int, file: bytes) -> None:
        if request.future.done():
            return
        try:
            request.outcomes[place] = self._for_device(request, file) or self._decode(request, file)
        except TrustLoraError as error:
            request.outcomes[place] = error.with_traceback(None)
        except Exception as error:  # A defect, which the caller must hear of.
            with suppress(InvalidStateError):
                request.future.set_exception(error)
        request.finish_if_complete()

    def _at_once(self, request: _Request, file: bytes) -> Decoded | TooLarge | None:
        if len(file) > (limit := self._settings.max_image_bytes):
            return TooLarge(
                f"The image is {len(file):,} bytes, over the limit of {limit:,}. "
                "Shrink it, or raise --max-image-bytes."
            )
        return self._for_device(request, file) if len(file) <= _MOST_BYTES_INLINE else None

    def _for_device(self, request: _Request, file: bytes) -> Decoded | None:
        plain = request.on_device and as_plain_jpeg(file, self._settings.max_image_pixels)
        return Decoded(plain, plain.fingerprint) if plain else None

    def _decode(self, request: _Request, file: bytes) -> Decoded:
        steps = request.runtime.preprocessing
        enough = None if request.runtime.decoder == "exact" else steps.enough_edge
        picture = decode(file, self._settings.max_image_pixels, enough)
        return Decoded(steps.enlarge(steps.view(picture)), file_fingerprint(file))
