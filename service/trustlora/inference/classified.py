"""Turns a job's arrays into each request's decisions, and those into its signed reply.

A front end and the service's own pipeline both answer with this code.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.decider import NO_DECISIONS, Decisions, Reason
from trustlora.engine.results import Results, are_finite
from trustlora.errors import InvalidPolicy, TrustLoraError
from trustlora.feedback.prediction_ids import PredictionIdSigner, PredictionRecord
from trustlora.images.preprocess import Pixels
from trustlora.inference.answers import Answer, Candidate, Prediction, Trust, Verdict
from trustlora.inference.decoder import Decoded, File, Outcome
from trustlora.inference.observations import AnsweredImage, Assessment, Observation
from trustlora.inference.snapshot import PlanSnapshot

_NO_ARRAYS = np.zeros((0, 1)), np.zeros((0, 1)), np.zeros(0, np.uint8)

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Classified:
    """What a plan makes of a request's files. Of those, n gave outputs, and the rest errors."""

    plan: PlanSnapshot
    inputs: list[Decoded]
    """(n,)"""
    logits: Floats
    """(n, classes)"""
    probabilities: Floats
    """(n, classes)"""
    features: Floats
    """(n, width)"""
    thumbnails: Pixels
    """(n, 8, 8, 3)"""
    decisions: Decisions
    errors: dict[int, TrustLoraError]
    """By the file's position in the request."""

    @property
    def lone_error(self) -> TrustLoraError | None:
        """That of a request's only image, which fails the request. Among several it does not."""
        return self.errors[0] if not self.inputs and len(self.errors) == 1 else None

    def observation(self) -> Observation:
        decided, fingerprints = self.decisions, [decoded.fingerprint for decoded in self.inputs]
        columns = decided.scores.tolist(), decided.labels.tolist(), decided.reasons
        return Observation(fingerprints, self.thumbnails.tobytes(), *columns)

    def verdicts(self, top_k: int, *, withheld_for: Reason | None = None) -> list[Verdict]:
        """A verdict for each of the n images. An alarm may be a reason to reject them all."""
        decided, labels, threshold = self.decisions, self.plan.labels, self.plan.decider.threshold
        verdicts = []
        # Most requests have one image, for which `item` is far quicker than work on whole arrays.
        for row, decoded in enumerate(self.inputs):
            classes = [decided.labels.item(row)]
            if top_k > 1:
                classes = (-self.logits[row]).argsort(kind="stable")[:top_k].tolist()
            confidence, score = decided.confidences.item(row), decided.scores.item(row)
            reason = decided.reasons[row] or withheld_for
            top = [Candidate(labels[own], self.probabilities.item(row, own)) for own in classes]
            decision: Literal["accept", "reject"] = "reject" if reason else "accept"
            least = threshold.by_class.get(classes[0], threshold.score)
            facts = top[0].label, decision, reason, confidence, score, least, top
            verdicts.append(Verdict(*facts, image_warning=decoded.warning))
        return verdicts

    def with_errors(self, results: Sequence[_Result]) -> list[_Result | TrustLoraError]:
        """The n results, with each error put back in its file's position."""
        merged: list[_Result | TrustLoraError] = list(results)
        for position in sorted(self.errors):
            merged.insert(position, self.errors[position])
        return merged

    def signed(
        self,
        signer: PredictionIdSigner,
        assessment: Assessment,
        files: Sequence[File],
        *,
        tenant: str,
        revision: int,
        top_k: int,
        reference: str | None,
        trusts: Sequence[Trust] | None = None,
    ) -> tuple[Prediction, list[AnsweredImage]]:
        """The reply, and those of its images that review or a shadow may want."""
        plan, answers, wanted = self.plan, [], []
        verdicts = self.verdicts(top_k, withheld_for=assessment.withholds_for)
        places = (place for place in range(len(files)) if place not in self.errors)
        rows = zip(verdicts, places, assessment.pictures, assessment.audits, strict=True)
        for row, (verdict, place, picture, audit) in enumerate(rows):
            series, accepted_so_far, rejected_so_far = audit or (0, 0, 0)
            record = PredictionRecord(
                tenant=tenant,
                label_set=plan.label_set,
                issued_at=time.time(),
                revision=revision,
                scale=plan.scale,
                promise=plan.promise,
                reference=plan.reference,
                max_risk=plan.max_risk,
                predicted=int(self.decisions.labels[row]),
                score=verdict.score,
                confidence=verdict.confidence,
                accepted=verdict.reason is None,
                withheld=verdict.reason in ("drift", "broken"),
                audit=audit is not None,
                image=picture,
                series=series,
                accepted_so_far=accepted_so_far,
                rejected_so_far=rejected_so_far,
                caller_reference=reference,
                position=None if reference is None else place,
            )
            token, trust = signer.sign(record), trusts[row] if trusts else None
            answers.append(Answer(**vars(verdict), id=token, audit=record.audit, trust=trust))
            if plan.has_shadow or (plan.keeps_images and (verdict.reason or record.audit)):
                file = files[place]
                assert isinstance(file, bytes)
                # The rows are copied, to let the batch go.
                arrays = self.thumbnails[row].copy(), self.features[row].copy()
                wanted.append(AnsweredImage(record, token, verdict.reason, file, *arrays))
        prediction = Prediction(
            tenant=tenant,
            revision=revision,
            model=plan.model,
            version=plan.version,
            alpha=plan.alpha,
            mix=plan.mix,
            calibration=assessment.calibration,
            calibrated_on=plan.calibrated_on,
            warning=assessment.warning,
            drift=assessment.drift,
            results=self.with_errors(answers),
        )
        return prediction, wanted


def inputs_of(outcomes: Sequence[Outcome]) -> list[Pixels | bytes]:
    """The images that a request adds to a job."""
    return [outcome.image for outcome in outcomes if isinstance(outcome, Decoded)]


def classify(
    plan: PlanSnapshot, requests: Sequence[Sequence[Outcome]], results: Results
) -> list[Classified | Exception]:
    """Decides once on a job of the requests' decoded images, and gives each request its part.

    A defect or an overflow fails only the request whose image met it.
    """
    *outputs, thumbnails = results.arrays or _NO_ARRAYS
    outputs = [array.astype(np.float64) for array in outputs]
    is_sound = are_finite(outputs)
    logits, features, *others = outputs if is_sound else map(_zeroed, outputs)
    decided = plan.decider.decide(logits, features, *others) if len(logits) else NO_DECISIONS
    # SciPy's softmax would take longer than all the rest of a verdict.
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)

    found: list[Classified | Exception] = []
    position = row = 0
    for outcomes in requests:
        inputs, errors, failure = [], {}, None
        for place, outcome in enumerate(outcomes):
            error: Exception | None
            if isinstance(outcome, Decoded):
                error, position = results.errors.get(position), position + 1
                if error is None:
                    inputs.append(outcome)
            else:
                error = outcome
            if isinstance(error, TrustLoraError):
                errors[place] = error
            else:
                failure = failure or error
        rows = slice(row, row := row + len(inputs))
        if not (failure or is_sound or are_finite(array[rows] for array in outputs)):
            failure = InvalidPolicy(
                f"The mix {plan.mix} overflows the network. Lower the policy's weights, "
                "or roll the adapter back."
            )
        arrays = logits[rows], probabilities[rows], features[rows], thumbnails[rows]
        columns = decided.labels[rows], decided.scores[rows], decided.confidences[rows]
        own = Decisions(*columns, decided.reasons[rows])
        found.append(failure or Classified(plan, inputs, *arrays, own, errors))
    return found


def _zeroed(array: Floats) -> Floats:
    return np.where(np.isfinite(array), array, 0)
