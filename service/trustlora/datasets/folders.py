"""Functions that find and read image files on disk."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from trustlora.errors import InvalidImage, InvalidInput
from trustlora.images.decode import decode

MOST_DEPTH = 64

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"}
)
_UNREAD_SUFFIXES = frozenset(
    {".dcm", ".dicom", ".nii", ".fits", ".jp2", ".j2k", ".jxl", ".exr", ".tga", ".psd", ".svg"}
    | {".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
)


def is_stray(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or a file server."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as found:
        names = [own.name for own in found if own.is_symlink() or own.is_dir()]
    return sorted(folder / own for own in names if not is_stray(own) and (folder / own).is_dir())


def file_named(folder: Path, name: str) -> Path | None:
    """The folder's file of that name, in any letter case."""
    names = (own for own in sorted(os.listdir(folder)) if own.lower() == name.lower())
    return next((folder / own for own in names if (folder / own).is_file()), None)


def find_images(folder: Path) -> list[Path]:
    """Every image file at any depth, in a stable order. Hidden and other files are passed over."""
    if not folder.is_dir():
        raise InvalidInput(f"{folder} is not a folder.")
    return sorted(_walk(folder))


def holds_images(folder: Path) -> bool:
    return any(_walk(folder))


def find_pictures(folder: Path) -> tuple[list[Path], list[Path]]:
    """The image files at any depth, and the pictures whose formats are not read, such as DICOM."""
    paths = sorted(_walk(folder, _SUFFIXES | _UNREAD_SUFFIXES))
    images = [path for path in paths if is_image_name(path.name)]
    return images, [path for path in paths if not is_image_name(path.name)]


def _walk(folder: Path, suffixes: frozenset[str] = _SUFFIXES) -> Iterator[Path]:
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if len(Path(parent).parts) - len(folder.parts) > MOST_DEPTH:
            raise InvalidInput(f"{folder} is over {MOST_DEPTH} folders deep. Move its images up.")
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if not is_stray(name) and os.path.realpath(Path(parent, name)) not in visited
        ]
        names = (name for name in files if os.path.splitext(name)[1].lower() in suffixes)
        yield from (Path(parent, name) for name in names if not is_stray(name))


def find_classes(folder: Path) -> dict[str, list[Path]]:
    """The images of each class, from a folder that holds one folder per class."""
    if not folder.is_dir():
        raise InvalidInput(f"{folder} is not a folder.")
    classes = {child.name: images for child in subfolders(folder) if (images := find_images(child))}
    if not classes:
        raise InvalidInput(f"{folder} has no classes. Put each class's images in its own folder.")
    return classes


def expand_paths(paths: Sequence[Path]) -> list[Path]:
    """Files as they are named, whatever their suffix, and the images inside folders."""
    files = []
    for path in paths:
        if not path.exists():
            raise InvalidInput(f"{path} does not exist.")
        if not (found := find_images(path) if path.is_dir() else [path]):
            raise InvalidInput(f"{path} holds no images.")
        files += found
    return files


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidImage(f"The file cannot be read: {error.strerror}.") from error


def read_image(path: Path) -> Image.Image:
    return decode(read_file(path))
