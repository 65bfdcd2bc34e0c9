"""Minus the distance to the k-th nearest training image, between features of unit length.

`model.heads.NeighbourHead` computes it.
"""

from trustlora.decision.scores.base import head_score

SCORE = head_score("knn")
