import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.datasets.views import Examples
from trustlora.decision.certify import fewest_accepted
from trustlora.training.hold_out import calibration_size, hold_out
from trustlora.training.loop import favour_rare_classes


def examples_of(labels, groups=None):
    indices = np.arange(len(labels))
    return Examples(
        None, indices, np.array(labels), indices if groups is None else np.array(groups)
    )


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 25)), min_size=1, max_size=120),
    st.floats(0, 0.95),
)
def test_no_group_is_split_no_image_is_lost_and_every_class_trains(pairs, share):
    examples = examples_of(*zip(*pairs, strict=True))
    kept, held = hold_out(examples, share, seed=0)
    assert not set(kept.groups) & set(held.groups)
    assert sorted([*kept.indices, *held.indices]) == list(range(len(pairs)))
    assert set(kept.labels) == set(examples.labels)


def test_large_and_rare_classes_are_held_out_at_the_same_rate():
    _, held = hold_out(examples_of([0] * 10_000 + [*range(1, 201)] * 3), 0.1, seed=0)
    assert np.count_nonzero(held.labels == 0) == 1000
    assert np.count_nonzero(held.labels > 0) == pytest.approx(60, abs=1)


def test_the_split_grows_for_a_smaller_risk_only_where_that_can_help():
    usual, strict, failed = (calibration_size(1200, risk) for risk in (0.05, 0.01, 0.001))
    assert usual == failed == 450
    assert strict * 2 // 3 > fewest_accepted(0.01)
    assert calibration_size(1_000_000, 0.05) <= 20_000 < calibration_size(1_000_000, 0.001)


def test_a_rare_class_is_seen_more_often_than_its_share_and_balanced_ones_are_left_alone():
    skewed = favour_rare_classes(examples_of([0] * 1000 + [1] * 10))
    assert np.bincount(skewed.labels).tolist() == [1000, 100]
    assert len(favour_rare_classes(examples_of([0] * 100 + [1] * 60))) == 160
