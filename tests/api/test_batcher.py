"""A front end's batcher and the service's host, joined in one event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from tests.support import pictures
from tests.support.devices import admitted, held
from tests.support.running import serving
from trustlora.api.front_ends import remote_pipeline
from trustlora.api.front_ends.arena import ArenaReader, ArenaWriter, arena_file
from trustlora.api.front_ends.link import Link
from trustlora.api.front_ends.messages import Configure, Describe, Run
from trustlora.api.front_ends.prediction_host import PredictionHost
from trustlora.api.front_ends.service_client import ServiceClient
from trustlora.errors import InvalidImage

pytestmark = [pytest.mark.one_path, pytest.mark.xdist_group("batcher")]
JPEGS = [pictures.encode(pictures.noise(40, 30, seed), "JPEG") for seed in range(12)]


@pytest.fixture(scope="module")
def client(model_folder, tmp_path_factory):
    """Its JPEGs need no decoder's thread, so requests that begin together are ready together."""
    options = {"decoder": "device", "max_batch_size": 8}
    with serving(model_folder, tmp_path_factory.mktemp("state"), **options) as client:
        client.policy("other", alpha=1, threshold=0.5)
        yield client
        client.service.metrics.front_end_images.reset()


@asynccontextmanager
async def joined(service, arena_bytes=1 << 20):
    """(predict, the messages that the service has had)."""
    ours, theirs, messages = Link(), Link(), []
    with arena_file() as file:
        file.truncate(arena_bytes)
        host = PredictionHost(service, theirs, ArenaReader(file.fileno()))
        asker = ServiceClient(ours, ArenaWriter(file.fileno()))

    def take(message):
        messages.append(message)
        host.take(message)

    ends = socket.socketpair()
    await ours.open(ends[0], asker.take)
    await theirs.open(ends[1], take)
    configuration = Configure(service.settings, service.signer.secret, 1, 10**6)
    pipeline = remote_pipeline.RemotePipeline(asker, configuration)
    try:
        yield (lambda tenant, *files: pipeline.predict(None, tenant, files)), messages
        assert not asker.arena._taken
    finally:
        pipeline._decoder.close()
        ours._transport.close()
        await theirs.closed
    assert (host._tickets, host._tasks, service.admission.queue.total) == ({}, {}, 0)


def jobs_in(messages):
    return [own.counts for own in messages if isinstance(own, Run)]


def scores(predictions):
    return [answer.score for own in predictions for answer in own.results]


@pytest.mark.parametrize("arena_bytes", [1 << 20, 0], ids=["room", "no room"])
def test_requests_share_a_job_for_each_tenant_and_batch_and_get_their_own_rows(client, arena_bytes):
    tenants = ["default"] * 10 + ["other"] * 2
    expected = [client.scores(file, tenant=t)[0] for t, file in zip(tenants, JPEGS, strict=True)]

    async def ask():
        async with joined(client.service, arena_bytes) as (predict, messages):
            await asyncio.gather(predict("default", JPEGS[0]), predict("other", JPEGS[0]))
            messages.clear()
            found = await asyncio.gather(*map(predict, tenants, JPEGS))
            assert jobs_in(messages) == [[1] * 8, [1] * 2, [1] * 2]
            return found

    assert scores(asyncio.run(ask())) == pytest.approx(expected, abs=0.05)


def test_in_a_shared_job_a_cancel_or_a_damaged_file_touches_only_its_own_request(client):
    damaged = JPEGS[0][: JPEGS[0].index(b"\xff\xda") + 14] + b"\xff\xc0" * 9 + b"\xff\xd9"
    expected = client.scores(JPEGS[1], JPEGS[4])

    async def ask(gate):
        async with joined(client.service) as (predict, messages):
            first = asyncio.create_task(predict("default", JPEGS[0]))
            await asyncio.to_thread(gate.reached.wait)
            bodies = [JPEGS[1]], JPEGS[2:4], [damaged], [JPEGS[4]]
            tasks = [asyncio.create_task(predict("default", *files)) for files in bodies]
            while len(jobs_in(messages)) < 2:
                await asyncio.sleep(0.01)
            tasks.pop(1).cancel()
            while admitted(client) > 4:
                await asyncio.sleep(0.01)
            gate.opened.set()
            assert jobs_in(messages) == [[1], [1, 2, 1, 1]]
            return await asyncio.gather(first, *tasks, return_exceptions=True)

    with held(client) as gate:
        _, before, failed, after = asyncio.run(ask(gate))
    assert gate.images == 4
    assert isinstance(failed, InvalidImage)
    assert scores([before, after]) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("room", "fetches"), [(1 << 30, 2), (1, 4)])
def test_a_snapshot_is_fetched_once_unless_it_had_to_make_room(client, monkeypatch, room, fetches):
    monkeypatch.setattr(remote_pipeline, "_MOST_SNAPSHOT_BYTES", room)

    async def ask():
        async with joined(client.service) as (predict, messages):
            for tenant in ("default", "other") * 2:
                found = await asyncio.gather(*(predict(tenant, file) for file in JPEGS[:3]))
                assert {own.alpha for own in found} == {1 if tenant == "other" else 0.5}
            return sum(isinstance(own, Describe) for own in messages)

    assert asyncio.run(ask()) == fetches
