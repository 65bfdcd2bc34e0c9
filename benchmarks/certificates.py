"""How often a certified `max_risk` is exceeded, and how much coverage the certificate costs.

    python -m benchmarks.certificates

Each trial draws a calibration set from a population, and judges its threshold on that whole
population, so the true risk is known exactly. The real scores are the starter's tables.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from trustlora.calibration.tables import dial_mixes
from trustlora.decision.rule import Rule
from trustlora.decision.scorer import Scorer
from trustlora.decision.table import Table
from trustlora.decision.thresholds import (
    Threshold,
    estimate_coverage,
    estimate_risk,
    find_threshold,
)
from trustlora.decision.traffic import Kind, Traffic
from trustlora.decision.tune import best_point, tuning_curve
from trustlora.model.table_file import parse_table
from trustlora.settings import starter_folder

RULE = Rule("max_risk", 0.05, "fused", Traffic(0.3, 0.1))
SEPARATION = 2.33
"""Right answers score this many deviations above wrong ones, for an AUROC of 0.95."""

Population = Mapping[float, Table]
"""By α. All have the same images."""


@dataclass(frozen=True)
class Outcome:
    trials: int
    certified: int
    exceeded: int
    coverage: float
    """The mean, with 0 for a trial that certified nothing."""
    best_coverage: float


def simulated(alphas: int = 1, known: int = 100_000) -> Population:
    """15% of the default traffic fails. Every α is equally good, so tuning picks only luck."""
    random = np.random.default_rng(0)
    kinds = np.repeat(list(Kind), known)
    classes = random.integers(0, 3, known)
    labels = np.concatenate([classes, classes, np.full(known, -1)])
    population = {}
    for alpha in np.linspace(0.5, 1, alphas):
        # A picture and its corrupted copy share their luck, as real ones do.
        difficulty, luck = (
            np.concatenate([draw[:known], draw])
            for draw in (random.random(2 * known), random.normal(size=2 * known))
        )
        wrong = difficulty < np.array([0.03, 0.1, 1])[kinds] * np.array([0.5, 1, 1.5, 1])[labels]
        # Mistakes favour class 0, so a threshold for all labels would not do for that one.
        predicted = np.where(wrong, np.where(labels == 0, 1, 0), labels)
        predicted[kinds == Kind.UNKNOWN] = random.choice(3, known, p=[0.5, 0.3, 0.2])
        scores, none = luck + SEPARATION * ~wrong, np.zeros(len(kinds), bool)
        columns = kinds, none, labels, predicted, {"fused": scores}, none
        population[float(alpha)] = Table("", {}, True, 0, Scorer.unfitted(3, 1, ()), *columns)
    return population


def starter(alpha_step: float | None = None) -> Population:
    """With a step, each α's table cut to the images that all of them have."""
    mixes = dial_mixes(alpha_step or 1)
    tables = {
        chosen["semantic"]: parse_table(
            (starter_folder() / f"tables/{name}.safetensors").read_bytes()
        )
        for name, chosen in list(mixes.items())[: None if alpha_step else 1]
    }
    known, _, unknown = np.min([np.bincount(table.kinds) for table in tables.values()], axis=0)
    return {a: subset(t, np.arange(known), np.arange(unknown)) for a, t in tables.items()}


def subset(table: Table, known: np.ndarray, unknown: np.ndarray, seed: int = 0) -> Table:
    """The roles are dealt as calibration deals them."""
    total = np.count_nonzero(table.kinds == Kind.CLEAN)
    rows = np.concatenate([known, total + known, 2 * total + unknown])
    is_small = len(known) < 600
    turns = np.arange(len(known)) % (6 if is_small else 3)
    fits = np.concatenate([turns, turns, np.arange(len(unknown)) % (4 if is_small else 2)]) == 0
    columns = {name: getattr(table, name)[rows] for name in ("kinds", "labels", "predicted")}
    scores = {name: column[rows] for name, column in table.scores.items()}
    roles = {"fits": fits, "certifies": ~fits, "is_small": is_small}
    return replace(table, **columns, **roles, scores=scores, draw_seed=seed)


def run_trials(
    population: Population, rule: Rule, trials: int, known: int = 1680, unknown: int = 320
) -> Outcome:
    random = np.random.default_rng(1)
    sizes = np.bincount(next(iter(population.values())).kinds)
    thresholds: dict[float, list[Threshold]] = {alpha: [] for alpha in population}
    for _ in range(trials):
        rows = random.integers(sizes[0], size=known), random.integers(sizes[2], size=unknown)
        seed = int(random.integers(2**32))
        tables = {alpha: subset(table, *rows, seed) for alpha, table in population.items()}
        alpha = best_point(tuning_curve(tables, rule), rule, 0.5).alpha if len(tables) > 1 else 0.5
        found = find_threshold(tables[alpha], rule, None, None)
        thresholds[alpha] += [found] * (found.standing == "certified")

    exceeded, coverage, best = 0, 0.0, 0.0
    for alpha, table in population.items():
        truth = table.everything(rule)
        estimate = estimate_coverage if rule.name == "coverage" else estimate_risk
        best = max(best, truth.coverage_and_risk(np.array([estimate(truth, rule.value)]))[0][0])
        # By trial and predicted class: the accepted share of all answers, and its wrong part.
        classes = np.arange(table.classes)
        cuts = np.array([own.for_classes(classes) for own in thresholds[alpha]]).reshape(
            -1, len(classes)
        )
        parts = (replace(truth, weights=truth.weights * (table.predicted == n)) for n in classes)
        accepted, errors = np.stack([part.tally(cuts[:, n]) for n, part in enumerate(parts)], 2)
        if rule.name == "coverage":
            is_broken = accepted.sum(axis=1) < rule.value
        else:
            is_broken = errors.sum(axis=1) > rule.value * accepted.sum(axis=1)
        for label, risk in rule.label_risks:
            is_broken |= errors[:, label] > risk * accepted[:, label]
        exceeded, coverage = exceeded + int(is_broken.sum()), coverage + accepted.sum()
    return Outcome(trials, sum(map(len, thresholds.values())), exceeded, coverage / trials, best)


def main() -> None:
    one, real = simulated(), starter()
    skewed = replace(RULE, traffic=Traffic(0.3, 0.1, ((2, 0.5),)))
    few, loose = (1000, 250, 60), replace(RULE, value=0.1)
    cases = {
        "Simulated": (one, RULE, 1000),
        "Simulated, `accept_labels` (1 of 3)": (one, replace(RULE, accept_labels=(0,)), 1000),
        "Simulated, `traffic.classes`": (one, skewed, 1000),
        "Simulated, `label_risks` (3% for one)": (
            one,
            replace(RULE, label_risks=((2, 0.03),)),
            1000,
        ),
        "Simulated, `coverage` 0.8": (one, replace(RULE, name="coverage", value=0.8), 1000),
        "310 simulated, 10%": (one, loose, *few),
        "310 simulated, 10%, `accept_labels` (2 of 3)": (
            one,
            replace(loose, accept_labels=(0, 1)),
            *few,
        ),
        "310 simulated, 10%, `traffic.classes`": (one, replace(skewed, value=0.1), *few),
        "310 simulated, 10%, `label_risks` (8% for one)": (
            one,
            replace(loose, label_risks=((2, 0.08),)),
            *few,
        ),
        "310 simulated, `coverage` 0.8": (one, replace(RULE, name="coverage", value=0.8), *few),
        "310 of the starter's, 10%": (real, loose, *few),
        "Simulated, after `tune` (5 values of α)": (simulated(alphas=5), RULE, 1000),
        "Starter": (real, RULE, 200),
        "Starter, `accept_labels` (3 of 10)": (real, replace(RULE, accept_labels=(3, 4, 5)), 200),
        "Starter, after `tune` (5 values of α)": (starter(0.25), RULE, 200),
    }
    print("| Scores | Trials | Certified | Exceeded | Accepted | Best in hindsight |")
    print("|---|---|---|---|---|---|")
    for name, case in cases.items():
        o = run_trials(*case)
        print(
            f"| {name} | {o.trials:,} | {o.certified / o.trials:.1%} | {o.exceeded / o.trials:.1%} "
            f"| {o.coverage:.1%} | {o.best_coverage:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
