import pickle

import numpy as np
import pytest
from scipy.stats import kstest
from sklearn.metrics.pairwise import rbf_kernel

from tests.support.tables import ERROR_RATES, SEPARATION, simulate
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.traffic import Traffic
from trustlora.decision.trust import TRUST, TrustReference, spread_out
from trustlora.monitoring.baseline import Baseline
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.monitoring.mmd import trust_mmd

TRAFFIC = Traffic(0.3, 0.1)


def baseline_for(traffic=TRAFFIC, **more):
    table = simulate(np.random.default_rng(0), known=6000, unknown=2000)
    return Baseline.of(Decider(table, Rule("coverage", 0.8, "fused", traffic, **more)))


def live(traffic, count, seed=1):
    random = np.random.default_rng(seed)
    wrong = random.random(count) < traffic.shares @ ERROR_RATES
    return random.normal(size=count) + SEPARATION * ~wrong, wrong


@pytest.mark.parametrize("more", [{}, {"accept_labels": (1,)}])
def test_percentiles_are_flat_on_the_stated_traffic(more):
    percentiles = baseline_for(**more).percentiles(live(TRAFFIC, 2000)[0])
    assert kstest(percentiles, "uniform").pvalue > 0.01


@pytest.mark.parametrize("stated", [TRAFFIC, Traffic(0, 0)])
@pytest.mark.parametrize("real", [Traffic(0, 0), TRAFFIC, Traffic(0.2, 0.4), Traffic(0, 0.9)])
def test_the_accuracy_estimate_follows_the_real_shares_whatever_was_stated(stated, real):
    monitor, baseline, (scores, wrong) = DriftMonitor(), baseline_for(stated), live(real, 500)
    monitor.observe(baseline, range(500), scores, 0)
    assert monitor.reading(baseline).estimated_accuracy == pytest.approx(1 - wrong.mean(), abs=0.04)


def test_too_few_images_give_no_statistic():
    monitor, baseline = DriftMonitor(), baseline_for()
    monitor.observe(baseline, range(99), live(TRAFFIC, 99)[0], 0)
    reading = monitor.reading(baseline)
    assert (reading.images_needed, reading.distance, reading.estimated_accuracy) == (1, None, None)
    monitor.observe(baseline, [99], np.zeros(1), 0)
    assert monitor.reading(baseline).distance is not None


def test_its_memory_does_not_grow():
    monitor, baseline, sizes = DriftMonitor(), baseline_for(), []
    for start in (0, 5000):
        images, scores = range(start, start + 5000), live(TRAFFIC, 5000)[0]
        monitor.observe(baseline, images, scores, 0)
        monitor.observe_trust(baseline, images, np.cos(scores), None)
        sizes.append(len(pickle.dumps({k: v for k, v in vars(monitor).items() if k != "_lock"})))
    assert sizes[1] - sizes[0] < 10
    assert sizes[1] < 50_000


def test_the_histogram_holds_every_score_even_far_outside():
    monitor, baseline = DriftMonitor(), baseline_for()
    monitor.observe(baseline, [0, 1], np.array([-1e6, 1e6]), 0)
    histogram = monitor.histogram(baseline)
    assert (histogram.recent[0], histogram.recent[-1]) == (0.5, 0.5)
    assert sum(histogram.calibration) == pytest.approx(1)


def test_the_mmd_is_that_of_scikit_learns_kernel_and_grows_with_a_shift():
    random = np.random.default_rng(0)
    reference, same, lower = (1 - np.exp(random.normal(mean, 1, 150)) for mean in (-7, -7, -5))
    x, y = spread_out(lower)[:, None], spread_out(reference)[:, None]
    gamma = 0.5 / np.median(np.abs(y - y.T)[np.triu_indices(150, 1)]) ** 2
    within = sum((rbf_kernel(v, gamma=gamma).sum() - 150) / (150 * 149) for v in (x, y))
    oracle = np.sqrt(within - 2 * rbf_kernel(x, y, gamma=gamma).mean())
    assert trust_mmd(lower, reference, np.ones(150)) == pytest.approx(oracle)
    assert trust_mmd(same, reference, np.ones(150)) < oracle / 4


def test_a_trust_percentile_weights_the_reference_by_the_traffic():
    reference = TrustReference(TRUST, np.array([0.99, 0.9, 0.5]), np.arange(3))
    places = reference.percentiles(np.array([0, 0.6, 0.9, 0.95, 1]), TRAFFIC)
    assert places == pytest.approx([0, 0.1, 0.25, 0.4, 1])
