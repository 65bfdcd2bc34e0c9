"""Checks a fast path against the reference, on real photos under two made-up adapters."""

import numpy as np
import torch
from torch import Tensor

from trustlora.datasets.folders import read_image
from trustlora.datasets.samples import CAT, shipped_photo
from trustlora.engine.backends.eager import Runner
from trustlora.engine.banks import AdapterBankCache
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.adapter import Adapter, Factors
from trustlora.lora.mix import Mix
from trustlora.model.folder import Model

# Relative to the features' length. On the starter, bfloat16 is off by about 4%.
_MOST_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}
# A model's own score is too small a part of the features to show there. This is in its deviations.
_MOST_SCORE_ERROR = 0.15
_STRENGTH = 0.1


class NumericalCheck:
    def __init__(self, model: Model) -> None:
        steps, reference = model.manifest.preprocessing, ReferenceRunner(model.network)
        photos = [read_image(shipped_photo(name)) for name in (CAT, "coffee.png")]
        pixels = steps.batch(map(steps.view, photos))
        self.pixels = torch.tensor(pixels, device=model.network.device)
        # On every layer, so that a path which passes one over is found before an upload needs it.
        adapters = {name: _made_up(model, seed) for seed, name in enumerate("ab")}
        self.mixes = [Mix.of("", adapters, {"a": c, "b": 1 - c}) for c in (1.0, -0.5)]
        features = [
            reference.run(mix, image[None])[1]
            for mix, image in zip(self.mixes, pixels, strict=True)
        ]
        self._expected = torch.tensor(np.concatenate(features))
        table = next(iter(model.tables.values()))
        self._spreads = {} if table.is_empty else {n: own.std() for n, own in table.own.items()}

    def batch(self, size: int) -> Tensor:
        return self.pixels[torch.arange(size) % len(self.pixels)]

    def check_merged(self, runner: Runner) -> None:
        network, features = runner.network, []
        for mix, image in zip(self.mixes, self.pixels, strict=True):
            merged = network.blank(network.base.views)
            list(network.merge_into(merged, mix))
            features.append(runner.merged(image[None], merged)[1])
        self._compare(torch.cat(features), network.dtype)

    def check_per_row(self, runner: Runner, count: int) -> None:
        mixes = self.mixes[:count]
        bank = AdapterBankCache(runner.network).covering(mixes)
        rows = torch.from_numpy(bank.coefficients(mixes)).to(self.pixels.device)
        self._compare(runner.per_row(self.pixels[:count], bank, rows)[1], runner.network.dtype)

    def _compare(self, features: Tensor, dtype: torch.dtype) -> None:
        expected = self._expected[: len(features)]
        error = float((features.cpu() - expected).norm() / (expected.norm() + 1e-12))
        if not error <= _MOST_ERROR[dtype]:
            raise ValueError(f"its features are {error:.1%} off those of float32.")
        gaps = (features.cpu() - expected).abs().mean(0)
        for column, (name, spread) in enumerate(self._spreads.items(), -len(self._spreads)):
            if gaps[column] > max(_MOST_SCORE_ERROR * spread, 1e-5):
                raise ValueError(f"its {name} scores are too far off those of float32.")


def _made_up(model: Model, seed: int) -> Adapter:
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, layer in model.layers.items():
        a = torch.randn(2, *layer.shape[1:], generator=generator)
        spread = float(model.network.backbone.layer(name).weight.std(correction=0))
        factors[name] = Factors(
            a, _STRENGTH * spread * torch.randn(layer.shape[0], 2, generator=generator)
        )
    return Adapter(factors)
