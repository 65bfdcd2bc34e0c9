"""Tests a version on a tenant's kept, audited pictures, before it has served any of them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trustlora.calibration.background import Calibrator
from trustlora.datasets.duplicates import fingerprint
from trustlora.datasets.entries import fold
from trustlora.decision.advice import explain_refusal
from trustlora.decision.audited import FEWEST_LABELS, AuditedLabels
from trustlora.errors import Conflict, NotFound, TrustLoraError, Unavailable
from trustlora.feedback.evidence import broken_since
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.feedback.recalibration import Recalibrator, last_shift
from trustlora.feedback.shadow_store import ShadowAnswer, ShadowStore
from trustlora.feedback.state import FeedbackState
from trustlora.images.decode import decode_view
from trustlora.images.plain_jpeg import file_fingerprint
from trustlora.inference.decoder import DecoderPool
from trustlora.inference.rescoring import on_version, rescore
from trustlora.review.certifying import CertifyingStore, as_labels
from trustlora.review.store import PictureStore
from trustlora.store.database import AnyRow
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.plan import Plan, short_digest
from trustlora.tenants.tenant import Tenant

# A request that arrives meanwhile waits for at most this many images.
_BATCH = 8
_LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class Certificate:
    """The outcome of a version's test on one tenant's pictures."""

    tenant: str
    certified: bool
    summary: str
    pictures: int = 0
    missing: int = 0
    """Those among them that were skipped, erased or passed over. Each counts as a wrong answer."""
    expected_coverage: float | None = None
    failure_chance: float | None = None
    """This test's share of the 5%."""


class _Answered(NamedTuple):
    """A picture, with the class number and score from the present version and from the new one."""

    row: AnyRow
    present: tuple[int, float] | None = None
    new: tuple[int, float] | None = None


class Certifier:
    """Scores the certifying pictures by both versions, and stores the comparison and the threshold.

    It runs them through the serving engine, so the scores are those that the tenant would get.
    """

    def __init__(
        self,
        *,
        tenants: TenantManager,
        feedback: FeedbackState,
        recalibrator: Recalibrator,
        calibrator: Calibrator,
        decoder: DecoderPool,
        pictures: PictureStore,
        shadows: ShadowStore,
        signer: PredictionIdSigner,
    ) -> None:
        self._tenants = tenants
        self._feedback = feedback
        self._recalibrator = recalibrator
        self._calibrator = calibrator
        self._decoder = decoder
        self._pictures = pictures
        self._shadows = shadows
        self._signer = signer
        self._store = CertifyingStore(pictures.database)

    def certify(
        self, tenant: Tenant, number: int, key: str | None, report: Callable[[float], None]
    ) -> Certificate:
        try:
            return self._certify(tenant, number, key, report)
        except Unavailable:
            raise
        except TrustLoraError as error:  # The other tenants' tests go on.
            return Certificate(tenant.name, False, str(error))

    def _certify(
        self, tenant: Tenant, number: int, key: str | None, report: Callable[[float], None]
    ) -> Certificate:
        name, present = tenant.name, self._with_table(tenant, tenant.serving_version, report)
        new = self._with_table(tenant, number, report)
        if new.plan.policy_error:
            return Certificate(name, False, new.plan.policy_error)
        rows = self._store.pictures(name, broken_since(self._feedback.label_store, present))
        answers: list[_Answered] = []
        for start in range(0, len(rows), _BATCH):
            report(start / len(rows))
            answers += self._answer(rows[start : start + _BATCH], present, new)
        answers = _since_the_shift(answers, present)
        with self._tenants.writing():
            if self._tenants.get(name).first_revision != tenant.first_revision:
                raise NotFound(f"The tenant {name} was deleted meanwhile.")
            if compared := [*_shadow_rows(answers, present, new)]:
                self._shadows.add(name, compared)
            return self._test(answers, new, key)

    def _with_table(
        self, tenant: Tenant, number: int | None, report: Callable[[float], None]
    ) -> Tenant:
        subject = f"certificate {tenant.name}"
        while (own := on_version(self._tenants, tenant, number)).plan.awaits_its_scale:
            self._calibrator.request(subject, [own.plan], twins=True)
            while self._calibrator.is_working_on(subject):
                report(0)
                time.sleep(_LOOK_SECONDS)
        return own

    def _answer(self, rows: Sequence[AnyRow], present: Tenant, new: Tenant) -> list[_Answered]:
        counted, files = [], {}
        for row in rows:
            content = self._pictures.content(row.tenant, row.nonce)
            if content is not None and _has_seen(present, row, content):
                continue  # It was in the training data before it came, whatever its label says.
            counted.append(row)
            # One that only the new version has seen was chosen by someone, so it counts as gone.
            if content is not None and not _has_seen(new, row, content):
                files[row.token] = content
        before = self._scores(present, files)
        after = before if new.plan.scale == present.plan.scale else self._scores(new, files)
        return [_Answered(row, before.get(row.token), after.get(row.token)) for row in counted]

    def _scores(self, tenant: Tenant, files: dict[str, bytes]) -> dict[str, tuple[int, float]]:
        """Each picture's answer, by its id, which holds it if it was given on the same scale."""
        records = {token: self._signer.open(token) for token in files}
        given = {t: r for t, r in records.items() if r.scale == tenant.plan.scale}
        asked = [token for token in files if token not in given]
        scored = rescore(self._decoder, tenant, [files[token] for token in asked])
        answers = {token: (record.predicted, record.score) for token, record in given.items()}
        return answers | {asked[place]: answer for place, answer in scored.items()}

    def _test(self, answers: list[_Answered], new: Tenant, key: str | None) -> Certificate:
        name, plan, count = new.name, new.plan, len(answers)
        missing = sum(own.row.status != "labelled" or not own.new for own in answers)
        outcome = Certificate(name, False, "", count, missing)
        if plan.policy.threshold is not None:
            return replace(outcome, summary="A plain `threshold` promises nothing to certify.")
        if count - missing < FEWEST_LABELS:  # It has read no label, so it is no test.
            return replace(
                outcome,
                summary=f"It has {count - missing:,} labelled pictures that may certify, since its "
                f"traffic last shifted, and it takes at least {FEWEST_LABELS}. Label more audited "
                "ones, and test this version again.",
            )
        times = np.array([own.row.issued_at for own in answers])
        predicted, scores = np.array([own.new or (0, np.nan) for own in answers]).T
        is_right = np.array([_is_right(own.row, own.new, new) for own in answers])
        nonces = [own.row.nonce for own in answers]
        question = short_digest(plan.scale, repr(plan.decider.rule), nonces, is_right.tolist())
        chance = self._store.chance(name, times[0], question)
        labels = as_labels(plan.scale, times, scores, predicted.astype(int), is_right, chance)
        tested = self._plan(new, labels)
        certified, version = tested.calibration == "certified", new.runtime.version
        self._store.record(
            **{"tenant": name, "question": question, "model": version.model},
            version=version.number,
            last_picture_at=float(times[-1]),
            failure_chance=chance,
            is_certified=certified,
        )
        if not certified:
            why = explain_refusal(tested.decider.table, tested.decider.rule, tested.labels, labels)
            gaps = f" {missing:,} pictures count as wrong, since they were skipped or erased."
            return replace(outcome, summary=why + gaps * bool(missing), failure_chance=chance)
        self._recalibrator.install(name, new.runtime.model.digest, labels, key)
        coverage = round(tested.expected_coverage, 4)
        summary = f"Certified on {count:,} of its own pictures, of which it accepts {coverage:.1%}."
        return Certificate(name, True, summary, count, missing, coverage, chance)

    def _plan(self, tenant: Tenant, labels: AuditedLabels) -> Plan:
        """A tenant's plan on these labels alone."""
        runtime, plan = tenant.runtime, tenant.plan
        planner = self._tenants.planner(runtime)
        tested = planner.plan(plan.policy, runtime.adapters.active, plan.source, labels)
        if not tested.decider.audited:
            raise Conflict("Its adapters or its table changed during the test. Test it again.")
        return tested


def _has_seen(tenant: Tenant, row: AnyRow, content: bytes) -> bool:
    """Whether a version was trained or calibrated on a picture, by its file or by its view."""
    seen, steps = tenant.runtime.fingerprints, tenant.runtime.preprocessing
    own = row.image, row.picture, file_fingerprint(content)
    return any(map(seen.has_seen, own)) or seen.has_seen(
        fingerprint(decode_view(content, steps, None))
    )


def _is_right(row: AnyRow, answer: tuple[int, float] | None, tenant: Tenant) -> bool:
    if not (answer and row.label):
        return False
    labels = tenant.runtime.labels
    given = labels[answer[0]]
    # Two tenants may spell one new class differently.
    return given == row.label or (row.label not in labels and fold(given) == fold(row.label))


def _since_the_shift(answers: list[_Answered], present: Tenant) -> list[_Answered]:
    """The shift is found from the present version's answers, so the new one's cannot move it."""
    places = [place for place, own in enumerate(answers) if own.present]
    if not (scored := [answers[place] for place in places]):
        return answers
    times = np.array([own.row.issued_at for own in scored])
    scores = np.array([own.present[1] for own in scored if own.present])
    is_labelled = np.array([own.row.status == "labelled" for own in scored])
    answered = np.array([own.present[0] for own in scored if own.present])
    threshold = present.plan.decider.threshold.for_classes(answered)
    wrong = np.array([not _is_right(own.row, own.present, present) for own in scored])
    start = last_shift(present, times, scores, is_labelled & (scores >= threshold), wrong)
    return answers[[0, *places[1:], len(answers)][start] :]


def _shadow_rows(answers: list[_Answered], present: Tenant, new: Tenant) -> Iterator[ShadowAnswer]:
    for row, *both in answers:
        for tenant, answer in zip((present, new), both, strict=True):
            if answer:
                facts = row.nonce, row.issued_at, row.image, True
                label = tenant.runtime.labels[answer[0]]
                yield ShadowAnswer(row.tenant, tenant.plan.scale, *facts, label, answer[1])
