"""Data sets that come as a zip, which is unpacked into a temporary folder."""

import atexit
import shutil
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from trustlora.errors import InvalidInput, TooLarge
from trustlora.zips import UNREADABLE, extract, safe_members, unpacked_size

MOST_FILES = 2_000_000
# Photos hardly shrink, and uncompressed formats seldom to under a tenth.
_MOST_RATIO = 50
_ALWAYS_ALLOWED = 64 << 20
_CURE = "Unpack it yourself, and pass the folder."


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpacked(file: Path) -> Path:
    """A folder with the zip's name and files, which lasts until the process ends.

    A zip that a command names twice is unpacked once, so that its images keep their paths.
    """
    status = file.stat()
    return _unpacked(file.absolute(), status.st_size, status.st_mtime_ns)


@cache
def _unpacked(file: Path, size: int, _modified: int) -> Path:
    temporary = Path(tempfile.mkdtemp(prefix="trustlora-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    (folder := temporary / file.name).mkdir()
    try:
        with zipfile.ZipFile(file) as archive:
            if len(archive.infolist()) > MOST_FILES:
                raise TooLarge(f"{file} has over {MOST_FILES:,} files. {_CURE}")
            members = safe_members(archive, InvalidInput)
            _check_size(file, size, unpacked_size(members), temporary)
            extract(archive, members, folder)
    except (*UNREADABLE, OSError) as error:
        shutil.rmtree(temporary)
        reason = str(error)[:200] or "it is cut off"
        raise InvalidInput(f"{file} cannot be unpacked ({reason}). {_CURE}") from None
    return folder


def _check_size(file: Path, packed: int, size: int, folder: Path) -> None:
    if size > max(_MOST_RATIO * packed, _ALWAYS_ALLOWED):
        raise TooLarge(
            f"{file} unpacks to {size:,} bytes, over {_MOST_RATIO} times its own size. "
            "If you trust it, unpack it yourself, and pass the folder."
        )
    if size > (free := shutil.disk_usage(folder).free):
        raise TooLarge(
            f"{file} unpacks to {size:,} bytes, but {folder.parent} has only {free:,} free. "
            "Set TMPDIR to a folder with room."
        )
