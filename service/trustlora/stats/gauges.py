"""Tenants' standing and statistics as Prometheus gauges, worked out when they are scraped."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trustlora.feedback.audit import Audit
from trustlora.feedback.state import FeedbackState
from trustlora.stats.reader import drift_of
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.plan import is_borrowed
from trustlora.tenants.tenant import Tenant

_MEANINGS = {
    "certified": "1 while replies say `certified`.",
    "uncalibrated": "1 while the rule cannot be kept and all is rejected.",
    "expected_rejection_ratio": "The share that calibration expects to reject.",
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


def _values(tenant: Tenant, audit: Audit | None) -> dict[str, float | None]:
    plan, drift = tenant.plan, drift_of(tenant)
    has_expectation = plan.baseline.size and not is_borrowed(plan.reference)
    values: dict[str, float | None] = {
        "certified": tenant.standing.calibration == "certified",
        "uncalibrated": plan.threshold is None,
        "expected_rejection_ratio": 1 - plan.expected_coverage if has_expectation else None,
        "max_risk_ratio": plan.policy.max_risk,
        "score_drift": drift.distance,
        "drift_alarm": None if drift.images_needed and not drift.alarm else drift.alarm,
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
            "risk_alarm": 0 if is_judged else None,
        }
    return values | ({"risk_alarm": 1} if tenant.is_broken else {})


class TenantGauges(Collector):
    """The Prometheus collector of each tenant's standing, drift and audit."""

    def __init__(self, tenants: TenantManager, feedback: FeedbackState) -> None:
        self._tenants = tenants
        self._feedback = feedback

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"trustlora_{name}", meaning, labels=["tenant"])
            for name, meaning in _MEANINGS.items()
        }
        warnings = GaugeMetricFamily(
            "trustlora_warning",
            "1 for the warning that replies give.",
            labels=["tenant", "warning"],
        )
        live = GaugeMetricFamily("trustlora_live_version", "A model's live one.", labels=["model"])
        for model in self._tenants.registry.catalog.models.values():
            live.add_metric([model.name], model.live)
        serving = GaugeMetricFamily(
            "trustlora_serving_version",
            "The version that answers a tenant, or 0 while it cannot be loaded.",
            labels=["tenant", "model"],
        )
        for tenant in self._tenants.all():
            serving.add_metric([tenant.name, tenant.plan.policy.model], tenant.serving_version or 0)
            for name, value in _values(tenant, self._feedback.audit_if_readable(tenant)).items():
                if value is not None:
                    families[name].add_metric([tenant.name], float(value))
            if warning := tenant.standing.warning:
                warnings.add_metric([tenant.name, warning], 1)
        yield from (*families.values(), warnings, live, serving)
