"""Where a backbone's files come from: the Hugging Face hub, or a folder."""

import hashlib
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from trustlora.errors import InvalidModel, some
from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from trustlora.model.archive import BACKBONE_FILES

_VOCABULARIES = ["tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json"]
_TOKENIZER_FILES = [
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
]

_SETTLED_SECONDS = 10


@dataclass(frozen=True)
class Source:
    """A backbone's checkpoint files, in a local folder or in the hub's cache."""

    name: str
    revision: str | None
    """The hub's commit, or None for a local folder."""
    folder: Path
    scratch: TemporaryDirectory[str] | None = None
    """The owner of `folder` if the checkpoint was made just now. A model must then keep a copy."""

    @property
    def weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("model*.safetensors"))

    def digest(self) -> str:
        """A hash of the weights. Every version on a backbone asks, so it is cached."""
        versions = self._versions()
        # A file that was written just now could be written again within one tick of its clock.
        times = (path.stat().st_ctime for path in self.weight_files)
        is_settled = max(times, default=0) < time.time() - _SETTLED_SECONDS
        compute = _digest if is_settled else _digest.__wrapped__
        return compute(tuple(self.weight_files), tuple(versions.items()))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises `InvalidModel` on leaving if any of its files was written to meanwhile."""
        before = self._versions()
        try:
            yield
        finally:  # After a failure too, since the change is then its cause.
            if self._versions() != before:
                raise InvalidModel(
                    f"The files in {self.folder} changed while they were being loaded. "
                    "Start again once nothing writes to them."
                )

    def _versions(self) -> dict[Path, tuple[int, ...]]:
        versions: dict[Path, tuple[int, ...]] = {}
        for path in (path for pattern in BACKBONE_FILES for path in self.folder.glob(pattern)):
            with suppress(FileNotFoundError):
                # A copy can keep the time of modification, but not that of the last change.
                file = path.stat()
                versions[path] = file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
        return versions

    def with_tokenizer(self) -> "Source":
        """This source, once its tokenizer is fetched too. Only training needs one."""
        if self.revision is not None:
            _download(self.name, self.revision, _TOKENIZER_FILES)
        if not any((self.folder / name).exists() for name in _VOCABULARIES):
            raise InvalidModel(f"The backbone {self.name} has no tokenizer, which a prompt needs.")
        return self

    def copy_to(self, folder: Path) -> None:
        if folder.resolve() == self.folder.resolve():
            return
        shutil.rmtree(folder, ignore_errors=True)  # Another backbone's shards would be read too.
        folder.mkdir(parents=True)
        for pattern in BACKBONE_FILES:
            for path in self.folder.glob(pattern):
                shutil.copyfile(path, folder / path.name)


def find_source(name: str, revision: str | None = None, *, or_adapter: bool = False) -> Source:
    """A folder, or else a repository on the hub. With `or_adapter` it may hold PEFT's files."""
    if Path(name).is_dir():
        source = Source(str(Path(name).resolve()), None, Path(name).resolve())
    elif Path(name).is_file():
        raise InvalidModel(f"The backbone {name} is a file. Give the folder that holds it.")
    else:
        folder = _download(name, revision, BACKBONE_FILES)
        source = Source(name, folder.name, folder)
        if or_adapter and not source.weight_files:
            _download(name, source.revision, [CONFIG_FILE, WEIGHTS_FILE])
    is_adapter = (source.folder / CONFIG_FILE).exists()
    if is_adapter and source.weight_files:
        # transformers would apply the adapter only where PEFT is installed, and not to a copy in
        # a model's folder. The model would be calibrated on one network and served on another.
        raise InvalidModel(
            f"{source.folder} holds both a whole model and an adapter, so either may be meant. "
            f"Copy one to a folder of its own, and give that: {CONFIG_FILE} and {WEIGHTS_FILE} "
            "for the adapter, or the other files for the model."
        )
    return source if or_adapter and is_adapter else _checked(source)


def local_source(folder: Path) -> Source:
    return _checked(Source(str(folder.resolve()), None, folder.resolve()))


def hub_source(name: str, revision: str | None = None) -> Source:
    """A checkpoint from the hub, downloaded on first use. A cached revision needs no network."""
    if revision is not None:
        weights = huggingface_hub.try_to_load_from_cache(
            name, "model.safetensors", revision=revision
        )
        if isinstance(weights, str) and Path(weights).with_name("config.json").exists():
            return Source(name, revision, Path(weights).parent)
    folder = _download(name, revision, BACKBONE_FILES)
    return _checked(Source(name, folder.name, folder))


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files)
        return Path(folder)
    except Exception as error:  # The hub's client raises its own, httpx's and the OS's errors.
        is_offline = isinstance(error, LocalEntryNotFoundError)
        if is_offline and revision is None and (cached := _latest_download(name)):
            return cached
        cause = str(error).strip().partition("\n")[0]
        raise InvalidModel(
            f"The backbone {name} is not a folder and could not be downloaded from the "
            f"Hugging Face hub. Check its name and the network. ({cause})"
        ) from error


def _latest_download(name: str) -> Path | None:
    """The cached commit whose weights came last.

    Serving downloads by commit, and the hub's client finds a name offline only through a branch.
    """
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    snapshots = cache / f"models--{name.replace('/', '--')}" / "snapshots"
    weights = [
        path
        for path in snapshots.glob("*/model*.safetensors")
        if path.exists() and path.with_name("config.json").exists()
    ]
    return max(weights, key=lambda path: path.lstat().st_mtime).parent if weights else None


def _checked(source: Source) -> Source:
    if not source.weight_files or not (source.folder / "config.json").exists():
        # A Trainer's output folder has only `checkpoint-500` and the like.
        patterns = ("*/model*.safetensors", f"*/{WEIGHTS_FILE}")
        inner = sorted({path.parent.name for own in patterns for path in source.folder.glob(own)})
        cure = f"Give a folder in it: {some(inner)}."
        raise InvalidModel(
            f"The backbone {source.name} needs config.json and model.safetensors. "
            + (cure if inner else "Pickled weights are never loaded.")
        )
    return source


@lru_cache(maxsize=16)
def _digest(files: tuple[Path, ...], _versions: object) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()
