"""The decoder pool, which turns a request's files into a model's inputs."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple, Protocol

from trustlora.errors import TooLarge, TrustLoraError
from trustlora.images.decode import EncodedImage, image_warning
from trustlora.images.plain_jpeg import as_plain_jpeg, file_fingerprint
from trustlora.images.preprocess import Pixels, Preprocessing
from trustlora.images.sample_range import ImageWarning
from trustlora.inference.decoding_lane import DecodingLane
from trustlora.settings import Decoder, Settings

_MOST_THREADS = 16
# The lane for small images has a quarter of the budget, in which eight of its largest fit.
_SMALL_LANE_SHARE = 1 / 4
_SMALL_IMAGE_SHARE = 1 / 32
# Hashing and reading more would hold up the event loop.
_MOST_BYTES_INLINE = 1 << 20

File = bytes | TrustLoraError
"""An image's bytes, or why the request gave none in its place."""


class Decoded(NamedTuple):
    """One file as a model's input."""

    image: Pixels | bytes
    """The network's input, or a plain JPEG that the device is to decode."""
    fingerprint: int
    """Equal for equal files."""
    warning: ImageWarning | None = None


Outcome = Decoded | TrustLoraError


class Outsized(TooLarge):
    """An image that costs more than a front end's budget, and that the service must decode."""


class InputFormat(Protocol):
    """How a model takes its images, as a `ModelRuntime` or a `PlanSnapshot` says."""

    @property
    def preprocessing(self) -> Preprocessing: ...
    @property
    def decoder(self) -> Decoder: ...
    @property
    def least_subsampled_edge(self) -> int: ...


class _Request:
    """One request's files. Threads put each one's outcome in its place."""

    def __init__(
        self, model: InputFormat, tenant: str, files: Sequence[File], on_device: bool
    ) -> None:
        self.model, self.tenant, self.files, self.on_device = model, tenant, files, on_device
        self.outcomes: dict[int, Outcome] = {}
        self.future: Future[list[Outcome]] = Future()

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

    def __init__(self, settings: Settings, cores: int, *, takes_outsized: bool = True) -> None:
        """An image over the large lane's budget is decoded alone there, or else is `Outsized`."""
        self._settings = settings
        self._takes_outsized = takes_outsized
        self._small, self._large = DecodingLane[_Turn](0), DecodingLane[_Turn](0)
        self.set_budget(settings.max_decoding_pixels)
        threads = min(cores, _MOST_THREADS)
        # The large lane must stay open for as long as the small one can pass it an image.
        self._small_lane_ended = threading.Barrier(threads, self._large.close)
        for lane in (self._small, self._large) * threads:
            threading.Thread(
                target=self._work, args=(lane,), name="trustlora-decoder", daemon=True
            ).start()

    def set_budget(self, budget: int) -> None:
        """Gives this pool only a part of `max_decoding_pixels`, where several processes decode."""
        for_small = int(budget * _SMALL_LANE_SHARE)
        self._most_small_cost = int(budget * _SMALL_IMAGE_SHARE)
        self._most_large_cost = budget - for_small
        self._small.resize(for_small)
        self._large.resize(self._most_large_cost)

    def submit(
        self, model: InputFormat, tenant: str, files: Sequence[File], *, needs_pixels: bool
    ) -> Future[list[Outcome]]:
        """Queues a request's files, and returns one future for an input or an error for each.

        Where the model's JPEGs are decoded on the device they stay bytes, unless `needs_pixels`.
        """
        on_device = model.decoder == "device" and not needs_pixels
        request = _Request(model, tenant, files, on_device)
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
        if cost > self._most_large_cost and not self._takes_outsized:
            raise Outsized("The image is too large for a front end to decode.")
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
        if not plain or plain.subsampled_edge < request.model.least_subsampled_edge:
            return None
        return Decoded(plain, plain.fingerprint)

    def _encoded(self, request: _Request, file: bytes) -> EncodedImage:
        model = request.model
        enough = model.preprocessing.enough_edge if model.decoder == "reduced" else None
        return EncodedImage(file, self._settings.max_image_pixels, enough)

    def _decode(self, request: _Request, file: bytes, image: EncodedImage) -> Decoded:
        steps = request.model.preprocessing
        picture = image.decode(steps.sample_range)
        pixels = steps.enlarge(steps.view(picture))
        return Decoded(pixels, file_fingerprint(file), image_warning(picture))
