"""`trustlora merge`: adapters and their sources' images in, a mix out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from rich.progress import Progress

from trustlora.calibration.offline import OfflineRunner
from trustlora.datasets.duplicates import fingerprint
from trustlora.datasets.entries import Entry
from trustlora.datasets.reader import read_view
from trustlora.errors import InvalidInput, TrustLoraError
from trustlora.images.preprocess import Pixels
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.fingerprints import read_fingerprints
from trustlora.model.folder import Model
from trustlora.model.network import Network
from trustlora.training.merging.one_adapter import ties, weighted_sum
from trustlora.training.merging.sourcejs import (
    IMAGES_A_STEP,
    Expert,
    Objective,
    learn_coefficients,
    source_loss,
)

MergeMethod = Literal[Objective, "uniform", "ties"]


@dataclass(frozen=True)
class Merged:
    """A merged adapter, and the coefficients that made it."""

    adapter: Adapter
    coefficients: torch.Tensor | None
    """As `learn_coefficients` gives them. TIES has none."""


@dataclass(frozen=True)
class Closeness:
    """How closely a merge agrees with one expert, on that expert's images."""

    same_label: float
    divergence: float


def sample_source(
    model: Model,
    folder: Path,
    entries: Sequence[Entry],
    most: int,
    seed: int,
    say: Callable[[str], None],
) -> list[Pixels]:
    """At most `most` random views of one source's images.

    It skips the model's calibration images, which must not help to choose what they certify.
    """
    views: list[Pixels] = []
    calibrated = set(read_fingerprints(model).calibrated.tolist())
    for row in np.random.default_rng(seed).permutation(len(entries)):
        try:
            view = read_view(entries[row].path, model.manifest.preprocessing)
        except TrustLoraError as error:
            say(f"Skipped {entries[row].path}: {error}")
            continue
        if fingerprint(view) not in calibrated:
            views.append(view)
        if len(views) == most:
            break
    if len(views) < IMAGES_A_STEP:
        raise InvalidInput(
            f"{folder} has {len(views)} readable images that the model was not calibrated on, and "
            f"a source needs {IMAGES_A_STEP}."
        )
    return views


class Merger:
    """Merges several sources' adapters, and measures the result against each of them."""

    def __init__(
        self,
        network: Network,
        sources: Mapping[str, tuple[Adapter, list[Pixels]]],
        progress: Progress,
    ) -> None:
        self._network, self._progress = network, progress
        self._runner = OfflineRunner(network, progress)
        self._views = {name: views for name, (_, views) in sources.items()}
        self._experts = {
            name: Expert(adapter, network.preprocessing.batch(views), self._logits(adapter, name))
            for name, (adapter, views) in sources.items()
        }

    def merge(self, method: MergeMethod, *, per_layer: bool, steps: int, seed: int) -> Merged:
        experts = list(self._experts.values())
        adapters = [expert.adapter for expert in experts]
        if method == "ties":
            return Merged(ties(adapters), None)
        g = torch.full((1, len(experts)), 1 / len(experts))
        if method != "uniform":
            g = learn_coefficients(
                self._network,
                experts,
                method,
                per_layer=per_layer,
                steps=steps,
                seed=seed,
                progress=self._progress,
            )
        g = g.round(decimals=2)  # As a policy rounds them, so that both forms are one mix.
        return Merged(weighted_sum(adapters, g), g)

    def closeness(self, merged: Adapter) -> dict[str, Closeness]:
        found = {}
        for name, expert in self._experts.items():
            logits = self._logits(merged, name)
            same = (logits.argmax(1) == expert.logits.argmax(1)).float().mean()
            divergence = source_loss("sourcejs", logits, expert.logits)
            found[name] = Closeness(float(same), float(divergence))
        return found

    def _logits(self, adapter: Adapter, source: str) -> torch.Tensor:
        mix, views = Mix.of("", {"": adapter}, {"": 1}), self._views[source]
        logits = self._runner.run("Running a source's images", mix, views, len(views))[0]
        return torch.from_numpy(logits).to(self._network.device)
