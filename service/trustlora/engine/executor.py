"""The executors, which run one model's batches. Every image in a batch may have another mix."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trustlora.engine.backends.onnx_constant import ConstantWeights
from trustlora.engine.banks import adapters_in
from trustlora.engine.cache import Merged, WeightCache
from trustlora.engine.faults import RecoveringExecutor
from trustlora.engine.inputs import Image, gather, thumbnails
from trustlora.engine.int8_choice import Int8Choice
from trustlora.engine.jobs import Results
from trustlora.engine.shared_backbone import SharedBackbone
from trustlora.engine.transfer import Transfer
from trustlora.images.preprocess import Preprocessing
from trustlora.lora.mix import Mix
from trustlora.model.heads import Head
from trustlora.monitoring.metrics import Metrics

# Every image in an unmerged pass pays for all of its adapters, of which a task delta is one.
_MOST_ADAPTERS_A_PASS = 5
_QUICK_TO_MERGE_BYTES = 4 << 20


class _Pass(NamedTuple):
    places: list[int]
    weights: Merged | None
    """None to run unmerged."""


class Executor(RecoveringExecutor):
    """Divides a batch into forward passes, and runs them on the back end that was chosen at start.

    A pass has one mix's merged weights, or runs several mixes unmerged, whichever the cost model
    expects to be quicker. The results' arrays are the network's outputs: logits (n, classes),
    features (n, width), and any scores (n,) that its head computes. The images' thumbnails
    come last.
    """

    def __init__(
        self,
        backbone: SharedBackbone,
        head: Head,
        steps: Preprocessing,
        cache: WeightCache,
        metrics: Metrics,
    ) -> None:
        super().__init__(backbone.choice.batch_size, cache, metrics)
        self.choice = choice = backbone.choice
        self.network = network = backbone.network
        self._backbone = backbone
        self._head = head
        self._steps = steps
        self._transfer = Transfer(network.device)
        is_small = network.base.flat.nbytes <= _QUICK_TO_MERGE_BYTES
        self._merges_at_once = is_small or choice.costs.per_row is None

    @torch.no_grad()
    def _launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int
    ) -> Callable[[], Results]:
        errors: dict[int, Exception] = {}
        pixels = self._transfer.beside_the_last_batch(
            lambda: gather(images, self._steps, self._transfer, errors)
        )
        runner, outputs, order = self._backbone.runners[lane], [], []
        for places, weights in self._passes(mixes):
            own = pixels if len(places) == len(mixes) else torch.stack([pixels[p] for p in places])
            if weights is None:
                bank = self._backbone.banks.covering(rows := [mixes[place] for place in places])
                coefficients = self._transfer.upload(bank.coefficients(rows))
                embedded = runner.per_row(own, bank, coefficients)
                self._metrics.unmerged_images.inc(len(rows))
            elif isinstance(weights, ConstantWeights):
                embedded = weights.run(own)
                self._metrics.constant_images.inc(len(places))
            else:
                embedded = runner.merged(own, weights)
                if graph := self.choice.constant.graph:
                    self.cache.count_images(self.network, mixes[places[0]], len(places), graph)
            outputs.append((*self._head.outputs(*embedded), thumbnails(own)))
            order += places
        arrived = self._transfer.download(outputs)
        kept = [row for place, row in enumerate(np.argsort(order)) if place not in errors]
        return lambda: Results(len(images), tuple(array[kept] for array in arrived()), errors)

    def _passes(self, mixes: Sequence[Mix]) -> Iterator[_Pass]:
        """The passes, made lazily, so that the cache need hold only one of their mixes at once."""
        by_id = {mix.id: mix for mix in mixes}
        network, costs = self.network, self.choice.costs
        # The cost model does not know constant weights, which are quicker than either of its ways.
        constant = {name for name, mix in by_id.items() if self.cache.is_constant(network, mix)}
        sizes = Counter(mix.id for mix in mixes if mix.id not in constant)
        merged = costs.better_merged(sizes)
        cold = {mix for mix in merged if not self.cache.get(network, by_id[mix])}
        self._metrics.cache_hits.inc(len(constant) + len(merged) - len(cold))
        self._metrics.cache_misses.inc(len(cold))
        if cold and not self._merges_at_once:
            for name in cold:
                self.cache.merge_later(network, by_id[name])
            warm = {mix: sizes[mix] for mix in merged - cold}
            merged = costs.better_merged(warm, others=sizes.total() - sum(warm.values()))
        merged |= constant | {mix.id for mix in mixes if not mix.parts}

        unmerged: list[list[Mix]] = []
        for mix in by_id.values():
            if mix.id in merged:
                weights = self.cache.get(network, mix) or self.cache.merge_now(network, mix)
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


class Int8Executor(RecoveringExecutor):
    """Runs batches in int8 on a CPU. Its results are as an `Executor`'s."""

    def __init__(
        self,
        choice: Int8Choice,
        head: Head,
        steps: Preprocessing,
        cache: WeightCache,
        metrics: Metrics,
    ) -> None:
        super().__init__(choice.batch_size, cache, metrics)
        assert choice.runner is not None
        self._runner = choice.runner
        self._head = head
        self._steps = steps
        self._transfer = Transfer(torch.device("cpu"))

    @torch.no_grad()
    def _launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int
    ) -> Callable[[], Results]:
        errors: dict[int, Exception] = {}
        pixels = gather(images, self._steps, self._transfer, errors)
        outputs = *self._head.outputs(*self._runner.run(pixels, mixes)), thumbnails(pixels)
        self._metrics.int8_images.inc(len(images))
        kept = [place for place in range(len(images)) if place not in errors]
        results = Results(len(images), tuple(own.numpy()[kept] for own in outputs), errors)
        return lambda: results
