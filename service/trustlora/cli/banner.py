"""What a newcomer reads when the service starts."""

import shlex

from trustlora.app import Service
from trustlora.cli.output import printable
from trustlora.datasets.samples import CAT, shipped_photo
from trustlora.decision.advice import what_would_help
from trustlora.errors import some
from trustlora.model.folder import Model
from trustlora.registry.runtime import ModelRuntime
from trustlora.settings import DEFAULT_MODEL, DEFAULT_TENANT
from trustlora.tenants.plan import Plan, Planner, is_borrowed
from trustlora.tenants.tenant import Tenant

_MOST_LABELS = 20
_ALARMS: dict[object, str] = {
    "drift": "its drift alarm is up",
    "broken": "audited labels show its error budget broken",
}


def banner(service: Service, address: str, grpc_address: str | None, front_ends: int) -> str:
    runtime, executor = service.runtime, service.runtime.load().result().executor
    manifest = runtime.model.manifest
    others = sorted(service.registry.catalog.models.keys() - {DEFAULT_MODEL})
    photo = shipped_photo(CAT)
    key = ' -H "Authorization: Bearer $TRUSTLORA_ADMIN_KEY"' if service.settings.admin_key else ""
    lines = [
        "",
        f"trustlora is serving at {address}",
        f"  Pages    {address}/dashboard, and the API reference at {address}/docs",
        *([f"  gRPC     {grpc_address}"] if grpc_address else []),
        *([f"  HTTP     through front ends: {front_ends}"] if front_ends else []),
        f"  Model    {manifest.backbone.name} on {executor.network.device.type}",
        f"  Version  {runtime.version.number} of default"
        + f", beside {some(others)}" * bool(others),
        f"  Engine   {describe_engine(runtime)}",
        f"  Classes  {some(manifest.labels, _MOST_LABELS)}",
        f"  Images   seen at {manifest.preprocessing.view_size} px, whatever size you send",
        f"  Default  {describe_tenant(service.tenants.get(DEFAULT_TENANT))}",
        f"  State    {service.database.name}",
        "",
        "Try this photo of a cat, or one of your own:",
        f"  curl{key} --data-binary {shlex.quote(f'@{photo}')} {address}/v1/predict",
        "",
    ]
    return printable("\n".join(lines))


def describe_engine(runtime: ModelRuntime) -> str:
    choice = runtime.load().result().executor.choice
    usual = f"{choice.path.backend}, in {choice.path.precision}"
    if choice.constant.graph:
        usual += ", with constant weights for busy mixes"
    return {
        "never": usual,
        "where_labelled": usual,
        "where_as_good": f"onnx, in int8 where its table is as good, and otherwise {usual}",
        "always": "onnx, in int8",
    }[runtime.paths.int8]


def _asked(plan: Plan) -> str:
    policy, rule = plan.policy, plan.decider.rule
    text = f"alpha {policy.alpha:g}, {rule.name} {rule.value:g}"
    if policy.label_risks:
        budgets = (f"{risk:g} for {some([label])}" for label, risk in policy.label_risks.items())
        text += f" ({', '.join(budgets)})"
    return text + (f", accepting only {some(policy.accept_labels)}" if policy.accept_labels else "")


def describe_plan(plan: Plan) -> str:
    asked = _asked(plan)
    if plan.threshold is None:
        return f"{asked}: cannot be kept, so every answer is rejected"
    standing = {
        "certified": "certified",
        "estimated": "estimated, as the calibration images do not certify it",
        "none": "no guarantee",
    }[plan.calibration]
    standing = plan.path_caveat or standing
    if is_borrowed(plan.reference):
        return f"{asked}: {standing}, and no table says how much it accepts"
    return f"{asked}: {standing}; expected to accept {plan.expected_coverage:.0%}"


def describe_outcome(plan: Plan) -> str:
    """A plan in words, with the cause where it falls short."""
    text = f"{describe_plan(plan)}."
    if plan.threshold is None:
        text += f" {plan.why_nothing_is_accepted}"
    kind = "table in int8" if plan.is_exact else "exact table"
    return text + f" Its {kind} will follow in the background." * plan.awaits_table


def describe_tenant(tenant: Tenant) -> str:
    """A tenant's outcome, with any evidence against it."""
    plan, warning = tenant.plan, tenant.standing.warning
    if tenant.load_error:
        return f"gets no answers. {tenant.load_error}"
    if warning not in _ALARMS or plan.threshold is None:
        return describe_outcome(plan)
    return (
        f"{_asked(plan)}: not certified, since {_ALARMS[warning]}. Recalibrate it, or end the "
        f"alarm with DELETE /v1/tenants/{tenant.name}/alarm."
    )


def describe_defaults(model: Model) -> str:
    planner = Planner(model)
    plan = planner.plan(planner.defaults, model.adapters)
    advice = what_would_help(plan.decider, plan.labels)
    lines = [f"Default policy: {describe_outcome(plan)}"]
    return "\n".join(lines if plan.threshold is None else lines + advice)
