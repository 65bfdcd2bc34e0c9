"""Safe unpacking of zips that others made, for model uploads and for data sets."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

from trustlora.errors import InvalidInput

UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
"""What zipfile raises for a damaged file."""

Members = Mapping[PurePosixPath, zipfile.ZipInfo]

_ENCRYPTED = 0x1
_UTF_8 = 0x800
_MOST_DEPTH = 32


def stays_inside(path: str) -> bool:
    # Windows' rules take both kinds of slash, and know drives too.
    parsed = PureWindowsPath(path)
    return not parsed.anchor and ".." not in parsed.parts


def safe_members(archive: zipfile.ZipFile, refusal: type[InvalidInput]) -> Members:
    """A zip's files by their paths, less macOS's own. Raises `refusal` for any unsafe entry."""
    members: dict[PurePosixPath, zipfile.ZipInfo] = {}
    for entry in archive.infolist():
        name = _name_of(entry)
        path = PurePosixPath(name)
        if problem := _problem_with(entry, path) or ("is there twice" if path in members else None):
            raise refusal(f"In the zip, {name[:200]!r} {problem}.")
        if not (name.endswith("/") or "__MACOSX" in path.parts or path.name.startswith("._")):
            members[path] = entry
    return members


def unpacked_size(members: Members) -> int:
    """The most bytes that `extract` writes, since zipfile never reads past a declared size."""
    return sum(entry.file_size for entry in members.values())


def extract(archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    for path, entry in members.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(entry) as source, (folder / path).open("xb") as target:
            shutil.copyfileobj(source, target, 1 << 20)


def _name_of(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/")  # As some of Windows' tools write them.
    if not entry.flag_bits & _UTF_8:
        # macOS writes UTF-8 without the flag, which zipfile then reads as code page 437.
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def _problem_with(entry: zipfile.ZipInfo, path: PurePosixPath) -> str | None:
    if not stays_inside(str(path)):
        return "leaves the folder"
    if len(path.parts) > _MOST_DEPTH:
        return f"is over {_MOST_DEPTH} folders deep"
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "is a link. Pack the file itself"
    if entry.flag_bits & _ENCRYPTED:
        return "has a password. Pack it without one"
    # zipfile puts no bound on what the other methods unpack at a time.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed in an unusual way. Pack it with Deflate"
    return None
