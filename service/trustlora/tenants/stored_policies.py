"""Tenants' policies as the database has them."""

from pydantic import ValidationError

from trustlora.errors import InvalidPolicy, describe
from trustlora.settings import DEFAULT_TENANT
from trustlora.store.tenants import Revision, TenantStore
from trustlora.tenants.policy import Policy

_OWN_ACTIONS = ("create", "reset")


def stored_policy(stored: Revision) -> Policy:
    try:
        return Policy.model_validate(stored.policy)
    except ValidationError as error:
        raise InvalidPolicy(
            f"The stored policy of the tenant {stored.tenant} cannot be read. Did a newer release "
            f"write it? {describe(error.errors())}"
        ) from None


def policy_at_start(store: TenantStore, tenant: str, defaults: Policy) -> Policy | None:
    """The policy that a service would start a tenant with, or None if there is no such tenant."""
    if tenant == DEFAULT_TENANT and default_action(store, defaults):
        return defaults
    return next((stored_policy(stored) for stored, _ in store.current(tenant)), None)


def default_action(store: TenantStore, defaults: Policy) -> str | None:
    """The history's action if `default` must take the model's defaults, which it follows until
    someone changes it."""
    if not (current := store.current(DEFAULT_TENANT)):
        return "create"
    is_untouched = store.last_policy_action(DEFAULT_TENANT) in _OWN_ACTIONS
    return "reset" if is_untouched and stored_policy(current[0][0]) != defaults else None
