"""`fit` on data as a team has it: no outliers, split folders, a CSV with groups."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

from tests.support import pictures
from tests.support.layouts import write_zip
from tests.support.pictures import COLOURS, samples
from tests.support.running import run_cli, serving


@pytest.fixture
def fit(transformer, tmp_path):
    def run(data, *more, out="out"):
        quick = ("--backbone", transformer, "--image-size", 28, "--alpha-step", 1, "--epochs", 0.5)
        return run_cli("fit", data, "--out", tmp_path / out, *quick, *more)

    return run


def manifest(folder):
    return json.loads((folder / "model.json").read_text())


def write_csv(path, data, group=lambda file: ""):
    rows = [f"{file};{file.parent.name};{group(file)}" for file in data.glob("*/*.png")]
    path.write_text("\n".join(["Our parts", "Path;Label;Group", *rows]), encoding="utf-16")
    return path


def test_with_no_outliers_only_traffic_without_unknowns_is_certified(fit, dataset, tmp_path):
    finished = fit(dataset / "data", "--max-risk", 0.2, "--table-share", 0.1)
    assert "750 synthetic outliers" in finished.err
    assert "traffic.unknown is 0" in finished.err
    with serving(tmp_path / "out", tmp_path / "state") as client:
        assert client.predict(*samples(2))["calibration"] == "estimated"
        assert client.policy(traffic={"unknown": 0})["calibration"] == "certified"


def test_an_unknown_class_is_no_label_and_certifies(fit, dataset, tmp_path):
    data = shutil.copytree(dataset / "data", tmp_path / "data")
    shutil.copytree(dataset / "unknown", data / "stripes")
    fit(data, "--unknown-class", "Stripes", "--max-risk", 0.2, "--table-share", 0.1)
    assert manifest(tmp_path / "out")["labels"] == list(COLOURS)
    assert manifest(tmp_path / "out")["unknown_classes"] == ["stripes"]
    with serving(tmp_path / "out", tmp_path / "state") as client:
        assert client.policy()["calibration"] == "certified"
    assert "not a class of" in fit(data, "--unknown-class", "stripe", out="other").err


def test_a_dry_run_gives_the_splits_the_time_and_the_floor_and_writes_nothing(
    fit, dataset, tmp_path
):
    usual, strict = (fit(dataset / "data", "--dry-run", "--max-risk", r).err for r in (0.05, 0.01))
    assert "Calibrating on 450 images" in usual
    assert "Calibrating on 720 images" in strict
    assert "375 of them can certify. The smallest max_risk that so many could is 0.008," in usual
    assert "That should take" in usual
    assert not list(tmp_path.iterdir())


def test_every_command_reads_a_zipped_export_and_a_dry_run_shows_its_layout(
    fit, small_dataset, tmp_path
):
    files = {}
    for file in (small_dataset / "data").glob("*/*.png"):
        split = ("train", "valid", "test")[min(int(file.stem) // 8, 2)]
        files[f"{split}/{(name := file.parent.name + file.name)}"] = file.read_bytes()
        bits = ", ".join(str(int(own == file.parent.name)) for own in COLOURS)
        listing = files.get(key := f"{split}/_classes.csv", f"filename, {', '.join(COLOURS)}\n")
        files[key] = f"{listing}{name}, {bits}\n"
    data, out = write_zip(tmp_path / "export.zip", files), tmp_path / "out"
    shown = fit(data, "--dry-run").err
    assert "valid/_classes.csv: a column for each class" in shown
    assert "Classes: blue, green, red\n  Splits:  train 24, val 24, test 12" in shown
    fit(data, "--held-out", 0.1, "--no-adapters")
    assert manifest(out)["labels"] == list(COLOURS)
    assert "Calibrating on 24 images" in run_cli("calibrate", out, "--data", data).err
    assert "on 12 images" in run_cli("evaluate", out, "--data", data, "--resamples", 20).out
    adapted = run_cli("adapt", out, "--data", data, "--out", tmp_path / "a", "--epochs", 0.1)
    assert "on 24 images" in adapted.err


def test_a_csv_gives_the_same_model_as_its_folders(fit, small_dataset, tmp_path):
    fit(small_dataset / "data")
    fit(write_csv(tmp_path / "list.csv", small_dataset / "data"), out="listed")
    heads = [(tmp_path / out / "head.safetensors").read_bytes() for out in ("out", "listed")]
    assert heads[0] == heads[1]
    assert manifest(tmp_path / "out") == manifest(tmp_path / "listed")


def test_a_group_stays_whole_and_counts_once_towards_a_certificate(fit, dataset, tmp_path):
    listing = write_csv(tmp_path / "list.csv", dataset / "data", lambda file: int(file.stem) // 4)
    assert "only one of each can certify" in fit(listing, "--no-adapters").err
    index = load_file(tmp_path / "out/held-out/index.safetensors")
    known = index["labels"] >= 0
    groups, roles = index["groups"][known], index["roles"][known]
    assert len(set(groups)) > 30
    for group in set(groups):  # Each has four images of each of the three classes.
        assert sorted(roles[groups == group]) in ([0] * 12, [1] + [2] * 11)


def test_val_calibrates_and_test_is_left_alone_with_its_copies(fit, small_dataset, tmp_path):
    for file in (small_dataset / "data").glob("*/*.png"):
        split = ("Train", "val", "test")[min(int(file.stem) // 8, 2)]
        (tmp_path / "data" / split / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "data" / split / file.parent.name)
    shutil.copy(small_dataset / "data/red/19.png", tmp_path / "data/Train/red/leaked.png")
    assert "Leaving 12 test images" in fit(tmp_path / "data", "--held-out", 0.1).err
    record = manifest(tmp_path / "out")["training"]
    assert (record["training_images"], record["calibration_images"]) == (24, 24)
    tested = run_cli("evaluate", tmp_path / "out", "--data", tmp_path / "data", "--resamples", 20)
    assert "Measured on 12 images" in tested.out


def test_a_class_of_one_image_trains_and_is_warned_about(fit, small_dataset, tmp_path):
    data = shutil.copytree(small_dataset / "data", tmp_path / "data")
    (data / "rare").mkdir()
    shutil.copy(small_dataset / "unknown/0.png", data / "rare")
    finished = fit(data)
    assert finished.code == 0, finished.err
    assert "Too few of them are of rare" in finished.err


def test_overwriting_leaves_no_images_of_the_earlier_model(fit, small_dataset, tmp_path):
    fit(small_dataset / "data")
    assert (tmp_path / "out/held-out/views.npy").exists()
    fit(small_dataset / "data", "--overwrite", "--no-images", "--no-adapters")
    assert not (tmp_path / "out/held-out").exists()
    assert [path.stem for path in (tmp_path / "out/tables").iterdir()] == ["base"]


def test_calibrate_refuses_new_images_of_a_training_group(fit, small_dataset, dataset, tmp_path):
    trained = write_csv(tmp_path / "trained.csv", small_dataset / "data", lambda file: "one coil")
    fit(trained, "--calibration", dataset / "data", "--no-adapters")
    later = pictures.write_dataset(tmp_path / "later", 5, 1, seed=9)
    listing = write_csv(tmp_path / "later.csv", later / "data", lambda file: "One coil")
    assert "Skipped 15 images" in run_cli("calibrate", tmp_path / "out", "--data", listing).err


def test_outliers_never_come_back_as_real_unknowns(fit, small_dataset, tmp_path):
    fit(small_dataset / "data", "--outliers", small_dataset / "outliers")
    images = ("--data", small_dataset / "data", "--unknown", small_dataset / "outliers")
    again = run_cli("calibrate", tmp_path / "out", *images, "--alpha-step", 1)
    assert "stand-ins for unknown classes" in again.err
