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


def headline(result: Result) -> str:
    coverage, risk = result.traffic["coverage"], result.traffic["risk"]
    budget = f"{100 * result.rule.value:.4g}%"
    if coverage is None or risk is None:
        return f"At {budget} errors you can automate nothing."
    automated = f"{math.floor(100 * coverage.value + 1e-9)}%"
    if risk.value <= result.rule.value:
        return f"At {budget} errors you can automate {automated}."
    verb = "is broken" if risk.low > result.rule.value else "may be broken"
    return (
        f"The {budget} error budget {verb}: {automated} is accepted, {risk.value:.1%} of it wrong."
    )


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
    if result.threshold is None:
        lines.append("The model's calibration gives no threshold for that risk.")
    elif result.calibration == "certified":
        lines.append("Its threshold is certified, for traffic like the calibration images.")
    else:
        lines.append(
            "Its threshold is not certified: it is an estimate, with no bound on the risk."
        )
    if result.rule.traffic.unknown and not counts["unknown"]:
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
        return fields

    rule = evaluation.main.rule
    accepted = rule.accept_labels and [evaluation.labels[i] for i in rule.accept_labels]
    return {
        "headline": headline(evaluation.main),
        "model": evaluation.model,
        "digest": evaluation.digest,
        "max_risk": rule.value,
        "score": rule.score,
        "accept_labels": accepted,
        "label_risks": {evaluation.labels[n]: risk for n, risk in rule.label_risks} or None,
        "images": evaluation.counts,
        "traffic_measured": evaluation.shares,
        **asdict(evaluation.method),
        "results": [of(result) for result in evaluation.results],
        "rankings": evaluation.rankings and asdict(evaluation.rankings),
        "robustness": evaluation.robustness and asdict(evaluation.robustness),
    }
