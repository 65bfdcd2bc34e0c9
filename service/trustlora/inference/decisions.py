"""Decides for all the requests that one batch has woken at once. It costs little more than one."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Decider, Verdict


@dataclass(frozen=True)
class Candidate:
    label: str
    probability: float


Decided = tuple[Verdict, list[Candidate]] | None
"""None for an image whose outputs are not finite."""
_Rows = Sequence[tuple[Floats, ...]]


class Decisions:
    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._waiting: dict[
            tuple[Decider, int], list[tuple[_Rows, asyncio.Future[list[Decided]]]]
        ] = {}

    def decide(self, decider: Decider, outputs: _Rows, top_k: int) -> asyncio.Future[list[Decided]]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._decide_all)
        future: asyncio.Future[list[Decided]] = loop.create_future()
        self._waiting.setdefault((decider, top_k), []).append((outputs, future))
        return future

    def _decide_all(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for (decider, top_k), requests in waiting.items():
            live = [(rows, future) for rows, future in requests if not future.done()]
            try:
                decided = iter(
                    self._decide(decider, [row for rows, _ in live for row in rows], top_k)
                )
            except Exception as error:  # A defect, which its callers must hear of.
                for _, future in live:
                    future.set_exception(error)
                continue
            for rows, future in live:
                future.set_result([next(decided) for _ in rows])

    def _decide(self, decider: Decider, outputs: _Rows, top_k: int) -> list[Decided]:
        if not outputs:
            return []
        arrays = [np.array(column, np.float64) for column in zip(*outputs, strict=True)]
        is_finite = np.isfinite(np.column_stack(arrays)).all(axis=1)
        for array in arrays:
            array[~is_finite] = 0
        logits = arrays[0]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        likeliest = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
        chances = np.take_along_axis(odds, likeliest, 1) / odds.sum(axis=1, keepdims=True)
        tops = (
            [Candidate(self._labels[label], chance) for label, chance in zip(*row, strict=True)]
            for row in zip(likeliest.tolist(), chances.tolist(), strict=True)
        )
        rows = zip(decider.decide(*arrays), tops, np.ravel(is_finite), strict=True)
        return [(verdict, top) if is_sound else None for verdict, top, is_sound in rows]
