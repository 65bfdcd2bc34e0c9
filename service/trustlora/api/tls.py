"""TLS, for a service with no proxy in front of it."""

import ssl
from pathlib import Path
from typing import NoReturn

from trustlora.errors import InvalidInput


def server_context(certfile: Path, keyfile: Path | None) -> ssl.SSLContext:
    """A server's context. Without `keyfile`, the key is in the certificate's file."""

    def refuse_password() -> NoReturn:
        """Takes the place of OpenSSL's prompt, which nobody would answer in a container."""
        raise InvalidInput(
            f"The key in {keyfile or certfile} has a password. Remove it with `openssl pkey`."
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except OSError as error:
        files = f"--ssl-certfile {certfile}" + f" with --ssl-keyfile {keyfile}" * bool(keyfile)
        raise InvalidInput(
            f"{files} cannot be used ({error.strerror}). Pass a certificate and its own key, "
            "both readable and in PEM."
        ) from None
    return context
