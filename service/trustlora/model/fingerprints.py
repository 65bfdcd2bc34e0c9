"""Which images and groups a model has seen, so that none is later passed off as new evidence."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from trustlora.model.folder import ModelInfo, reading


def _none() -> NDArray[np.int64]:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of the views, files and groups that a model was trained on, and calibrated on."""

    trained: NDArray[np.int64] = field(default_factory=_none)
    calibrated: NDArray[np.int64] = field(default_factory=_none)

    def has_trained_on(self, fingerprint: int) -> bool:
        return _holds(self._sorted[0], fingerprint)

    def has_seen(self, fingerprint: int) -> bool:
        return any(_holds(values, fingerprint) for values in self._sorted)

    @cached_property
    def _sorted(self) -> tuple[NDArray[np.int64], ...]:
        return np.sort(self.trained), np.sort(self.calibrated)


def _holds(ordered: NDArray[np.int64], value: int) -> bool:
    place = ordered.searchsorted(value)
    return bool(place < len(ordered) and ordered[place] == value)


def read_fingerprints(model: ModelInfo) -> Fingerprints:
    if model.manifest.fingerprints is None:
        return Fingerprints()
    with reading(model.folder / model.manifest.fingerprints) as path:
        return Fingerprints(**load(path.read_bytes()))


def write_fingerprints(path: Path, fingerprints: Fingerprints) -> None:
    path.write_bytes(save(asdict(fingerprints)))
