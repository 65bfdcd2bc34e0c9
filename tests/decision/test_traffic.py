import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.decision.traffic import Traffic

mixtures = st.tuples(st.floats(0, 1), st.floats(0, 0.99)).map(
    lambda pair: Traffic(pair[0] * (1 - pair[1]), pair[1])
)


def draw(traffic, known, unknown):
    clean = np.arange(known)
    return traffic.draw(clean, clean + 10**4, np.arange(unknown) + 2 * 10**4, clean % 4, seed=0)


@given(mixtures, st.integers(0, 300), st.integers(0, 100))
def test_a_draw_takes_each_picture_once_and_never_changes(traffic, known, unknown):
    rows = draw(traffic, known, unknown)
    pictures = np.where(rows < 2 * 10**4, rows % 10**4, rows)
    assert len(set(pictures)) == len(rows)
    assert (rows == draw(traffic, known, unknown)).all()


def test_a_draw_has_the_shares_and_uses_nearly_all_of_the_scarcest_pool():
    counts = np.bincount(draw(Traffic(0.3, 0.1), 9000, 5000) // 10**4)
    assert counts / counts.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.015)
    assert counts[:2].sum() > 8800
    assert len(draw(Traffic(0.3, 0), 500, 0)) == 500


def test_weights_give_each_kind_its_share():
    kinds = np.repeat([0, 1, 2], [5, 50, 7])
    assert np.bincount(kinds, Traffic(0.3, 0.1).weights(kinds)) == pytest.approx([0.6, 0.3, 0.1])


def test_named_classes_get_their_shares_and_the_others_keep_their_proportions():
    traffic = Traffic(0.3, 0.1, ((1, 0.7), (2, 0)))
    rows = draw(traffic, 9000, 5000)
    known = rows[rows < 2 * 10**4] % 10**4
    assert len(set(known)) == len(known) > 3000
    assert np.bincount(known % 4) / len(known) == pytest.approx([0.15, 0.7, 0, 0.15], abs=0.025)
    labels = np.array([0, 1, 1, 2, 3, 3])
    weights = traffic.weights(np.zeros(6, int), labels)
    assert np.bincount(labels, weights) == pytest.approx([0.1, 0.7, 0, 0.2])


def test_a_class_with_no_images_leaves_nothing_to_certify_on():
    assert not len(draw(Traffic(0.3, 0.1, ((9, 0.2),)), 900, 500))
