"""What the commands that call a running service share."""

import os
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from trustlora.cli.options import option
from trustlora.cli.output import printable
from trustlora.errors import InvalidInput, TrustLoraError, Unavailable

if TYPE_CHECKING:
    from trustlora.client import Client
    from trustlora.client.replies import Impact, Outlook

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, option("url", "The service. Its key is read from TRUSTLORA_ADMIN_KEY.")]

_MOST_TENANTS = 20


@contextmanager
def connected(url: str, tenant: str | None = None) -> Iterator["Client"]:
    """A client with the admin key. Its failures become errors that a command can print."""
    import httpx

    from trustlora.client import Client, ServiceError
    from trustlora.client.messages import tls_failure

    if (trusted := os.environ.get("SSL_CERT_FILE")) and not os.path.isfile(trusted):
        raise InvalidInput(f"SSL_CERT_FILE names {trusted}, which is no file.")
    address = url if "://" in url else f"http://{url}"
    try:
        with Client(address, key=os.environ.get("TRUSTLORA_ADMIN_KEY"), tenant=tenant) as client:
            yield client
    except ServiceError as error:
        print_impact(error.impact, error.hurt)
        cure = " Set TRUSTLORA_ADMIN_KEY." if error.status in (401, 403) else ""
        message = error.message.replace('send "force": true', "pass --force")
        raise TrustLoraError(message + cure) from None
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise InvalidInput(f"--url {url} is not like {DEFAULT_URL}.") from None
    except httpx.TransportError as error:
        cure = "Is it running? See --url."
        if isinstance(failure := tls_failure(error), ssl.SSLCertVerificationError):
            cure = "Use the name in its certificate, and set SSL_CERT_FILE to its issuer's file."
        elif failure and isinstance(error, httpx.ConnectError):
            cure = "If it has no TLS, begin --url with http://."
        elif address.startswith("http:") and not isinstance(error, httpx.ConnectError):
            cure = "If it has TLS, begin --url with https://."
        raise Unavailable(f"{url} did not answer ({error}). {cure}") from None


def print_impact(impact: Iterable["Impact"], hurt: Iterable[str]) -> None:
    """A line for each tenant, beginning with those that a change hurts."""
    hurt = set(hurt)
    rows = sorted(impact, key=lambda own: own.tenant not in hurt)
    for own in rows[:_MOST_TENANTS]:
        change = f"{_outlook(own.before)} -> {_outlook(own.after)}"
        print(printable(f"  {own.tenant}: {change}{' (hurt)' * (own.tenant in hurt)}"))
    if len(rows) > _MOST_TENANTS:
        print(f"  and {len(rows) - _MOST_TENANTS:,} more tenants")


def _outlook(outlook: "Outlook | None") -> str:
    if outlook is None:
        return "none"
    standing = "no guarantee" if outlook.calibration == "none" else outlook.calibration
    if outlook.warning:
        standing += f" ({outlook.warning})"
    share = outlook.expected_coverage
    return f"{standing}, accepts {'an unknown share' if share is None else f'{share:.0%}'}"
