"""The scores that rank answers, one in each file. Higher always means more reliable.

To add a score, write `<name>.py` here with `SCORE = Score(...)`, and add its name to `ScoreName`.
Calibration tables, policies, the OpenAPI document and the commands all take their scores from it.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal, get_args

if TYPE_CHECKING:
    from trustlora.decision.scores.base import Score

ScoreName = Literal["fused", "msp", "mcm", "gl_mcm", "knn"]
"""The registry. Each name is that of a module in this package."""
SCORE_NAMES: tuple[ScoreName, ...] = get_args(ScoreName)


@cache
def get_score(name: ScoreName) -> "Score":
    """The score of that name, imported on first use so that `--help` need not load NumPy."""
    return import_module(f"{__name__}.{name}").SCORE
