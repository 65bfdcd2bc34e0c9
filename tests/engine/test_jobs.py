from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.engine.jobs import FairQueue, Job, Results, withdraw
from trustlora.errors import Unavailable
from trustlora.lora.mix import Mix


@dataclass(frozen=True)
class Executor:
    batch_size: int = 100


EXECUTOR = Executor()


def job_of(tenant, mix, count, executor=EXECUTOR):
    return Job(executor, tenant, Mix(mix, ()), [f"{tenant}{number}" for number in range(count)])


def queue_of(*jobs, batches_before_background=7):
    queue = FairQueue(batches_before_background)
    for job in jobs:
        queue.put(job if isinstance(job, Job) else job_of(*job))
    return queue


def drain(queue, most, **options):
    queue.close()
    return list(iter(lambda: queue.take(most, **options), None))


def tenants_in(batch):
    return [job.tenant for job, _, size in batch.parts for _ in range(size)]


@pytest.mark.parametrize("tenant", ["quiet", "flood"])
def test_a_lone_request_on_a_cold_mix_is_served_within_two_batches(tenant):
    batches = drain(queue_of(("flood", "warm", 500), (tenant, "cold", 1)), 8)
    assert [mix.id for mix in batches[1].mixes] == ["cold"]


def test_many_mixes_earn_a_tenant_no_extra_turns():
    lines = [("greedy", str(number), 8) for number in range(20)]
    batches = drain(queue_of(*lines, ("modest", "own", 24)), 8)
    assert [tenants_in(batch)[0] for batch in batches[:6]] == ["greedy", "modest"] * 3


def test_a_batch_holds_one_mix_and_tenants_share_it_in_order():
    batches = drain(queue_of(("a", "x", 3), ("b", "y", 2), ("c", "x", 3)), 4)
    assert [batch.images for batch in batches] == [
        ["a0", "a1", "a2", "c0"],
        ["b0", "b1"],
        ["c1", "c2"],
    ]


def test_a_mixed_batch_takes_the_tenants_in_turn_until_it_is_full():
    queue = queue_of(("a", "x", 2), ("b", "y", 1), ("c", "z", 3), (None, "table", 1))
    assert tenants_in(queue.take(4, mixed=True)) == ["a", "a", "b", "c"]
    assert len(queue) == 3


def test_a_batch_is_one_models_and_within_its_size_and_the_other_model_is_next():
    small = Executor(batch_size=2)
    queue = queue_of(("a", "x", 5), ("b", "x", 3, small), ("c", "y", 1))
    batches = drain(queue, 8, mixed=True)
    assert [tenants_in(batch) for batch in batches] == [[*"aaaaac"], [*"bb"], ["b"]]
    assert [batch.executor for batch in batches] == [EXECUTOR, small, small]


def test_no_more_of_a_cancelled_job_reaches_a_batch():
    jobs = [job_of("a", "x", 6), job_of("b", "y", 1), job_of("c", "z", 1)]
    queue = queue_of(*jobs)
    assert len(queue.take(4).images) == 4
    assert jobs[0].future.cancel()
    assert jobs[1].future.cancel()
    assert [batch.images for batch in drain(queue, 4)] == [["c0"]]
    assert len(queue) == 0
    with pytest.raises(Unavailable):
        queue.put(jobs[2])


@pytest.mark.parametrize(("ahead", "turns"), [(7, [7, 15, 23]), (1, [1, 3, 5])])
def test_background_work_yields_to_tenants_but_is_not_starved(ahead, turns):
    queue = queue_of((None, "table", 24), ("flood", "warm", 400), batches_before_background=ahead)
    assert [i for i, batch in enumerate(drain(queue, 8)) if None in tenants_in(batch)] == turns
    assert len(drain(queue_of((None, "a", 3), (None, "b", 3)), 8)) == 2


def test_only_a_quiet_tenant_beside_a_flood_takes_the_express_lane():
    queue = queue_of(("flood", "x", 20), (None, "x", 1), ("quiet", "x", 1), ("quiet", "y", 2))
    assert queue.take_quiet(most=4, flood=21) is None
    assert queue.take_quiet(most=2, flood=20) is None
    assert tenants_in(queue.take_quiet(most=4, flood=20)) == ["quiet"] * 3
    assert len(queue) == 21


JOBS = st.tuples(
    st.sampled_from([None, "a", "b", "c"]),
    st.sampled_from("xy"),
    st.lists(st.booleans(), min_size=1, max_size=9),
    st.sampled_from([EXECUTOR, Executor(batch_size=3)]),
)


@given(st.lists(JOBS, max_size=8), st.integers(1, 7), st.booleans(), st.randoms())
def test_each_job_gets_its_own_rows_and_errors_however_it_is_batched(specs, most, mixed, random):
    """An image is a number here, and a negative one fails."""
    numbers = iter(range(1, 100))
    jobs = [
        Job(executor, tenant, Mix(mix, ()), [next(numbers) * (-1) ** fails for fails in images])
        for tenant, mix, images, executor in specs
    ]
    batches = drain(queue_of(*jobs), most, mixed=mixed)
    random.shuffle(batches)
    for batch in batches:
        assert len(batch.images) <= min(most, batch.executor.batch_size)
        assert all(job.executor is batch.executor for job, _, _ in batch.parts)
        errors = {place: ValueError(n) for place, n in enumerate(batch.images) if n < 0}
        rows = np.array([n for n in batch.images if n > 0])
        batch.deliver(Results(len(batch.images), (rows,) if len(rows) else (), errors))
    for job in jobs:
        results = job.future.result(0)
        rows = iter(results.arrays[0] if results.arrays else ())
        errors = {place: error.args[0] for place, error in results.errors.items()}
        assert [errors.get(place) or next(rows) for place in range(results.size)] == job.images
        assert next(rows, None) is None


@given(st.sets(st.integers(0, 9)), st.integers(1, 12))
def test_withdrawn_images_never_run_and_the_others_keep_their_rows(withdrawn, most):
    job = Job(EXECUTOR, "a", Mix("mix", ()), list(range(10)))
    queue = queue_of(job)
    withdraw(job.future, withdrawn)
    for batch in drain(queue, most):
        assert not withdrawn & set(batch.images)
        batch.deliver(Results(len(batch.images), (np.array(batch.images),), {}))
    results = job.future.result(0)
    assert (set(results.errors), len(queue)) == (withdrawn, 0)
    assert [row for array in results.arrays for row in array] == sorted({*range(10)} - withdrawn)
