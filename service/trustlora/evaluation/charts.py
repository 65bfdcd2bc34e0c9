"""The report's charts, as SVG. No text of the user's is drawn, so none is read as markup."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trustlora.decision.curve import Sample
from trustlora.decision.reliability import ECE_BINS, confidence_bins
from trustlora.evaluation.measures import Estimate
from trustlora.evaluation.results import Result
from trustlora.evaluation.summary import Evaluation

_POINTS = 300


def risk_and_coverage(evaluation: Evaluation) -> bytes:
    figure = Figure((7.5, 4), layout="constrained")
    axes = _percent_axes(figure.subplots(), "Accepted", "Wrong among the accepted")
    for result in evaluation.by_alpha:
        answers = result.answers
        scores = np.where(result.rule.allows(answers.predicted), answers.scores, -np.inf)
        sample = Sample(scores, answers.wrong, result.traffic_weights)
        coverage, risk = sample.coverage_and_risk(sample.cuts(_POINTS))
        width = 2.5 if result is evaluation.main else 1
        axes.plot(coverage, risk, label=f"α = {result.alpha:g}", linewidth=width)
    main = evaluation.main
    axes.axhline(main.rule.value, color="grey", linestyle="--", label="Error budget")
    if (accepted := main.traffic["coverage"]) and (wrong := main.traffic["risk"]):
        axes.plot(accepted.value, wrong.value, "o", color="black", label="The policy")
    axes.set(xlim=(0, 1), ylim=(0, None))
    axes.legend(loc="upper left")
    return _svg(figure)


def alpha_trade_off(evaluation: Evaluation) -> bytes:
    figure = Figure((9, 3), layout="constrained")
    results = evaluation.by_alpha
    panels = {
        "Accuracy on damaged images": [result.overall["accuracy"] for result in results],
        "Known outscores unknown": [result.overall["auc_sem"] for result in results],
        "Accepted by the policy": [result.traffic["coverage"] for result in results],
    }
    if not evaluation.counts["corrupted"]:
        panels = {"Accuracy": panels.pop("Accuracy on damaged images")} | panels
    shown = {title: [e for e in row if e] for title, row in panels.items() if all(row)}
    for axes, title in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        _with_band(axes, [result.alpha for result in results], shown[title])
        axes.set(title=title, xlabel="α")
    return _svg(figure)


def reliability(result: Result) -> bytes:
    figure = Figure((5, 4.4), layout="constrained")
    axes = _percent_axes(figure.subplots(), "Stated confidence", "Really right")
    answers, weights = result.answers, result.traffic_weights
    bins = confidence_bins(answers.confidence)
    mass, stated, right = (
        np.bincount(bins, weights * values, ECE_BINS)
        for values in (1, answers.confidence, ~answers.wrong)
    )
    used = mass > 0
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--")
    axes.scatter(stated[used] / mass[used], right[used] / mass[used], 10 + 500 * mass[used])
    axes.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    return _svg(figure)


def _with_band(axes: Axes, places: list[float], estimates: list[Estimate]) -> None:
    axes.plot(places, [estimate.value for estimate in estimates], "o-")
    axes.fill_between(places, [e.low for e in estimates], [e.high for e in estimates], alpha=0.2)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)


def _percent_axes(axes: Axes, across: str, up: str) -> Axes:
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    return axes


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
