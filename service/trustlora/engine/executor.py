"""Runs a batch in which every image may have another mix."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trustlora.decision.arrays import Floats
from trustlora.engine.backends.eager import Runner
from trustlora.engine.banks import AdapterBankCache, adapters_in
from trustlora.engine.cache import WeightCache
from trustlora.engine.cost_model import CostModel
from trustlora.engine.fast_network import Outputs
from trustlora.engine.faults import BatchLimit, is_fatal, is_out_of_memory
from trustlora.engine.inputs import Image, gather
from trustlora.engine.packed import PackedTensors
from trustlora.engine.transfer import Transfer
from trustlora.errors import Unavailable
from trustlora.images.preprocess import Preprocessing
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

Result = tuple[Floats, ...] | Exception
"""One image's row of each of the network's outputs."""

# Every image in an unmerged pass pays for all of its adapters.
_MOST_ADAPTERS_A_PASS = 4
_QUICK_TO_MERGE_BYTES = 4 << 20
NO_MEMORY = "The device has no memory even for one image. Lower --cache-bytes, or give it more."

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendChoice:
    """What was chosen at start, and how it measured."""

    backend: str
    precision: str
    runner: Runner
    costs: CostModel
    threads: int
    lanes: int
    batch_size: int


@dataclass(frozen=True)
class _Pass:
    places: list[int]
    weights: PackedTensors | None
    """None to run unmerged."""


class Executor:
    def __init__(
        self, setup: BackendChoice, steps: Preprocessing, cache_bytes: int, metrics: Metrics
    ) -> None:
        self.setup = setup
        network = setup.runner.network
        self.device = network.device
        self.overlaps = network.device.type == "cuda"
        self.cache = WeightCache(network, cache_bytes, metrics)
        self.batch_limit = BatchLimit(setup.batch_size)
        self._steps = steps
        self._metrics = metrics
        self._banks = AdapterBankCache(network)
        self._transfer = Transfer(network.device)
        self._runners = [setup.runner]
        self.has_express_lane = not self.overlaps
        others = setup.lanes - 1 + self.has_express_lane
        self._runners += [setup.runner.for_another_thread() for _ in range(others)]
        is_small = network.base.flat.nbytes <= _QUICK_TO_MERGE_BYTES
        self._merges_at_once = is_small or setup.costs.per_row is None

    def launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int = 0, last_try: bool = False
    ) -> Callable[[], list[Result]]:
        """On CUDA this returns before the device is done. Call what it returns for the results."""
        try:
            wait = self._launch(mixes, images, self._runners[lane])
        except Exception as error:  # The callers get the error, and the worker goes on.
            wait = _raising(error)

        def finish() -> list[Result]:
            try:
                results = wait()
            except Exception as error:
                results = [error] * len(images)
                traceback.clear_frames(error.__traceback__)  # They hold the batch's tensors.
            if is_fatal(results[0]):
                return results
            if any(map(is_out_of_memory, results)):
                return (
                    [Unavailable(NO_MEMORY)] if last_try else self._in_halves(mixes, images, lane)
                )
            # One mix's failure, or its overflow times another's zero, must not be the others'.
            spoilt = {
                mix.id for mix, result in zip(mixes, results, strict=True) if _is_spoilt(result)
            }
            for mix in spoilt if len({mix.id for mix in mixes}) > 1 else ():
                places = [place for place, own in enumerate(mixes) if own.id == mix]
                alone = self.launch([mixes[p] for p in places], [images[p] for p in places], lane)
                for place, result in zip(places, alone(), strict=True):
                    results[place] = result
            return results

        return finish

    def _in_halves(self, mixes: Sequence[Mix], images: Sequence[Image], lane: int) -> list[Result]:
        """A lone image gets the cache's memory instead."""
        _log.warning("A batch of %d did not fit in memory, and is run in less.", len(images))
        self._metrics.out_of_memory.inc()
        self.batch_limit.lower(len(images))
        if len(images) == 1:
            self.cache.clear()
            return self.launch(mixes, images, lane, True)()
        halves = slice(len(images) // 2), slice(len(images) // 2, None)
        return [r for half in halves for r in self.launch(mixes[half], images[half], lane)()]

    @torch.no_grad()
    def _launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], runner: Runner
    ) -> Callable[[], list[Result]]:
        errors: dict[int, Exception] = {}

        def inputs() -> Tensor:
            pixels, failed = gather(images, self._steps, self._transfer)
            errors.update(failed)
            return pixels

        pixels = self._transfer.beside_the_last_batch(inputs)
        outputs: list[Outputs] = []
        order: list[int] = []
        for one in self._passes(mixes):
            own = (
                pixels
                if len(one.places) == len(mixes)
                else torch.stack([pixels[p] for p in one.places])
            )
            if one.weights is None:
                rows = [mixes[place] for place in one.places]
                bank = self._banks.covering(rows)
                outputs.append(
                    runner.per_row(own, bank, self._transfer.upload(bank.coefficients(rows)))
                )
                self._metrics.unmerged_images.inc(len(rows))
            else:
                outputs.append(runner.merged(own, one.weights))
            order += one.places
        arrived = self._transfer.download(outputs)

        def wait() -> list[Result]:
            by_place: dict[int, Result] = dict(
                zip(order, zip(*arrived(), strict=True), strict=True)
            )
            return [errors.get(place) or by_place[place] for place in range(len(mixes))]

        return wait

    def _passes(self, mixes: Sequence[Mix]) -> Iterator[_Pass]:
        """Lazily, so that a batch with more mixes than the cache holds needs one at a time."""
        by_id, sizes = {mix.id: mix for mix in mixes}, Counter(mix.id for mix in mixes)
        costs = self.setup.costs
        merged = costs.better_merged(sizes)
        cold = {mix for mix in merged if not self.cache.get(by_id[mix])}
        self._metrics.cache_hits.inc(len(merged) - len(cold))
        self._metrics.cache_misses.inc(len(cold))
        if cold and not self._merges_at_once:
            for name in cold:
                self.cache.want(by_id[name])
            warm = {mix: sizes[mix] for mix in merged - cold}
            merged = costs.better_merged(warm, others=len(mixes) - sum(warm.values()))
        merged |= {mix.id for mix in mixes if not mix.parts}

        unmerged: list[list[Mix]] = []
        for mix in by_id.values():
            if mix.id in merged:
                weights = self.cache.get(mix) or self.cache.merge_now(mix)
                yield _Pass([p for p, own in enumerate(mixes) if own.id == mix.id], weights)
                continue
            fits = (g for g in unmerged if len(adapters_in([*g, mix])) <= _MOST_ADAPTERS_A_PASS)
            if group := next(fits, None):
                group.append(mix)
            else:
                unmerged.append([mix])
        for group in unmerged:
            ids = {mix.id for mix in group}
            yield _Pass([place for place, mix in enumerate(mixes) if mix.id in ids], None)


def _raising(error: Exception) -> Callable[[], list[Result]]:
    def wait() -> list[Result]:
        raise error

    return wait


def _is_spoilt(result: Result) -> bool:
    return isinstance(result, Exception) or not np.isfinite(result[0]).all()
