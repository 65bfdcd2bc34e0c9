from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from trustlora.inference.decoding_lane import DecodingLane

BUDGET = 10
TENANTS, COSTS = st.sampled_from("abc"), st.integers(1, 12)
STEPS = st.one_of(
    st.tuples(st.just("put"), TENANTS, COSTS),
    st.tuples(st.sampled_from(["take", "take", "release", "hold", "discard"]), TENANTS, COSTS),
)


@given(st.lists(STEPS, min_size=20, max_size=80))
def test_the_budget_holds_turns_are_fair_and_everything_is_served(steps):
    lane, held = DecodingLane(BUDGET), []
    waiting = {tenant: [] for tenant in "abc"}
    overtaken = {tenant: Counter() for tenant in "abc"}

    def take():
        (tenant, number), cost = lane.take()
        assert (number, cost) == waiting[tenant].pop(0)
        held.append(cost)
        for other, counts in overtaken.items():
            if other == tenant or not waiting[other]:
                counts.clear()
            else:
                counts[tenant] += 1
                assert counts[tenant] == 1

    for number, (step, tenant, cost) in enumerate(steps):
        if step == "put":
            lane.put(tenant, [(tenant, number)], cost)
            waiting[tenant].append((number, cost))
        elif step == "take" and lane._is_ready():
            take()
        elif step == "release" and held:
            lane.release(held.pop(cost % len(held)))
        elif step == "hold" and lane.try_hold(cost):
            held.append(cost)
        elif step == "discard":
            lane.discard(tenant, lambda item: item[1] % 2)
            waiting[tenant] = [own for own in waiting[tenant] if not own[0] % 2]
            if not waiting[tenant]:
                overtaken[tenant].clear()
        assert lane.held == sum(held)
        assert lane.held <= BUDGET or len(held) == 1

    lane.close()
    while any(waiting.values()):
        while held:
            lane.release(held.pop())
        assert lane._is_ready()
        take()
    assert lane.take() is None
