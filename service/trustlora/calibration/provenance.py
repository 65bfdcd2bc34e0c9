"""Seals on stored tables and TRUST references, which say that they came from verified inputs.

A seal is one more array in the file, which earlier releases pass over. It is a digest of the rest
of the file and of the names that it is stored under, so it tells of damage too.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from trustlora.lora.peft_files import metadata_of

_SEAL = "provenance"

_Arrays = dict[str, NDArray[np.generic]]


def seal(content: bytes, images: str, mix: str) -> bytes:
    """A safetensors file, marked as made from these verified images by this verified mix."""
    arrays, metadata = load(content), metadata_of(content)
    digest = np.frombuffer(_digest(arrays, metadata, images, mix), np.uint8)
    return save(arrays | {_SEAL: digest}, metadata or None)


def is_sealed(content: bytes, images: str, mix: str) -> bool:
    """Whether a file has a seal. It raises ValueError for one that does not match."""
    arrays = load(content)
    if _SEAL not in arrays:
        return False
    if arrays[_SEAL].tobytes() != _digest(arrays, metadata_of(content), images, mix):
        raise ValueError("it has changed since it was stored")
    return True


def _digest(arrays: _Arrays, metadata: dict[str, str], images: str, mix: str) -> bytes:
    """Seals are stored, so this definition is fixed."""
    digest = hashlib.sha256(json.dumps([images, mix, metadata], sort_keys=True).encode())
    for name in sorted(arrays.keys() - {_SEAL}):
        array = arrays[name]
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode() + array.tobytes())
    return digest.digest()
