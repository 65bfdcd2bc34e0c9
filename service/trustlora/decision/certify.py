"""Thresholds that keep a rule with 95% confidence.

Risk uses Learn-then-Test (Angelopoulos et al., arXiv 2110.01052) with one fixed sequence:
thresholds are tested from a start towards more lenient ones, each with
p = BinomCDF(errors; accepted, max_risk), until one fails. The thresholds and the start come from
a `guide` sample that shares no image with the `sample` that certifies. Where images are too few to
spare a good guide, `certify_by_rank` needs none.
"""

import math

import numpy as np
import scipy

from trustlora.decision.curve import Sample
from trustlora.decision.scorer import LOWEST_SCORE

FAILURE_CHANCE = 0.05
_SEQUENCE_LENGTH = 400
_START_SHARES = np.array([0.15, 0.4, 0.6, 0.8])
STARTS = len(_START_SHARES)
_RANK_STARTS = {0.3: 0.6, 0.6: 0.4}
"""The share of the answers at which a sequence starts, and its share of the chance."""


def certify_risk(
    guide: Sample, sample: Sample, max_risk: float, chance: float = FAILURE_CHANCE
) -> float | None:
    """The most lenient threshold proved to keep the risk within `max_risk`, if there is one."""
    thresholds = np.append(guide.cuts(_SEQUENCE_LENGTH), LOWEST_SCORE)
    coverage, risk = guide.coverage_and_risk(thresholds)
    # The strictest thresholds accept too few images to pass, so start where the evidence should
    # be strongest, among those that can pass at all.
    evidence = (max_risk - risk) * np.sqrt(coverage)
    can_pass = coverage * len(sample) >= fewest_accepted(max_risk, chance)
    start = int(np.argmax(np.where(can_pass, evidence, -np.inf)))
    accepted, errors = sample.tally(thresholds[start:])
    passed = scipy.stats.binom.cdf(errors, accepted, max_risk) <= chance
    run = int(np.logical_and.accumulate(passed).sum())
    return float(thresholds[start + run - 1]) if run else None


def certify_by_rank(
    sample: Sample, max_risk: float, chance: float = FAILURE_CHANCE
) -> float | None:
    """As `certify_risk`, with sequences that start at fixed ranks among the sample's own scores.

    Given the score just below them, the best k answers are an independent sample of all that lies
    above it, so their errors are still binomial. From there every threshold is tested in turn, and
    a sequence that reaches the next start hands its part of `chance` on.
    """
    order = np.argsort(-sample.scores, kind="stable")[: np.count_nonzero(sample.scores > -np.inf)]
    scores, counts = sample.scores[order], np.arange(1, len(order) + 1)
    p_values = scipy.stats.binom.cdf(np.cumsum(sample.wrong[order]), counts, max_risk)
    stakes, staked = np.zeros(len(order) + 1), 0.0
    for share, part in _RANK_STARTS.items():
        staked += part * chance
        start = _next_step(math.ceil(share * len(order)), max_risk, staked)
        stakes[min(start, len(order)) - 1] += part * chance
    proved, level = None, 0.0
    for place, p_value in enumerate(p_values):
        is_running, level = level > 0, level + stakes[place]
        if not level or p_value > level:
            level = 0.0
        elif place + 1 == len(scores):
            # Going no lower than the evidence does leaves a new class something to fall below.
            proved = float(scores[place]) if is_running else LOWEST_SCORE
        elif scores[place] > scores[place + 1]:  # No threshold can divide equal scores.
            proved = float(np.nextafter(scores[place + 1], np.inf))
    return proved


def _next_step(count: int, max_risk: float, chance: float) -> int:
    """The first count from `count` on that allows one more error than the count before it does.

    A test is far more likely to pass there than just before.
    """
    counts = np.arange(max(count - 1, 0), count + fewest_accepted(max_risk, chance) + 1)
    return int(counts[1 + np.argmax(np.diff(scipy.stats.binom.ppf(chance, counts, max_risk)) > 0)])


def certify_shifted_risk(
    usual: Sample, sample: Sample, max_risk: float, chance: float, *, tight: bool = False
) -> float | None:
    """As `certify_risk`, where `sample` is of other traffic and nothing says where to start.

    Several sequences start at fixed places among the `usual` scores and divide `chance`. One that
    reaches the next start hands its part on (Wiens' fallback procedure). Each threshold that passes
    is proved, so with `tight` it takes the strictest of those that accept the most.
    """
    thresholds = np.append(usual.cuts(_SEQUENCE_LENGTH), LOWEST_SCORE)
    coverage, _ = usual.coverage_and_risk(thresholds)
    starts = np.searchsorted(coverage, _START_SHARES * coverage[-1])
    accepted, errors = sample.tally(thresholds)
    p_values = scipy.stats.binom.cdf(errors, accepted, max_risk)
    stakes = np.bincount(starts, minlength=len(thresholds)) * chance / STARTS
    proved, level, most = None, 0.0, 0
    for threshold, count, p_value, stake in zip(
        thresholds, accepted, p_values, stakes, strict=True
    ):
        level += stake
        if level and p_value <= level:
            if count > most or not tight:
                proved, most = float(threshold), count
        else:
            level = 0.0
    return proved


def certify_coverage(sample: Sample, coverage: float, chance: float = FAILURE_CHANCE) -> float:
    """The strictest threshold proved to accept at least `coverage`: an order statistic."""
    accepted = int(scipy.stats.binom.ppf(1 - chance, len(sample), coverage)) + 1
    if accepted > len(sample):
        return LOWEST_SCORE
    return max(float(np.sort(sample.scores)[-accepted]), LOWEST_SCORE)


def fewest_accepted(max_risk: float, chance: float = FAILURE_CHANCE) -> int:
    """How many accepted images certify `max_risk` when none of them is wrong."""
    return math.ceil(math.log(chance) / math.log1p(-max_risk))


def risk_floor(accepted: int) -> float:
    """The smallest `max_risk` that so many accepted images certify when none of them is wrong."""
    return 1 - FAILURE_CHANCE ** (1 / accepted) if accepted else 1.0


def likely_threshold(evidence: Sample, size: int, max_risk: float) -> float | None:
    """What `size` images would certify, if they were exactly like the evidence."""
    cuts = evidence.cuts()
    coverage, risk = evidence.coverage_and_risk(cuts)
    accepted = np.round(size * coverage)
    passing = cuts[
        scipy.stats.binom.cdf(np.round(accepted * risk), accepted, max_risk) <= FAILURE_CHANCE
    ]
    return float(passing[-1]) if len(passing) else None


def images_to_certify(
    evidence: Sample, max_risk: float, chance: float = FAILURE_CHANCE
) -> int | None:
    """About how large a sample would certify `max_risk`. None if no threshold seems to reach it."""
    coverage, risk = evidence.coverage_and_risk(evidence.cuts(100))
    sizes = np.geomspace(10, 1e9, 200)
    accepted = np.floor(np.outer(sizes, coverage))
    passed = scipy.stats.binom.cdf(np.ceil(accepted * risk), accepted, max_risk) <= chance
    enough = sizes[passed.any(axis=1)]
    return math.ceil(enough[0]) if len(enough) else None
