"""Checks a fast path against the reference, on real photos under two made-up adapters."""

from collections.abc import Callable

import torch
from torch import Tensor

from trustlora.datasets.folders import read_image
from trustlora.datasets.samples import CAT, shipped_photo
from trustlora.engine.backends.eager import Runner
from trustlora.engine.backends.int8 import Int8Runner
from trustlora.engine.backends.onnx_constant import ConstantGraph
from trustlora.engine.banks import AdapterBankCache
from trustlora.engine.fast_network import FastNetwork
from trustlora.engine.packed import PackedTensors
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.adapter import Adapter, Factors
from trustlora.lora.mix import Mix
from trustlora.model.backbone import Backbone
from trustlora.model.folder import ModelInfo
from trustlora.model.heads import Outputs
from trustlora.model.network import Network

# Relative to the features' length. On the starter, bfloat16 is off by about 4%. int8 has tables of
# its own, which measure what it costs, so its bound is only to find a broken graph.
_MOST_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08, torch.int8: 0.25}
# For each of the head's scores, in its standard deviations on the calibration images.
_MOST_SCORE_ERROR = 0.15
_STRENGTH = 0.1


class NumericalCheck:
    """Compares a `Runner`'s outputs with eager float32, and raises ValueError if they are off."""

    def __init__(self, model: ModelInfo, network: Network) -> None:
        steps, reference = network.preprocessing, ReferenceRunner(network)
        photos = [read_image(shipped_photo(name)) for name in (CAT, "coffee.png")]
        pixels = steps.batch(map(steps.view, photos))
        self.pixels = torch.tensor(pixels, device=network.device)
        # On every layer, so that a path which passes one over is found before an upload needs it.
        adapters = {name: _made_up(network.backbone, seed) for seed, name in enumerate("ab")}
        self.mixes = [Mix.of("", adapters, {"a": c, "b": 1 - c}) for c in (1.0, -0.5)]
        pairs = zip(self.mixes, pixels, strict=True)
        passes = [reference.run(mix, image[None]) for mix, image in pairs]
        self._expected = _joined([tuple(map(torch.from_numpy, outputs)) for outputs in passes])
        self._head = network.head
        table = next(iter(model.tables.values()))
        self._spreads = {} if table.is_empty else {n: s.std() for n, s in table.scores.items()}

    def batch(self, size: int) -> Tensor:
        return self.pixels[torch.arange(size) % len(self.pixels)]

    def check_merged(self, runner: Runner) -> None:
        self._check_merged(runner.network, runner.merged)

    def check_constant(self, network: FastNetwork, graph: ConstantGraph) -> None:
        self._check_merged(network, lambda pixels, weights: graph.filled(weights).run(pixels))

    def _check_merged(
        self, network: FastNetwork, run: Callable[[Tensor, PackedTensors], Outputs]
    ) -> None:
        passes = []
        for mix, image in zip(self.mixes, self.pixels, strict=True):
            merged = network.blank(network.base.views)
            list(network.merge_into(merged, mix))
            passes.append(run(image[None], merged))
        self._compare(passes, network.dtype)

    def check_per_row(self, runner: Runner, count: int) -> None:
        """Checks a batch of several mixes, before and after a hot swap."""
        # Other weights of the same shape, and the same products: a stale copy would show.
        swapped = [_doubled_at_half_weight(mix) for mix in self.mixes]
        for mixes in (self.mixes[:count], swapped[:count]):
            bank = AdapterBankCache(runner.network).covering(mixes)
            rows = torch.from_numpy(bank.coefficients(mixes)).to(self.pixels.device)
            self._compare([runner.per_row(self.pixels[:count], bank, rows)], runner.network.dtype)

    def check_int8(self, runner: Int8Runner) -> None:
        self._compare([runner.run(self.pixels, self.mixes)], torch.int8)

    def _compare(self, passes: list[Outputs], dtype: torch.dtype) -> None:
        _, features, *scores = _joined([self._head.outputs(*own) for own in passes])
        _, exact_features, *exact_scores = (output[: len(features)] for output in self._expected)
        error = float((features - exact_features).norm() / (exact_features.norm() + 1e-12))
        if not error <= _MOST_ERROR[dtype]:
            raise ValueError(f"its features are {error:.1%} off those of float32.")
        if dtype == torch.int8:
            return
        for name, found, exact in zip(self._head.score_names, scores, exact_scores, strict=True):
            most = max(_MOST_SCORE_ERROR * self._spreads.get(name, torch.inf), 1e-5)
            if not (found - exact).abs().mean() <= most:
                raise ValueError(f"its {name} scores are too far off those of float32.")


def _joined(passes: list[Outputs]) -> Outputs:
    return tuple(torch.cat(parts).cpu() for parts in zip(*passes, strict=True))


def _doubled_at_half_weight(mix: Mix) -> Mix:
    adapters, weights = {}, {}
    for place, (adapter, weight) in enumerate(mix.parts):
        factors = {name: Factors(pair.a, 2 * pair.b) for name, pair in adapter.factors.items()}
        adapters[str(place)], weights[str(place)] = Adapter(factors), weight / 2
    return Mix.of("", adapters, weights)


def _made_up(backbone: Backbone, seed: int) -> Adapter:
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, layer in backbone.layers.items():
        a = torch.randn(2, *layer.shape[1:], generator=generator)
        spread = float(backbone.layer(name).weight.std(correction=0))
        factors[name] = Factors(
            a, _STRENGTH * spread * torch.randn(layer.shape[0], 2, generator=generator)
        )
    return Adapter(factors)
