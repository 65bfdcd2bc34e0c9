"""One policy's results: on its own traffic, and slice by slice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trustlora.datasets.corruptions import CORRUPTIONS, SEVERITIES
from trustlora.decision.arrays import Flags, Floats
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.thresholds import Calibration
from trustlora.decision.traffic import Kind
from trustlora.evaluation.measures import Estimate, Measures, measure, with_exact_bounds
from trustlora.evaluation.protocols import Mixture, mixture_weights
from trustlora.evaluation.trial import Answers


@dataclass(frozen=True)
class MetricOptions:
    """How metrics are computed: the mixture of unknown images, and the bootstrap."""

    mixture: Mixture
    resamples: int
    seed: int


@dataclass(frozen=True)
class LabelResult:
    """The share that is wrong of the accepted answers that name one label, and its budget."""

    max_risk: float
    threshold: float | None
    risk: Estimate | None
    """None where no such answer was accepted."""


@dataclass(frozen=True)
class Result:
    """One policy's answers at one α, and their metrics on its traffic and on each slice."""

    alpha: float
    rule: Rule
    calibration: Calibration
    threshold: float | None
    answers: Answers
    traffic_weights: Floats
    """`(n,)`: the rows' weights under the policy's traffic."""
    traffic: Measures
    clean: Measures
    overall: Measures
    corruptions: dict[str, Measures]
    severities: dict[str, Measures]
    classes: dict[str, Measures]
    by_label: dict[str, LabelResult]
    """On the policy's traffic, for each label with a budget of its own."""


def measure_policy(
    alpha: float,
    calibration: Calibration,
    decider: Decider,
    answers: Answers,
    labels: Sequence[str],
    method: MetricOptions,
) -> Result:
    trial, rule = answers.trial, decider.rule
    clean, corrupted, unknown = (trial.kinds == kind for kind in Kind)

    def mixed(known: Flags) -> Floats:
        return mixture_weights(method.mixture, known, unknown, answers.wrong)

    def measured(weights: Floats) -> Measures:
        return measure(answers, weights, method.resamples, method.seed)

    def slices(weights: dict[str, Floats]) -> dict[str, Measures]:
        return {name: measured(own) for name, own in weights.items() if own[~unknown].any()}

    def bounded(weights: Floats) -> Measures:
        found = measured(weights)
        for name, whole in (("coverage", weights), ("risk", weights * answers.accepted)):
            if share := found[name]:
                found[name] = with_exact_bounds(share, answers, whole)
        return found

    traffic = bounded(weights := rule.traffic.weights(trial.kinds, trial.rows.labels))
    by_label = {}
    for label, budget in rule.label_risks:
        own = weights * (answers.predicted == label)
        risk = bounded(own)["risk"] if own.any() else None
        by_label[labels[label]] = LabelResult(budget, decider.threshold.by_class.get(label), risk)
    overall = mixed(corrupted if corrupted.any() else clean)
    # An unknown image counts against the class that it was taken for.
    owners = np.where(unknown, answers.predicted, trial.rows.labels)
    classes: dict[str, Measures] = {}
    for number in np.unique(trial.rows.labels[clean]):
        classes |= slices({labels[number]: overall * (owners == number)})
    return Result(
        alpha,
        rule,
        calibration,
        decider.threshold.score,
        answers,
        weights,
        traffic,
        measured(mixed(clean)),
        measured(overall),
        slices({n: mixed(corrupted & (trial.corruptions == i)) for i, n in enumerate(CORRUPTIONS)}),
        slices({str(s): mixed(trial.severities == s) for s in SEVERITIES}),
        classes,
        by_label,
    )
