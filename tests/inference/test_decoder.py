import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.pictures import samples
from trustlora.errors import InvalidImage, TooLarge
from trustlora.inference import decoder
from trustlora.settings import Settings

IMAGE, OTHER = samples(2)


@pytest.fixture
def submit(model, monkeypatch):
    monkeypatch.setattr(decoder, "_THREADS", 1)
    runtime = SimpleNamespace(preprocessing=model.manifest.preprocessing, decoder="exact")
    with closing(decoder.DecoderPool(Settings(max_image_bytes=5000))) as pool:
        yield lambda tenant, files: pool.submit(runtime, tenant, files, needs_pixels=False)


def test_each_file_gets_an_input_or_an_error_in_its_place(submit):
    given = InvalidImage("Not base64.")
    first, bad, passed, large, last = submit("a", [IMAGE, b"x", given, bytes(5001), IMAGE]).result()
    assert (type(bad), passed, type(large)) == (InvalidImage, given, TooLarge)
    assert first.image.shape == (28, 28, 3)
    assert first.fingerprint == last.fingerprint
    assert submit("a", [given]).result(0) == [given]


def test_tenants_take_turns_and_a_cancelled_request_is_not_decoded(submit, monkeypatch):
    begun, release, order, decode = threading.Event(), threading.Event(), [], decoder.decode

    def held(file, *more):
        begun.set()
        release.wait(120)
        order.append(file)
        return decode(file, *more)

    monkeypatch.setattr(decoder, "decode", held)
    flood = submit("flood", [IMAGE] * 5)
    begun.wait(120)
    assert submit("gone", [b"never read"]).cancel()
    submit("quiet", [OTHER])
    release.set()
    assert len(flood.result(120)) == 5
    assert order == [IMAGE, IMAGE, OTHER, IMAGE, IMAGE, IMAGE]


def test_a_defect_reaches_its_caller_and_the_pool_goes_on(submit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "decode", lambda *_: 1 / 0)
        assert isinstance(submit("a", [IMAGE]).exception(120), ZeroDivisionError)
    assert submit("a", [IMAGE]).result(120)[0].image.any()
