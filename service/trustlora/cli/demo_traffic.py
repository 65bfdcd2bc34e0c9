"""The demo's tenants, and the traffic that it sends them over HTTP as any caller would."""

import io
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image

from trustlora.datasets import samples
from trustlora.datasets.corruptions import CORRUPTIONS, corrupt
from trustlora.datasets.reader import read_view
from trustlora.errors import Conflict, InvalidImage, TrustLoraError
from trustlora.images.preprocess import Pixels, Preprocessing

_SEVERITY = 5


@dataclass(frozen=True)
class Phase:
    """A stretch of traffic: its length, and its shares of corrupted and unknown images."""

    description: str
    rounds: int
    corrupted: float = 0
    unknown: float = 0


_CLEAN = Phase("clean", 25, corrupted=0.1, unknown=0.1)
_PHASES = (
    _CLEAN,
    Phase("badly corrupted", 25, corrupted=0.9, unknown=0.1),
    Phase("mostly of unknown classes", 50, corrupted=0.1, unknown=0.7),
    Phase("clean again", 125, corrupted=0.1, unknown=0.1),
)


@dataclass(frozen=True)
class DemoTenant:
    """One of the demo's tenants: its policy, its load, and whether its traffic shifts."""

    name: str
    images_a_round: int
    shifts: bool
    policy: dict[str, Any]


TENANTS = (
    DemoTenant("loading-dock", 8, True, {"audit_rate": 0.5}),
    DemoTenant("inspection", 4, True, {"audit_rate": 0.2, "alpha": 0.75, "on_drift": "reject"}),
    DemoTenant("catalogue", 4, False, {"audit_rate": 0.5}),
)


@dataclass(frozen=True)
class Pictures:
    """The source of the demo's images. Where a list is empty, shipped photos stand in."""

    known: Sequence[tuple[Path, str]]
    unknown: Sequence[Path]
    preprocessing: Preprocessing

    def draw(self, phase: Phase, random: np.random.Generator) -> tuple[Pixels, str | None]:
        """A random view (S, S, 3) and its true label, which is None for an unknown class."""
        luck = random.random()
        if luck < phase.unknown and self.unknown:
            return self._view(self.unknown[int(random.integers(len(self.unknown)))]), None
        if luck < phase.unknown:
            return self.preprocessing.view(samples.a_stranger(random)), None
        if self.known:
            path, label = self.known[int(random.integers(len(self.known)))]
            view = self._view(path)
        else:
            view, label = self.preprocessing.view(samples.a_cat(random)), "cat"
        if luck < phase.unknown + phase.corrupted:
            view = corrupt(view, str(random.choice(list(CORRUPTIONS))), _SEVERITY, random)
        return view, label

    def _view(self, path: Path) -> Pixels:
        try:
            return read_view(path, self.preprocessing)
        except TrustLoraError as error:
            raise InvalidImage(f"{path}: {error}") from None


class Traffic:
    """The demo's traffic generator, which sends requests and audit labels, and reports alarms."""

    def __init__(
        self, client: httpx.Client, pictures: Pictures, say: Callable[[str], None]
    ) -> None:
        self._client = client
        self._pictures = pictures
        self._say = say
        self._random = np.random.default_rng(0)
        self._alarms: dict[tuple[str, str], bool] = {}

    def send(self, rounds: int | None, interval: float, stop: threading.Event) -> None:
        """Creates the tenants, and sends a round each `interval` s until `rounds` or `stop`."""
        for tenant in TENANTS:
            policy = tenant.policy | {"allow_estimate": True}
            reply = self._client.put(f"/v1/tenants/{tenant.name}", json=policy)
            if reply.is_error:
                raise Conflict(
                    f"The demo cannot run on this model. {reply.json()['error']['message']}"
                )
        present = None
        for phase in itertools.islice(_rounds(), rounds):
            started = time.monotonic()
            if phase is not present:
                shifting = " and ".join(tenant.name for tenant in TENANTS if tenant.shifts)
                self._say(f"The traffic of {shifting} is {phase.description}.")
                present = phase
            for tenant in TENANTS:
                self._request(tenant, phase if tenant.shifts else _CLEAN)
            if stop.wait(max(started + interval - time.monotonic(), 0)):
                return

    def _request(self, tenant: DemoTenant, phase: Phase) -> None:
        try:
            drawn = [self._pictures.draw(phase, self._random) for _ in range(tenant.images_a_round)]
        except InvalidImage as error:
            return self._say(f"A request was skipped: {error}")
        files = [("file", _png(view)) for view, _ in drawn]
        reply = self._client.post("/v1/predict", files=files, headers={"X-Tenant": tenant.name})
        if reply.is_error:
            return  # The visitor may have deleted the tenant, or broken its mix on purpose.
        self._note(tenant.name, "drift alarm", reply.json()["drift"])
        answers = zip(reply.json()["results"], drawn, strict=True)
        items = [
            {"id": answer["id"], "label": truth}
            for answer, (_, truth) in answers
            if answer["audit"]
        ]
        audits: Mapping[str, Any] = self._client.post("/v1/feedback", json={"items": items}).json()
        for name, audit in audits.get("audits", {}).items():
            self._note(name, "error alarm, from audited labels,", audit["verdict"] == "broken")

    def _note(self, tenant: str, alarm: str, is_up: bool) -> None:
        if is_up != self._alarms.get((tenant, alarm), False):
            self._say(f"{tenant}: the {alarm} {'is UP' if is_up else 'has cleared'}.")
        self._alarms[tenant, alarm] = is_up


def _rounds() -> Iterator[Phase]:
    for phase in itertools.cycle(_PHASES):
        yield from itertools.repeat(phase, phase.rounds)


def _png(view: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(view).save(file, "PNG")
    return file.getvalue()
