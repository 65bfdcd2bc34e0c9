"""An evaluation as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from trustlora.datasets.views import UNKNOWN
from trustlora.evaluation import charts
from trustlora.evaluation.columns import COLUMNS
from trustlora.evaluation.rankings import RANKING_COLUMNS
from trustlora.evaluation.robustness import ROBUSTNESS_COLUMNS
from trustlora.evaluation.summary import Evaluation, explanation, headline

_MOST_MISTAKES = 24


@dataclass(frozen=True)
class Mistake:
    """An accepted wrong answer, as the report shows it. `picture` is a data URL."""

    picture: str
    path: str
    truth: str | None
    predicted: str
    confidence: float
    damage: str | None


def render_report(evaluation: Evaluation, path_of: Callable[[int], Path]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    drawn = {
        "risk": charts.risk_and_coverage(evaluation),
        "reliability": charts.reliability(evaluation.main),
    }
    if len(evaluation.results) > 1:
        drawn["alpha"] = charts.alpha_trade_off(evaluation)
    return environment.get_template("report.html").render(
        evaluation=evaluation,
        headline=headline(evaluation),
        explanation=explanation(evaluation),
        charts={name: _data_url("svg+xml", svg) for name, svg in drawn.items()},
        mistakes=_worst_mistakes(evaluation, path_of),
        columns=COLUMNS,
        ranking_columns=RANKING_COLUMNS,
        robustness_columns=ROBUSTNESS_COLUMNS,
    )


def _worst_mistakes(evaluation: Evaluation, path_of: Callable[[int], Path]) -> list[Mistake]:
    """The accepted errors with the highest scores, each picture once."""
    answers = evaluation.main.answers
    trial, labels = answers.trial, evaluation.labels
    rows = np.flatnonzero(answers.accepted & answers.wrong)
    rows = rows[np.argsort(-answers.scores[rows], kind="stable")]
    firsts = np.sort(np.unique(trial.rows.indices[rows], return_index=True)[1])
    mistakes = []
    for row in rows[firsts[:_MOST_MISTAKES]]:
        file = io.BytesIO()
        Image.fromarray(trial.view(row)).save(file, "PNG")
        truth, severity = trial.rows.labels[row], trial.severities[row]
        mistakes.append(
            Mistake(
                picture=_data_url("png", file.getvalue()),
                path=str(path_of(trial.rows.indices[row])),
                truth=None if truth == UNKNOWN else labels[truth],
                predicted=labels[answers.predicted[row]],
                confidence=float(answers.confidence[row]),
                damage=f"{trial.corruption(row)}, severity {severity}" if severity else None,
            )
        )
    return mistakes


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
