"""Runs a command's images through a model, with a progress bar."""

from collections.abc import Iterable

from rich.progress import Progress

from trustlora.calibration.tables import Outputs, run_in_batches
from trustlora.engine.torch_backend import TorchBackend
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.network import Network
from trustlora.monitoring.metrics import Metrics


class Runner:
    def __init__(self, network: Network, progress: Progress) -> None:
        self._backend = TorchBackend(network, cache_bytes=1, metrics=Metrics())
        self._preprocessing = network.preprocessing
        self._progress = progress

    def run(self, description: str, mix: Mix, views: Iterable[Pixels], count: int) -> Outputs:
        bar = self._progress.add_task(description, total=count)

        def run_batch(batch: list[Pixels]) -> Outputs:
            outputs = self._backend.run(mix, self._preprocessing.batch(batch))
            self._progress.advance(bar, len(batch))
            return outputs

        # Small images need a larger batch to make reading the weights worthwhile.
        return run_in_batches(run_batch, views, 16 if self._preprocessing.input_size > 80 else 64)
