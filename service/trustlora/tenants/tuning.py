"""Tuning: finds the α that serves a tenant best, and sets it on request."""

from dataclasses import dataclass

from trustlora.calibration.background import Calibrator
from trustlora.calibration.tables import dial_alphas
from trustlora.decision.tune import Point, best_point, tuning_curve
from trustlora.errors import Conflict, InvalidPolicy
from trustlora.tenants.edits import Edited, TenantEditor
from trustlora.tenants.impact import WriteContext
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.tenant import Tenant


@dataclass(frozen=True)
class Tuning:
    """The outcome of tuning: the best α, the curve behind it, and any α that awaits its table."""

    alpha: float | None
    """None while tables are pending."""
    curve: list[Point]
    pending: list[float]


class Tuner:
    """Compares a tenant's rule across the tables on the α dial."""

    def __init__(
        self, tenants: TenantManager, editor: TenantEditor, calibrator: Calibrator
    ) -> None:
        self._tenants = tenants
        self._editor = editor
        self._calibrator = calibrator

    def tune(self, name: str, writer: WriteContext, *, apply: bool) -> tuple[Tuning, Edited]:
        with self._tenants.writing() if apply else self._tenants.state_lock:
            tuning = self._measure(tenant := self._tenants.get(name))
            if not apply or tuning.alpha is None:
                return tuning, Edited(tenant, [])
            # If this α does not certify, that is the answer. Trying the next would spend the 5%.
            return tuning, self._editor.patch(name, {"alpha": tuning.alpha}, writer, action="tune")

    def _measure(self, tenant: Tenant) -> Tuning:
        present = tenant.plan
        if present.policy_error:
            raise InvalidPolicy(present.policy_error)
        plans = {
            alpha: self._tenants.planner(tenant.runtime).plan(
                present.policy.model_copy(update={"alpha": alpha}),
                tenant.runtime.adapters.active,
                present.source,
            )
            for alpha in sorted({*dial_alphas(present.source.fallbacks), present.policy.alpha})
        }
        if len({plan.mix.id for plan in plans.values()}) < 2:
            raise Conflict(
                "α changes nothing here: the model has no adapters, or `weights` sets both."
            )
        # The curve is drawn in floating point, so that no α waits for its twin in int8.
        if pending := {a: p for a, p in plans.items() if p.awaits_table and not p.is_exact}:
            self._calibrator.request(f"tuning {tenant.name}", pending.values())
            return Tuning(None, [], list(pending))
        tables = {a: p.float_table or p.decider.table for a, p in plans.items() if p.is_exact}
        if len(tables) < 2:
            raise Conflict(
                "This tenant's adapters have no tables at other values of α, and the model has "
                "no images to make them from. Give it some with `trustlora calibrate`."
            )
        rule = present.decider.rule
        curve = tuning_curve(tables, rule)
        return Tuning(best_point(curve, rule, present.policy.alpha).alpha, curve, [])
