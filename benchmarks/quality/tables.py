"""The quality benchmark's results, as Markdown tables and a plot."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.markdown import header, row
from benchmarks.quality.runs import MODELS, VARIANTS
from benchmarks.quality.scores import CALIBRATION, Outputs, Score, baselines, msp
from trustlora.datasets.corruptions import SEVERITIES
from trustlora.evaluation.metrics import aurc, auroc
from trustlora.evaluation.protocols import mixture_weights

MIXTURES = ("fixed", "paper")
CELLS = [(mixture, severity) for mixture in MIXTURES for severity in SEVERITIES]

Areas = dict[tuple[str, str], np.ndarray]
"""By model and score: AURC, shaped (seeds, cells)."""


def _area(scores: np.ndarray, logits: np.ndarray, labels: np.ndarray, mixture: str) -> float:
    wrong = logits.argmax(axis=1) != labels
    return aurc(scores, wrong, mixture_weights(mixture, labels >= 0, labels < 0, wrong))


def _cells(outputs: Outputs, score: Score) -> list[float]:
    areas = {}
    for severity in SEVERITIES:
        logits, features, labels = outputs.of(f"severity_{severity}", "near", "far")
        scores = score(logits, features)
        areas |= {(m, severity): _area(scores, logits, labels, m) for m in MIXTURES}
    return [areas[cell] for cell in CELLS]


def _accuracy(outputs: Outputs, name: str) -> float:
    logits, _, labels = outputs.of(name)
    return 100 * np.mean(logits.argmax(axis=1) == labels)


def _separation(outputs: Outputs, known: str, unknown: str) -> float:
    logits, features, labels = outputs.of(known, unknown)
    return 100 * auroc(msp(logits, features), labels >= 0)


def _spread(by_seed: np.ndarray) -> list[str]:
    deviations = by_seed.std(axis=0, ddof=min(len(by_seed) - 1, 1))
    return [f"{m:.1f} ± {d:.1f}" for m, d in zip(by_seed.mean(axis=0), deviations, strict=True)]


def measure_areas(seeds: list[Path]) -> Areas:
    rows: dict[tuple[str, str], list[list[float]]] = {}
    for model in MODELS:
        for outputs in (Outputs(seed / f"{model}.npz") for seed in seeds):
            scores = baselines(outputs) if model == "base" else {"MSP": msp}
            for name, score in (scores | {"fused": outputs.fused()[0]}).items():
                rows.setdefault((model, name), []).append(_cells(outputs, score))
    return {key: np.array(by_seed) for key, by_seed in rows.items()}


def on_test_images(seeds: list[Path], areas: Areas) -> Iterator[str]:
    titles = [f"{mixture.capitalize()}, {severity}" for mixture, severity in CELLS]
    yield header("Model", "Score", *titles)
    for key, by_seed in areas.items():
        yield row(*key, *_spread(by_seed))

    yield header("Merge less joint", *titles)
    for score in ("MSP", "fused"):
        gaps = areas["merge", score] - areas["joint", score]
        wins = [f"{gap.mean():+.1f} ({(gap < 0).sum()} of {len(gap)})" for gap in gaps.T]
        yield row(score, *wins)

    yield header("Model", "Clean", *(f"Severity {s}" for s in SEVERITIES), "Near", "Far")
    for model in MODELS:
        by_seed = [
            [_accuracy(outputs, name) for name in ("clean", *(f"severity_{s}" for s in SEVERITIES))]
            + [_separation(outputs, "clean", unknown) for unknown in ("near", "far")]
            for outputs in (Outputs(seed / f"{model}.npz") for seed in seeds)
        ]
        yield row(model, *_spread(np.array(by_seed)))


def on_calibration_images(seed: Path) -> Iterator[str]:
    yield header("Setting", "Corrupted accuracy", "MSP's AUROC", "AURC, MSP", "AURC, fused")
    for name in ("base", "merge", *VARIANTS):
        outputs = Outputs(seed / f"{name}.npz")
        logits, features, labels = outputs.of(*CALIBRATION[1:])
        scores = msp(logits, features), outputs.fused()[1][-len(labels) :]
        figures = (
            _accuracy(outputs, CALIBRATION[1]),
            _separation(outputs, CALIBRATION[0], CALIBRATION[2]),
            *(_area(score, logits, labels, "fixed") for score in scores),
        )
        yield row(name, *(f"{figure:.1f}" for figure in figures))


def plot(areas: Areas, path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, mixture in zip(figure.subplots(1, 2), MIXTURES, strict=True):
        columns = [CELLS.index((mixture, severity)) for severity in SEVERITIES]
        for number, model in enumerate(MODELS):
            by_seed, colour = areas[model, "fused"][:, columns], f"C{number}"
            axes.plot(SEVERITIES, by_seed.mean(axis=0), "o-", color=colour, label=model)
            axes.fill_between(SEVERITIES, by_seed.min(0), by_seed.max(0), color=colour, alpha=0.15)
        axes.set(title=f"The {mixture} mixture", xlabel="Severity", xticks=SEVERITIES)
        axes.set_ylabel("AURC of the fused score (lower is better)")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)
