"""Stored tables and TRUST references: which are trusted, which are made again, and pruning."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.progress import Progress
from safetensors.numpy import load, save

from tests.support.pictures import samples
from tests.support.running import eventually, serving
from trustlora.calibration.held_out_file import open_held_out, open_model_images
from trustlora.calibration.offline import OfflineRunner
from trustlora.calibration.sets import CalibrationSets
from trustlora.calibration.tables import make_table
from trustlora.decision.trust import TRUST, TrustReference
from trustlora.lora.mix import Mix, coefficients
from trustlora.lora.peft_files import metadata_of
from trustlora.model.folder import load_model
from trustlora.model.table_file import (
    parse_reference,
    parse_table,
    serialise_reference,
    serialise_table,
)
from trustlora.store.changes import Change, ChangeStore
from trustlora.store.opening import open_database

IMAGES = samples(2)
CHOSEN = coefficients(0.4)


class Earlier:
    """Makes and stores what a release that sealed nothing did, from right or wrong inputs."""

    def __init__(self, folder, state):
        self.model = model = load_model(folder, torch.device("cpu"))
        self.file = state / "trustlora.db"
        self.mix = Mix.of(model.digest, model.adapters, CHOSEN)
        self.images = model.manifest.held_out.digest
        size = model.manifest.preprocessing.view_size
        self.held_out = open_held_out(folder / "held-out", size, self.images)
        with open_database(self.file):
            pass

    def table(self, fault=None):
        views = self._views(self.held_out, fault)
        outputs = self._runner().run("", self.mix, views, len(views))
        return make_table(self.model, self.mix, CHOSEN, self.held_out, outputs)

    def reference(self, fault=None):
        few = self.held_out.for_trust()
        views = self._views(few, fault)
        return TrustReference(TRUST, self._runner().trust("", self.mix, views, 0)[0], few.kinds)

    def store(self, table, *values):
        row = self.images, self.mix.id, *values
        with closing(sqlite3.connect(self.file)) as database, database:
            database.execute(f"REPLACE INTO {table} VALUES ({','.join('?' * len(row))})", row)

    def stored(self, table):
        with closing(sqlite3.connect(self.file)) as database:
            return database.execute(f"SELECT content FROM {table}").fetchone()[0]

    def _runner(self):
        return OfflineRunner(self.model.network, Progress(disable=True))

    def _views(self, held_out, fault):
        views = list(held_out.views())
        if fault == "weights":
            for name, tensor in self.model.network.backbone.named_parameters():
                if "layernorm" in name:
                    tensor.data = tensor.data + 0.5 * torch.linspace(-1, 1, len(tensor))
        start = {"images": 0, "last images": len(views) * 19 // 20}.get(fault, len(views))
        return views[:start] + views[::-1][start:]


@pytest.fixture
def earlier(model_with_images, tmp_path):
    earlier = Earlier(model_with_images, tmp_path)
    with closing(earlier.held_out.known.file):
        yield earlier


def test_a_sound_older_table_is_used_and_checked_only_once(earlier, model_with_images, tmp_path):
    earlier.store("calibration_tables", False, old := serialise_table(earlier.table()))
    with serving(model_with_images, tmp_path) as client:
        assert client.policy("shop", alpha=0.4)["calibration"] == "certified"
    assert (new := earlier.stored("calibration_tables")) != old
    assert parse_table(new).scorer.digest == parse_table(old).scorer.digest
    with (
        open_database(earlier.file) as database,
        closing(
            CalibrationSets(earlier.model, open_model_images(earlier.model), database)
        ) as sets,  # It can run no images.
    ):
        assert sets.of_model.table(earlier.mix.id)


@pytest.mark.parametrize("fault", ["images", "last images", "weights", "draw seed"])
def test_an_older_table_from_other_inputs_certifies_nothing_and_is_made_again(
    earlier, model_with_images, tmp_path, fault, caplog
):
    sound = earlier.table()
    wrong = replace(sound, draw_seed=1) if fault == "draw seed" else earlier.table(fault)
    earlier.store("calibration_tables", False, serialise_table(wrong))
    with serving(model_with_images, tmp_path) as client:
        asked = client.policy("shop", alpha=0.4)
        assert (asked["calibration"], asked["calibrating"]) == ("estimated", True)
        assert client.settled("shop")["calibration"] == "certified"
    made = parse_table(earlier.stored("calibration_tables"))
    np.testing.assert_allclose(made.scores["msp"], sound.scores["msp"], atol=0.2)
    assert made.draw_seed == sound.draw_seed
    assert caplog.text.count("is not used") == 1


def test_one_changed_score_in_a_new_table_is_noticed(earlier, model_with_images, tmp_path, caplog):
    with serving(model_with_images, tmp_path) as client:
        client.policy("shop", alpha=0.4)
        client.settled("shop")
    arrays = load(content := earlier.stored("calibration_tables"))
    first, arrays["fused"][0] = arrays["fused"][0], 99
    earlier.store("calibration_tables", False, save(arrays, metadata_of(content)))
    with serving(model_with_images, tmp_path) as client:
        assert client.settled("shop")["calibration"] == "certified"
    assert "has changed since it was stored" in caplog.text
    made = parse_table(earlier.stored("calibration_tables"))
    assert made.scores["fused"][0] == pytest.approx(first, abs=0.2)


@pytest.mark.parametrize("fault", [None, "images", "weights"])
def test_an_older_trust_reference_is_used_only_if_it_is_sound(
    earlier, model_with_images, tmp_path, fault
):
    def percentile():
        return client.predict(IMAGES[0], trust=True)["results"][0]["trust"]["percentile"]

    sound = earlier.reference()
    earlier.store("calibration_tables", False, serialise_table(earlier.table()))
    earlier.store("trust_references", old := serialise_reference(earlier.reference(fault)))
    with serving(model_with_images, tmp_path) as client:
        client.policy(alpha=0.4)
        assert (percentile() is None) == bool(fault)
        eventually(lambda: percentile() is not None)
    new = earlier.stored("trust_references")
    assert new != old
    np.testing.assert_allclose(parse_reference(new).scores, sound.scores, atol=1e-3)


@pytest.fixture
def replicas(earlier):
    """A database, and two replicas' sets of the model's tables."""
    with (
        open_database(earlier.file) as database,
        closing(CalibrationSets(earlier.model, open_model_images(earlier.model), database)) as one,
        closing(
            CalibrationSets(earlier.model, open_model_images(earlier.model), database)
        ) as other,
    ):
        yield database, one.of_model, other.of_model


@pytest.mark.parametrize("is_damaged", [False, True])
def test_only_the_first_to_store_a_table_is_told_so(earlier, replicas, is_damaged):
    _, one, other = replicas
    if is_damaged:
        one.images.store.add_table(earlier.images, earlier.mix.id, b"damaged", replace=False)
        for own in (one, other):
            own.follow()
            assert own.table(earlier.mix.id) is None
    table = earlier.table()
    assert (one.add(table), other.add(replace(table, draw_seed=1))) == (True, False)
    assert other.table(table.mix).draw_seed == table.draw_seed


def test_a_table_that_cannot_be_stored_is_still_used(earlier, replicas):
    _, one, _ = replicas
    shutil.rmtree(earlier.file.parent)
    assert one.add(table := earlier.table()) is False
    assert one.table(table.mix) is table


@pytest.mark.parametrize("follows", [True, False])
def test_a_pruned_table_is_forgotten_by_all_and_can_be_made_again(earlier, replicas, follows):
    database, one, other = replicas
    store, table, fallback = one.images.store, earlier.table(), next(iter(one.fallbacks))
    one.add(table)
    for mix in (table.mix, fallback):
        store.add_trust_reference(earlier.images, mix, b"reference")
    assert other.follow() == one.stored_mixes() == {table.mix}
    held = other.table(table.mix) if follows else None
    seen = ChangeStore(database).latest()

    one.prune([table.mix, fallback])
    assert ChangeStore(database).after(seen)[0] == {Change("tables", earlier.images)}
    assert one.stored_mixes() == set()
    assert store.trust_reference(earlier.images, table.mix) is None
    assert store.trust_reference(earlier.images, fallback) == b"reference"
    if follows:
        assert other.follow() == {held.mix}
    assert one.table(table.mix) is other.table(table.mix) is None
    assert other.add(table)


def test_a_tenants_fallback_is_never_deleted(replicas):
    store = replicas[1].images.store
    store.give_tenant("shop", b"", [], {"fallback": b"1"}, {"other": b"2"})
    images = store.tenants_sets()["shop"]
    store.delete_tables(images, ["fallback", "other"])
    assert store.mixes(images) == {"fallback": True}


def test_a_service_makes_a_table_again_that_another_process_pruned(
    earlier, model_with_images, tmp_path
):
    with serving(model_with_images, tmp_path) as client:
        client.policy("shop", alpha=0.4)
        client.settled("shop")
        with (
            open_database(earlier.file, exclusive=False) as database,
            closing(
                CalibrationSets(earlier.model, open_model_images(earlier.model), database)
            ) as sets,
        ):
            sets.of_model.prune([earlier.mix.id])
            eventually(sets.of_model.stored_mixes)
        assert client.settled("shop")["calibration"] == "certified"
