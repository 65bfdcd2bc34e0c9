import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.backbones import load_plainly
from tests.support.pictures import noise
from trustlora.images.preprocess import Preprocessing
from trustlora.model.backbone import Backbone, transformers_preprocessing
from trustlora.model.heads import Head
from trustlora.model.network import Network
from trustlora.model.source import Source, local_source

ODD_SIZES = [(333, 251), (251, 333), (97, 403), (225, 224), (31, 17), (501, 500)]
PLAIN = Preprocessing(
    resize=256, view_size=224, input_size=224, interpolation="bicubic", mean=[0] * 3, std=[1] * 3
)


def levels_apart(preprocessing, image, reference):
    """The largest difference from a normalised reference tensor, in 8-bit levels."""
    levels = 255 * (reference.permute(1, 2, 0).numpy() * preprocessing.std + preprocessing.mean)
    return np.abs(preprocessing.enlarge(preprocessing.view(image)) - levels).max()


@pytest.mark.parametrize("size", ODD_SIZES)
@pytest.mark.parametrize(
    "processor",
    [
        transformers.BitImageProcessor(size={"shortest_edge": 256}),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 224}, crop_pct=0.875),
        transformers.ViTImageProcessor(),
    ],
    ids=["dinov2", "resnet", "vit"],
)
def test_matches_the_transformers_processor(processor, size, tmp_path):
    processor.save_pretrained(tmp_path)
    image = noise(*size)
    reference = processor(image, return_tensors="pt")["pixel_values"][0]
    ours = transformers_preprocessing(Source("test", None, tmp_path))
    assert levels_apart(ours, image, reference) < 2.01


@pytest.mark.parametrize("size", ODD_SIZES)
def test_matches_the_timm_transform(convnet, size):
    config = timm.data.resolve_data_config(model=load_plainly(convnet))
    image = noise(*size)
    reference = timm.data.create_transform(**config)(image)
    backbone = Backbone(local_source(convnet))
    ours = backbone.reference_preprocessing()
    assert levels_apart(ours, image, reference) < 1.01
    normalised = Network(backbone, Head(1, 1), ours).normalise(ours.view(image)[None])
    torch.testing.assert_close(normalised[0], reference, atol=1.01 / 255 / min(ours.std), rtol=0)


def test_a_photo_is_reduced_to_the_training_resolution_first():
    small = PLAIN.at_size(112, native_size=32)
    photo = noise(320, 320)
    expected = photo.resize((32, 32), Image.Resampling.BICUBIC).resize((112, 112))
    assert (small.enlarge(small.view(photo)) == np.asarray(expected)).all()


def test_a_training_image_at_its_own_size_is_untouched():
    assert (PLAIN.at_size(112, 32).view(noise(32, 32)) == np.asarray(noise(32, 32))).all()


def test_large_training_images_keep_the_reference_crop():
    resized = PLAIN.at_size(112, native_size=200)
    assert (resized.resize, resized.view_size, resized.input_size) == (128, 112, 112)


@given(st.integers(1, 100_000), st.integers(1, 4), st.booleans())
def test_any_shape_gives_a_square_view(long, short, upright):
    image = Image.new("RGB", (short, long) if upright else (long, short), (7, 8, 9))
    view = PLAIN.view(image)
    assert view.shape == (224, 224, 3)
    assert (view == (7, 8, 9)).all()
