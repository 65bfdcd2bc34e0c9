"""The dashboard's files. They hold no data, which the page asks the API for."""

import gzip
import hashlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from trustlora.errors import NotFound

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[1] / "dashboard"
# Not left to `mimetypes`, which on some systems gives scripts a type that browsers refuse.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _TYPES}
_CHARTS = "plotly/package_data/plotly.min.js"
_HEADERS = {
    # Plotly sets styles inline. No script can be inline, so markup that slipped in would not run.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}


@cache
def _compressed(path: Path) -> tuple[bytes, str]:
    content = path.read_bytes()
    return gzip.compress(content, 4), f'W/"{hashlib.sha256(content).hexdigest()[:16]}"'


def _send(path: Path, request: Request) -> Response:
    content, tag = _compressed(path)
    headers = _HEADERS | {"ETag": tag}
    if request.headers.get("if-none-match") == tag:
        return Response(None, 304, headers)
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(path.read_bytes(), 200, headers, _TYPES[path.suffix])
    return Response(content, 200, headers | {"Content-Encoding": "gzip"}, _TYPES[path.suffix])


@router.get("/")
async def home() -> RedirectResponse:
    return RedirectResponse("dashboard")


@router.get("/dashboard")
def page(request: Request) -> Response:
    return _send(_FILES["index.html"], request)


@router.get("/dashboard/{name}")
def file(name: str, request: Request) -> Response:
    if name == "plotly.min.js":
        return _send(Path(str(distribution("plotly").locate_file(_CHARTS))), request)
    if name not in _FILES:
        raise NotFound(f"The dashboard has no file named {name[:80]!r}.")
    return _send(_FILES[name], request)
