import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.devices import admitted, held
from tests.support.pictures import samples
from tests.support.running import ADMIN_KEY, eventually, serving
from trustlora.client import Answer, AsyncClient, Client, Failure, ServiceError

IMAGES = samples(2)


class Awaited:
    """Lets one test drive either client."""

    def __init__(self, *arguments, **options):
        self._runner, self._client = asyncio.Runner(), AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def connect(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return lambda client, **options: request.param(str(client.base_url), **options)


def test_it_predicts_labels_and_sets_a_policy_with_a_tenants_key(connect, model_folder, tmp_path):
    (tmp_path / "photo.png").write_bytes(IMAGES[1])
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as admin:
        admin.policy("shop")
        with connect(admin, key=admin.issue("shop")["key"] + "\n") as own:
            assert own.update_policy(alpha=0.75).revision == 2
            assert (own.policy().name, own.policy().alpha) == ("shop", 0.75)
            prediction = own.predict(IMAGES[0], tmp_path / "photo.png", b"x", top_k=2)
            first, second, third = prediction.results
            assert [type(result) for result in prediction.results] == [Answer, Answer, Failure]
            expected = admin.predict(*IMAGES, tenant="shop")["results"]
            for answer, fields in zip((first, second), expected, strict=True):
                assert (answer.label, answer.accepted) == (fields["label"], not fields["reason"])
            assert (len(first.top), third.error.code) == (2, "invalid_image")
            assert own.predict(IMAGES[0], alpha=0).alpha == 0
            given = own.feedback({first.id: first.label, second.id: None, "forged": None})
            assert (given.recorded, given.refused, given.results[0].correct) == (2, 1, True)
            with pytest.raises(ServiceError, match=r"422 invalid_policy: .*alpha") as refusal:
                own.update_policy(alpha=2)
            assert refusal.value.request_id


def test_it_retries_a_429_as_often_as_it_is_told(connect, model_folder, tmp_path):
    with (
        serving(model_folder, tmp_path, queue_size=1, max_request_images=1) as admin,
        ThreadPoolExecutor() as pool,
        held(admin) as gate,
    ):
        pool.submit(admin.predict, IMAGES[0])
        eventually(lambda: admitted(admin))
        with connect(admin, retries=0) as own, pytest.raises(ServiceError, match="429 overloaded"):
            own.predict(IMAGES[0])

        def open_after_a_second_refusal():
            eventually(lambda: admin.series()["trustlora_refusals_total", "429"] >= 2)
            gate.opened.set()

        threading.Thread(target=open_after_a_second_refusal).start()
        with connect(admin) as own:
            assert isinstance(own.predict(IMAGES[0]).results[0], Answer)


@pytest.mark.parametrize("module", ["trustlora.client", "trustlora.api.front_ends.app"])
def test_it_and_the_front_ends_import_without_torch(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded
    assert not {"torch", "scipy", "sqlalchemy"} & set(loaded)
