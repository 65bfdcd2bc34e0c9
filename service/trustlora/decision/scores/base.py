"""The interface of a score: a function from a `ScoreInputs` to one number for each image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trustlora.decision.arrays import Floats
from trustlora.decision.scores import ScoreName

if TYPE_CHECKING:
    from trustlora.decision.scorer import Scorer

Array = TypeVar("Array")


@dataclass(frozen=True)
class ScoreInputs(Generic[Array]):
    """All that a score may read about `n` images, as NumPy arrays or as torch tensors.

    A score must not change them.
    """

    logits: Array
    """`(n, classes)`, in float64."""
    features: Array
    """`(n, width)`, in float64: what the head read."""
    head_scores: Mapping[ScoreName, Array]
    """`(n,)` each: the scores that the model's head computed on the device."""
    signals: Array
    """`(n, SIGNAL_COUNT)`: see `decision.signals`."""
    scorer: "Scorer"
    """What was fitted on the calibration images for this mix."""


@dataclass(frozen=True)
class Score:
    """A way to rank answers. Higher means more reliable."""

    compute: Callable[[ScoreInputs[Floats]], Floats]
    """Returns `(n,)` values, none NaN. Each depends on its own image alone, as a certificate
    assumes. It runs on every request that uses the score."""
    differentiable: Callable[[ScoreInputs[Any]], Any] | None = None
    """The same on torch tensors, for `evaluate --perturb score`. This package does not import
    torch, so it is written with the tensors' own methods."""
    is_log_odds: bool = False
    """Whether a value can be read as the log-odds of a right answer with no calibration. A model
    that has seen no images offers only such scores."""
    needs_head: bool = False
    """Whether only a head that lists it in `score_names` supplies it."""
    fitted_id: Callable[["Scorer"], str] | None = None
    """For a score that depends on the fitted `Scorer`: a text that changes with the fit, and that
    no other score gives. Audited labels are reused only while it stays the same."""
    digits: int = 4
    """Thresholds that agree to this many decimals make the same promise, and share an audit."""


def head_score(name: ScoreName) -> Score:
    """A score that the head computes, since it needs more than logits and features."""

    def read(batch: ScoreInputs[Array]) -> Array:
        return batch.head_scores[name]

    # These come from cosines, whose range is narrow.
    return Score(read, differentiable=read, needs_head=True, digits=7)
