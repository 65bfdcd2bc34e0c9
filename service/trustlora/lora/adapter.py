"""A LoRA adapter in memory: for each adapted layer, a delta B·A."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layer:
    """A backbone layer that can be adapted."""

    name: str
    """Its name in the checkpoint's own file, which no library release can change."""
    module_path: str
    """Where the installed library keeps it."""
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Factors:
    """The two low-rank matrices of one layer's delta B·A.

    `a` is `(r, in)` or `(r, in, kh, kw)`, and `b` is `(out, r)` with the scale folded in.
    """

    a: Tensor
    b: Tensor

    @classmethod
    def side_by_side(cls, pairs: Iterable["Factors"]) -> "Factors":
        """Concatenates pairs along the rank, so that the delta is the sum of theirs."""
        a, b = zip(*((pair.a, pair.b) for pair in pairs), strict=True)
        return cls(torch.cat(a), torch.cat(b, dim=1))

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    def delta(self) -> Tensor:
        return (self.b @ self.a.flatten(1)).reshape(self.b.shape[0], *self.a.shape[1:])


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter: the factors of each layer that it changes."""

    factors: Mapping[str, Factors]
    """By `Layer.name`, in float32."""
    trained_on: frozenset[int] = frozenset()
    """Images' fingerprints, where its file has them. None of those may certify a mix with it."""

    @cached_property
    def digest(self) -> str:
        """A hash of the weights alone: the same under any name, key order or file metadata."""
        named = {f"{name}.a": pair.a for name, pair in self.factors.items()}
        return tensors_digest(named | {f"{name}.b": pair.b for name, pair in self.factors.items()})


def weighted_factors(layer: str, parts: Iterable[tuple[Adapter, float | Tensor]]) -> Factors | None:
    """The factors of Σ c·Δ at one layer, or None where every adapter leaves it alone."""
    terms = [Factors(f.a, c * f.b) for part, c in parts if (f := part.factors.get(layer))]
    return Factors.side_by_side(terms) if terms else None


def trained_on(adapters: Iterable[Adapter]) -> frozenset[int]:
    return frozenset().union(*(adapter.trained_on for adapter in adapters))


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name].detach().to("cpu", torch.float32).contiguous()
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().data)
    return digest.hexdigest()
