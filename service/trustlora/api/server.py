"""Runs the application on uvicorn."""

import socket

import uvicorn

from trustlora.api.app import create_app
from trustlora.errors import Conflict
from trustlora.serving.service import Service


def bind(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a taken port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise Conflict(
            f"Cannot listen on {host}:{port} ({error.strerror}). Pass another --port or --host."
        ) from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(create_app(service), log_level="warning", access_log=False, ws="none")
    return uvicorn.Server(config)
