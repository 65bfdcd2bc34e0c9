from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.inference.gates import DecodingGate
from tests.support.devices import admitted
from tests.support.pictures import encode, noise, samples
from tests.support.running import assert_refused, eventually, serving
from trustlora import app

SMALL = samples(1)[0]
# Two of these fit in the large lane of this budget.
LARGE, BUDGET = encode(noise(200, 200), "TIFF", compression="tiff_adobe_deflate"), 200_000
OVER_BUDGET = encode(noise(500, 500))


@pytest.mark.one_path  # Its gate is in this process.
def test_eight_large_files_keep_to_the_budget_while_a_neighbour_is_answered(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(app, "usable_cores", lambda: 16)
    with (
        serving(model_folder, tmp_path, max_decoding_pixels=BUDGET) as client,
        ThreadPoolExecutor(8) as pool,
        DecodingGate(LARGE) as gate,
    ):
        client.policy("neighbour")
        flood = [pool.submit(client.scores, LARGE) for _ in range(8)]
        eventually(lambda: admitted(client) == 8 and len(gate.begun) >= 2)
        assert client.scores(SMALL, tenant="neighbour")
        assert client.scores(SMALL)
        assert gate.begun == [LARGE, LARGE, SMALL, SMALL]
        gate.open()
        assert [len(call.result()) for call in flood] == [1] * 8
        assert gate.most_at_once == 3


def test_a_file_over_the_budget_is_answered_after_ones_that_failed_or_timed_out(
    model_folder, tmp_path
):
    with serving(model_folder, tmp_path, max_decoding_pixels=BUDGET) as client:
        assert_refused(client.post("/v1/predict", content=OVER_BUDGET[:-2000]), 422, "truncated")
        with DecodingGate(OVER_BUDGET) as gate:
            files, hurry = [("file", OVER_BUDGET)] * 3, {"X-Timeout": "0.5"}
            assert_refused(client.post("/v1/predict", files=files, headers=hurry), 504)
            gate.open()
            assert client.scores(OVER_BUDGET)
        assert len(gate.begun) <= 2
        assert gate.most_at_once == 1
