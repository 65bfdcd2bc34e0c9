"""Monitoring on the starter's answers to test images, drawn into many streams."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from benchmarks.markdown import header, row
from benchmarks.monitoring.damage import UNSEEN
from benchmarks.monitoring.pools import DEFAULT, SIZES, Pools
from trustlora.decision.audited import AuditedLabels, failure_chance
from trustlora.decision.decider import Decider
from trustlora.monitoring.baseline import Baseline
from trustlora.monitoring.drift import WINDOW
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.tenants.plan import Planner

RUNS = 200
MORE_UNKNOWN = {"clean": 0.4, "corrupted": 0.2, "unknown": 0.4}
SEVERE = {"severity 5": 0.9, "unknown": 0.1}
SHIFTS = {
    "Unknowns rise to 40%": MORE_UNKNOWN,
    "Every known image at severity 5": SEVERE,
    "Only the corrupted 30% at severity 5": {"clean": 0.6, "severity 5": 0.3, "unknown": 0.1},
    "No shift": DEFAULT,
    "All clean": {"clean": 1.0},
}
_FIELDS = ("image", "score", "confidence", "softmax", "predicted", "wrong", "accepted")

Shares = Mapping[str, float]


class Starter:
    """Its default policy at one α."""

    def __init__(self, pools: Pools, alpha: float = 0.5) -> None:
        planner = Planner(pools.model)
        policy = planner.defaults.model_copy(update={"alpha": alpha})
        self.decider = planner.plan(policy, pools.model.adapters).decider
        self.baseline = Baseline.of(self.decider)
        self.answers = {}
        for number, name in enumerate(SIZES if alpha == 0.5 else DEFAULT):
            pool = pools.of(name, alpha)
            decided = self.decider.decide(pool.logits, pool.features)
            columns = [
                100_000 * number + np.arange(len(pool.labels)),
                *(decided.scores, decided.confidences, softmax(pool.logits, 1).max(axis=1)),
                *(decided.labels, decided.labels != pool.labels, decided.accepted),
            ]
            self.answers[name] = np.rec.fromarrays(columns, names=_FIELDS)

    def stream(
        self, shares: Shares, size: int, random: Generator, *, replace: bool = False
    ) -> np.recarray:
        parts = []
        for name, count in zip(
            shares, random.multinomial(size, list(shares.values())), strict=True
        ):
            pool = self.answers[name]
            parts.append(random.choice(pool, count if replace else min(count, len(pool)), replace))
        return random.permutation(np.concatenate(parts)).view(np.recarray)


def until(monitor: DriftMonitor, baseline: Baseline, answers: np.recarray, alarm: bool) -> float:
    """The number of predictions after which the alarm was in that state."""
    for count, (image, score) in enumerate(zip(answers.image, answers.score, strict=True), 1):
        monitor.observe(baseline, [image], np.array([score]), 0)
        if monitor.alarm == alarm:
            return count
    return np.inf


def drift(pools: Pools, starter: Starter) -> Iterator[str]:
    def spread(counts: list[float]) -> str:
        return f"{np.median(counts):.0f}, {max(counts):.0f}" if counts else ""

    random = np.random.default_rng(0)
    yield header("After default traffic", "Runs that alarm", "After: median, most", "Clears after")
    for name, shares in SHIFTS.items():
        raised, cleared = [], []
        for _ in range(RUNS):
            monitor, shifted = DriftMonitor(), starter.stream(shares, 1200, random)
            usual = starter.stream(DEFAULT, WINDOW, random)
            monitor.observe(starter.baseline, usual.image, usual.score, 0)
            if (delay := until(monitor, starter.baseline, shifted, True)) < np.inf:
                raised.append(delay)
                monitor.observe(starter.baseline, shifted.image[delay:], shifted.score[delay:], 0)
                cleared.append(
                    until(monitor, starter.baseline, starter.stream(DEFAULT, 2000, random), False)
                )
        yield row(name, f"{len(raised)} of {RUNS}", spread(raised), spread(cleared))
    for alpha in (0, 0.62, 0.88):
        other = Starter(pools, alpha)
        delays = [
            until(DriftMonitor(), other.baseline, other.stream(DEFAULT, 900, random), True)
            for _ in range(RUNS)
        ]
        yield row(f"α changes to {alpha}", f"{np.isfinite(delays).sum()} of {RUNS}", "", "")


def accuracy(starter: Starter) -> Iterator[str]:
    random = np.random.default_rng(0)
    cases = {"Clean": {"clean": 1.0}, "Corrupted": {"corrupted": 1.0}, "Default": DEFAULT}
    cases |= {"40% unknown": MORE_UNKNOWN} | {name: {name: 1.0} for name in ("severity 5", *UNSEEN)}
    yield header("Traffic", "Accuracy", "Estimate", "Its 95th percentile", "Confidence", "Softmax")
    for name, shares in cases.items():
        truths, errors = [], []
        for _ in range(RUNS):
            answers, monitor = starter.stream(shares, WINDOW, random), DriftMonitor()
            monitor.observe(starter.baseline, answers.image, answers.score, 0)
            truths.append(1 - answers.wrong.mean())
            guesses = (
                monitor.reading(starter.baseline).estimated_accuracy,
                answers.confidence.mean(),
                answers.softmax.mean(),
            )
            errors.append(100 * (np.array(guesses) - truths[-1]))
        estimate, confidence, plain = (f"{error:+.1f}" for error in np.mean(errors, axis=0))
        worst = np.quantile(np.abs(errors)[:, 0], 0.95)
        title = name.replace("_", " ").capitalize()
        yield row(title, f"{np.mean(truths):.1%}", estimate, f"{worst:.1f}", confidence, plain)


def recalibration(starter: Starter) -> Iterator[str]:
    """Labels are drawn with replacement, so the pools are the population and its risk is exact."""
    random, trials = np.random.default_rng(0), 500
    table, rule = starter.decider.table, starter.decider.rule

    def truth(shares: Shares, threshold: float) -> tuple[float, float]:
        pools = [(share, starter.answers[name]) for name, share in shares.items()]
        accepted = sum(share * np.mean(pool.score >= threshold) for share, pool in pools)
        errors = sum(
            share * np.mean((pool.score >= threshold) & pool.wrong) for share, pool in pools
        )
        return accepted, errors / accepted

    yield header("Traffic", "Wrong before", "Labels", "Certified", "Exceeded", "Accepted", "Wrong")
    for name, shares in list(SHIFTS.items())[:2]:
        _, before = truth(shares, starter.decider.threshold.score)
        for size in (300, 1000, 3000):
            outcomes = []
            for _ in range(trials):
                labels = starter.stream(shares, size, random, replace=True)
                audited = AuditedLabels(
                    "", labels.score, labels.predicted, labels.wrong, failure_chance(0)
                )
                if (threshold := Decider(table, rule, audited).threshold.score) is not None:
                    outcomes.append(truth(shares, threshold))
            accepted, risks = np.array(outcomes).T
            figures = len(outcomes) / trials, np.sum(risks > rule.value) / trials
            figures += accepted.mean(), risks.mean()
            yield row(name, f"{before:.1%}", f"{size:,}", *(f"{figure:.1%}" for figure in figures))
