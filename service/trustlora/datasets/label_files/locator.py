"""The search for the images that a label file names, which seldom lie just where it says."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from trustlora.datasets.entries import fold, whole_number
from trustlora.datasets.folders import find_images, is_image_name
from trustlora.datasets.split_names import split_in, split_name
from trustlora.errors import InvalidInput

LABEL_FOLDERS = ("annotations", "labels", "lists", "meta", "splits")
"""Folders that hold label files, whose images are then beside the folder and not in it."""

_URL = re.compile(r"[a-z][a-z0-9]*://|/data/local-files/", re.IGNORECASE)
_ABSOLUTE = re.compile(r"[/\\]|[a-z]:[/\\]", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_MOST_PARTS = 8

_Tail = tuple[str, ...]


def names_an_image(written: str) -> bool:
    return is_image_name(_as_path(written))


class Locator:
    """A finder of listed images, which indexes each folder that it searches only once."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[_Tail, list[Path]]] = {}

    def find(self, file: Path, written: Collection[str]) -> dict[str, Path]:
        """The file of each distinct path or id in a label file, for those that have one.

        One way of looking serves the whole file, so that the row of a lost image is never given
        another of the same name.
        """
        best: dict[str, Path] = {}
        for found in self._attempts(file, written):
            best = max(best, found, key=len)
            if 2 * len(best) > len(written):
                break
        return best

    def _attempts(self, file: Path, written: Collection[str]) -> Iterator[dict[str, Path]]:
        root = file.parent
        locate = _as_written(root)
        yield {own: path for own in written if os.path.isfile(path := locate(own))}
        if fold(root.absolute().name) in LABEL_FOLDERS:
            root = root.absolute().parent
        parts = {own: _key(_as_path(own)) for own in written}
        yield self._by_tail(file, root, parts)
        # Label Studio gives each upload a random prefix, which the user's own copy lacks.
        bare = {own: (_UPLOAD_PREFIX.sub("", key[-1]),) for own, key in parts.items() if key}
        yield self._by_tail(file, root, {o: k for o, k in bare.items() if k != parts[o][-1:]})

    def _by_tail(self, file: Path, root: Path, keys: Mapping[str, _Tail]) -> dict[str, Path]:
        """The images under `root` whose paths end as the written ones do."""
        index = self._index(root)
        uses = Counter(tail for key in set(keys.values()) for tail in _tails(key))
        matches: dict[str, list[Path]] = {}
        for written, key in keys.items():
            is_foreign = bool(_URL.match(written) or _ABSOLUTE.match(written))
            for tail in _tails(key):
                paths = index.get(tail, [])
                if tail != key and uses[tail] > 1:
                    break
                if tail != key and not is_foreign:  # It may have only lost its first folders.
                    paths = [own for own in paths if len(own.parts) - len(root.parts) == len(tail)]
                if paths:
                    matches[written] = paths
                    break
        matches = _in_own_split(file, root, matches)
        for written, paths in matches.items():
            if len(paths) > 1:
                raise InvalidInput(
                    f"{file} names {written[:200]!r}, which may be {paths[0]} or {paths[1]}. Write "
                    "each path in full, or move the file into the folder of its images."
                )
        return {written: paths[0] for written, paths in matches.items()}

    def _index(self, root: Path) -> dict[_Tail, list[Path]]:
        if root not in self._indexes:
            index = defaultdict(list)
            for path in find_images(root):
                relative = "/".join(path.parts[len(root.parts) :])
                for name in (relative, relative.rpartition(".")[0]):
                    for tail in _tails(_key(name)):
                        index[tail].append(path)
            self._indexes[root] = index
        return self._indexes[root]


def _in_own_split(file: Path, root: Path, matches: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The matches less other splits' images, since `train/1.jpg` and `test/1.jpg` share an id."""
    if not (split := split_in(file.stem)):
        return matches

    @cache
    def looseness(folder: Path) -> int | None:
        names = map(split_name, folder.parts[len(root.parts) :])
        return min((own.looseness for own in names if own and own.split == split), default=None)

    ranks = {looseness(path.parent) for paths in matches.values() for path in paths}
    best = min((rank for rank in ranks if rank is not None), default=None)
    kept = {w: [p for p in paths if looseness(p.parent) == best] for w, paths in matches.items()}
    kept = {written: paths for written, paths in kept.items() if paths}
    # A list may also draw on several splits' folders.
    return kept if 2 * len(kept) > len(matches) else matches


def _as_path(written: str) -> str:
    """A cell as a path with forward slashes. A URL is never fetched, but its end names a file."""
    if not _URL.match(written):
        return written.replace("\\", "/")
    address, _, query = written.partition("?")
    return unquote(query[2:] if query.startswith("d=") else address)


def _key(path: str) -> _Tail:
    """A path's last parts, in a form that survives other systems, uploads and spreadsheets."""
    parts = [
        part for part in fold(path).replace(" ", "_").split("/") if part not in ("", ".", "..")
    ]
    if parts and (number := whole_number(parts[-1])):
        parts[-1] = number.lstrip("0") or "0"
    return tuple(parts[-_MOST_PARTS:])


def _tails(key: _Tail) -> list[_Tail]:
    return [key[start:] for start in range(len(key))]


def _as_written(root: Path) -> Callable[[str], Path]:
    """Finds a path written on Windows or macOS, where slashes, case and accents may differ."""

    @cache
    def names_in(folder: Path) -> dict[str, str]:
        return {fold(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}

    def locate(written: str) -> Path:
        if os.path.exists(root / written):
            return root / written
        path = root
        for part in Path(written.replace("\\", "/")).parts:
            path /= part if os.path.exists(path / part) else names_in(path).get(fold(part), part)
            if not os.path.exists(path):
                return root / written
        return path

    return locate
