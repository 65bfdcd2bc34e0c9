"""An evaluation in words, and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from trustlora.decision.traffic import Kind
from trustlora.evaluation.measures import Estimate, Measures
from trustlora.evaluation.rankings import Rankings
from trustlora.evaluation.results import MetricOptions, Result
from trustlora.evaluation.robustness import Robustness

_WIDEST_FOR_ONE_FIGURE = 0.05
_SCOPES: dict[tuple[Kind, ...], str] = {
    (): "",
    (Kind.CORRUPTED,): ", with no corrupted image tested",
    (Kind.UNKNOWN,): ", with no unknown class tested",
    (Kind.CORRUPTED, Kind.UNKNOWN): ", with no corrupted image or unknown class tested",
}


@dataclass(frozen=True)
class Evaluation:
    """All that one run of `trustlora evaluate` measured."""

    model: str
    digest: str
    labels: Sequence[str]
    method: MetricOptions
    results: Sequence[Result]
    """The policy's own α first."""
    rankings: Rankings | None = None
    robustness: Robustness | None = None
    alarm: str | None = None
    """The stored tenant's, if one is up."""

    @property
    def main(self) -> Result:
        return self.results[0]

    @property
    def by_alpha(self) -> list[Result]:
        return sorted(self.results, key=lambda result: result.alpha)

    @property
    def counts(self) -> dict[str, int]:
        kinds = self.main.answers.trial.kinds
        return {kind.name.lower(): int(np.count_nonzero(kinds == kind)) for kind in Kind}

    @property
    def shares(self) -> dict[str, float]:
        """Each kind's share of the measured traffic, which lacks any kind that had no images."""
        kinds, weights = self.main.answers.trial.kinds, self.main.traffic_weights
        return {kind.name.lower(): round(float(weights @ (kinds == kind)), 6) for kind in Kind}

    @property
    def untested(self) -> tuple[Kind, ...]:
        """The kinds that the policy expects, and that had no images."""
        expected, kinds = self.main.rule.traffic.shares, self.main.answers.trial.kinds
        return tuple(k for k in (Kind.CORRUPTED, Kind.UNKNOWN) if expected[k] and k not in kinds)


def headline(evaluation: Evaluation) -> str:
    """One sentence, which claims no more than these images show."""
    result, images = evaluation.main, evaluation.counts["clean"] + evaluation.counts["unknown"]
    coverage, risk = result.traffic["coverage"], result.traffic["risk"]
    budget = _budget(result.rule.value)
    if result.threshold is None:
        return f"At {budget} errors you can automate nothing."
    if coverage is None or risk is None:
        return f"At {budget} errors none of the {images:,} images is accepted."
    accepted = _at_least(coverage.value)
    budgets: list[tuple[float, str, Estimate | None]] = [(result.rule.value, "", risk)]
    budgets += [(own.max_risk, f" for {name}", own.risk) for name, own in result.by_label.items()]
    if over := [
        (own.low > most, most, of, own) for most, of, own in budgets if own and own.value > most
    ]:
        is_sure, most, of, own = max(over, key=lambda found: found[0])
        opening = f"The {_budget(most)} error budget{of} {'is' if is_sure else 'may be'} broken"
        if of:
            return f"{opening}: {own.value:.1%} of those answers are wrong."
        return f"{opening}: {accepted} is accepted, {own.value:.1%} of it wrong."
    scope = _SCOPES[evaluation.untested]
    for most, of, found in budgets:
        if found is None or found.high > most:
            return (
                f"{images:,} images are too few to confirm the {_budget(most)} error budget{of}: "
                f"{accepted} is accepted, {risk.value:.1%} of it wrong{scope}."
            )
    if coverage.value - coverage.low > _WIDEST_FOR_ONE_FIGURE:
        accepted = f"{_at_least(coverage.low)} to {_at_least(coverage.high)}"
    return f"At {budget} errors you can automate {accepted}{scope}."


def _budget(risk: float) -> str:
    return f"{100 * risk:.4g}%"


def _at_least(share: float) -> str:
    return f"{math.floor(100 * share + 1e-9)}%"


def explanation(evaluation: Evaluation) -> list[str]:
    result, counts, shares = evaluation.main, evaluation.counts, evaluation.shares
    lines = [
        f"Measured on {counts['clean']:,} images, {counts['corrupted']:,} corrupted copies and "
        f"{counts['unknown']:,} of unknown classes, weighted to {shares['clean']:.0%} clean, "
        f"{shares['corrupted']:.0%} corrupted and {shares['unknown']:.0%} unknown."
    ]
    coverage, risk = result.traffic["coverage"], result.traffic["risk"]
    if coverage and risk:
        lines.append(
            f"At α = {result.alpha:g} the policy accepts {_range(coverage)}, and "
            f"{_range(risk)} of those are wrong. The ranges are 95% intervals."
        )
    for name, own in result.by_label.items():
        found = f"{_range(own.risk)} are wrong" if own.risk else "there are none"
        lines.append(
            f"Of the accepted answers that say {name}, {found}. "
            f"Their budget is {_budget(own.max_risk)}."
        )
    if result.threshold is None:
        lines.append("The model's calibration gives no threshold for that risk.")
    elif result.calibration == "certified":
        lines.append("Its threshold is certified, for traffic like the calibration images.")
    else:
        lines.append(
            "Its threshold is not certified: it is an estimate, with no bound on the risk."
        )
    if evaluation.alarm:
        lines.append(
            f"The tenant's `{evaluation.alarm}` alarm is up, so its real traffic may be unlike "
            "these images. The figures leave out what on_drift and on_broken reject."
        )
    if Kind.CORRUPTED in evaluation.untested:
        lines.append(
            f"The policy expects {result.rule.traffic.corrupted:.0%} of corrupted images and none "
            "was tested, so it may accept less and err more. Raise --copies."
        )
    if Kind.UNKNOWN in evaluation.untested:
        lines.append(
            f"The policy expects {result.rule.traffic.unknown:.0%} of unknown classes and none "
            "was tested, so its real risk may be higher. Pass --unknown or --unknown-class."
        )
    return lines


def _range(estimate: Estimate) -> str:
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"


def as_json(evaluation: Evaluation) -> dict[str, Any]:
    def plain(measures: Measures) -> dict[str, Any]:
        return {name: estimate and asdict(estimate) for name, estimate in measures.items()}

    def of(result: Result) -> dict[str, Any]:
        fields: dict[str, Any] = {"alpha": result.alpha, "calibration": result.calibration}
        fields["threshold"] = result.threshold
        fields |= {name: plain(getattr(result, name)) for name in ("traffic", "clean", "overall")}
        for name in ("corruptions", "severities", "classes"):
            fields[name] = {key: plain(value) for key, value in getattr(result, name).items()}
        fields["by_label"] = {name: asdict(own) for name, own in result.by_label.items()}
        return fields

    rule = evaluation.main.rule
    accepted = rule.accept_labels and [evaluation.labels[i] for i in rule.accept_labels]
    return {
        "headline": headline(evaluation),
        "model": evaluation.model,
        "digest": evaluation.digest,
        "max_risk": rule.value,
        "score": rule.score,
        "accept_labels": accepted,
        "label_risks": {evaluation.labels[n]: risk for n, risk in rule.label_risks} or None,
        "alarm": evaluation.alarm,
        "images": evaluation.counts,
        "traffic_measured": evaluation.shares,
        **asdict(evaluation.method),
        "results": [of(result) for result in evaluation.results],
        "rankings": evaluation.rankings and asdict(evaluation.rankings),
        "robustness": evaluation.robustness and asdict(evaluation.robustness),
    }
