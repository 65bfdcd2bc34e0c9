"""Stores model folders' files as content-addressed chunks."""

import hashlib
import io
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from sqlalchemy import delete, select

from trustlora.errors import InvalidModel
from trustlora.store.database import Database, upsert
from trustlora.store.tables import model_chunks as chunks
from trustlora.store.tables import model_versions as versions

# Other writers wait for one chunk at a time, and both databases limit the size of a value.
_CHUNK_BYTES = 4 << 20

Files = Mapping[str, Path | bytes]
"""Each file's place on disk, or its content, by its path in the model folder."""
Listing = dict[str, list[str]]
"""The digests of each file's chunks, by its path in the model folder."""


def _chunks(file: Path | bytes) -> Iterator[tuple[str, bytes]]:
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            yield hashlib.sha256(chunk).hexdigest(), chunk


def list_chunks(files: Files) -> Listing:
    return {path: [digest for digest, _ in _chunks(file)] for path, file in files.items()}


def size_of(files: Files) -> int:
    return sum(len(own) if isinstance(own, bytes) else own.stat().st_size for own in files.values())


class ModelFileStore:
    """The chunks of all versions. One that no version lists may be swept at any time."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, files: Files, listing: Listing) -> None:
        """Stores the files, with a transaction for each chunk. It also mends a damaged one."""
        for path, file in files.items():
            written = []
            for digest, content in _chunks(file):
                written.append(digest)
                if self._read(digest) != content:
                    with self._database.transaction() as connection:
                        upsert(connection, chunks, [{"digest": digest, "content": content}])
            if written != listing[path]:
                raise InvalidModel(
                    f"{file!s} changed while it was being loaded. "
                    "Start again once nothing writes to it."
                )

    def has_all(self, listing: Listing) -> bool:
        return not _digests([listing]) - self._stored()

    def extract(self, listing: Listing, folder: Path) -> None:
        for path, digests in listing.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with (folder / path).open("wb") as file:
                for digest in digests:
                    if (content := self._checked(digest)) is None:
                        raise InvalidModel(
                            f"The database's copy of {path} is damaged. Upload the model again."
                        )
                    file.write(content)

    def damaged(self, listing: Listing) -> list[str]:
        """The paths of the files that are not as they were stored."""
        return [path for path, own in listing.items() if not all(map(self._checked, own))]

    def sweep(self) -> None:
        """Deletes the chunks of deleted versions, and of uploads that were cut off."""
        with self._database.transaction() as connection:
            listed = select(versions.c.files).where(versions.c.files.is_not(None))
            for digest in self._stored() - _digests(connection.scalars(listed).all()):
                connection.execute(delete(chunks).filter_by(digest=digest))

    def _stored(self) -> set[str]:
        with self._database.reading() as connection:
            return set(connection.scalars(select(chunks.c.digest)))

    def _checked(self, digest: str) -> bytes | None:
        content = self._read(digest)
        return content if content and hashlib.sha256(content).hexdigest() == digest else None

    def _read(self, digest: str) -> bytes | None:
        with self._database.reading() as connection:
            return connection.scalar(select(chunks.c.content).filter_by(digest=digest))


def _digests(listings: Collection[Listing]) -> set[str]:
    return {digest for listing in listings for own in listing.values() for digest in own}
