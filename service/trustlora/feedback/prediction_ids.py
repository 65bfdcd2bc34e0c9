"""Prediction ids: signed records of all that feedback needs, so that predicting stores nothing.

Callers keep ids, so the layout is fixed. Another layout takes another first byte.
"""

import base64
import hmac
import secrets
import struct
from dataclasses import dataclass, field

from trustlora.errors import InvalidId

_VERSION = 3
_LAYOUT = struct.Struct(">B6s9s6s6sdIIdf??qqII")
_ADDED_IN_2 = struct.Struct(">7sd?")
_ADDED_IN_3 = struct.Struct(">IB")
_NUMBERS = (
    *("issued_at", "revision", "predicted", "score", "confidence", "accepted", "audit", "image"),
    *("series", "accepted_so_far", "rejected_so_far"),
)
_SIGNATURE_BYTES = 16
_LONGEST = 600
MOST_REFERENCE_BYTES = 200


@dataclass(frozen=True)
class PredictionRecord:
    """What an id holds about its answer."""

    tenant: str
    label_set: str
    """Names the labels of the version that answered, among which `predicted` counts."""
    issued_at: float
    revision: int
    scale: str
    promise: str
    predicted: int
    score: float
    confidence: float
    accepted: bool
    audit: bool
    image: int
    """Its fingerprint, or that of the earlier image that it is a near-copy of."""
    series: int
    accepted_so_far: int
    rejected_so_far: int
    reference: str | None
    """The plan's. It is None in an id of the first layout, which lacks the next two as well."""
    max_risk: float | None
    withheld: bool
    """Whether it was rejected only because an alarm was up."""
    caller_reference: str | None = None
    """The request's X-Reference."""
    position: int | None = None
    """The image's place in that request, from 0. It is None without a reference."""
    nonce: str = field(default_factory=lambda: secrets.token_hex(9))


class PredictionIdSigner:
    """Turns records into ids, and ids back into records."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret

    def sign(self, record: PredictionRecord) -> str:
        fixed = _LAYOUT.pack(
            2 if record.caller_reference is None else 3,
            *map(bytes.fromhex, (record.label_set, record.nonce, record.scale, record.promise)),
            *(getattr(record, name) for name in _NUMBERS),
        )
        reference = bytes.fromhex(record.reference or "")
        added = _ADDED_IN_2.pack(reference, record.max_risk or 0, record.withheld)
        if record.caller_reference is not None:
            text = record.caller_reference.encode()
            added += _ADDED_IN_3.pack(record.position, len(text)) + text
        return self._token(fixed + added + record.tenant.encode())

    def open(self, token: str) -> PredictionRecord:
        try:
            content = base64.urlsafe_b64decode(token[:_LONGEST] + "==")[:-_SIGNATURE_BYTES]
        except ValueError:
            content = b""
        # The whole text is compared, since several spellings decode to the same bytes.
        if not (token.isascii() and hmac.compare_digest(token, self._token(content))):
            raise InvalidId(
                "This id was not issued by this service, or it was changed or cut short. "
                "Send the `id` of a prediction as it came."
            )
        if content[0] > _VERSION:
            raise InvalidId("This id is from a newer release. Upgrade trustlora.")
        _, label_set, nonce, scale, promise, *numbers = _LAYOUT.unpack_from(content)
        rest, reference, max_risk, withheld = content[_LAYOUT.size :], b"", 0, False
        if content[0] >= 2:
            reference, max_risk, withheld = _ADDED_IN_2.unpack_from(rest)
            rest = rest[_ADDED_IN_2.size :]
        caller_reference = position = None
        if content[0] >= 3:
            position, length = _ADDED_IN_3.unpack_from(rest)
            rest = rest[_ADDED_IN_3.size :]
            caller_reference, rest = rest[:length].decode(), rest[length:]
        return PredictionRecord(
            tenant=rest.decode(),
            caller_reference=caller_reference,
            position=position,
            label_set=label_set.hex(),
            reference=reference.hex() or None,
            max_risk=max_risk or None,
            withheld=withheld,
            nonce=nonce.hex(),
            scale=scale.hex(),
            promise=promise.hex(),
            **dict(zip(_NUMBERS, numbers, strict=True)),
        )

    def _token(self, content: bytes) -> str:
        signature = hmac.digest(self.secret, content, "sha256")[:_SIGNATURE_BYTES]
        return base64.urlsafe_b64encode(content + signature).decode().rstrip("=")
