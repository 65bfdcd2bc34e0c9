from dataclasses import replace

import numpy as np
import pytest

from tests.support.tables import simulate
from trustlora.decision.rule import Rule
from trustlora.decision.traffic import Traffic
from trustlora.decision.tune import best_point, tuning_curve

RULE = Rule("max_risk", 0.05, "fused", Traffic(0.3, 0.1))


@pytest.fixture
def tables():
    plain = simulate(np.random.default_rng(0))
    sharper = {"fused": plain.scores["fused"] - 2 * plain.wrong}
    return {0: plain, 0.5: plain, 1: replace(plain, scores=sharper)}


def best(tables, rule=RULE, present=0.5):
    return best_point(tuning_curve(tables, rule), rule, present).alpha


@pytest.mark.parametrize(("name", "value"), [("max_risk", 0.05), ("coverage", 0.8)])
def test_the_better_ranking_wins(tables, name, value):
    assert best(tables, replace(RULE, name=name, value=value)) == 1


def test_a_tie_keeps_the_present_alpha(tables):
    del tables[1]
    assert (best(tables, present=0.5), best(tables, present=0.1)) == (0.5, 0)


@pytest.mark.parametrize(
    ("name", "value"), [("max_risk", 0.05), ("coverage", 0.8), ("threshold", 0.9)]
)
def test_the_images_that_certify_have_no_say(tables, name, value):
    def spoiled(table):
        fused, predicted = (
            np.where(table.fits, c, 7) for c in (table.scores["fused"], table.predicted)
        )
        return replace(table, scores={"fused": fused}, predicted=predicted)

    rule = replace(RULE, name=name, value=value)
    changed = {alpha: spoiled(table) for alpha, table in tables.items()}
    assert tuning_curve(changed, rule) == tuning_curve(tables, rule)


def test_with_nothing_to_certify_an_estimate_ranks_the_mixes(tables):
    synthetic = {alpha: replace(table, real_unknowns=False) for alpha, table in tables.items()}
    assert {point.expected_coverage for point in tuning_curve(synthetic, RULE)} == {0}
    assert best(synthetic, replace(RULE, allow_estimate=True)) == 1
