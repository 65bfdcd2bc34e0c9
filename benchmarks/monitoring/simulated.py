"""How often the alarms are right, where the truth is known exactly."""

from collections.abc import Iterator

import numpy as np
from scipy.special import logsumexp

from benchmarks import certificates
from benchmarks.markdown import header, row
from trustlora.decision.decider import Decider
from trustlora.decision.table import Table
from trustlora.feedback import betting
from trustlora.monitoring.baseline import Baseline
from trustlora.monitoring.drift import FEWEST_SCORES, LOW_SHARE, WINDOW, alarm_limit

RUN_LENGTH = 100_000


def false_drift_alarms(population: Table, images: int, runs: int) -> float:
    """Each run calibrates on new images, and then meets only traffic like them."""
    random, rule = np.random.default_rng(0), certificates.RULE
    everything, sizes = population.everything(rule), np.bincount(population.kinds)
    traffic = random.choice(everything.scores, 40 * RUN_LENGTH, p=everything.weights)
    alarms = 0
    for _ in range(runs):
        known = random.integers(sizes[0], size=round(0.84 * images))
        table = certificates.subset(
            population, known, random.integers(sizes[2], size=images - len(known))
        )
        baseline = Baseline.of(Decider(table, rule, rejects_all=True))
        scores = traffic[random.integers(len(traffic), size=RUN_LENGTH)]
        lows = np.cumsum(np.pad(baseline.percentiles(scores) < LOW_SHARE, (WINDOW, 0)))
        counts, filled = lows[WINDOW:] - lows[:-WINDOW], np.arange(1, RUN_LENGTH + 1)
        empty = np.maximum(WINDOW - filled, 0) * (filled >= FEWEST_SCORES)
        alarms += (counts + LOW_SHARE * empty).max() >= alarm_limit(baseline.size)
    return alarms / runs


def labels_to_alarm(rate: float, healthy: int, most: int, runs: int) -> np.ndarray:
    """Against a max_risk of 5%, after `healthy` labels at 4%. Infinite where there was none."""
    random, delays = np.random.default_rng(0), np.full(runs, np.inf)
    for run in range(runs):
        wrong = random.random(healthy + most) < np.repeat([0.04, rate], [healthy, most])
        evidence = logsumexp(betting.log_wealth(wrong, 0.05), axis=0)[healthy:]
        if (evidence >= betting.ALARM_LEVEL).any():
            delays[run] = np.argmax(evidence >= betting.ALARM_LEVEL) + 1
    return delays


def report() -> Iterator[str]:
    yield header("Scores", "Calibration images", "Runs", "Runs with a false alarm")
    for name, population in (
        ("Simulated", certificates.simulated()),
        ("Starter", certificates.starter()),
    ):
        for images in (300, 2000):
            share = false_drift_alarms(population[0.5], images, 2000)
            yield row(name, f"{images:,}", "2,000", f"{share:.2%}")
    yield header(
        "True error", "Healthy labels before", "Alarm within 100", "Within 5,000", "Median"
    )
    for rate, healthy in ((0.2, 0), (0.2, 5000), (0.1, 0), (0.05, 0)):
        delays = labels_to_alarm(rate, healthy, 5000, 2000)
        shares = (f"{np.mean(delays <= limit):.1%}" for limit in (100, 5000))
        yield row(f"{rate:.0%}", f"{healthy:,}", *shares, f"{np.median(delays):.0f}")
