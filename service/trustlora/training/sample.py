"""The sample of its training images that a model folder keeps, so that it can learn more later."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from trustlora.datasets.views import Examples, ViewFile
from trustlora.model.folder import ModelInfo, reading
from trustlora.training.task import some_of_each_class

SAMPLE_FILE = "training-sample.safetensors"

_MOST_BYTES = 64 << 20
_MOST_A_CLASS, _FEWEST_A_CLASS = 200, 2


def write_sample(path: Path, training: Examples, seed: int) -> None:
    room = _MOST_BYTES // next(iter(training)).nbytes // len(np.unique(training.labels))
    chosen = some_of_each_class(training, int(np.clip(room, _FEWEST_A_CLASS, _MOST_A_CLASS)), seed)
    path.write_bytes(save({"views": np.stack(list(chosen)), "labels": chosen.labels}))


def read_sample(model: ModelInfo, file: ViewFile) -> Examples:
    """Appends a model's sample to `file`. It is empty if the model keeps none."""
    none = np.zeros(0, np.int64)
    if model.manifest.training_sample is None:
        return Examples.ungrouped(file, none, none)
    with reading(model.folder / model.manifest.training_sample) as path:
        arrays, size = load_file(path), model.manifest.preprocessing.view_size
        views, labels = arrays["views"], arrays["labels"]
        is_known = np.isin(labels, range(len(model.manifest.labels))).all()
        if views.shape != (len(labels), size, size, 3) or views.dtype != np.uint8 or not is_known:
            raise ValueError("its images are not this model's")
        return Examples.ungrouped(file, np.array(list(map(file.append, views)), np.int64), labels)
