"""Exact tables, made in the background."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.support import backbones
from tests.support.pictures import samples
from tests.support.running import eventually, run_cli, serving
from trustlora.calibration import background
from trustlora.errors import InvalidModel

IMAGES = samples(4)


def test_a_new_alpha_is_estimated_then_certified_and_stays_so(model_with_images, tmp_path):
    with serving(model_with_images, tmp_path) as client:
        asked = client.policy("shop", alpha=0.4)
        assert (asked["calibration"], asked["calibrating"]) == ("estimated", True)
        assert client.predict(*IMAGES, tenant="shop")["mix"] == asked["mix"]
        settled = client.settled("shop")
        assert (settled["calibration"], settled["revision"]) == ("certified", asked["revision"])
        assert client.series()["trustlora_certified", "shop"] == 1
        assert client.predict(*IMAGES, alpha=0.4)["calibration"] == "certified"
    with serving(model_with_images, tmp_path) as client:
        assert client.get("/v1/tenants/shop").json() == settled


def test_it_makes_the_table_that_fit_would_have(model_with_images, model, tmp_path):
    folder = shutil.copytree(model_with_images, tmp_path / "model")
    text = (folder / "model.json").read_text()
    (folder / "model.json").write_text(text.replace('"tables/alpha-0.25.safetensors",', ""))
    with serving(folder, tmp_path) as client:
        assert client.policy(alpha=0.25)["calibrating"]
        made = model.tables[client.settled()["mix"]]
        table = client.service.tenants.get("default").plan.decider.table
    np.testing.assert_allclose(table.scores["fused"], made.scores["fused"], atol=0.01)
    assert (table.certifies == made.certifies).all()
    assert table.draw_seed == made.draw_seed


def test_a_hot_swap_is_certified_again_or_else_rejects_everything(
    model_with_images, transformer, uploads, tmp_path, caplog
):
    with serving(model_with_images, tmp_path) as client:
        client.upload("semantic", uploads[0])
        assert client.settled()["calibration"] == "certified"

        client.policy(max_risk=0.03)
        backbones.peft_adapter(transformer, tmp_path / "wreck", strength=3)
        client.upload("semantic", backbones.adapter_files(tmp_path / "wreck"))
        assert client.settled()["expected_coverage"] == 0
        assert {r["reason"] for r in client.predict(*IMAGES)["results"]} == {"uncalibrated"}
        assert client.series()["trustlora_uncalibrated", "default"] == 1
        warning = "Every answer is rejected for default. max_risk 0.03 cannot be"
        eventually(lambda: warning in caplog.text)  # It is logged once the plan is in force.


def test_a_table_that_fails_is_not_tried_for_ever(model_with_images, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(background, "make_table", lambda *_: 1 / 0)
    with serving(model_with_images, tmp_path) as client:
        client.policy(alpha=0.4)
        assert client.settled()["calibration"] == "estimated"
        eventually(lambda: client.series()[("trustlora_pending_tables",)] == 0)
    assert caplog.text.count("gets no table") == 1


def test_a_damaged_stored_table_is_made_again(model_with_images, tmp_path):
    with serving(model_with_images, tmp_path) as client:
        client.policy(alpha=0.4)
        before = client.settled()
    with closing(sqlite3.connect(tmp_path / "trustlora.db")) as database, database:
        assert database.execute("UPDATE calibration_tables SET content = x'00'").rowcount == 1
    with serving(model_with_images, tmp_path) as client:
        assert client.settled()["calibration"] == before["calibration"] == "certified"


@pytest.mark.parametrize("damage", [lambda b: b[:-5000], lambda b: b[:-9] + bytes(9)])
def test_damaged_images_are_named_at_start(model_with_images, tmp_path, damage):
    folder = shutil.copytree(model_with_images, tmp_path / "model")
    views = folder / "held-out/views.npy"
    views.write_bytes(damage(views.read_bytes()))
    with pytest.raises(InvalidModel, match="held-out"), serving(folder, tmp_path):
        pass
    assert "held-out is missing or damaged" in run_cli("check", folder).err
