"""The demo's loop: a new class arrives, and is grouped, labelled, learned and promoted."""

import io
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trustlora.client import Answer, Client
from trustlora.datasets import samples

TENANT, MODEL, NEW_CLASS = "sorting", "shop", "coffee"

_POLICY = {"max_risk": 0.1, "audit_rate": 0.5, "keep_images": "review"}
_NEW_SHARE = 0.35
_BEFORE, _AFTER, _AT_ONCE = 480, 96, 16
_LOOK_SECONDS = 1


class Interrupted(Exception):
    """The demo is stopping."""


class Loop:
    """Goes once round the loop through the Python client, on a model of its own."""

    def __init__(self, address: str, say: Callable[[str], None], stop: threading.Event) -> None:
        self._address = address
        self._say = say
        self._stop = stop
        self._random = np.random.default_rng(0)
        self._truths: dict[str, str] = {}

    def run(self, starter: Path) -> None:
        with Client(self._address, tenant=TENANT) as client:
            client.push(starter, MODEL)
            client.create_tenant(model=MODEL, **_POLICY)
            self._say(
                f"{TENANT} gets pictures of a cat, and of {NEW_CLASS}, which the model lacks."
            )
            self._send(client, _BEFORE)
            if groups := client.review_groups():
                ids = groups[0].ids
                share = np.mean([self._truths[id] == NEW_CLASS for id in ids])
                self._say(
                    f"The least familiar of {len(groups)} groups has {len(ids)} rejected pictures, "
                    f"and {share:.0%} are {NEW_CLASS}: {self._address}/dashboard#/review/{TENANT}"
                )
                self._wait(10)
            labels = {own.id: self._truths[own.id] for own in client.review_queue()}
            client.feedback(labels, new_classes=True)
            self._say(f"A script has given {len(labels)} labels, as people would. Improving ...")
            id = client.improve(MODEL, quick=True)
            while not (job := client.job(id)).has_ended:
                self._wait(_LOOK_SECONDS)
            for line in (job.error, *job.notes[:1], *(own.summary for own in job.certificates)):
                if line:
                    self._say(line)
            if job.version:
                client.promote(MODEL, job.version)
                self._say(f"Version {job.version} is live.")
                self._send(client, _AFTER)

    def _send(self, client: Client, count: int) -> None:
        accepted = wrong = 0
        for _ in range(count // _AT_ONCE):
            self._wait(0)
            files, truths = zip(*(self._picture() for _ in range(_AT_ONCE)), strict=True)
            reply = client.predict(*files)
            for answer, truth in zip(reply.results, truths, strict=True):
                assert isinstance(answer, Answer)
                self._truths[answer.id] = truth
                accepted += answer.accepted
                wrong += answer.accepted and answer.label != truth
        self._say(
            f"Version {reply.version} accepted {accepted / count:.0%} of {count} pictures, "
            f"{wrong} of them wrongly. It is {reply.calibration}."
        )

    def _picture(self) -> tuple[bytes, str]:
        is_new = self._random.random() < _NEW_SHARE
        picture = (samples.a_coffee if is_new else samples.a_cat)(self._random)
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue(), NEW_CLASS if is_new else "cat"

    def _wait(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Interrupted
