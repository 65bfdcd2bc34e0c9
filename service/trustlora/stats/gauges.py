"""Tenants' statistics as Prometheus gauges, worked out when they are scraped."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trustlora.feedback.audit import Audit
from trustlora.monitoring.drift_monitor import Drift


@dataclass(frozen=True)
class TenantReading:
    tenant: str
    max_risk: float | None
    drift: Drift | None
    audit: Audit | None


_MEANINGS = {
    "max_risk_ratio": "The policy's max_risk.",
    "score_drift": "One-sided distance of the latest scores from calibration's.",
    "drift_alarm": "1 while too many of the latest scores are low for chance.",
    "estimated_accuracy_ratio": "Accuracy of the latest answers, estimated without labels.",
    "trust_mmd": "Discrepancy between the latest TRUST scores and calibration's.",
    "calibration_error_ratio": "Mean gap between confidence and accuracy, from audited labels.",
    "accepted_error_ratio": "The share of accepted answers that are wrong, from audited labels.",
    "accepted_error_low_ratio": "The lower end of its 95% interval.",
    "accepted_error_high_ratio": "The upper end of its 95% interval.",
    "audited_accepted_labels": "The labels behind the accepted error.",
    "risk_alarm": "1 while audited labels show max_risk broken.",
}


def _values(reading: TenantReading) -> dict[str, float | None]:
    values: dict[str, float | None] = {"max_risk_ratio": reading.max_risk}
    if drift := reading.drift:
        values |= {
            "score_drift": drift.distance,
            "drift_alarm": None if drift.images_needed else drift.alarm,
            "estimated_accuracy_ratio": drift.estimated_accuracy,
            "trust_mmd": drift.trust_mmd,
        }
    if audit := reading.audit:
        is_judged = audit.verdict is not None and audit.accepted_error is not None
        values |= {
            "calibration_error_ratio": audit.calibration_error,
            "accepted_error_ratio": audit.accepted_error,
            "accepted_error_low_ratio": audit.accepted_error_low,
            "accepted_error_high_ratio": audit.accepted_error_high,
            "audited_accepted_labels": audit.accepted_labels,
            "risk_alarm": 1 if audit.verdict == "broken" else 0 if is_judged else None,
        }
    return values


class TenantGauges(Collector):
    def __init__(self, read: Callable[[], Iterable[TenantReading]]) -> None:
        self._read = read

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"trustlora_{name}", meaning, labels=["tenant"])
            for name, meaning in _MEANINGS.items()
        }
        for reading in self._read():
            for name, value in _values(reading).items():
                if value is not None:
                    families[name].add_metric([reading.tenant], float(value))
        yield from families.values()
