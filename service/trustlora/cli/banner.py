"""What a newcomer reads when the service starts."""

import shlex

from trustlora.app import Service
from trustlora.cli.output import printable
from trustlora.datasets.samples import CAT, shipped_photo
from trustlora.errors import some
from trustlora.model.folder import Model
from trustlora.settings import DEFAULT_TENANT
from trustlora.tenants.plan import Plan, Planner

_MOST_LABELS = 20


def banner(service: Service, address: str) -> str:
    manifest, choice = service.runtime.model.manifest, service.runtime.executor.choice
    photo = shipped_photo(CAT)
    key = ' -H "Authorization: Bearer $TRUSTLORA_ADMIN_KEY"' if service.settings.admin_key else ""
    lines = [
        "",
        f"trustlora is serving at {address}",
        f"  Pages    {address}/dashboard, and the API reference at {address}/docs",
        f"  Model    {manifest.backbone.name} on {service.runtime.model.network.device.type}",
        f"  Engine   {choice.backend}, in {choice.precision}",
        f"  Classes  {some(manifest.labels, _MOST_LABELS)}",
        f"  Images   seen at {manifest.preprocessing.view_size} px, whatever size you send",
        f"  Default  {describe_plan(service.tenants.get(DEFAULT_TENANT).plan)}",
        f"  State    {service.database.name}",
        "",
        "Try this photo of a cat, or one of your own:",
        f"  curl{key} --data-binary {shlex.quote(f'@{photo}')} {address}/v1/predict",
        "",
    ]
    return printable("\n".join(lines))


def describe_plan(plan: Plan) -> str:
    rule = plan.decider.rule
    asked = f"alpha {plan.policy.alpha:g}, {rule.name} {rule.value:g}"
    if plan.threshold is None:
        return f"{asked}: cannot be kept, so every answer is rejected"
    standing = {
        "certified": "certified",
        "estimated": "estimated, as the calibration images do not certify it",
        "none": "no guarantee",
    }[plan.calibration]
    return f"{asked}: {standing}; expected to accept {plan.expected_coverage:.0%}"


def describe_outcome(plan: Plan) -> str:
    """A plan in words, with the cause where it falls short."""
    text = f"{describe_plan(plan)}."
    if plan.threshold is None:
        text += f" {plan.why_nothing_is_accepted}"
    return text + " Its exact table will follow in the background." * plan.awaits_table


def describe_defaults(model: Model) -> str:
    planner = Planner(model)
    return f"Default policy: {describe_outcome(planner.plan(planner.defaults, model.adapters))}"
