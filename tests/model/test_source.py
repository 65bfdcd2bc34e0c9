"""Backbones from the hub's cache, with no network."""

import os
import shutil

import huggingface_hub
import pytest

from tests.support import backbones
from trustlora.errors import InvalidModel
from trustlora.model.peft_checkpoint import find_backbone


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """Puts a folder in the cache as a download by commit does, which is with no `refs`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def add(folder, name, commit, time=0):
        snapshot = tmp_path / f"hub/models--someone--{name}/snapshots" / commit
        for path in shutil.copytree(folder, snapshot).iterdir():
            os.utime(path, (time, time))
        return snapshot

    return add


def test_offline_a_name_finds_the_latest_whole_download_unless_a_branch_says_which(
    cached, transformer
):
    with pytest.raises(InvalidModel, match="could not be downloaded"):
        find_backbone("someone/net")
    first = cached(transformer, "net", "b" * 40, 1)
    cached(transformer, "net", "a" * 40, 2)
    (cached(transformer, "net", "c" * 40, 3) / "model.safetensors").unlink()
    source = find_backbone("someone/net")
    assert (source.name, source.revision) == ("someone/net", "a" * 40)
    (first.parents[1] / "refs").mkdir()
    (first.parents[1] / "refs/main").write_text(first.name)
    assert find_backbone("someone/net").revision == first.name


def test_an_adapter_and_its_base_may_both_be_on_the_hub(cached, transformer, tmp_path):
    backbones.peft_adapter(transformer, tmp_path / "own")
    expected, config = find_backbone(str(tmp_path / "own")), tmp_path / "own/adapter_config.json"
    config.write_text(config.read_text().replace(str(transformer), "someone/net"))
    cached(transformer, "net", "a" * 40)
    snapshot = cached(tmp_path / "own", "adapter", "b" * 40)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    assert find_backbone("someone/adapter").digest() == expected.digest()
