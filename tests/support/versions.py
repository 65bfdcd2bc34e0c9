"""Other versions of a fitted model, made without training, and zips of them."""

import io
import shutil
from contextlib import closing

import torch
from rich.progress import Progress

from trustlora.calibration.held_out_file import open_model_images
from trustlora.calibration.offline import OfflineRunner
from trustlora.calibration.saving import remove_calibration, save_calibration
from trustlora.calibration.tables import dial_mixes
from trustlora.lora.adapter import Adapter
from trustlora.model.archive import pack
from trustlora.model.fingerprints import read_fingerprints
from trustlora.model.folder import Model, load_model, save_weights
from trustlora.model.manifest import write_manifest

CPU = torch.device("cpu")


def derive(source, out, *, head=lambda head: None, delta=1):
    """A copy with a changed head and a scaled task delta, calibrated on the same images."""
    old = load_model(shutil.copytree(source, out), CPU)
    network = old.network
    with torch.no_grad():
        head(network.head)

    def scaled(by):
        factors = old.task_delta.factors.items()
        return Adapter({name: type(own)(**vars(own) | {"b": by * own.b}) for name, own in factors})

    task_delta = old.task_delta
    if delta != 1:
        network.absorb(scaled(delta - 1))
        task_delta = scaled(delta)
    model = Model.unsaved(out, old.manifest, network, task_delta, old.adapters)
    images, fingerprints = open_model_images(old), read_fingerprints(old)
    with closing(images.known.file):
        runner = OfflineRunner(network, Progress(disable=True))
        tables = runner.tables(model, model.adapters, dial_mixes(1), images)
        remove_calibration(out, old.manifest)
        save_weights(model)
        manifest = old.manifest.model_copy(update={"training_sample": None})
        write_manifest(out, save_calibration(out, manifest, tables, images, fingerprints))
    return out


def sharpen(head):
    head.weight.mul_(1.5)
    head.bias.mul_(1.5)


def confuse(head):
    """It takes each colour for the next, and is sure of it."""
    head.weight.copy_(head.weight.roll(1, 0))
    head.bias.copy_(head.bias.roll(1, 0))


def zipped(folder):
    pack(folder, file := io.BytesIO())
    return file.getvalue()
