"""A front end's pipeline: it decodes, scores and signs, and asks the service for the rest."""

import asyncio
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trustlora.api.front_ends import messages
from trustlora.api.front_ends.batcher import Batcher
from trustlora.api.front_ends.service_client import ServiceClient
from trustlora.errors import TrustLoraError
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.inference.answers import Prediction
from trustlora.inference.decoder import DecoderPool, File, Outcome, Outsized
from trustlora.inference.futures import result_of
from trustlora.inference.snapshot import PlanSnapshot
from trustlora.settings import MIB

_MOST_SNAPSHOT_BYTES = 32 * MIB


@dataclass
class _Entry:
    token: int
    pickled: asyncio.Future[bytes] | None
    plan: PlanSnapshot | None = None
    size: int = 0


class SnapshotCache:
    """Each tenant's latest `PlanSnapshot`. The least recently used leave first.

    Nothing here is ever invalidated. Admission gives every request the token of its tenant's
    present state, so a change holds for the very next request.
    """

    def __init__(self, service: ServiceClient) -> None:
        self._service = service
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._bytes = 0

    async def get(self, tenant: str, token: int, ticket: int) -> PlanSnapshot:
        entry = self._entries.get(tenant)
        if entry is None or entry.token != token:
            self._bytes -= entry.size if entry else 0
            asked = self._service.ask(messages.Describe(self._service.next_number(), ticket))
            entry = self._entries[tenant] = _Entry(token, asked)
        self._entries.move_to_end(tenant)
        if entry.pickled:
            pickled = await asyncio.shield(entry.pickled)  # Other requests may wait for it too.
            if entry.pickled:
                entry.plan, entry.pickled = pickle.loads(pickled), None
                if self._entries.get(tenant) is entry:
                    entry.size, self._bytes = len(pickled), self._bytes + len(pickled)
                while self._bytes > _MOST_SNAPSHOT_BYTES and len(self._entries) > 1:
                    self._bytes -= self._entries.popitem(last=False)[1].size
        assert entry.plan
        return entry.plan


class RemotePipeline:
    """`InferencePipeline.predict`, in a process that has neither the device nor the tenants."""

    def __init__(self, service: ServiceClient, configuration: messages.Configure) -> None:
        settings = configuration.settings
        self._service = service
        self._signer = PredictionIdSigner(configuration.signing_secret)
        self._decoder = DecoderPool(settings, configuration.cores, takes_outsized=False)
        self._decoder.set_budget(configuration.decoding_pixels)
        self._snapshots = SnapshotCache(service)
        self._batcher = Batcher(service, settings.max_batch_size)

    async def predict(
        self,
        key_digest: str | None,
        name: str,
        files: Sequence[File],
        *,
        alpha: float | None = None,
        version: int | None = None,
        top_k: int = 1,
        trust: bool = False,
        reference: str | None = None,
    ) -> Prediction:
        """Answers a request under its tenant's own plan, and leaves any other to the service."""
        service, ticket, admitted = self._service, self._service.next_number(), None
        try:
            begun = self._batcher.begin_preparing()
            try:
                if alpha is None and version is None and not trust:
                    admitted = await service.ask(
                        messages.Admit(ticket, key_digest, name, len(files))
                    )
                if admitted:
                    token, revision = admitted
                    plan = await self._snapshots.get(name, token, ticket)
                    outcomes = await self._decode(ticket, plan, name, files)
            finally:
                self._batcher.end_preparing()
            if admitted is None:
                options = {
                    "alpha": alpha,
                    "version": version,
                    "top_k": top_k,
                    "trust": trust,
                    "reference": reference,
                }
                return await self._predict_there(ticket, key_digest, name, files, options)
            found, assessment = await self._batcher.add(token, plan, ticket, outcomes, begun)
            prediction, wanted = found.signed(
                self._signer,
                assessment,
                files,
                tenant=name,
                revision=revision,
                top_k=top_k,
                reference=reference,
            )
            if wanted:  # It is awaited, so that a caller finds its picture in the queue at once.
                parcel = service.arena.put([image.file for image in wanted])
                bare = [image._replace(file=b"") for image in wanted]
                await service.ask(
                    messages.Offer(service.next_number(), ticket, bare, parcel), parcel
                )
            return prediction
        finally:
            service.send(messages.Release(ticket))

    async def _decode(
        self, ticket: int, plan: PlanSnapshot, name: str, files: Sequence[File]
    ) -> list[Outcome]:
        outcomes = await result_of(self._decoder.submit(plan, name, files, needs_pixels=False))
        outsized = {
            place: file
            for place, file in enumerate(files)
            if isinstance(outcomes[place], Outsized) and isinstance(file, bytes)
        }
        if outsized:
            service = self._service
            parcel = service.arena.put(list(outsized.values()))
            decoded = service.ask(messages.Decode(service.next_number(), ticket, parcel), parcel)
            for place, outcome in zip(outsized, await decoded, strict=True):
                outcomes[place] = outcome
        return outcomes

    def _predict_there(
        self,
        ticket: int,
        key_digest: str | None,
        name: str,
        files: Sequence[File],
        options: dict[str, Any],
    ) -> asyncio.Future[Prediction]:
        errors = {place: own for place, own in enumerate(files) if isinstance(own, TrustLoraError)}
        parcel = self._service.arena.put([own if isinstance(own, bytes) else b"" for own in files])
        question = messages.Predict(ticket, key_digest, name, parcel, errors, options)
        return self._service.ask(question, parcel)
