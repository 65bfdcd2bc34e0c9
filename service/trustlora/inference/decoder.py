"""The decoder pool, which turns a request's files into a model's inputs."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from trustlora.cores import usable_cores
from trustlora.engine.inputs import Image
from trustlora.errors import TooLarge, TrustLoraError
from trustlora.images.decode import EncodedImage, image_warning
from trustlora.images.plain_jpeg import as_plain_jpeg, file_fingerprint
from trustlora.images.sample_range import ImageWarning
from trustlora.inference.decoding_lane import DecodingLane
from trustlora.registry.runtime import ModelRuntime
from trustlora.settings import Settings

_THREADS = min(usable_cores(), 16)
# The lane for small images has a quarter of the budget, in which eight of its largest fit.
_SMALL_LANE_SHARE = 1 / 4
_SMALL_IMAGE_SHARE = 1 / 32
# Hashing and reading more would hold up the event loop.
_MOST_BYTES_INLINE = 1 << 20

File = bytes | TrustLoraError
"""An image's bytes, or why the request gave none in its place."""


class Decoded(NamedTuple):
    """One file as a model's input."""

    image: Image
    fingerprint: int
    """Equal for equal files."""
    warning: ImageWarning | None = None


class _Request:
    """One request's files. Threads put each one's outcome in its place."""

    def __init__(
        self, runtime: ModelRuntime, tenant: str, files: Sequence[File], on_device: bool
    ) -> None:
        self.runtime, self.tenant, self.files, self.on_device = runtime, tenant, files, on_device
        self.outcomes: dict[int, Decoded | TrustLoraError] = {}
        self.future: Future[list[Decoded | TrustLoraError]] = Future()

    def finish_if_complete(self) -> None:
        if len(self.outcomes) == len(self.files):
            with suppress(InvalidStateError):  # It was cancelled, or another thread was first.
                self.future.set_result([self.outcomes[place] for place in range(len(self.files))])


class _Turn(NamedTuple):
    request: _Request
    place: int
    file: bytes

    def is_unwanted(self) -> bool:
        return self.request.future.done()


class DecoderPool:
    """Threads that decode for all models, within a budget. Tenants take turns, an image at a time.

    There are two lanes, each with its own threads and its own part of `max_decoding_pixels`. The
    small lane reads every header, and decodes a small image there and then. It passes a large one
    to the large lane, so a small image never waits for a large one.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        budget = settings.max_decoding_pixels
        for_small = int(budget * _SMALL_LANE_SHARE)
        self._most_small_cost = int(budget * _SMALL_IMAGE_SHARE)
        self._small = DecodingLane[_Turn](for_small)
        self._large = DecodingLane[_Turn](budget - for_small)
        # The large lane must stay open for as long as the small one can pass it an image.
        self._small_lane_ended = threading.Barrier(_THREADS, self._large.close)
        for lane in (self._small, self._large) * _THREADS:
            threading.Thread(
                target=self._work, args=(lane,), name="trustlora-decoder", daemon=True
            ).start()

    def submit(
        self, runtime: ModelRuntime, tenant: str, files: Sequence[File], *, needs_pixels: bool
    ) -> Future[list[Decoded | TrustLoraError]]:
        """Queues a request's files, and returns one future for an input or an error for each.

        Where the model's JPEGs are decoded on the device they stay bytes, unless `needs_pixels`.
        """
        on_device = runtime.decoder == "device" and not needs_pixels
        request = _Request(runtime, tenant, files, on_device)
        slow = []
        for place, file in enumerate(files):
            if isinstance(file, TrustLoraError):
                request.outcomes[place] = file
            elif outcome := self._at_once(request, file):
                request.outcomes[place] = outcome
            else:
                slow.append(_Turn(request, place, file))
        if slow:
            self._small.put(tenant, slow)
        else:
            request.finish_if_complete()
        return request.future

    def close(self) -> None:
        self._small.close()

    def _work(self, lane: DecodingLane[_Turn]) -> None:
        while taken := lane.take():
            self._serve(lane, *taken)
            del taken  # Or an idle thread would keep its last request in memory.
        if lane is self._small:
            self._small_lane_ended.wait()

    def _serve(self, lane: DecodingLane[_Turn], turn: _Turn, held: int) -> None:
        """Gives a file its outcome, or queues it again. `held` is 0 until its cost is known."""
        request, place, file = turn
        try:
            if turn.is_unwanted():
                return
            if not held and (plain := self._for_device(request, file)):
                request.outcomes[place] = plain
            else:
                image = self._encoded(request, file)
                if not held:
                    cost = image.cost()
                    if cost > self._most_small_cost or not lane.try_hold(cost):
                        self._defer(turn, cost)
                        return
                    held = cost
                request.outcomes[place] = self._decode(request, file, image)
        except TrustLoraError as error:
            # The frames behind the error hold the pixels that were decoded before it.
            error.__cause__ = error.__context__ = None
            request.outcomes[place] = error.with_traceback(None)
        except Exception as error:  # A defect, which the caller must hear of.
            with suppress(InvalidStateError):
                request.future.set_exception(error)
        finally:
            lane.release(held)
        request.finish_if_complete()

    def _defer(self, turn: _Turn, cost: int) -> None:
        """Queues a file until its cost fits. It waits as bytes, since a reader holds memory."""
        lane = self._large if cost > self._most_small_cost else self._small
        tenant = turn.request.tenant
        lane.put(tenant, [turn], cost)
        # A file that nobody waits for must not keep its bytes, or hold up the files behind it.
        turn.request.future.add_done_callback(lambda _: lane.discard(tenant, _Turn.is_unwanted))

    def _at_once(self, request: _Request, file: bytes) -> Decoded | TooLarge | None:
        if len(file) > (limit := self._settings.max_image_bytes):
            return TooLarge(
                f"The image is {len(file):,} bytes, over the limit of {limit:,}. "
                "Shrink it, or raise --max-image-bytes."
            )
        return self._for_device(request, file) if len(file) <= _MOST_BYTES_INLINE else None

    def _for_device(self, request: _Request, file: bytes) -> Decoded | None:
        plain = request.on_device and as_plain_jpeg(file, self._settings.max_image_pixels)
        if not plain or plain.subsampled_edge < request.runtime.least_subsampled_edge:
            return None
        return Decoded(plain, plain.fingerprint)

    def _encoded(self, request: _Request, file: bytes) -> EncodedImage:
        runtime = request.runtime
        enough = None if runtime.decoder == "exact" else runtime.preprocessing.enough_edge
        return EncodedImage(file, self._settings.max_image_pixels, enough)

    def _decode(self, request: _Request, file: bytes, image: EncodedImage) -> Decoded:
        steps = request.runtime.preprocessing
        picture = image.decode(steps.sample_range)
        pixels = steps.enlarge(steps.view(picture))
        return Decoded(pixels, file_fingerprint(file), image_warning(picture))
