"""Runs a command's images through a model, with a progress bar."""

import copy
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.progress import Progress

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.int8_tables import make_int8_table, rows_to_run
from trustlora.calibration.tables import Outputs, ScorerRows, make_table, run_in_batches
from trustlora.decision.table import Table
from trustlora.decision.trust import TRUST, TrustReference
from trustlora.engine.autotune import cause_of, is_tiny_network
from trustlora.engine.backends.int8 import Int8Runner, why_unsuited
from trustlora.engine.cpu import keep_freed_memory, kernels_for
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.engine.reference import ReferenceRunner
from trustlora.images.preprocess import Pixels
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.folder import Model, load_backbone
from trustlora.model.network import Network
from trustlora.trust.executor import run_trust

OutputCache = Callable[[str, Callable[[], Outputs]], Outputs]
"""Given a name and a way to compute outputs, it may return those that it kept earlier."""

_log = logging.getLogger(__name__)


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
        to make one from, and then each also gets its twin in int8. `more` images of the first mix
        also fit its scorer.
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
        if not keeps_images and (int8 := _int8_runner(replace(model, tables=tables))):
            for name, table in tables.items():
                mix = Mix.of(model.digest, adapters, table.coefficients)
                in_int8 = partial(self._run_in_int8, int8, model, name, mix, table)
                tables[name] = replace(table, int8=make_int8_table(table, held_out, in_int8))
        return tables

    def _run_in_int8(
        self,
        runner: Int8Runner,
        model: Model,
        name: str,
        mix: Mix,
        table: Table,
        views: Iterable[Pixels],
    ) -> Outputs:
        head, whole = copy.deepcopy(model.head).cpu(), mix.with_task_delta(model.task_delta)
        count = int(rows_to_run(table).sum())

        @torch.no_grad()
        def run(pixels: Pixels) -> Outputs:
            embedded = runner.run(torch.from_numpy(pixels), [whole] * len(pixels))
            return tuple(output.numpy() for output in head.outputs(*embedded))

        def compute() -> Outputs:
            tracked = self._progress.track(views, count, description=f"{name} in int8")
            return self._in_batches(run, tracked, self._size)

        return self._cached(f"{mix.id}-{count}-int8", compute)


def _int8_runner(model: Model) -> Int8Runner | None:
    """The model's bare backbone in int8, as serving makes it, if `auto` could ever take that."""
    if is_tiny_network(model.network) or why_unsuited(model.network):
        return None
    backbone = load_backbone(model.network.backbone.source, model.manifest.backbone)
    network = Network(backbone, copy.deepcopy(model.head).cpu(), model.manifest.preprocessing)
    try:
        with torch.no_grad():
            runner = Int8Runner(network, torch.get_num_threads())
            NumericalCheck(model, network).check_int8(runner)
    except Exception as error:  # The exporter fails in many ways, and the model serves without.
        _log.warning("The model gets no tables in int8: %s", cause_of(error))
        return None
    return runner
