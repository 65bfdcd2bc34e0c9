"""The dashboard's files. They hold no data, which the page asks the API for."""

import mimetypes
import os
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.middleware.gzip import GZipMiddleware
from starlette.staticfiles import StaticFiles

_FOLDER = Path(__file__).parents[1] / "dashboard"
_HEADERS = {
    # Plotly sets styles inline. No script can be inline, so markup that slipped in would not run.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

# Windows' registry can give scripts a type that browsers refuse.
mimetypes.add_type("text/javascript", ".js")


class _DashboardFiles(StaticFiles):
    """Our own files and plotly's script, with the headers that protect the page."""

    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        if path != "plotly.min.js":
            return super().lookup_path(path)
        script = str(distribution("plotly").locate_file(f"plotly/package_data/{path}"))
        return script, os.stat(script)

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_HEADERS)
        return response


def mount_on(app: FastAPI) -> None:
    files = _DashboardFiles(directory=_FOLDER)

    @app.get("/", include_in_schema=False)
    async def home(request: Request) -> RedirectResponse:
        root = request.scope.get("root_path")
        return RedirectResponse(f"{root}/dashboard" if root else "dashboard")

    @app.get("/dashboard/", include_in_schema=False)
    async def without_slash() -> RedirectResponse:
        """The page's links are relative, and would lead one level too deep."""
        return RedirectResponse("../dashboard")

    @app.get("/dashboard", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    app.mount("/dashboard", GZipMiddleware(files, compresslevel=4))
