"""Runs a command's images through a model, with a progress bar."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rich.progress import Progress

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.tables import Outputs, ScorerRows, make_table, run_in_batches
from trustlora.decision.table import Table
from trustlora.decision.trust import TRUST, TrustReference
from trustlora.engine.cpu import keep_freed_memory, kernels_for
from trustlora.engine.reference import ReferenceRunner
from trustlora.images.preprocess import Pixels
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.folder import Model
from trustlora.model.network import Network
from trustlora.trust.executor import run_trust

OutputCache = Callable[[str, Callable[[], Outputs]], Outputs]
"""Given a name and a way to compute outputs, it may return those that it kept earlier."""


class OfflineRunner:
    """Runs images through the float32 network for a command, and makes tables from them."""

    def __init__(
        self,
        network: Network,
        progress: Progress,
        cached: OutputCache = lambda _, compute: compute(),
    ) -> None:
        keep_freed_memory()
        self._cached = cached
        self._backend = ReferenceRunner(network)
        self._preprocessing = network.preprocessing
        self._progress = progress
        # Small images need a larger batch to make reading the weights worthwhile.
        self._size = 16 if self._preprocessing.input_size > 80 else 64
        self._trust_size = 16
        if network.device.type == "cuda":
            self._size, self._trust_size = map(network.images_at_once, (128, 32))

    def run(self, description: str, mix: Mix, views: Iterable[Pixels], count: int) -> Outputs:
        """The network's outputs under `mix`, for `count` views."""
        tracked = self._progress.track(views, count, description=description)
        with kernels_for(self._backend.network.device):
            return self._in_batches(partial(self._backend.run, mix), tracked, self._size)

    def trust(self, description: str, mix: Mix, views: Iterable[Pixels], count: int) -> Outputs:
        """The views' TRUST scores, and the steps that each took."""
        tracked = self._progress.track(views, count, description=description)
        return self._in_batches(partial(run_trust, self._backend, mix), tracked, self._trust_size)

    def _in_batches(self, run: Callable[..., Any], views: Iterable[Pixels], size: int) -> Outputs:
        return run_in_batches(lambda some: run(self._preprocessing.batch(some)), views, size)

    def tables(
        self,
        model: Model,
        adapters: Mapping[str, Adapter],
        mixes: Mapping[str, dict[str, float]],
        held_out: HeldOut,
        later_share: float = 1,
        *,
        keeps_images: bool = True,
        defers_trust: bool = False,
        more: ScorerRows | None = None,
    ) -> dict[str, Table]:
        """A table for each of `mixes`, by name.

        The first mix, which most tenants stay on, gets all the images, and the others `later_share`
        of them. The first also gets a TRUST reference. So do the others, where no images are kept
        to make one from. `more` images of the first mix also fit its scorer.
        """
        # On a vision-language model it would take longer than all the rest, so it waits for a use.
        wants_trust = not (defers_trust or model.network.head.reads_patches)
        tables: dict[str, Table] = {}
        for name, chosen in mixes.items():
            images = held_out.first(later_share) if tables else held_out
            mix = Mix.of(model.digest, adapters, chosen)
            run = partial(self.run, f"Calibrating {name}", mix, images.views(), len(images))
            outputs = self._cached(f"{mix.id}-{len(images)}", run)
            tables[name] = make_table(model, mix, chosen, images, outputs, None if tables else more)
            if (len(tables) == 1 and wants_trust) or not keeps_images:
                few = held_out.for_trust()
                run = partial(self.trust, f"TRUST at {name}", mix, few.views(), len(few))
                scores, _ = self._cached(f"{mix.id}-trust", run)
                tables[name] = replace(tables[name], trust=TrustReference(TRUST, scores, few.kinds))
        return tables
