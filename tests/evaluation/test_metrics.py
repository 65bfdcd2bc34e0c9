import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.evaluation.metrics import aurc


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=6))
def test_aurc_is_the_average_over_every_order_of_ties(pairs):
    areas = []
    for shuffled in itertools.permutations(pairs):
        wrong = [is_wrong for _, is_wrong in sorted(shuffled, key=lambda pair: -pair[0])]
        areas.append(sum(sum(wrong[:k]) / k for k in range(1, len(wrong) + 1)) / len(wrong))
    scores, wrong = map(np.array, zip(*pairs, strict=True))
    assert aurc(scores, wrong) == pytest.approx(1000 * np.mean(areas))
