"""The network that `fit` starts from: a backbone under a new head, or a classifier as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from trustlora.datasets.listing import match_labels
from trustlora.datasets.reader import find_sample_range, native_size
from trustlora.errors import InvalidInput, some
from trustlora.images.preprocess import Preprocessing
from trustlora.model.backbone import Backbone, image_tower
from trustlora.model.classifier import CheckpointLabels, checkpoint_labels
from trustlora.model.heads import Head
from trustlora.model.manifest import BackboneReference
from trustlora.model.network import Network, pick_device
from trustlora.model.peft_checkpoint import find_backbone
from trustlora.training.inputs import Inputs
from trustlora.training.options import FitOptions

_IMAGE_SIZE = 112
_ROUNDING = 0.03
_NAME_THEM = 'Name its classes in its config.json ("id2label": {"0": "cat", ...}, or label_names)'


@dataclass(frozen=True)
class Start:
    """The network before training, with its backbone's origin and its class names."""

    network: Network
    reference: BackboneReference
    labels: list[str]


def start_network(options: FitOptions, inputs: Inputs, say: Callable[[str], None]) -> Start:
    device = pick_device(options.device)
    source = find_backbone(options.backbone)
    has_text_side = image_tower(source) is not None
    if options.uses_prompt and not has_text_side:
        raise InvalidInput(
            f"--method {options.method} needs a CLIP or SigLIP backbone with its text side, and "
            f"{source.name} is not one. Leave out --backbone, or use --method trustlora."
        )
    own = None if options.head == "new" else checkpoint_labels(source)
    kept = _labels_to_keep(own, options, inputs, say)
    if kept is None and len(inputs.classes) < 2:
        raise InvalidInput(
            f"{options.data} has one class, {inputs.classes[0]}. It needs at least two."
        )
    backbone = Backbone(source, as_classifier=kept is not None)
    preprocessing = backbone.reference_preprocessing()
    paths = [entry.path for entry in inputs.data or inputs.validation or inputs.test]
    if sample_range := find_sample_range(paths or [entry.path for entry in inputs.calibration]):
        say(f"Images of over 8 bits that declare no range are read from {sample_range}.")
        preprocessing = preprocessing.model_copy(update={"sample_range": sample_range})
    if kept is None:
        size = options.image_size or (preprocessing.input_size if has_text_side else _IMAGE_SIZE)
        preprocessing = preprocessing.at_size(size, native_size(paths) if paths else None)
        head = Head(_feature_count(backbone, preprocessing), len(inputs.classes))
    else:
        head = Head.of(backbone.split_off_head().state_dict())
        _check_preprocessing(backbone, Network(backbone, head, preprocessing))
        if head.out_features != len(kept):
            raise InvalidInput(
                f"{source.name} has {head.out_features} outputs, but names {len(kept)} classes."
            )
        if options.image_size and options.image_size != preprocessing.input_size:
            preprocessing = preprocessing.at_size(options.image_size)
            _feature_count(backbone, preprocessing)
    reference = BackboneReference(
        name=source.name,
        revision=source.revision,
        sha256=source.digest(),
        bundled="backbone" if options.bundle or source.scratch else None,
        is_classifier=kept is not None,
    )
    network = Network(backbone, head, preprocessing).to(device)
    return Start(network, reference, kept or inputs.classes)


def _labels_to_keep(
    own: CheckpointLabels | None, options: FitOptions, inputs: Inputs, say: Callable[[str], None]
) -> list[str] | None:
    """The checkpoint's labels if its head stays, or None if a new one is to be trained."""
    name, classes = options.backbone, inputs.classes
    if own is None:
        if options.head == "keep":
            raise InvalidInput(f"--head keep needs a classifier, and {name} has no head.")
        return None
    matched = match_labels(classes, own.names)
    strangers = [label for label in classes if label not in matched]
    # A few fruit names in common do not make an ImageNet model the user's own classifier.
    needed = len(classes if options.no_adapters else own.names)
    is_pretrained = own.look_like_pretraining and 2 * len(matched) <= needed
    # --outliers asks for training, which has always taken any checkpoint as a backbone.
    is_for_training = bool(options.outliers and strangers)
    if options.head == "auto" and (is_pretrained or is_for_training):
        say(f"The {len(own.names):,} classes of {name} are not the data's, so it gets a new head.")
        return None
    if strangers:
        naming = "" if own.are_named else f"{_NAME_THEM}, or rename the "
        raise InvalidInput(
            f"The classifier {name} has the labels {some(own.names)}, but {options.data} has "
            f"{some(strangers)}. {naming or 'Rename the '}data's classes. Or hold one out with "
            "--unknown-class, or pass --head new to train a new head."
        )
    if known := match_labels(inputs.unknown_classes, own.names):
        raise InvalidInput(f"--unknown-class {min(known)} is one of the classifier's own labels.")
    if len(own.names) < 2:
        raise InvalidInput(f"{name} has one output. It needs one for each of two classes or more.")
    say(f"Keeping the head and the {len(own.names):,} labels of {name}.")
    return own.names


def _check_preprocessing(backbone: Backbone, network: Network) -> None:
    """Refuses a classifier whose publisher's transform we cannot match, as its answers would
    change.
    """
    coarse = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    probe = Image.fromarray(coarse).resize((400, 300), Image.Resampling.BICUBIC)
    ours = network.normalise(network.preprocessing.view(probe)[None])
    theirs = backbone.publishers_transform(probe)
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() > _ROUNDING * theirs.std():
        raise InvalidInput(
            f"The preprocessing of {backbone.source.name} is more than a resize, a square crop and "
            "a normalisation, so its answers would change. Pass --head new to train a new head."
        )


def _feature_count(backbone: Backbone, preprocessing: Preprocessing) -> int:
    size = preprocessing.input_size
    try:
        with torch.no_grad():
            return backbone(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
        own_size = backbone.reference_preprocessing().input_size
        raise InvalidInput(
            f"The backbone {backbone.source.name} does not run at {size} px ({error}). "
            f"Its own --image-size is {own_size}."
        ) from error
