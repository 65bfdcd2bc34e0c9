"""Plans: a policy worked out into a mix, a threshold and a standing."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal
from weakref import WeakKeyDictionary

from trustlora.calibration.sets import CalibrationSet, Owner
from trustlora.decision.advice import explain_refusal
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.scores import get_score
from trustlora.decision.table import Table
from trustlora.decision.thresholds import Calibration
from trustlora.engine.serving_paths import REFERENCE_PATH, ServingPaths
from trustlora.errors import InvalidPolicy, Uncertifiable, some
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix
from trustlora.model.folder import ModelInfo
from trustlora.monitoring.baseline import Baseline
from trustlora.tenants.answer_paths import ANSWER_PATHS, AnswerPath, caveat, is_as_good
from trustlora.tenants.policy import Policy

# A plan's reference is seven bytes in hex, of which the first is its kind. Ids and labels hold it.
TABLES = "00" * 7
_RECALIBRATED, _BORROWED = "01", "02"

_baselines: WeakKeyDictionary[Decider, Baseline] = WeakKeyDictionary()


def is_borrowed(reference: str) -> bool:
    return reference.startswith(_BORROWED)


def borrowed_reference(mix: Mix) -> str:
    """The reference of a mix's answers while it has no table of its own."""
    return _BORROWED + short_digest(mix.id)


def short_digest(*parts: object) -> str:
    """A digest of JSON values. Ids and stored labels hold these, so their inputs are fixed."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def _scales(mix: Mix, table: Table, rule: Rule) -> dict[str, AnswerPath]:
    """The scale of a mix and a score on each path."""
    fitted_id = get_score(rule.score).fitted_id
    score = fitted_id(table.scorer) if fitted_id else rule.score
    return {short_digest(mix.id, score, *path.marks): path for path in ANSWER_PATHS}


@dataclass(frozen=True)
class Plan:
    """All that a request needs to be decided under one policy.

    It never changes, so a request that holds one is whole whatever is swapped meanwhile.
    """

    policy: Policy
    coefficients: dict[str, float]
    mix: Mix
    source: CalibrationSet
    decider: Decider
    calibration: Calibration
    """What its table or labels support. Evidence from the traffic may lower what replies say."""
    reference: str
    """Identifies the traffic that its threshold is for, which live traffic is compared with.

    That is `TABLES` for the calibration images, whatever the mix. A recalibration has one of its
    own, and so has a mix whose scores can only be placed on another mix's table.
    """
    policy_error: str | None
    """What the policy names that the model lacks."""
    adapters: Mapping[str, Adapter | None]
    """The version of each adapter that the policy uses, or None where there is none."""
    labels: Sequence[str]
    """The model's class names."""
    path: AnswerPath
    """The one that answers."""
    path_caveat: str | None
    """Why its certificate is not for the path that answers, which makes it an estimate."""
    alternative: "Plan | None" = None
    """The same policy in the other precision, where the service was free to take either."""
    float_table: Table | None = None
    """The table whose twin in int8 it uses or could use. None where int8 is no option."""

    @property
    def is_int8(self) -> bool:
        return self.path.int8

    @cached_property
    def scales(self) -> dict[str, AnswerPath]:
        """Its scale on every path. Those scores are near enough to count against a threshold."""
        return _scales(self.mix, self.decider.table, self.decider.rule)

    @cached_property
    def scale(self) -> str:
        """Identifies the mix, the score and the path. Only equal ones can certify each other."""
        return next(scale for scale, path in self.scales.items() if path == self.path)

    @cached_property
    def promise(self) -> str:
        """Identifies the accepted answers and their budget. An audit is of one promise."""
        digits = get_score(self.decider.rule.score).digits
        threshold = self.threshold and round(self.threshold, digits)
        rule, by_class = self.decider.rule, self.decider.threshold.by_class
        own = [(n, risk, round(by_class.get(n, 0), digits)) for n, risk in rule.label_risks]
        return short_digest(self.scale, threshold, rule.accept_labels, self.policy.max_risk, *own)

    @property
    def threshold(self) -> float | None:
        """The lowest accepted score, or None while everything is rejected."""
        return self.decider.threshold.score

    @property
    def label_thresholds(self) -> dict[str, float]:
        """The thresholds of the labels with a budget of their own, which `threshold` is not for."""
        return {self.labels[n]: score for n, score in self.decider.threshold.by_class.items()}

    @property
    def expected_coverage(self) -> float:
        return self.decider.expected_coverage

    @cached_property
    def baseline(self) -> Baseline:
        if self.decider not in _baselines:
            _baselines[self.decider] = Baseline.of(self.decider)
        return replace(_baselines[self.decider], scale=self.scale)

    @property
    def calibrated_on(self) -> Literal[Owner, "feedback"]:
        return "feedback" if self.decider.audited else self.source.owner

    def is_made_of(self, adapters: Mapping[str, Adapter]) -> bool:
        return all(adapters.get(name) is own for name, own in self.adapters.items())

    @property
    def is_exact(self) -> bool:
        return self.decider.table.mix == self.mix.id

    @property
    def awaits_table(self) -> bool:
        """Whether the table that would certify it is still to come."""
        if self.is_exact:
            return self.is_int8 and self.awaits_int8_table
        return not self.policy_error and self.source.can_make(self.mix.id)

    @property
    def awaits_int8_table(self) -> bool:
        """Whether a twin in int8 is still to come."""
        table = self.float_table
        if not table or table.is_empty or self.policy_error:
            return False
        if not self.is_exact:
            return self.source.can_make(self.mix.id)
        has_it = self.alternative or self.decider.table.is_int8
        return not has_it and self.source.can_make(table.int8_key)

    @property
    def awaits_its_scale(self) -> bool:
        """Whether any table is still to come, after which its scores may be others."""
        return self.awaits_table or self.awaits_int8_table

    @property
    def table_names(self) -> set[str]:
        """The names of the tables that must be kept for it."""
        return {self.mix.id, *([self.float_table.int8_key] if self.float_table else [])}

    @cached_property
    def why_nothing_is_accepted(self) -> str:
        if self.policy_error:
            return self.policy_error
        decider = self.decider
        text = explain_refusal(decider.table, decider.rule, self.labels, decider.audited)
        usual = decider.table.is_int8 and self.float_table
        if usual and Decider(usual, decider.rule).threshold.score is not None:
            text += " That is in int8. --precision auto would keep this policy in floating point."
        return text

    @property
    def why_not_certified(self) -> str:
        if self.threshold is None:
            return self.why_nothing_is_accepted
        if self.policy.threshold is not None:
            return "A plain `threshold` promises nothing. Set max_risk or coverage."
        if self.path_caveat:
            cure = "Recalibrate it" if self.decider.audited else "Run `trustlora calibrate`"
            if self.path.reduced and not self.decider.audited:
                cure = "Recalibrate it from labels"
            return f"It is {self.path_caveat}. {cure}, or change --precision or --decoder."
        if not (self.is_exact or self.decider.audited):
            return "The mix has no table, and none can be made without calibration images."
        return "The calibration images do not certify the rule, so it is only an estimate."


class Planner:
    """Makes the plans for one model, and caches their thresholds."""

    def __init__(self, model: ModelInfo, paths: ServingPaths = REFERENCE_PATH) -> None:
        self._model = model
        self._paths = paths
        self._own_names = {adapter.digest: name for name, adapter in model.adapters.items()}
        self._own_tables = CalibrationSet("model", model.tables)
        self._decider = lru_cache(maxsize=4096)(Decider)
        start = model.manifest.defaults
        self.defaults = Policy(max_risk=start.max_risk, traffic=start.traffic, score=start.score)
        if self.plan(self.defaults, model.adapters).threshold is None:
            self.defaults = self.defaults.model_copy(update={"allow_estimate": True})

    def plan(
        self,
        policy: Policy,
        adapters: Mapping[str, Adapter],
        source: CalibrationSet | None = None,
        audited: AuditedLabels | None = None,
        error: str | None = None,
    ) -> Plan:
        """A policy's plan. One that cannot be kept gets a plan that rejects everything.

        `audited` labels set the threshold if they were gathered under this mix and score. An
        `error` is a reason, known to the caller, why it cannot be kept.
        """
        source, labels = source or self._own_tables, self._model.manifest.labels
        score_error = _missing_score(policy, self._model, source)
        policy_error = _missing_adapter(policy, adapters) or policy.label_error(labels)
        policy_error = error or policy_error or score_error
        rule = (policy.without_labels() if policy_error else policy).rule(labels)
        if score_error:
            # Nothing is accepted, but answers still get a score. Every table has the fused one.
            default = self.defaults.score
            rule = replace(rule, score=default if default in source.scores else "fused")
        chosen = {name: c for name, c in policy.coefficients.items() if name in adapters}
        mix = Mix.of(self._model.digest, adapters, chosen)
        exact = source.table(mix.id)
        table = exact or self._nearest_table(source, chosen, adapters)
        if audited and audited.scale not in _scales(mix, table, rule):
            # A model with no images may have gained tables since the labels were gathered.
            others = () if source.images else source.fallbacks.values()
            borrowed = next((t for t in others if audited.scale in _scales(mix, t, rule)), None)
            table, audited = (borrowed, audited) if borrowed else (table, None)
        reference = TABLES
        if audited:
            reference = _RECALIBRATED + audited.digest
        elif not (exact or self._is_on_the_dial(mix)):
            reference = borrowed_reference(mix)
        in_use = policy.adapters_named.union(n for n, c in policy.coefficients.items() if c)
        used = {name: adapters.get(name) for name in in_use}
        # With labels, the table only guides their test, which a twin's arrival must not repeat.
        use = self._paths.int8
        float_table = table if use in ("where_as_good", "always") and not audited else None
        twin = float_table and source.int8_table(float_table)
        labelled_on = audited and _scales(mix, table, rule)[audited.scale]

        def answered(*, int8: bool) -> Plan:
            path, own = (
                AnswerPath(int8, self._paths.reduces_jpegs),
                twin if int8 and twin else table,
            )
            decider = self._decider(own, rule, audited, rejects_all=policy_error is not None)
            standing, doubt = decider.threshold.standing, None
            if is_borrowed(reference):
                standing = "none"
            elif standing == "certified" and (exact or audited):
                doubt = caveat(labelled_on or AnswerPath(own.is_int8), path)
                standing = "estimated" if doubt else standing
            elif standing == "certified":
                standing = "estimated"
            facts = standing, reference, policy_error, used, labels, path, doubt
            return Plan(policy, chosen, mix, source, decider, *facts, float_table=float_table)

        if use in ("never", "always"):
            return answered(int8=use == "always")
        if not twin:
            return answered(int8=bool(labelled_on and labelled_on.int8))
        usual, quick = answered(int8=False), answered(int8=True)
        if is_as_good(quick.decider, usual.decider):
            return replace(quick, alternative=usual)
        return replace(usual, alternative=quick)

    def check(self, plan: Plan) -> None:
        """Raises if a plan's policy cannot be kept, so that whoever asks for it hears why."""
        policy = plan.policy
        if plan.policy_error:
            raise InvalidPolicy(plan.policy_error)
        if idle := sorted(set(policy.negate) - policy.coefficients.keys()):
            raise InvalidPolicy(
                f"{idle[0]} is negated but has no coefficient. Add it to `weights`."
            )
        # With no images at all, a tenant must still be able to gather labels under its rule.
        awaits_labels = policy.allow_estimate and plan.decider.table.is_empty
        if plan.threshold is None and not awaits_labels:
            raise Uncertifiable(plan.why_nothing_is_accepted)

    def release_tables(self) -> None:
        """Lets go of the tables that only the cache of thresholds still holds."""
        self._decider.cache_clear()

    def _nearest_table(
        self, source: CalibrationSet, chosen: Mapping[str, float], adapters: Mapping[str, Adapter]
    ) -> Table:
        # An upload stands in for the adapter whose name it took, unless it is a copy of another.
        place: Counter[str] = Counter()
        for name, c in chosen.items():
            place[self._own_names.get(adapters[name].digest, name)] += round(100 * c)

        def distance(table: Table) -> int:
            return sum(
                (round(100 * c) - place[name]) ** 2 for name, c in table.coefficients.items()
            )

        return min(source.fallbacks.values(), key=distance)

    def _is_on_the_dial(self, mix: Mix) -> bool:
        """Whether it is the model's own two adapters at some α, and so lies between tables."""
        names = {self._own_names.get(adapter.digest) for adapter, _ in mix.parts}
        shares = [c for _, c in mix.parts]
        return names <= {COVARIATE, SEMANTIC} and math.isclose(sum(shares), 1) and min(shares) > 0


def _missing_score(policy: Policy, model: ModelInfo, source: CalibrationSet) -> str | None:
    name, usable = policy.score, [name for name in model.scores if name in source.scores]
    if name in usable:
        return None
    holder, command = "This model", "trustlora calibrate"
    if name in model.scores:
        holder, command = "This tenant's own calibration", "trustlora calibrate --tenant"
    can_be_added = name in model.head.score_names or not get_score(name).needs_head
    cure = f" `{command}` adds it." if can_be_added else ""
    return f"{holder} has no {name} score. Use one of: {', '.join(usable)}.{cure}"


def _missing_adapter(policy: Policy, adapters: Mapping[str, Adapter]) -> str | None:
    if not (missing := policy.adapters_named - adapters.keys()):
        return None
    others = f", or use one of: {some(sorted(adapters), 64)}" if adapters else ""
    return f"There is no adapter named {min(missing)}. Upload it first{others}."
