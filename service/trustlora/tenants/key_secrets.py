"""The secrets of tenants' keys: how they are made, and the form in which they are looked up."""

import hashlib
import secrets

KEY_PREFIX = "tlk_"


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(32)


def digest_of(secret: bytes) -> str:
    """A key's stored form. It is 256 random bits, so a slow hash or a salt would add nothing."""
    return hashlib.sha256(secret).hexdigest()
