"""The files of a multipart body."""

from collections.abc import AsyncIterator, Sequence

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from trustlora.errors import InvalidInput

_MOST_PARTS = 1000


class _Parts:
    """Starlette's parser would copy each part through a temporary file, by way of a thread."""

    def __init__(self, names: Sequence[str]) -> None:
        self.files: dict[str, list[bytes]] = {name: [] for name in names}
        self.is_complete = False
        self._count = 0
        self._field = self._value = self._disposition = b""
        self._pieces: list[memoryview] = []

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._disposition = self._value
        self._field = self._value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._pieces.append(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        _, options = parse_options_header(self._disposition)
        name = options.get(b"name", b"").decode(errors="replace")
        if name not in self.files:
            wanted = " and ".join(f"`{name}`" for name in self.files)
            raise InvalidInput(f"Unexpected part {name[:80]!r}. This route takes {wanted}.")
        if b"filename" not in options:
            raise InvalidInput(f"The part `{name}` is text. Send a file: curl -F {name}=@PATH.")
        self._count += 1
        if self._count > _MOST_PARTS:
            raise InvalidInput(f"The multipart body has over {_MOST_PARTS:,} parts. Split it.")
        self.files[name].append(b"".join(self._pieces))
        self._pieces, self._disposition = [], b""

    def on_end(self) -> None:
        self.is_complete = True


async def read_files(
    content_type: str, chunks: AsyncIterator[bytes], names: Sequence[str]
) -> dict[str, list[bytes]]:
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise InvalidInput("The multipart body is malformed: its Content-Type has no boundary.")
    parts = _Parts(names)
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": parts.on_header_field,
                "on_header_value": parts.on_header_value,
                "on_header_end": parts.on_header_end,
                "on_part_data": parts.on_part_data,
                "on_part_end": parts.on_part_end,
                "on_end": parts.on_end,
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
    except (ValueError, LookupError) as error:
        raise InvalidInput(f"The multipart body is malformed: {error}") from None
    if not parts.is_complete:
        raise InvalidInput("The multipart body is cut off before its closing boundary.")
    return parts.files
