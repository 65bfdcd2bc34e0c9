"""The service's log: a JSON object on each line, or text for a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pythonjsonlogger.json import JsonFormatter

from trustlora.settings import LogFormat

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def _add_request_id(record: logging.LogRecord) -> bool:
    if own := request_id.get():
        record.request_id = own
    return True


def _formatter(style: LogFormat) -> logging.Formatter:
    if style == "text" or (style == "auto" and sys.stderr.isatty()):
        return logging.Formatter(
            "{asctime} {levelname} [{request_id}] {message}",
            "%X",
            "{",
            defaults={"request_id": "-"},
        )
    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    return JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")


@contextmanager
def logging_as(style: LogFormat) -> Iterator[None]:
    handler, root = logging.StreamHandler(), logging.getLogger()
    own = logging.getLogger("trustlora")
    handler.setFormatter(_formatter(style))
    handler.addFilter(_add_request_id)
    handlers, level = root.handlers, own.level
    root.handlers = [handler]
    own.setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        own.setLevel(level)
        root.handlers = handlers
