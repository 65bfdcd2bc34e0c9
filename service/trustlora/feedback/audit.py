"""The audit: what the labels of randomly chosen answers say about a promise."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy.stats import beta

from trustlora.decision.arrays import Flags, Floats
from trustlora.decision.reliability import ece
from trustlora.feedback import betting

MOST_LABELS = 5000
FEWEST_FOR_ERROR = 20
_FEWEST_FOR_CALIBRATION = 100


@dataclass(frozen=True)
class LabelAudit:
    """As `Audit`, for the accepted answers that name one label, against that label's budget."""

    max_risk: float
    accepted_labels: int
    accepted_errors: int
    accepted_error: float | None
    accepted_error_low: float | None
    accepted_error_high: float | None
    verdict: Literal["holds", "broken", "undecided"]
    labels_needed: int | None


@dataclass(frozen=True)
class Audit:
    """Error rates from audited labels, and a verdict on `max_risk`.

    A statistic is None while it has too few labels.
    """

    labels: int
    """Of audited answers, accepted or not."""
    accepted_labels: int
    accepted_errors: int
    accepted_error: float | None
    accepted_error_low: float | None
    accepted_error_high: float | None
    calibration_error: float | None
    verdict: Literal["holds", "broken", "undecided"] | None
    """None where the rule is not `max_risk`, unless an earlier one was broken."""
    labels_needed: int | None
    """More audited, accepted labels for a verdict, if errors go on at this rate. None where there
    is a verdict, or where the rate is too near `max_risk` to ever give one."""
    by_label: dict[str, LabelAudit] = field(default_factory=dict)
    """For each label in `label_risks`."""


def summarise(
    wrong: Flags, confidence: Floats, all_wrong: Flags, max_risk: float | None, *, is_broken: bool
) -> Audit:
    """The audit of some labels.

    `wrong` (n,) is for the latest accepted answers in order.
    `confidence` (m,) and `all_wrong` (m,) are for the latest answers, rejected ones too.
    """
    count, errors = len(wrong), int(wrong.sum())
    low = float(beta.ppf(0.025, errors, count - errors + 1)) if errors else 0.0
    high = float(beta.ppf(0.975, errors + 1, count - errors)) if errors < count else 1.0
    verdict: Literal["holds", "broken", "undecided"] | None = None
    needed = None
    if is_broken:
        verdict = "broken"
    elif max_risk is not None:
        if high <= max_risk:
            verdict = "holds"
        elif errors > max_risk * count:
            wealth = betting.log_wealth(wrong, max_risk)
            verdict, needed = "undecided", betting.labels_to_break(wealth, max_risk, errors / count)
        else:
            verdict, needed = "undecided", _labels_to_hold(count, errors, max_risk)
    enough = count >= FEWEST_FOR_ERROR
    is_calibrated = len(confidence) >= _FEWEST_FOR_CALIBRATION
    return Audit(
        labels=len(confidence),
        accepted_labels=count,
        accepted_errors=errors,
        accepted_error=errors / count if enough else None,
        accepted_error_low=low if enough else None,
        accepted_error_high=high if enough else None,
        calibration_error=float(ece(confidence, all_wrong)) if is_calibrated else None,
        verdict=verdict,
        labels_needed=needed,
    )


def summarise_label(wrong: Flags, max_risk: float, *, is_broken: bool) -> LabelAudit:
    """The audit of one label's budget. `wrong` (n,) is for its accepted answers in order."""
    own = summarise(wrong, np.zeros(0), np.zeros(0, bool), max_risk, is_broken=is_broken)
    return LabelAudit(
        max_risk=max_risk,
        accepted_labels=own.accepted_labels,
        accepted_errors=own.accepted_errors,
        accepted_error=own.accepted_error,
        accepted_error_low=own.accepted_error_low,
        accepted_error_high=own.accepted_error_high,
        verdict=own.verdict or "undecided",
        labels_needed=own.labels_needed,
    )


def with_labels(whole: Audit, by_label: dict[str, LabelAudit]) -> Audit:
    """The audit with its labels' own. The promise holds only when every budget in it does."""
    unsettled = [own for own in by_label.values() if own.verdict != "holds"]
    if whole.verdict != "holds" or not unsettled:
        return replace(whole, by_label=by_label)
    # Only a share of the answers to come will name each label.
    waits = [
        (own.labels_needed or math.inf) * whole.accepted_labels / max(own.accepted_labels, 1)
        for own in unsettled
    ]
    needed = math.ceil(max(waits)) if max(waits) <= MOST_LABELS else None
    return replace(whole, verdict="undecided", labels_needed=needed, by_label=by_label)


def _labels_to_hold(count: int, errors: int, max_risk: float) -> int | None:
    sizes = np.arange(count + 1, MOST_LABELS + 1)
    expected = sizes * errors / max(count, 1)
    # The upper end of the interval is within max_risk exactly where this is.
    enough = sizes[beta.cdf(max_risk, expected + 1, sizes - expected) >= 0.975]
    return int(enough[0]) - count if len(enough) else None
