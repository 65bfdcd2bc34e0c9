"""Zips as people make them, and those that must be refused."""

import io
import json
import shutil
import stat
import tempfile
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.running import assert_refused, serving
from tests.support.versions import zipped
from trustlora.errors import InvalidModel, TooLarge
from trustlora.model.archive import unpack


@pytest.fixture(scope="module")
def files(good_version):
    with zipfile.ZipFile(io.BytesIO(zipped(good_version))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zip_of(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def edited(files, path, **fields):
    return files | {path: json.dumps(json.loads(files[path]) | fields)}


def test_a_zip_from_macos_or_windows_is_the_same_version(client, files):
    forks = {f"__MACOSX/my model/._{name}": b"\0\5\26\7" for name in files}
    macos = {f"my model/{name}": own for name, own in files.items()} | forks
    macos |= {"my model/": b"", "my model/.DS_Store": b"junk", "my model/._model.json": b"\0"}
    windows = {f"modèle/{name}".replace("/", "\\"): own for name, own in files.items()}
    windows |= {"modèle\\Thumbs.db": b"junk"}
    zips = zip_of(files), zip_of(macos, zipfile.ZIP_DEFLATED), zip_of(windows)
    replies = [client.put("/v1/models/copy", content=own).json() for own in zips]
    assert [(own["version"], own["same_as"]) for own in replies] == [(1, None), (2, 1), (3, 2)]


def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(
    files, model_folder, bad_version, transformer, tmp_path, monkeypatch
):
    manifest = json.loads(files["model.json"])
    backbone, table = manifest["backbone"], manifest["tables"][0]
    config, weights = (f"{backbone['bundled']}/{n}" for n in ("config.json", "model.safetensors"))
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    narrow = {
        n: t[..., :3].contiguous()
        for n, t in safetensors.torch.load(files["head.safetensors"]).items()
    }
    local = backbone | {"bundled": None, "name": str(transformer)}
    cases = [
        (b"not a zip", 422, "not a readable zip"),
        (zip_of(files)[:-5000], 422, "not a readable zip"),
        ({"notes.txt": b""}, 422, "no model.json"),
        ({f"{root}/model.json": b"{}" for root in "ab"}, 422, "several models: a, b"),
        (files | {"../outside": b""}, 422, "leaves the folder"),
        (files | {"C:\\outside": b""}, 422, "leaves the folder"),
        (files | {link: str(transformer)}, 422, "is a link"),
        (zip_of(files | {"zeros": bytes(20 << 20)}, zipfile.ZIP_DEFLATED), 413, "Unpacked"),
        (bytes(11 << 20), 413, "--max-model-bytes"),
        (files | {weights: files[weights][:-4] + b"1234"}, 422, "not those that the model"),
        ({n: own for n, own in files.items() if n not in (config, weights)}, 422, "config.json"),
        (files | {"head.safetensors": b"junk"}, 422, "head.safetensors is missing or damaged"),
        (files | {"head.safetensors": safetensors.torch.save(narrow)}, 422, "other weights"),
        (files | {table: (bad_version / table).read_bytes()}, 422, "made for other weights"),
        (edited(files, "model.json", backbone=local), 422, "outside the model's folder"),
        (edited(files, "model.json", head=str(model_folder / "head.safetensors")), 422, "outside"),
        (edited(files, "model.json", format_version=99), 422, "Upgrade trustlora"),
        (edited(files, config, auto_map={"AutoModel": "mine.Model"}), 422, "auto_map"),
    ]

    def stored():
        with client.service.database.reading() as connection:
            chunks = connection.exec_driver_sql("SELECT count(*) FROM model_chunks").scalar()
        return chunks, client.get("/v1/models").json(), [*Path(tempfile.gettempdir()).iterdir()]

    with serving(model_folder, tmp_path / "state", max_model_bytes=10 << 20) as client:
        (tmp_path / "temporary").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
        before = stored()
        for body, status, words in cases:
            content = body if isinstance(body, bytes) else zip_of(body)
            reply = client.put("/v1/models/new", content=content)
            assert_refused(reply, status, words)
            assert "temporary" not in reply.text
        tried = client.put("/v1/models/new?dry_run=true", content=zip_of(files))
        assert (tried.status_code, tried.json()["version"]) == (200, 1)
        assert stored() == before


@given(st.lists(st.text("ab./\\: ", min_size=1, max_size=8), max_size=4, unique=True))
def test_whatever_its_names_a_zip_writes_only_into_its_folder(tmp_path_factory, names):
    root = tmp_path_factory.mktemp("unpacked")
    (folder := root / "a" / "b").mkdir(parents=True)
    try:
        unpack(io.BytesIO(zip_of(dict.fromkeys([*names, "model.json"], b"x"))), folder, 100)
    except (InvalidModel, TooLarge):
        pass
    else:
        assert (folder / "model.json").is_file()
    assert all(folder in path.parents for path in root.rglob("*") if path.is_file())
    shutil.rmtree(root)
