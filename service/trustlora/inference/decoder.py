"""A request's files to the engine's inputs: on a pool of threads, or left for the device."""

import asyncio
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

from trustlora.engine.inputs import Image, why_not_on_device
from trustlora.errors import InvalidInput, TooLarge, TrustLoraError
from trustlora.images.decode import decode
from trustlora.images.plain_jpeg import as_plain_jpeg, file_fingerprint
from trustlora.model.network import Network
from trustlora.settings import Settings

_THREADS = min(os.cpu_count() or 1, 16)
# Hashing and reading more would hold up the event loop.
_MOST_BYTES_INLINE = 1 << 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    image: Image
    fingerprint: int
    """Equal for equal files."""


Outcome = Prepared | TrustLoraError


class Decoder:
    def __init__(self, network: Network, settings: Settings) -> None:
        self.name = _choose(network, settings)
        self._steps = network.preprocessing
        self._settings = settings
        self._pool = ThreadPoolExecutor(_THREADS, "trustlora-decoder")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def prepare(
        self, tenant: str, files: Sequence[bytes | TrustLoraError], *, needs_pixels: bool
    ) -> list[Outcome]:
        """An error that comes in passes through."""
        on_device = self.name == "device" and not needs_pixels
        quick = [self._at_once(file, on_device) for file in files]
        slow = [
            f for f, done in zip(files, quick, strict=True) if not done and isinstance(f, bytes)
        ]
        if not slow:
            return [outcome for outcome in quick if outcome]
        # A tenant has only so many images in the pool at once, so others never wait behind a flood.
        turns = self._turns.setdefault(tenant, asyncio.Semaphore(2 * _THREADS))

        async def in_pool(file: bytes) -> Outcome:
            async with turns:
                return await asyncio.wrap_future(self._pool.submit(self._prepare, file, on_device))

        done = iter(
            [await in_pool(slow[0])]
            if len(slow) == 1
            else await asyncio.gather(*map(in_pool, slow))
        )
        return [outcome or next(done) for outcome in quick]

    def close(self) -> None:
        self._pool.shutdown()

    def _at_once(self, file: bytes | TrustLoraError, on_device: bool) -> Outcome | None:
        if isinstance(file, TrustLoraError):
            return file
        if len(file) > (limit := self._settings.max_image_bytes):
            return TooLarge(
                f"The image is {len(file):,} bytes, over the limit of {limit:,}. "
                "Shrink it, or raise --max-image-bytes."
            )
        return self._for_device(file) if on_device and len(file) <= _MOST_BYTES_INLINE else None

    def _for_device(self, file: bytes) -> Prepared | None:
        plain = as_plain_jpeg(file, self._settings.max_image_pixels)
        return Prepared(plain, plain.fingerprint) if plain else None

    def _prepare(self, file: bytes, on_device: bool) -> Outcome:
        if on_device and (prepared := self._for_device(file)):
            return prepared
        enough = None if self.name == "exact" else self._steps.enough_edge
        try:
            picture = decode(file, self._settings.max_image_pixels, enough)
        except TrustLoraError as error:
            return error
        return Prepared(self._steps.enlarge(self._steps.view(picture)), file_fingerprint(file))


def _choose(network: Network, settings: Settings) -> str:
    wanted = settings.decoder
    if wanted == "device" or (wanted == "auto" and network.device.type == "cuda"):
        if not (problem := why_not_on_device(network.preprocessing, network.device)):
            return "device"
        if wanted == "device":
            raise InvalidInput(f"--decoder device cannot be used: {problem}")
        _log.warning("JPEGs are decoded on the CPU, since on the device %s", problem)
    return "reduced" if wanted == "auto" else wanted
