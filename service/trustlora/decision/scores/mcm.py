"""Maximum concept matching (arXiv 2211.13445): the top softmax of the image-to-text cosines.

`model.heads.TextHead` computes it.
"""

from trustlora.decision.scores.base import head_score

SCORE = head_score("mcm")
