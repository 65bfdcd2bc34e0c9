import gc
import os
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from PIL import Image

from tests.support import backbones, pictures, shortcuts, versions
from tests.support.postgres import postgres_server
from tests.support.ray_cluster import local_cluster
from tests.support.running import fit_arguments, run_cli, serving
from trustlora import garbage_collection
from trustlora.model.folder import load_model
from trustlora.model.manifest import read_manifest, write_manifest

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

AFTERWARDS = pytest.StashKey()

# The test networks are too small to gain from threads.
torch.set_num_threads(1)

for variable in [name for name in os.environ if name.startswith("TRUSTLORA_")]:
    del os.environ[variable]
# Or a machine with many cores would start front ends, in which no patch of a test holds.
os.environ["TRUSTLORA_FRONT_ENDS"] = "0"


@pytest.fixture(autouse=True)
def _restore_pillows_limit(monkeypatch):
    """`decode` sets it for the whole process, and some tests lower it."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


@pytest.fixture(scope="session", autouse=True)
def _take_shortcuts():
    with shortcuts.throughout():
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """For slow folders that tests only read: one of xdist's workers fills each for all."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder(name, fill):
        path, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)
                path.mkdir()
                fill(path)
                done.touch()
        return path

    return folder


@pytest.fixture(scope="session")
def transformer(made_once):
    return made_once("transformer", backbones.save_transformer)


@pytest.fixture(scope="session")
def convnet(tmp_path_factory):
    return backbones.save_convnet(tmp_path_factory.mktemp("convnet"))


@pytest.fixture(scope="session", params=["transformer", "convnet"])
def any_backbone(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return backbones.save_vision_language("clip", tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return backbones.save_vision_language("siglip", tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session", params=["clip", "siglip"])
def vision_language(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def dataset(made_once):
    return made_once("dataset", partial(pictures.write_dataset, per_class=400, unknowns=200))


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    return pictures.write_dataset(tmp_path_factory.mktemp("small"), per_class=20, unknowns=10)


@pytest.fixture(scope="session")
def model_with_images(made_once, tmp_path_factory, dataset, transformer):
    def fit(folder):
        options = ("--held-out", 0.7, "--epochs", 6, "--max-risk", 0.1)
        finished = run_cli(*fit_arguments(dataset, transformer, folder / "colours", *options))
        assert finished.code == 0, finished.err

    own = tmp_path_factory.mktemp("models")
    return shutil.copytree(made_once("fitted", fit), own, dirs_exist_ok=True) / "colours"


@pytest.fixture(scope="session")
def model_folder(model_with_images):
    """Without its images, as the starter is, so that no table arrives in the middle of a test."""
    out = model_with_images.with_name("no-images")
    shutil.copytree(model_with_images, out, ignore=shutil.ignore_patterns("held-out"))
    write_manifest(out, read_manifest(out).model_copy(update={"held_out": None}))
    return out


@pytest.fixture(scope="session")
def model(model_folder):
    return load_model(model_folder, torch.device("cpu"))


@pytest.fixture(scope="session")
def good_version(made_once, model_with_images):
    """As good, with another task delta and head."""
    fill = partial(versions.derive, model_with_images, head=versions.sharpen, delta=1.05)
    return made_once("good", lambda folder: fill(folder / "model")) / "model"


@pytest.fixture(scope="session")
def bad_version(made_once, model_with_images):
    """With the same task delta, and a head that is nearly always wrong."""
    fill = partial(versions.derive, model_with_images, head=versions.confuse)
    return made_once("bad", lambda folder: fill(folder / "model")) / "model"


@pytest.fixture(scope="session")
def other_model(made_once, small_dataset, convnet):
    """With other labels, another backbone and another input size."""

    def fit(root):
        for colour, label in (("red", "stop"), ("green", "go")):
            shutil.copytree(small_dataset / "data" / colour, root / "data" / label)
        options = ("--backbone", convnet, "--image-size", 40, "--epochs", 1, "--alpha-step", 1)
        finished = run_cli("fit", root / "data", "--out", root / "model", *options)
        assert finished.code == 0, finished.err

    return made_once("other", fit) / "model"


@pytest.fixture(scope="session")
def uploads(tmp_path_factory, transformer):
    """The files of four different adapters that PEFT saved."""
    folders = [tmp_path_factory.mktemp("upload") for _ in range(4)]
    for seed, folder in enumerate(folders):
        backbones.peft_adapter(transformer, folder, seed, strength=0.005)
    return [backbones.adapter_files(folder) for folder in folders]


@pytest.fixture
def client(request, model_folder, tmp_path):
    if getattr(request, "param", None) == "ray":
        opening = request.getfixturevalue("ray_cluster").serving()
    else:
        opening = serving(model_folder, tmp_path / "state")
    with opening as client:
        yield client


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with garbage_collection.loading():
        collected = yield
    garbage_collection.freeze_loaded_objects()
    gc.set_threshold(20_000)  # At the usual 700, collecting is a twentieth of the tests' time.
    return collected


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "client" in metafunc.fixturenames and "on_ray" in marks and "one_replica" not in marks:
        ray = pytest.param("ray", marks=pytest.mark.xdist_group("ray"))
        metafunc.parametrize("client", ["uvicorn", ray], indirect=True)


@pytest.fixture(scope="session")
def postgres(program):
    with postgres_server(Path(program("initdb")).resolve().parent) as server:
        yield server


@pytest.fixture(scope="session")
def ray_cluster(request, model_folder, postgres):
    """It stops after the last test of its group, since even idle it would slow the others."""
    groups = ((item, item.get_closest_marker("xdist_group")) for item in request.session.items)
    *_, last = (item for item, group in groups if group and group.args == ("ray",))
    with ExitStack() as running:
        last.stash[AFTERWARDS] = running.close
        yield running.enter_context(local_cluster(model_folder, postgres))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    if AFTERWARDS in item.stash:
        item.stash[AFTERWARDS]()


def pytest_addoption(parser):
    text = "Fail, instead of skipping, the tests that need a program and lack it."
    parser.addoption("--require-programs", action="store_true", help=text)


@pytest.fixture(scope="session")
def program(request):
    def find(name, *, from_conda=False):
        postgres = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
        places = [os.environ["PATH"], "/usr/sbin", *postgres]
        if not (path := shutil.which(name, path=os.pathsep.join(places))):
            can_be_had = not from_conda or shutil.which("micromamba")
            is_required = can_be_had and request.config.getoption("--require-programs")
            (pytest.fail if is_required else pytest.skip)(f"{name} is not installed.")
        return path

    return find
