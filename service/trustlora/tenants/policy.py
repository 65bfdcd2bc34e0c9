"""Policies: what a tenant asks for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from trustlora.decision.rule import Rule, RuleName
from trustlora.decision.scores import ScoreName
from trustlora.errors import InvalidPolicy, describe, some
from trustlora.lora.mix import coefficients
from trustlora.model.manifest import ROUNDING, TrafficShares
from trustlora.settings import DEFAULT_MODEL, NAME_PATTERN

PLAIN_TEXT = r"^[^\x00-\x1f\x7f-\x9f]*$"
"""For a name that people choose: any text with no control character."""
RULES: tuple[RuleName, ...] = get_args(RuleName)

KEPT_BY_PUT = (
    *("label_risks", "on_broken", "keep_images"),
    *("model", "version", "shadow", "shadow_share"),
)
"""Fields that programs written for earlier releases do not know, and so must not reset."""

_Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
_Hundredths = AfterValidator(lambda value: round(value, 2))
_Set = AfterValidator(lambda names: sorted(set(names)))
_Number = Annotated[float, Field(strict=True)]
VersionNumber = Annotated[int, Field(strict=True, ge=1, lt=2**31)]


class Policy(BaseModel):
    """A tenant's mix of adapters, its one rule for accepting answers, and its options."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    alpha: Annotated[_Number, Field(ge=0, le=1), _Hundredths] = Field(
        0.5, description="0 favours damaged images, and 1 the rejection of unknown classes."
    )
    weights: dict[_Name, Annotated[_Number, Field(ge=-10, le=10), _Hundredths]] = Field(
        {}, max_length=64, description="Coefficients by adapter name. They override alpha's."
    )
    negate: Annotated[list[_Name], _Set] = Field(
        [], max_length=64, description="Adapters whose coefficients change sign."
    )
    max_risk: _Number | None = Field(
        None, ge=1e-6, lt=1, description="The largest share of accepted answers that may be wrong."
    )
    label_risks: dict[str, Annotated[_Number, Field(ge=1e-6, lt=1)]] | None = Field(
        None,
        max_length=20,
        description="A stricter max_risk for the answers that name a label. "
        "A PUT that omits it keeps it.",
    )
    coverage: _Number | None = Field(None, gt=0, le=1, description="The share to accept.")
    threshold: _Number | None = Field(
        None, ge=0, le=1, description="The lowest confidence to accept."
    )
    traffic: TrafficShares = TrafficShares()
    accept_labels: Annotated[list[str], _Set] | None = Field(
        None, min_length=1, description="Accept only these labels. The risk is then over those."
    )
    score: ScoreName = Field("fused", description="One of the `scores` in /v1/model.")
    allow_estimate: bool = Field(
        False, strict=True, description="Serve a max_risk that cannot be certified, as estimated."
    )
    audit_rate: _Number = Field(
        0.01, ge=0, le=1, description="The share of answers marked at random for a person to check."
    )
    on_drift: Literal["flag", "reject"] = Field(
        "flag", description="`reject` sends everything to people while the drift alarm is up."
    )
    on_broken: Literal["flag", "reject"] = Field(
        "flag",
        description="`reject` sends everything to people while the audit is `broken`. "
        "A PUT that omits it keeps it.",
    )
    trust: bool = Field(False, strict=True, description="Add a TRUST score to every answer.")
    model: _Name = Field(
        DEFAULT_MODEL,
        description="Only the admin changes it. A PUT that omits it, or any below, keeps it.",
    )
    keep_images: Literal["none", "review"] = Field(
        "none", description="`review` keeps rejected and audited pictures, for people to label."
    )
    version: VersionNumber | None = Field(None, description="Null follows the live version.")
    shadow: VersionNumber | None = Field(
        None, description="A version that also sees the traffic, so that the two can be compared."
    )
    shadow_share: _Number = Field(
        1, gt=0, le=1, description="The share that it sees, besides all audited answers."
    )

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        given = [name for name in RULES if getattr(self, name) is not None]
        if len(given) != 1:
            raise ValueError(
                f"A policy has one rule of {', '.join(RULES)}, but got {' and '.join(given)}"
            )
        return self

    @model_validator(mode="after")
    def _label_risks_can_act(self) -> Self:
        for label, risk in (self.label_risks or {}).items():
            if self.max_risk is None:
                raise ValueError("label_risks needs max_risk. For another rule, set it to null")
            if risk > self.max_risk:
                raise ValueError(
                    f"label_risks gives {label[:80]!r} {risk:g}, but a label's budget cannot be "
                    f"over max_risk, {self.max_risk:g}. Lower it, or set label_risks to null"
                )
            if self.accept_labels and label not in self.accept_labels:
                raise ValueError(
                    f"label_risks names {label[:80]!r}, which accept_labels leaves out. Add it "
                    "there, or set label_risks to null"
                )
        return self

    def rule(self, labels: Sequence[str]) -> Rule:
        """The rule for a model with these labels, among which the policy has no `label_error`."""
        name = next(name for name in RULES if getattr(self, name) is not None)
        accepted = tuple(map(labels.index, self.accept_labels)) if self.accept_labels else None
        mixture = self.traffic.mixture(labels)
        risks = tuple(sorted((labels.index(n), r) for n, r in (self.label_risks or {}).items()))
        target = name, getattr(self, name)
        return Rule(*target, self.score, mixture, self.allow_estimate, accepted, risks)

    def label_error(self, labels: Sequence[str]) -> str | None:
        shares = self.traffic.classes or {}
        named = {
            "accept_labels": self.accept_labels or [],
            "label_risks": list(self.label_risks or {}),
            "traffic.classes": list(shares),
        }
        for field, names in named.items():
            if strangers := set(names).difference(labels):
                return (
                    f"{field} names {min(strangers)[:80]!r}, but the model's labels are "
                    f"{some(labels)}."
                )
        if len(shares) == len(labels) and (total := sum(shares.values())) < 1 - ROUNDING:
            return f"traffic.classes names every class, so it must add up to 1, not {total:g}."
        return None

    def without_labels(self) -> Self:
        traffic = self.traffic.model_copy(update={"classes": None})
        return self.model_copy(
            update={"accept_labels": None, "label_risks": None, "traffic": traffic}
        )

    @property
    def coefficients(self) -> dict[str, float]:
        return coefficients(self.alpha, self.weights, self.negate)

    @property
    def adapters_named(self) -> set[str]:
        return {*self.weights, *self.negate}


def amend(policy: Policy, changes: Mapping[str, Any], defaults: Policy) -> Policy:
    """`policy` with `changes`. A null resets a field, and setting a rule clears the other two."""
    start = defaults.model_dump()
    fields = policy.model_dump()
    if any(changes.get(name) is not None for name in RULES):
        fields |= dict.fromkeys(RULES)
    if defaults.allow_estimate and changes.get("max_risk") not in (None, policy.max_risk):
        # The model's own budget needed an estimate. That is no consent to one for this budget.
        fields["allow_estimate"] = False
    if (changes.get("model", policy.model) or DEFAULT_MODEL) != policy.model:
        fields |= {"version": None, "shadow": None}  # They are numbers of the other model.
    for name, value in changes.items():
        if value is None and name in start and name not in RULES:
            value = start[name]
        elif name == "traffic" and isinstance(value, dict):
            value = fields["traffic"] | value
        fields[name] = value
    if all(fields[name] is None for name in RULES):
        fields |= {name: start[name] for name in RULES}
    try:
        return Policy.model_validate(fields)
    except ValidationError as error:
        raise InvalidPolicy(describe(error.errors())) from None
