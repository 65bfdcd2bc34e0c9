"""`trustlora evaluate`."""

import json
from contextlib import closing, suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from trustlora.cli.options import (
    DatabaseUrl,
    DeviceOption,
    Seed,
    StateDir,
    StoredTenant,
    Unknown,
    UnknownClass,
    option,
    parse_shares,
)
from trustlora.cli.output import print_table, printable, progress_bars, say
from trustlora.decision.scores import ScoreName
from trustlora.errors import InvalidInput
from trustlora.settings import COMMAND_SETTINGS

if TYPE_CHECKING:
    from trustlora.app import Service
    from trustlora.evaluation.summary import Evaluation
    from trustlora.model.folder import Model
    from trustlora.tenants.plan import Plan
    from trustlora.tenants.tenant import Tenant


class Perturbation(StrEnum):
    """Typer takes no list of literals."""

    FGSM = "fgsm"
    PGD = "pgd"
    JITTER = "jitter"
    SCORE = "score"


def evaluate(
    context: typer.Context,
    data: Annotated[Path, option("data", "Labelled images that no step has seen.")],
    model: Annotated[
        Path | None, typer.Argument(help="A model folder. Default: --tenant's.", show_default=False)
    ] = None,
    unknown: Unknown = None,
    unknown_class: UnknownClass = None,
    max_risk: Annotated[float | None, option("max-risk", "Default: the model's.")] = None,
    traffic: Annotated[str | None, option("traffic", "As corrupted=0.3,unknown=0.1.")] = None,
    accept_label: Annotated[
        list[str] | None, option("accept-label", "Accept only this label. Repeatable.")
    ] = None,
    label_risk: Annotated[
        list[str] | None, option("label-risk", "One label's own budget, as ok=0.01. Repeatable.")
    ] = None,
    alpha: Annotated[
        list[float] | None,
        option("alpha", "Repeatable; the first is the policy's. Default: 0.5, then each table's."),
    ] = None,
    score: Annotated[
        ScoreName | None, option("score", "What ranks answers. Default: the model's.")
    ] = None,
    tenant: StoredTenant = None,
    state_dir: StateDir = None,
    database_url: DatabaseUrl = None,
    copies: Annotated[
        int, option("copies", "Corrupted copies of each image. 24 is every kind.", min=0, max=24)
    ] = 3,
    mixture: Annotated[
        Literal["fixed", "paper"], option("mixture", "How unknown images are mixed in.")
    ] = "fixed",
    resamples: Annotated[int, option("resamples", "For intervals.", min=20, max=10_000)] = 200,
    trust: Annotated[bool, option("trust", "Compare TRUST with MSP and the fused score.")] = False,
    trust_images: Annotated[
        int, option("trust-images", "For --trust, which is slow.", min=10)
    ] = 500,
    perturb: Annotated[
        list[Perturbation] | None, option("perturb", "Also try images perturbed so. Repeatable.")
    ] = None,
    epsilon: Annotated[
        int, option("epsilon", "For --perturb: the most change, of 255.", min=1, max=64)
    ] = 8,
    perturb_steps: Annotated[int, option("perturb-steps", "For all but fgsm.", min=1)] = 20,
    perturb_images: Annotated[
        int, option("perturb-images", "For --perturb, which is slow.", min=10)
    ] = 500,
    json_file: Annotated[Path | None, option("json", "Write every figure here.")] = None,
    html_file: Annotated[Path | None, option("html", "Write a report here.")] = None,
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Measure a model and a policy on test images."""
    import numpy as np

    from trustlora.calibration.new_images import list_new_images, read_new_images
    from trustlora.calibration.offline import OfflineRunner
    from trustlora.cli.stored_tenant import check_tenant_is_named, stored_tenant
    from trustlora.datasets.reader import Reader
    from trustlora.datasets.views import ViewFile
    from trustlora.evaluation.rankings import compare_rankings
    from trustlora.evaluation.report import render_report
    from trustlora.evaluation.results import MetricOptions, measure_policy
    from trustlora.evaluation.robustness import Perturber, measure_robustness
    from trustlora.evaluation.score_gradients import differentiable_score
    from trustlora.evaluation.summary import Evaluation, as_json
    from trustlora.evaluation.trial import Answers, Trial
    from trustlora.model.fingerprints import read_fingerprints
    from trustlora.model.folder import load_model
    from trustlora.model.manifest import read_manifest
    from trustlora.model.network import pick_device

    check_tenant_is_named(tenant, state_dir, database_url)
    stored, title = None, str(model or f"The model of {tenant}")
    if tenant is not None:
        settings = COMMAND_SETTINGS.model_copy(update={"device": device})
        opening = stored_tenant(settings, tenant, model, state_dir, database_url)
        stored = context.with_resource(opening)
        model = stored[0].settings.model
    if model is None:
        raise InvalidInput("Name a model folder, or a --tenant.")
    manifest = read_manifest(model)
    _check_outputs([path for path in (json_file, html_file) if path], data)
    listed = list_new_images(manifest, data, unknown, unknown_class or [], "test", say)
    loaded = load_model(model, pick_device(device))
    changes: dict[str, Any] = {
        "max_risk": max_risk,
        "accept_labels": accept_label or None,
        "label_risks": dict(map(_label_risk, label_risk)) if label_risk else None,
        "score": score,
    }
    changes |= {"traffic": traffic and parse_shares(traffic)}
    seen = read_fingerprints(loaded)
    used = np.concatenate([seen.trained, seen.calibrated])
    plans = _tenants_plans(*stored, changes, alpha) if stored else _plans(loaded, changes, alpha)
    used = np.append(used, np.array(_seen_by(plans[0]), np.int64))
    method, results = MetricOptions(mixture, resamples, seed), []
    mix, decider = plans[0].mix, plans[0].decider
    scorer, score = decider.table.scorer, decider.rule.score
    kinds: list[Any] = [kind.value for kind in perturb or ()]
    if "score" in kinds:
        differentiable_score(scorer, score)  # Any refusal should come before the slow part.

    with closing(ViewFile.temporary(manifest.preprocessing.view_size)) as views:
        with progress_bars() as progress:
            reader = Reader(manifest.preprocessing, views, progress, say)
            images = read_new_images(listed, reader, used, "trained or calibrated", say)
            trial = Trial.arrange(*images, copies, seed)
            runner = OfflineRunner(loaded.network, progress)
            for plan in plans:
                at, own = plan.policy.alpha, plan.decider
                outputs = runner.run(f"Evaluating α = {at:g}", plan.mix, trial.views(), len(trial))
                answers = Answers.of(trial, own, outputs)
                results.append(
                    measure_policy(at, plan.calibration, own, answers, manifest.labels, method)
                )
            rankings = robustness = None
            if trust:
                runs = (
                    partial(runner.run, "MSP and fused", mix),
                    partial(runner.trust, "TRUST", mix),
                )
                rankings = compare_rankings(results[0].answers, scorer, *runs, trust_images, method)
            if kinds:
                perturber = Perturber(
                    loaded.network, scorer, score, epsilon, perturb_steps, seed, progress
                )
                robustness = measure_robustness(
                    perturber, kinds, mix, decider, images, perturb_images, method
                )
        warning = stored[1].standing.warning if stored else None
        alarm = None if warning == "repeats" else warning
        evaluation = Evaluation(
            title, loaded.digest, manifest.labels, method, results, rankings, robustness, alarm
        )
        _print(evaluation)
        if json_file:
            json_file.write_text(json.dumps(as_json(evaluation), indent=1, allow_nan=False) + "\n")
        if html_file:
            page = render_report(evaluation, reader.path)
            html_file.write_text(page, encoding="utf-8", errors="backslashreplace")


def _label_risk(text: str) -> tuple[str, float]:
    label, _, risk = text.rpartition("=")
    with suppress(ValueError):
        if label:
            return label, float(risk)
    raise InvalidInput(f"--label-risk {text!r} is not like ok=0.01.")


def _check_outputs(files: list[Path], data: Path) -> None:
    """Before the slow part, so that its results are not lost."""
    for file in files:
        if file.is_dir() or not file.parent.is_dir():
            raise InvalidInput(f"{file} cannot be written: name a file in a folder that exists.")
    if len({path.resolve() for path in (*files, data)}) <= len(files):
        raise InvalidInput("--json, --html and --data must be different files.")


def _plans(model: "Model", changes: dict[str, Any], alphas: list[float] | None) -> list["Plan"]:
    from trustlora.calibration.tables import dial_alphas
    from trustlora.tenants.plan import Planner
    from trustlora.tenants.policy import amend

    planner = Planner(model)
    plans: dict[str, Plan] = {}
    for alpha in alphas or [0.5, *dial_alphas(model.tables)]:
        # A rule that cannot be certified is still worth measuring. The results say so.
        wanted = changes | {"alpha": alpha, "allow_estimate": True}
        plan = planner.plan(amend(planner.defaults, wanted, planner.defaults), model.adapters)
        if plan.policy_error:
            raise InvalidInput(plan.policy_error)
        plans.setdefault(plan.mix.id, plan)
    return list(plans.values())


def _tenants_plans(
    service: "Service", tenant: "Tenant", changes: dict[str, Any], alphas: list[float] | None
) -> list["Plan"]:
    given, plans = {name: value for name, value in changes.items() if value is not None}, []
    for alpha in alphas or [tenant.plan.policy.alpha]:
        wanted = given | {"alpha": alpha} | ({"allow_estimate": True} if given else {})
        changed = service.tenants.with_changes(tenant, wanted, checked=False)
        if changed.plan.policy_error:
            raise InvalidInput(changed.plan.policy_error)
        if changed.plan.policy.max_risk is None:
            raise InvalidInput(f"{tenant.name} has no max_risk to measure. Pass --max-risk.")
        plans.append(replace(changed.plan, calibration=changed.standing.calibration))
    return plans


def _seen_by(plan: "Plan") -> list[int]:
    """The fingerprints of what a plan's adapters trained on, and of its calibration images."""
    from trustlora.datasets.duplicates import fingerprint
    from trustlora.lora.adapter import trained_on

    seen = list(trained_on(adapter for adapter, _ in plan.mix.parts))
    if plan.source.images:
        with plan.source.images.open() as held_out:
            seen += map(fingerprint, held_out.known + held_out.unknown)
    return seen


def _print(evaluation: "Evaluation") -> None:
    from trustlora.evaluation.columns import COLUMNS
    from trustlora.evaluation.rankings import RANKING_COLUMNS
    from trustlora.evaluation.robustness import ROBUSTNESS_COLUMNS
    from trustlora.evaluation.summary import explanation, headline

    print(printable("\n".join([headline(evaluation), *explanation(evaluation), ""])))
    results = evaluation.by_alpha
    rows = [["calibration", *(result.calibration for result in results)]]
    rows += [[c.title, *(c.value(result.traffic) for result in results)] for c in COLUMNS]
    print_table(["On that traffic", *(f"α = {result.alpha:g}" for result in results)], rows)
    if rankings := evaluation.rankings:
        scores = rankings.scores.values()
        rows = [[c.title, *(c.value(score.measures) for score in scores)] for c in RANKING_COLUMNS]
        rows.append(["ms an image", *(f"{1000 * score.seconds_per_image:.1f}" for score in scores)])
        print()
        print_table([f"Scores, on {rankings.images:,} images", *rankings.scores], rows)
    if robustness := evaluation.robustness:
        each = robustness.perturbations
        rows = [[c.title, *map(c.value, each.values())] for c in ROBUSTNESS_COLUMNS]
        print()
        print_table([f"Perturbed by {robustness.epsilon}/255", *each], rows)
