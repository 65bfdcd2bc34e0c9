"""From a policy to what a request needs: its mix, its threshold, and where that stands."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from trustlora.decision.decider import Decider
from trustlora.decision.table import Table
from trustlora.decision.thresholds import Standing, explain_refusal
from trustlora.errors import InvalidPolicy, Uncertifiable
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix
from trustlora.model.folder import Model
from trustlora.serving.policy import Policy


@dataclass(frozen=True)
class Plan:
    """Never changed, so a request that holds one is whole whatever is swapped meanwhile."""

    policy: Policy
    mix: Mix
    decider: Decider
    calibration: Standing
    missing_adapters: tuple[str, ...]

    @property
    def threshold(self) -> float | None:
        """None while everything is rejected."""
        return None if self.missing_adapters else self.decider.threshold.score

    @property
    def expected_coverage(self) -> float:
        return 0.0 if self.threshold is None else self.decider.expected_coverage


class Planner:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._own_names = {adapter.digest: name for name, adapter in model.adapters.items()}
        self._decider = lru_cache(maxsize=4096)(Decider)
        start = model.manifest.defaults
        self.defaults = Policy(max_risk=start.max_risk, traffic=start.traffic)
        if self.plan(self.defaults, model.adapters).threshold is None:
            self.defaults = self.defaults.model_copy(update={"allow_estimate": True})

    def plan(self, policy: Policy, adapters: Mapping[str, Adapter]) -> Plan:
        """Always succeeds. A policy that cannot be kept gets a plan that rejects everything."""
        missing = tuple(sorted(policy.adapters_named - adapters.keys()))
        chosen = {name: c for name, c in policy.coefficients.items() if name in adapters}
        mix = Mix.of(self._model.digest, adapters, chosen)
        exact = self._model.tables.get(mix.id)
        decider = self._decider(exact or self._nearest_table(chosen, adapters), policy.rule)
        standing = decider.threshold.standing
        if missing or not (exact or self._is_on_the_dial(mix)):
            standing = "none"
        elif not exact and standing == "certified":
            standing = "estimated"
        return Plan(policy, mix, decider, standing, missing)

    def checked_plan(self, policy: Policy, adapters: Mapping[str, Adapter]) -> Plan:
        """For a policy that is being asked for now, so that the asker hears of a problem."""
        plan = self.plan(policy, adapters)
        if plan.missing_adapters:
            raise InvalidPolicy(
                f"There is no adapter named {plan.missing_adapters[0]}. Upload it first, or use "
                f"one of: {', '.join(sorted(adapters))}."
            )
        if idle := sorted(set(policy.negate) - policy.coefficients.keys()):
            raise InvalidPolicy(
                f"{idle[0]} is negated but has no coefficient. Add it to `weights`."
            )
        if plan.threshold is None:
            raise Uncertifiable(explain_refusal(plan.decider.table, plan.decider.rule))
        return plan

    def _nearest_table(self, chosen: Mapping[str, float], adapters: Mapping[str, Adapter]) -> Table:
        # An upload stands in for the adapter whose name it took, unless it is a copy of another.
        place: Counter[str] = Counter()
        for name, c in chosen.items():
            place[self._own_names.get(adapters[name].digest, name)] += round(100 * c)

        def distance(table: Table) -> int:
            return sum(
                (round(100 * c) - place[name]) ** 2 for name, c in table.coefficients.items()
            )

        return min(self._model.tables.values(), key=distance)

    def _is_on_the_dial(self, mix: Mix) -> bool:
        """Whether it is the model's own two adapters at some α, and so lies between tables."""
        names = {self._own_names.get(adapter.digest) for adapter, _ in mix.parts}
        shares = [c for _, c in mix.parts]
        return names <= {COVARIATE, SEMANTIC} and math.isclose(sum(shares), 1) and min(shares) > 0
