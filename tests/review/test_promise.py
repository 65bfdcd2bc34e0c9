"""Roles never move, and a certificate on kept pictures keeps its promise."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from tests.support import pictures, tables
from tests.support.review import Shop
from trustlora.decision.audited import failure_chance
from trustlora.decision.rule import Rule
from trustlora.decision.thresholds import find_threshold
from trustlora.decision.traffic import Traffic
from trustlora.review.certifying import as_labels, reviewed_stretch
from trustlora.review.roles import draw_roles

RULE = Rule("max_risk", 0.1, "fused", Traffic(0.3, 0.1), False, None)
ERROR_RATES = (0.35, 0.25, 0.2)
"""Of each round's version."""


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1), st.integers(0, 30))
def test_a_picture_keeps_its_role_and_certifies_only_if_it_was_audited(frames, cut):
    numbers, audited = map(np.array, zip(*frames, strict=True))
    random, roles = np.random.default_rng(cut), np.full(len(frames), "", "U7")
    roles[: cut + 1] = draw_roles(*(own[: cut + 1] for own in (numbers, roles, audited)), random)
    later = draw_roles(numbers, roles, audited, random)
    assert (later[: cut + 1] == roles[: cut + 1]).all()
    for number in set(numbers):
        (role,) = set(later[numbers == number])
        assert role == "train" or audited[numbers == number].any()


@given(st.lists(st.booleans(), max_size=25))
def test_the_reviewed_stretch_is_the_best_of_all_runs(flags):
    signs = np.where(flags, 1, -1)
    ends = range(len(flags) + 1)
    best = max(signs[start:end].sum() for start in ends for end in ends)
    assert signs[reviewed_stretch(np.array(flags, bool))].sum() == best


def test_near_copies_share_a_role_across_tenants_and_after_their_first_has_gone(client):
    def sides(shop, files):
        results = client.predict(*files, tenant=shop.path.split("/")[-1])["results"]
        shop.give({own["id"]: "red" for own in results})
        archive = shop.export()
        by_file = {archive.read(path): path.split("/")[0] for path in archive.namelist()}
        return [by_file[file] for file in files]

    random = np.random.default_rng(3)
    scenes = [pictures.noise(16, 16, seed) for seed in range(40)]

    def frames():
        return [pictures.encode(pictures.another_frame(own, random, 2)) for own in scenes]

    first, second, third = (Shop(client, name, audit_rate=1) for name in "abc")
    earlier = sides(first, frames())
    assert set(earlier) == {"train", "test"}
    assert sides(second, frames()) == earlier
    client.service.review.store.expire(np.inf)
    pairs = zip(earlier, sides(third, frames()), strict=True)
    assert {after for before, after in pairs if before == "train"} == {"train"}


def run_exceeds(random, table, *, drops_the_missing=False):
    """Three rounds, in which a version is right on what it trained on, and errors go missing."""
    count = 500 * len(ERROR_RATES)
    luck, difficulty = random.normal(size=count), random.random(count)
    picture = np.repeat(np.arange(count), random.geometric(0.4, count))
    audited = random.random(len(picture)) < 0.3
    is_rejected = luck + tables.SEPARATION * (difficulty > 0.4) < 1.5
    is_kept = audited | is_rejected[picture]
    picture, audited = picture[is_kept], audited[is_kept]
    # People give up on the pictures that every version gets wrong, far more than on others.
    chances = np.outer([0.4, 0.03, 0.1], np.where(difficulty < min(ERROR_RATES), 1, 0.02))
    skipped, erased, passed_over = random.random((3, count)) < chances
    roles, outcomes = np.full(len(picture), "", "U7"), []
    for number, error_rate in enumerate(ERROR_RATES):
        so_far = picture < 500 * (number + 1)
        roles[so_far] = draw_roles(picture[so_far], roles[so_far], audited[so_far], random)
        wrong = (difficulty < error_rate) & ~np.isin(np.arange(count), picture[roles == "train"])
        scores = 0.8 * luck + 0.6 * random.normal(size=count) + tables.SEPARATION * ~wrong
        rows = np.unique(picture[(roles == "certify") & audited])
        rows = rows[reviewed_stretch(~passed_over[rows])]
        rows = rows[~(skipped | erased | passed_over)[rows]] if drops_the_missing else rows
        is_right = ~(wrong | skipped | erased | passed_over)[rows]
        given = np.where(erased, np.nan, scores)[rows], 0 * rows, is_right
        labels = as_labels("", rows.astype(float), *given, failure_chance(number))
        cut = find_threshold(table, RULE, None, labels).score
        if cut is not None:
            errors = error_rate * norm.sf(cut)
            risk = errors / (errors + (1 - error_rate) * norm.sf(cut - tables.SEPARATION))
            outcomes.append(risk > RULE.value)
    return outcomes


def test_in_500_runs_of_three_rounds_the_certified_risk_is_rarely_exceeded():
    random = np.random.default_rng(0)
    table = tables.simulate(random, 300, 100)
    runs = [run_exceeds(random, table) for _ in range(500)]
    print(
        f"Certified: {np.mean([*map(bool, runs)]):.1%}. Exceeded: {np.mean([*map(any, runs)]):.1%}."
    )
    assert np.mean([bool(run) for run in runs]) > 0.3
    assert np.mean([any(run) for run in runs]) <= 0.05
    careless = [any(run_exceeds(random, table, drops_the_missing=True)) for _ in range(50)]
    print(f"Exceeded with the missing pictures left out: {np.mean(careless):.0%}.")
    assert np.mean(careless) > 0.3
