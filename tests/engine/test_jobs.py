import contextlib

import pytest

from trustlora.engine.jobs import FairQueue, Job
from trustlora.errors import Overloaded, Unavailable
from trustlora.lora.mix import Mix
from trustlora.tenants.admission import Admission


def queue_of(*lanes):
    queue = FairQueue()
    for tenant, mix, count in lanes:
        queue.put(Job(tenant, Mix(mix, ()), number) for number in range(count))
    return queue


def drain(queue, most):
    queue.close()
    return list(iter(lambda: queue.take(most), None))


@pytest.mark.parametrize("tenant", ["quiet", "flood"])
def test_a_lone_request_on_a_cold_mix_is_served_within_two_batches(tenant):
    batches = drain(queue_of(("flood", "warm", 500), (tenant, "cold", 1)), 8)
    assert [job.mix.id for job in batches[1]] == ["cold"]


def test_many_mixes_earn_a_tenant_no_extra_turns():
    lanes = [("greedy", str(number), 8) for number in range(20)]
    batches = drain(queue_of(*lanes, ("modest", "own", 24)), 8)
    assert [batch[0].tenant for batch in batches[:6]] == ["greedy", "modest"] * 3


def test_a_batch_holds_one_mix_and_tenants_share_it_in_order():
    batches = drain(queue_of(("a", "x", 3), ("b", "y", 2), ("c", "x", 3)), 4)
    assert [[f"{job.tenant}{job.image}" for job in batch] for batch in batches] == [
        ["a0", "a1", "a2", "c0"],
        ["b0", "b1"],
        ["c1", "c2"],
    ]


def test_a_mixed_batch_takes_the_tenants_in_turn_until_it_is_full():
    queue = queue_of(("a", "x", 2), ("b", "y", 1), ("c", "z", 3), (None, "table", 1))
    assert [job.tenant for job in queue.take(4, mixed=True)] == ["a", "a", "b", "c"]
    assert len(queue) == 3


def test_cancelled_jobs_never_reach_a_batch():
    queue, jobs = FairQueue(), [Job("a", Mix(mix, ()), mix) for mix in "xyz"]
    queue.put(jobs)
    jobs[0].outputs.cancel()
    assert [batch[0].image for batch in drain(queue, 4)] == ["y", "z"]
    with pytest.raises(Unavailable):
        queue.put(jobs)


def test_a_flood_leaves_room_for_others_and_room_comes_back():
    admission = Admission(8, "queue", "--queue-size")
    with contextlib.ExitStack() as held:
        held.enter_context(admission.hold("flood", 6))
        with pytest.raises(Overloaded):
            held.enter_context(admission.hold("flood", 1))
        held.enter_context(admission.hold("quiet", 2))
        with pytest.raises(Overloaded):
            held.enter_context(admission.hold("third", 1))
    with admission.hold("flood", 8):
        assert admission.total == 8


def test_background_work_yields_to_tenants_but_is_not_starved():
    batches = drain(queue_of((None, "table", 24), ("flood", "warm", 400)), 8)
    assert [turn for turn, batch in enumerate(batches) if batch[0].tenant is None] == [7, 15, 23]
    assert len(drain(queue_of((None, "a", 3), (None, "b", 3)), 8)) == 2
