"""int8 against float32 on the starter's test images, each with the thresholds of its own table.

    python -m benchmarks.int8 DATA WORK

DATA and WORK are as for `benchmarks.monitoring`.
"""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from benchmarks.agreement import traffic
from benchmarks.markdown import header, row
from benchmarks.monitoring.pools import DEFAULT, Pools
from benchmarks.saved import saved
from trustlora.app import build_service
from trustlora.decision.certify import certify_risk
from trustlora.decision.curve import Sample
from trustlora.engine.serving_paths import ServingPaths
from trustlora.registry.startup import StandIn
from trustlora.settings import DEFAULT_TENANT, Settings
from trustlora.store.copies import scratch_copy
from trustlora.tenants.answer_paths import MOST_COVERAGE_LOST
from trustlora.tenants.plan import Plan, Planner

PATHS = {"float32": "never", "int8": "always"}
BUDGETS = (0.02, 0.05, 0.1)
SIZES, DRAWS = (300, 1000, 4000), 4000


def answers(precision: str, files: list[bytes], at_once: int) -> list[np.ndarray]:
    """Labels and scores, by the path that requests take."""
    settings = Settings(precision=precision, device="cpu")
    with scratch_copy(None) as database, build_service(settings, database, StandIn()) as service:
        plan, found = service.tenants.get(DEFAULT_TENANT).plan, []
        for start in range(0, len(files), at_once):
            work = service.pipeline.classify(service.runtime, "t", plan, files[start:][:at_once])
            found.append(asyncio.run(work).decisions)
    return [np.concatenate([getattr(own, name) for own in found]) for name in ("labels", "scores")]


def plan_for(pools: Pools, precision: str, max_risk: float) -> Plan:
    planner = Planner(pools.model, ServingPaths(PATHS[precision]))
    policy = planner.defaults.model_copy(update={"max_risk": max_risk})
    return planner.plan(policy, pools.model.adapters)


def false_certificates(plans: list[Plan], size: int) -> list[float]:
    """How often float32's certificate, int8's, and the one that `auto` takes, exceed the budget.

    The table's images are the population, and each calibration set is drawn from them. `auto` looks
    at both outcomes, which could favour the luckier one.
    """
    rule, random = plans[0].decider.rule, np.random.default_rng(0)
    tables = [plan.decider.table for plan in plans]
    wholes, guides = [t.everything(rule) for t in tables], [t.guide(rule) for t in tables]
    shares, exceeded = wholes[0].weights / wholes[0].weights.sum(), []
    for _ in range(DRAWS):
        rows, outcomes = random.choice(len(shares), size, p=shares), []
        for whole, guide in zip(wholes, guides, strict=True):
            drawn = Sample.unweighted(whole.scores[rows], whole.wrong[rows])
            if (cut := certify_risk(guide, drawn, rule.value)) is None:
                outcomes.append((0.0, False))
                continue
            passes = whole.scores >= cut
            risk = np.average(whole.wrong[passes], weights=shares[passes])
            outcomes.append((passes[rows].mean(), risk > rule.value))
        (usual, its), (quick, own) = outcomes
        takes_int8 = (quick > 0) == (usual > 0) and quick >= usual - MOST_COVERAGE_LOST
        exceeded.append((its, own, own if takes_int8 else its))
    return np.mean(exceeded, axis=0).tolist()


def report(pools: Pools, work: Path, count: int) -> Iterator[str]:
    files, truth = traffic(pools, count, as_jpeg=False)
    found = {name: saved(work / f"{name}.npz", answers, name, files, 64) for name in PATHS}
    ends = np.cumsum([round(share * count) for share in DEFAULT.values()])
    kinds = {"clean": slice(ends[0]), "corrupted": slice(ends[0], ends[1])}

    yield header("Figure", *PATHS)
    for kind, rows in kinds.items():
        shares = (np.mean(labels[rows] == truth[rows]) for labels, _ in found.values())
        yield row(f"Accuracy on {len(truth[rows]):,} {kind} images", *(f"{s:.2%}" for s in shares))
    for budget in BUDGETS:
        cells = []
        for name, (labels, scores) in found.items():
            plan = plan_for(pools, name, budget)
            accepted = scores >= plan.threshold
            wrong = binomtest(int((labels != truth)[accepted].sum()), int(accepted.sum()))
            low, high = wrong.proportion_ci()
            cells.append(
                f"{plan.calibration}: {accepted.mean():.1%} accepted, {wrong.statistic:.2%} wrong "
                f"({low:.1%} to {high:.1%})"
            )
        yield row(f"`max_risk` {budget:g}", *cells)

    (labels, scores), (own_labels, own_scores) = found.values()
    yield (
        f"\nThe same label: {np.mean(labels == own_labels):.2%}. "
        f"Mean score gap: {np.abs(scores - own_scores).mean():.3f}."
    )
    some = np.random.default_rng(0).permutation(len(files))[:300]
    _, alone = saved(work / "alone.npz", answers, "int8", [files[place] for place in some], 1)
    yield f"Alone or in a batch, the largest gap: {np.abs(alone - own_scores[some]).max():.1e}."

    yield header("Certificates over their budget", "float32", "int8", "`auto`")
    plans = [plan_for(pools, name, 0.05) for name in PATHS]
    for size in SIZES:
        yield row(f"{size:,} images", *(f"{s:.1%}" for s in false_certificates(plans, size)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, default=5000, help="At most 5,000.")
    options = parser.parse_args()
    pools, work = Pools(options.data, options.work), options.work / f"int8-{options.images}"
    for line in report(pools, work, options.images):
        print(line, flush=True)


if __name__ == "__main__":
    main()
