"""Tenants' statistics as Prometheus gauges, worked out when they are scraped."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trustlora.feedback.audit import Audit
from trustlora.feedback.state import FeedbackState
from trustlora.monitoring.drift_monitor import Drift
from trustlora.tenants.manager import TenantManager

_Values = dict[str, float | None]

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


def _values(max_risk: float | None, drift: Drift | None, audit: Audit | None) -> _Values:
    values: _Values = {"max_risk_ratio": max_risk}
    if drift:
        values |= {
            "score_drift": drift.distance,
            "drift_alarm": None if drift.images_needed else drift.alarm,
            "estimated_accuracy_ratio": drift.estimated_accuracy,
            "trust_mmd": drift.trust_mmd,
        }
    if audit:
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
    """The Prometheus collector of each tenant's drift and audit."""

    def __init__(self, tenants: TenantManager, feedback: FeedbackState) -> None:
        self._tenants = tenants
        self._feedback = feedback

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"trustlora_{name}", meaning, labels=["tenant"])
            for name, meaning in _MEANINGS.items()
        }
        for tenant in self._tenants.all():
            monitor = self._tenants.monitors.drift_monitor(tenant.name, tenant.plan)
            drift = monitor.reading() if monitor else None
            audit = self._feedback.last_known_audit(tenant.name, tenant.plan)
            for name, value in _values(tenant.plan.policy.max_risk, drift, audit).items():
                if value is not None:
                    families[name].add_metric([tenant.name], float(value))
        yield from families.values()
