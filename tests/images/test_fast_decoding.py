"""Reduced-size and on-device decoding, against Pillow at full size."""

import io
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import pictures
from tests.support.running import serving
from trustlora.engine import device_jpeg
from trustlora.engine.device_jpeg import decode_jpegs
from trustlora.engine.inputs import least_subsampled_edge, why_not_on_device
from trustlora.images.decode import decode
from trustlora.images.plain_jpeg import as_plain_jpeg
from trustlora.images.preprocess import Preprocessing

steps = st.builds(
    Preprocessing,
    resize=st.sampled_from([24, 29]),
    view_size=st.just(24),
    input_size=st.sampled_from([24, 56]),
    keep_aspect=st.booleans(),
    crop_offset=st.sampled_from(["floor", "round"]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    mean=st.just((0, 0, 0)),
    std=st.just((1, 1, 1)),
)


def jpeg(width=80, height=60, orientation=1, mode="RGB", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = pictures.noise(width, height).convert(mode)
    return pictures.encode(picture, "JPEG", exif=exif, quality=92, subsampling=0, **options)


def gap(ours, theirs):
    return np.abs(np.asarray(ours, int) - theirs).mean()


@given(steps, st.integers(120, 700), st.integers(120, 700), st.integers(1, 8))
def test_a_reduced_jpeg_gives_the_same_view_in_every_orientation(steps, width, height, orientation):
    file = jpeg(width, height, orientation)
    reduced, full = decode(file, enough_edge=steps.enough_edge), decode(file)
    assert steps.enough_edge <= min(reduced.size) < min(full.size)
    assert gap(steps.view(reduced), steps.view(full)) < 1


@given(steps, st.integers(15, 200), st.integers(15, 200), st.sampled_from(["RGB", "L"]))
def test_torchvision_gives_pillows_input(steps, width, height, mode):
    file = jpeg(width, height, mode=mode)
    (ours,) = decode_jpegs([file], steps, torch.device("cpu"))
    assert gap(ours, steps.enlarge(steps.view(decode(file)))) < 0.5


@settings(max_examples=6)
@given(steps)
def test_torchvision_reduces_a_large_photo_as_pillow_does(steps):
    (ours,) = decode_jpegs([file := jpeg(1501, 1103)], steps, torch.device("cpu"))
    assert gap(ours, steps.enlarge(steps.view(decode(file)))) < 0.5


@settings(max_examples=20)
@given(steps, st.lists(st.tuples(*[st.integers(15, 200)] * 2), min_size=2, max_size=6))
def test_each_picture_of_a_batch_gets_pillows_input_on_a_shared_canvas_or_its_own(steps, sizes):
    files = [jpeg(*size) for size in sizes]
    expected = steps.batch(steps.view(decode(file)) for file in files)
    for pixels in (1, 40_000, 1 << 24):
        with mock.patch.object(device_jpeg, "_CANVAS_PIXELS", pixels):
            ours = decode_jpegs(files, steps, torch.device("cpu"))
        # Each of the passes may round a half the other way.
        assert np.abs(ours.numpy().astype(int) - expected).max() <= 3


def test_a_larger_batch_adds_only_each_pictures_copy():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            launched[-1][operator.__name__] += operator.namespace == "aten" and not operator.is_view
            return operator(*args, **kwargs or {})

    sizes = {"resize": 29, "view_size": 24, "input_size": 56}
    steps = Preprocessing(**sizes, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
    launched = []
    for count in (2, 12):
        files = [jpeg(40 + number, 70 - number) for number in range(count)]
        launched.append(Counter())
        with Counting():
            decode_jpegs(files, steps, torch.device("cpu"))
    assert launched[1] - launched[0] == {"copy_.default": 10}


def test_only_whole_upright_jpegs_of_a_usual_kind_are_left_to_the_device():
    assert all(
        as_plain_jpeg(file, 4800) for file in (jpeg(), jpeg(mode="L"), jpeg(progressive=True))
    )
    others = [jpeg(orientation=6), jpeg(mode="CMYK"), jpeg()[:-9], jpeg(81), jpeg(200, 20), b""]
    others += [pictures.samples(1)[0], b"\xff\xd8\xff\xff\xd9"]
    assert not any(as_plain_jpeg(file, 4800) for file in others)


@pytest.mark.parametrize(
    "settings", [{"decoder": "reduced"}, {"decoder": "device", "backend": "onnx"}], ids=str
)
def test_the_service_decides_alike_on_each_path(model_folder, tmp_path, settings):
    random = np.random.default_rng(0)
    large = [pictures.known(label, random).resize((150, 131)) for label in [*pictures.COLOURS] * 6]
    files = [pictures.encode(picture, "JPEG") for picture in large]
    files += [jpeg(orientation=6), pictures.samples(1)[0], files[0][:400]]
    replies = []
    for own in ({"decoder": "exact"}, settings):
        with serving(model_folder, tmp_path, **own) as client:
            assert client.get("/v1/model").json().items() >= own.items()
            replies.append(client.predict(*files)["results"])
            assert client.predict(files[0], trust=True)["results"][0]["trust"]
            assert client.post("/v1/tenants/default/explain", content=files[0]).is_success
    exact, fast = replies
    assert exact.pop()["error"] == fast.pop()["error"]
    assert [(r["label"], r["decision"]) for r in fast] == [
        (r["label"], r["decision"]) for r in exact
    ]
    assert [r["score"] for r in fast] == pytest.approx([r["score"] for r in exact], abs=0.15)


@pytest.fixture
def like_nvjpeg(monkeypatch):
    """Has torchvision repeat chroma samples, as libjpeg does in its draft mode. Notes the sizes."""
    sizes = []

    def one(encoded):
        image = Image.open(io.BytesIO(encoded.numpy().tobytes()))
        image.decoderconfig = (1, 1)
        sizes.append(image.size)
        return torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1)

    monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda files, *_: list(map(one, files)))
    return sizes


@pytest.mark.parametrize("sizes", [(32, 32, 112), (128, 112, 112), (29, 24, 24)], ids=str)
def test_the_check_at_start_tells_repeated_chroma_from_interpolated(request, sizes):
    own = dict(zip(("resize", "view_size", "input_size"), sizes, strict=True))
    steps = Preprocessing(**own, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
    assert least_subsampled_edge(steps, torch.device("cpu")) == 0
    request.getfixturevalue("like_nvjpeg")
    assert why_not_on_device(steps, torch.device("cpu")) is None
    assert least_subsampled_edge(steps, torch.device("cpu")) == 2 * steps.resize


def test_a_device_that_repeats_chroma_gets_no_small_subsampled_jpeg(
    model_folder, tmp_path, like_nvjpeg
):
    def file(side, subsampling, mode="RGB"):
        picture = pictures.noise(side, side).convert(mode)
        return pictures.encode(picture, "JPEG", subsampling=subsampling)

    with serving(model_folder, tmp_path, decoder="device") as client:
        like_nvjpeg.clear()
        client.predict(file(16, 2), file(17, 1), file(18, 0), file(19, 2, "L"), file(90, 2))
    assert sorted(like_nvjpeg) == [(18, 18), (19, 19), (90, 90)]
