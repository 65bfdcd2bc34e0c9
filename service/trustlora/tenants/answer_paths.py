"""The paths that can answer a plan, which of them to take, and what a certificate covers."""

from itertools import product
from typing import NamedTuple

from trustlora.decision.decider import Decider

MOST_COVERAGE_LOST, _MOST_ACCURACY_LOST = 0.02, 0.005


class AnswerPath(NamedTuple):
    """One way from a file to its score. A certificate is for the path that its evidence took."""

    int8: bool = False
    reduced: bool = False
    """Whether large JPEGs are reduced while they are decoded."""

    @property
    def marks(self) -> list[str]:
        """What it adds to a scale. Ids and labels hold scales, so these words are fixed."""
        return ["int8"] * self.int8 + ["reduced"] * self.reduced

    def unlike(self, other: "AnswerPath") -> str:
        """In words, where it differs from another."""
        precision = "in int8" if self.int8 else "in floating point"
        decoder = f"with the {'reduced' if self.reduced else 'exact'} decoder"
        parts = (precision, self.int8 != other.int8), (decoder, self.reduced != other.reduced)
        return " ".join(words for words, differs in parts if differs)


ANSWER_PATHS = [AnswerPath(*flags) for flags in product((False, True), repeat=2)]


def caveat(evidence: AnswerPath, answering: AnswerPath) -> str | None:
    """Why a certificate is only an estimate on the path that answers, if it is."""
    if evidence == answering:
        return None
    return f"certified {evidence.unlike(answering)}, but an estimate {answering.unlike(evidence)}"


def is_as_good(int8: Decider, usual: Decider) -> bool:
    """Whether int8 has the same standing, and is about as often right and as often accepted."""
    samples = (own.table.everything(own.rule) for own in (int8, usual))
    errors, usual_errors = (own.weights @ own.wrong / own.weights.sum() for own in samples)
    return bool(
        int8.threshold.standing == usual.threshold.standing
        and int8.expected_coverage >= usual.expected_coverage - MOST_COVERAGE_LOST
        and errors <= usual_errors + _MOST_ACCURACY_LOST
    )
