"""Tenants' keys, and their own rate limits."""

import secrets
from datetime import UTC, datetime

from trustlora.errors import Conflict, NotFound
from trustlora.store.access import AccessStore, Key, Scope
from trustlora.tenants.key_secrets import digest_of, new_secret
from trustlora.tenants.manager import TenantManager

_MOST_KEYS_A_TENANT = 100


class KeyManager:
    """Issues, revokes and looks up keys, and holds the rate limits that the admin has set.

    Requests read both from memory, so they are checked while the database is down too.
    """

    def __init__(self, store: AccessStore, tenants: TenantManager) -> None:
        self._store = store
        self._tenants = tenants
        keys, self._rate_limits = store.read()
        self._keys = {key.digest: key for key in keys}

    def key_for(self, digest: str) -> Key | None:
        return self._keys.get(digest)

    def keys_of(self, tenant: str) -> list[Key]:
        self._tenants.get(tenant)
        own = [key for key in self._keys.copy().values() if key.tenant == tenant]
        return sorted(own, key=lambda key: key.created_at)

    def issue(self, tenant: str, scope: Scope, name: str | None = None) -> tuple[Key, str]:
        """Makes a key. Returns its record and its secret, of which only a digest is stored."""
        with self._tenants.writing():
            if len(self.keys_of(tenant)) >= _MOST_KEYS_A_TENANT:
                raise Conflict(f"A tenant can have {_MOST_KEYS_A_TENANT} keys. Revoke one first.")
            secret = new_secret()
            digest, now = digest_of(secret.encode()), datetime.now(UTC)
            key = Key(secrets.token_hex(8), tenant, scope, digest, now, name)
            self._store.add_key(key)
            self._keys[digest] = key
            return key, secret

    def revoke(self, tenant: str, key_id: str) -> None:
        with self._tenants.writing():
            if not (key := next((k for k in self.keys_of(tenant) if k.id == key_id), None)):
                raise NotFound(f"The tenant {tenant} has no key with that id.")
            self._store.delete_key(key)
            del self._keys[key.digest]

    def rate_limit(self, tenant: str) -> float | None:
        return self._rate_limits.get(tenant)

    def set_rate_limit(self, tenant: str, images_per_second: float | None) -> None:
        with self._tenants.writing():
            self._tenants.get(tenant)
            self._store.set_rate_limit(tenant, images_per_second)
            self._use_rate_limit(tenant, images_per_second)

    def follow(self, tenant: str) -> None:
        keys, limits = self._store.read(tenant)
        others = {digest: key for digest, key in self._keys.items() if key.tenant != tenant}
        self._keys = others | {key.digest: key for key in keys}
        self._use_rate_limit(tenant, limits.get(tenant))

    def _use_rate_limit(self, tenant: str, images_per_second: float | None) -> None:
        if images_per_second is None:
            self._rate_limits.pop(tenant, None)
        else:
            self._rate_limits[tenant] = images_per_second
