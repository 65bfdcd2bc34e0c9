import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.tables import simulate, true_coverage_and_risk
from trustlora.decision.advice import explain_refusal, what_would_help
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.thresholds import Threshold
from trustlora.decision.traffic import Traffic

TRAFFIC = Traffic(0.3, 0.1)
LABELS = ["ok", "dent"]


def table(**options):
    return simulate(np.random.default_rng(0), **options)


def threshold(table, name, value, traffic=TRAFFIC, allow_estimate=False):
    return Decider(table, Rule(name, value, "fused", traffic, allow_estimate)).threshold


def test_more_unknowns_need_a_stricter_threshold():
    shares = (0, 0.1, 0.3)
    scores = [threshold(table(), "max_risk", 0.05, Traffic(0.3, u)).score for u in shares]
    assert scores[0] < scores[1] < scores[2]


def test_expected_coverage_is_close_to_the_truth():
    decider = Decider(table(), Rule("max_risk", 0.05, "fused", TRAFFIC))
    truth, _ = true_coverage_and_risk(decider.threshold.score, TRAFFIC)
    assert decider.expected_coverage == pytest.approx(truth, abs=0.025)


def test_too_few_images_give_an_estimate_only_where_that_is_allowed():
    few = table(known=60, unknown=20)
    assert threshold(few, "max_risk", 0.05) == Threshold(None, "none")
    assert threshold(few, "max_risk", 0.05, allow_estimate=True).standing == "estimated"
    assert threshold(few, "coverage", 0.99).standing == "estimated"


def test_unknowns_like_the_trained_ones_certify_only_traffic_without_unknowns():
    flattering = table(real_unknowns=False)
    assert threshold(flattering, "max_risk", 0.05).score is None
    assert "--unknown" in explain_refusal(
        flattering, Rule("max_risk", 0.05, "fused", TRAFFIC), LABELS
    )
    assert threshold(flattering, "max_risk", 0.05, allow_estimate=True).standing == "estimated"
    assert threshold(flattering, "coverage", 0.8).standing == "estimated"
    assert threshold(flattering, "max_risk", 0.05, Traffic(0.3, 0)).standing == "certified"


def test_a_refusal_offers_a_risk_that_certifies_and_a_number_of_images():
    few = table(known=300, unknown=100)
    message = explain_refusal(few, Rule("max_risk", 0.005, "fused", TRAFFIC), LABELS)
    best = float(re.search(r"certify ([\d.]+) at best", message)[1])
    assert threshold(few, "max_risk", best).standing == "certified"
    assert int(re.search(r"about ([\d,]+) images", message)[1].replace(",", "")) >= 598


def test_a_refusal_counts_all_the_images_and_names_the_scarce_kind():
    rule = Rule("max_risk", 0.005, "fused", TRAFFIC)
    message = explain_refusal(table(known=900, unknown=30), rule, LABELS)
    assert "Of its 930 calibration images" in message
    assert int(re.search(r"about ([\d,]+) images", message)[1].replace(",", "")) > 930 * 1.5
    assert "unknown-class images are the scarce ones" in message
    assert "scarce" not in explain_refusal(table(known=300, unknown=100), rule, LABELS)


def test_an_estimate_is_told_what_would_certify_it():
    rule = Rule("max_risk", 0.05, "fused", TRAFFIC, allow_estimate=True)
    assert "--unknown" in what_would_help(Decider(table(real_unknowns=False), rule), LABELS)[0]
    few = Decider(table(known=100, unknown=50), rule)
    assert few.threshold.standing == "estimated"
    assert "certify" in what_would_help(few, LABELS)[0]


def test_a_refusal_says_when_more_images_would_not_help():
    useless = replace(table(), scores={"fused": np.zeros(3500)})
    rule = Rule("max_risk", 0.05, "fused", TRAFFIC)
    assert "would not help" in explain_refusal(useless, rule, LABELS)
    assert threshold(useless, "max_risk", 0.05, allow_estimate=True).score is None
    assert "No threshold reaches" in explain_refusal(replace(useless, unseen=False), rule, LABELS)


def test_the_gain_from_twice_the_images_is_about_what_they_then_give():
    rule, random, said, gained = (
        Rule("max_risk", 0.05, "fused", TRAFFIC),
        np.random.default_rng(0),
        [],
        [],
    )
    for _ in range(30):
        few, twice = (simulate(random, known=n, unknown=n // 2) for n in (450, 900))
        gain, hardest = what_would_help(Decider(few, rule), LABELS)
        said += map(int, re.findall(r"about (\d+) in 100", gain))
        cuts = [Decider(own, rule).threshold.score for own in (few, twice)]
        gained += (
            [] if None in cuts else [np.diff(true_coverage_and_risk(np.array(cuts), TRAFFIC)[0])]
        )
        assert "dent (100% of the mix-ups, most often with ok)" in hardest
    assert np.median(said) == pytest.approx(100 * np.median(gained), abs=2)
