"""How each metric is titled and written in a table."""

from dataclasses import dataclass

from trustlora.evaluation.measures import Measures


@dataclass(frozen=True)
class Column:
    """One metric's heading, explanation and number format."""

    key: str
    title: str
    meaning: str
    scale: float = 100

    def value(self, measures: Measures) -> str:
        estimate = measures[self.key]
        return "n/a" if estimate is None else f"{self.scale * estimate.value:.1f}"

    def interval(self, measures: Measures) -> str:
        if (estimate := measures[self.key]) is None:
            return ""
        return f"{self.scale * estimate.low:.1f} to {self.scale * estimate.high:.1f}"


COLUMNS = (
    Column("coverage", "Accepted", "The share that the policy accepts, in %."),
    Column("risk", "Wrong", "The share of those that are wrong or of an unknown class, in %."),
    Column("accuracy", "Accuracy", "On the known classes, with nothing rejected, in %."),
    Column("aurc", "AURC", "The mean risk over every coverage, × 1000. Lower is better.", 1),
    Column("augrc", "AUGRC", "The same for accepted errors as a share of all answers.", 1),
    Column("ause", "AUSE", "AURC less that of a perfect ranking.", 1),
    Column(
        "fpr95_known", "FPR95 known", "Unknown images accepted, in %, when 95% of known ones are."
    ),
    Column(
        "fpr95_unknown",
        "FPR95 unknown",
        "Known images rejected, in %, when 95% of unknown ones are.",
    ),
    Column("auc_cov", "AUC_cov", "How often a right answer outscores a wrong known one, in %."),
    Column("auc_sem", "AUC_sem", "How often a known image outscores an unknown one, in %."),
    Column("f_auc", "F-AUC", "The harmonic mean of AUC_cov and AUC_sem."),
    Column("ece", "ECE", "The mean gap between confidence and accuracy, in points."),
)
