"""Global-local MCM (arXiv 2304.04521): MCM, plus the highest MCM among the image's patches.

`model.heads.TextHead` computes it.
"""

from trustlora.decision.scores.base import head_score

SCORE = head_score("gl_mcm")
