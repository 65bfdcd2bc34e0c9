"""TRUST with the service's settings on test images: alone, and as an input to the fused score."""

import time

import numpy as np

from benchmarks.markdown import header, row
from benchmarks.quality.trust.search import BATCH, stopped_early, trajectories
from benchmarks.quality.trust.subjects import Sample, Subject
from benchmarks.saved import saved
from trustlora.decision.logistic import fit_logistic, log_odds
from trustlora.decision.trust import TRUST, spread_out
from trustlora.evaluation.metrics import aurc
from trustlora.trust.executor import run_trust

HEADER = header(
    *("Model", "MSP", "TRUST", "Fused", "Fused with TRUST"),
    *("TRUST less MSP", "Gain from adding it", "Mean steps", "Cost, in forward passes"),
)
RESAMPLES = 1000


def _measure(subject: Subject, sample: Sample) -> list[np.ndarray]:
    """Scores, steps, and the processor time of TRUST and of a plain pass."""
    parts, seconds = [], np.zeros(2)
    order = np.random.default_rng(0).permutation(len(sample.pixels))
    for rows in np.array_split(order, len(order) // BATCH):
        begun = time.process_time()
        parts.append(run_trust(subject.backend, subject.mix, sample.pixels[rows]))
        between = time.process_time()
        subject.backend.run(subject.mix, sample.pixels[rows])
        seconds += between - begun, time.process_time() - between
    scores, steps = (np.concatenate(column)[order.argsort()] for column in zip(*parts, strict=True))
    return [scores, steps, seconds]


def compare(subject: Subject, calibration: Sample, test: Sample) -> str:
    path = subject.work / f"test-{len(test.pixels)}.npz"
    trust, steps, seconds = saved(path, _measure, subject, test)
    seen, _ = stopped_early(*trajectories(subject, calibration, TRUST), TRUST)
    inputs = np.column_stack([calibration.fused, spread_out(seen)])
    fitted = fit_logistic(inputs, ~calibration.wrong, calibration.weights)
    both = log_odds(np.column_stack([test.fused, spread_out(trust)]), fitted)

    random, times = np.random.default_rng(0), np.zeros((RESAMPLES, len(trust)))
    for stratum in np.unique(test.strata):
        size = np.count_nonzero(own := test.strata == stratum)
        times[:, own] = random.multinomial(size, np.full(size, 1 / size), RESAMPLES)

    def gap(first: np.ndarray, second: np.ndarray) -> str:
        def under(weights: np.ndarray) -> np.ndarray:
            return aurc(first, test.wrong, weights) - aurc(second, test.wrong, weights)

        low, high = np.quantile(under(test.weights * times), [0.025, 0.975])
        return f"{under(test.weights):+.1f} ({low:+.1f} to {high:+.1f})"

    areas = (aurc(s, test.wrong, test.weights) for s in (test.msp, trust, test.fused, both))
    return row(
        *(subject.name, *(f"{area:.1f}" for area in areas)),
        *(gap(trust, test.msp), gap(test.fused, both)),
        *(f"{np.average(steps, weights=test.weights):.1f}", f"{seconds[0] / seconds[1]:.0f}"),
    )
