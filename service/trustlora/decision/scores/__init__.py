"""The names of the scores."""

from typing import Literal

OwnScore = Literal["mcm", "gl_mcm", "knn"]
"""Those that only some models have. Each is one of the last columns of such a model's features."""
ScoreName = Literal["fused", "msp", OwnScore]
COMMON_SCORES: tuple[ScoreName, ...] = ("fused", "msp")
