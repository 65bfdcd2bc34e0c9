import gc
import threading
import weakref
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.inference.gates import DecodingGate
from tests.support.pictures import encode, noise, samples
from tests.support.running import eventually, waiting_for_decoders
from trustlora.errors import InvalidImage, TooLarge
from trustlora.images.decode import EncodedImage
from trustlora.inference import decoder
from trustlora.settings import Settings

IMAGE, OTHER = samples(2)
# Under this budget two large images fit in their lane, and eight of the largest small ones.
BUDGET = 160_000
LARGE, OTHER_LARGE = (encode(noise(220, 220, seed)) for seed in range(2))
LARGEST_SMALL, OVER_BUDGET = encode(noise(62, 62)), encode(noise(500, 500))


@pytest.fixture
def start(model):
    runtime = SimpleNamespace(preprocessing=model.manifest.preprocessing, decoder="exact")

    def start(threads, **settings):
        own = Settings(max_decoding_pixels=BUDGET, **settings)
        pool = pools.enter_context(
            waiting_for_decoders(lambda: closing(decoder.DecoderPool(own, threads)))
        )
        return pool, lambda tenant, files: pool.submit(runtime, tenant, files, needs_pixels=False)

    with ExitStack() as pools:
        yield start


@pytest.fixture
def submit(start):
    return start(1, max_image_bytes=5000)[1]


def waiting(lane):
    with lane._changed:
        return sum(map(len, lane._waiting.values()))


def test_each_file_gets_an_input_or_an_error_in_its_place(submit):
    given = InvalidImage("Not base64.")
    first, bad, passed, large, last = submit("a", [IMAGE, b"x", given, bytes(5001), IMAGE]).result()
    assert (type(bad), passed, type(large)) == (InvalidImage, given, TooLarge)
    assert first.image.shape == (28, 28, 3)
    assert first.fingerprint == last.fingerprint
    assert submit("a", [given]).result(0) == [given]


def test_tenants_take_turns_and_a_cancelled_request_is_not_decoded(submit):
    with DecodingGate(IMAGE) as gate:
        flood = submit("flood", [IMAGE] * 5)
        eventually(lambda: gate.begun)
        assert submit("gone", [samples(3)[2]]).cancel()
        submit("quiet", [OTHER])
        gate.open()
        assert len(flood.result(120)) == 5
    assert gate.begun == [IMAGE, IMAGE, OTHER, IMAGE, IMAGE, IMAGE]


@pytest.mark.parametrize("file", [IMAGE, LARGE], ids=["small", "large"])
def test_a_defect_reaches_its_caller_and_the_pool_goes_on(start, monkeypatch, file):
    pool, submit = start(1)
    with monkeypatch.context() as patch:
        patch.setattr(EncodedImage, "decode", lambda *_: 1 / 0)
        assert isinstance(submit("a", [file]).exception(120), ZeroDivisionError)
    assert submit("a", [file]).result(120)[0].image.any()
    assert pool._small.held == pool._large.held == 0


@pytest.mark.parametrize(
    ("file", "lane", "most"),
    [(LARGE, "_large", 2), (OVER_BUDGET, "_large", 1), (LARGEST_SMALL, "_small", 8)],
    ids=["large", "over the budget", "small"],
)
def test_sixteen_threads_decode_no_more_than_the_budget(start, file, lane, most):
    pool, submit = start(16)
    with DecodingGate(file) as gate:
        flood = submit("a", [file] * 20)
        eventually(lambda: (len(gate.begun), waiting(getattr(pool, lane))) == (most, 20 - most))
        gate.open()
        assert all(outcome.image.any() for outcome in flood.result(120))
    assert gate.most_at_once == most
    assert pool._small.held == pool._large.held == 0


@pytest.mark.parametrize("tenant", ["flood", "quiet"])
def test_small_images_pass_large_ones_even_on_one_core(start, tenant):
    _, submit = start(1)
    with DecodingGate(OVER_BUDGET) as gate:
        flood = submit("flood", [OVER_BUDGET] * 3)
        eventually(lambda: gate.begun)
        assert submit(tenant, [IMAGE]).result(120)[0].image.any()
        assert not flood.done()


def test_tenants_take_turns_at_large_images(start):
    pool, submit = start(16)
    with DecodingGate(OVER_BUDGET) as gate:
        flood = submit("flood", [OVER_BUDGET] * 4)
        eventually(lambda: gate.begun and waiting(pool._large) == 3)
        submit("quiet", [LARGE])
        eventually(lambda: waiting(pool._large) == 4)
        gate.open()
        flood.result(120)
    assert gate.begun.index(LARGE) == 2


def test_a_cancelled_request_stops_holding_up_the_lane_and_gives_its_budget_back(start):
    pool, submit = start(2)
    with DecodingGate(LARGE) as gate:
        running = submit("a", [LARGE])
        eventually(lambda: gate.begun)
        blocked = submit("b", [OVER_BUDGET])
        eventually(lambda: waiting(pool._large) == 1)
        behind = submit("c", [OTHER_LARGE])
        eventually(lambda: waiting(pool._large) == 2)
        assert blocked.cancel()
        assert behind.result(120)[0].image.any()
        assert running.cancel()
        assert pool._large.held  # Its pixels are still in memory.
    eventually(lambda: pool._large.held == 0)
    assert gate.begun == [LARGE, OTHER_LARGE]


def test_a_small_header_is_read_once_and_no_image_outlives_its_budget(start, monkeypatch):
    (pool, submit), opened, threads, real = start(1), [], set(), Image.open

    def noted(*arguments, **options):
        opened.append(weakref.ref(image := real(*arguments, **options)))
        threads.add(threading.current_thread())
        return image

    monkeypatch.setattr(Image, "open", noted)
    submit("a", [IMAGE]).result(120)
    assert len(opened) == 1
    gc.disable()
    try:
        _, damaged = submit("a", [LARGE, LARGE[:-2000]]).result(120)
        assert "truncated" in str(damaged)
        assert [image() for image in opened] == [None] * 5
    finally:
        gc.enable()
    assert pool._large.held == 0
    assert threading.current_thread() not in threads


def test_closing_finishes_what_waits_and_ends_every_thread(start):
    before = set(threading.enumerate())
    pool, submit = start(3)
    threads = set(threading.enumerate()) - before
    last = submit("a", [OVER_BUDGET, IMAGE] * 4)
    pool.close()
    assert len(last.result(120)) == 8
    eventually(lambda: not any(thread.is_alive() for thread in threads))
