"""TRUST's settings, compared on calibration images."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from benchmarks.markdown import header, row
from benchmarks.quality.trust.subjects import Sample, Subject
from benchmarks.saved import saved
from trustlora.decision.trust import Stopping, TrustSettings
from trustlora.evaluation.metrics import aurc
from trustlora.trust.algorithm import descend

BATCH = 16


def trajectories(subject: Subject, sample: Sample, settings: TrustSettings) -> list[np.ndarray]:
    """Cosines and objectives, shaped (steps + 1, images), with no early stop."""

    def compute() -> Iterator[np.ndarray]:
        batches = []
        with subject.backend.under(subject.mix) as network:
            for start in range(0, len(sample.pixels), BATCH):
                pixels = sample.pixels[start : start + BATCH]
                steps = descend(
                    network, pixels, replace(settings, patience=settings.most_steps + 1)
                )
                batches.append([(step.cosines, step.objectives) for step in steps])
        yield from np.concatenate(batches, axis=2).swapaxes(0, 1)

    s = settings
    name = f"T{s.temperature:g}-r{s.learning_rate:g}-l{s.penalty:g}-{s.most_steps}"
    return saved(subject.work / f"search-{len(sample.pixels)}-{name}.npz", compute)


def stopped_early(
    cosines: np.ndarray, objectives: np.ndarray, settings: TrustSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and steps that the service would have given."""
    everyone = rows = np.arange(cosines.shape[1])
    stopping, steps = Stopping(len(rows), settings), np.zeros(len(rows), int)
    for number, step in enumerate(objectives):
        steps[rows] = number
        rows = stopping.still_moving(rows, step[rows])
    return cosines[steps, everyone], steps


def search(subject: Subject, sample: Sample, candidates: Iterable[TrustSettings]) -> Iterator[str]:
    def area(scores: np.ndarray) -> str:
        return f"{aurc(scores, sample.wrong, sample.weights):.1f}"

    yield f"\n{subject.name}: MSP {area(sample.msp)}, fused {area(sample.fused)}"
    yield header("T", "Rate", "λ", "Most steps", "All steps", "Stopping early", "Mean steps")
    for s in candidates:
        cosines, objectives = trajectories(subject, sample, s)
        scores, steps = stopped_early(cosines, objectives, s)
        yield row(
            *(f"{value:g}" for value in (s.temperature, s.learning_rate, s.penalty, s.most_steps)),
            *(area(cosines[-1]), area(scores), f"{np.average(steps, weights=sample.weights):.1f}"),
        )
