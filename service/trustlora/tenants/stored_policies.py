"""Tenants' policies as the database has them."""

from pydantic import ValidationError

from trustlora.errors import InvalidPolicy, describe
from trustlora.store.tenants import Revision, TenantStore
from trustlora.tenants.policy import Policy

DEFAULT_TENANT = "default"
RECALIBRATE = "recalibrate"
_OWN_ACTIONS = ("create", "reset")


def stored_policy(stored: Revision) -> Policy:
    try:
        return Policy.model_validate(stored.policy)
    except ValidationError as error:
        raise InvalidPolicy(
            f"The stored policy of the tenant {stored.tenant} cannot be read. Did a newer release "
            f"write it? {describe(error.errors())}"
        ) from None


def ensure_default(store: TenantStore, defaults: Policy) -> None:
    """Until someone changes it, `default` follows the model being served."""
    if action := _due_action(store, defaults):
        store.append(DEFAULT_TENANT, defaults.model_dump(), action, None)


def policies_at_start(store: TenantStore, defaults: Policy) -> dict[str, Policy]:
    policies = {stored.tenant: stored_policy(stored) for stored, _ in store.current()}
    return policies | ({DEFAULT_TENANT: defaults} if _due_action(store, defaults) else {})


def _due_action(store: TenantStore, defaults: Policy) -> str | None:
    if not (history := store.history(DEFAULT_TENANT)):
        return "create"
    is_untouched = [r.action for r in history if r.action != RECALIBRATE][-1] in _OWN_ACTIONS
    return "reset" if is_untouched and stored_policy(history[-1]) != defaults else None
