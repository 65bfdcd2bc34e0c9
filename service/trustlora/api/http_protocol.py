"""uvicorn's HTTP/1.1 protocol, made to ignore offers of another protocol, and its settings."""

import asyncio
import socket
from contextlib import suppress
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trustlora.api.tls import server_context
from trustlora.settings import Settings


class _JoinedWrites:
    """One reply's transport, which sends the head together with the body that follows it.

    uvicorn writes the two apart, and each write is a system call and a packet of its own.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        self._flush()
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._has_begun:
            self._head, self._has_begun = data, True
            asyncio.get_running_loop().call_soon(self._flush)
        elif head := self._head:
            self._head = None
            self._transport.writelines((head, data))
        else:
            self._transport.write(data)

    def _flush(self) -> None:
        head, self._head = self._head, None
        if head and not self._transport.is_closing():
            self._transport.write(head)


class NoUpgradeProtocol(HttpToolsProtocol):
    """A connection on which a request with an `Upgrade` header is served as if it had none.

    Java's HttpClient offers HTTP/2 by default. httptools takes what follows such a request's head
    for the new protocol, so uvicorn loses the body. Here the head is parsed again without the
    offer, which RFC 9110 (section 7.8) allows a server to ignore.
    """

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if self.cycle:
                self.cycle.transport = cast(asyncio.Transport, _JoinedWrites(self.transport))

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def shutdown(self) -> None:
        plain = self.transport.get_extra_info("socket") if self.scheme == "https" else None
        super().shutdown()
        if plain and self.transport.is_closing():
            # TLS would wait 30 s for the farewell of an idle client, which is not reading. An end
            # of input stops that wait, and unlike an abort, still lets the last reply drain.
            with suppress(OSError), plain.dup() as own:  # uvloop's own has no `shutdown`.
                own.shutdown(socket.SHUT_RD)

    def _parse(self, data: bytes) -> bytes:
        """Feeds the parser, and returns what must be fed to it again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":  # It stops the parser whatever its headers are.
                raise httptools.HttpParserError from None
            fields = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
            start = b"%s %s HTTP/%s\r\n" % (method, self.url, version)
            return b"".join([start, *fields, b"\r\n", data[stop.args[0] :]])
        return b""


def uvicorn_config(app: ASGIApp, settings: Settings, **options: Any) -> uvicorn.Config:
    """The configuration of every process that reads HTTP."""
    if certfile := settings.ssl_certfile:
        options["ssl_context_factory"] = lambda *_: server_context(certfile, settings.ssl_keyfile)
    return uvicorn.Config(
        app,
        http=NoUpgradeProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=settings.keep_alive_timeout,
        **options,
    )
