"""Maximum softmax probability (arXiv 1610.02136), as log-odds so that it does not saturate."""

from trustlora.decision.arrays import Floats
from trustlora.decision.scores.base import Score, ScoreInputs
from trustlora.decision.signals import MSP_COLUMN


def msp(batch: ScoreInputs[Floats]) -> Floats:
    return batch.signals[:, MSP_COLUMN]


SCORE = Score(msp, differentiable=msp, is_log_odds=True)
