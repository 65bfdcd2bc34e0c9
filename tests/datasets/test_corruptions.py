import numpy as np
import pytest

from tests.support.pictures import noise
from trustlora.datasets.corruptions import CORRUPTIONS, corrupt, corrupt_at_random

VIEW = np.asarray(noise(32, 32))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_damage_grows_with_severity(name):
    copies = [corrupt(VIEW, name, severity, np.random.default_rng(0)) for severity in (1, 3, 5)]
    assert all((copy.shape, copy.dtype) == (VIEW.shape, np.uint8) for copy in copies)
    mild, middling, severe = (np.abs(copy.astype(int) - VIEW).mean() for copy in copies)
    assert 0 < mild < middling < severe


def test_a_seed_fixes_the_copy():
    first, again, other = (corrupt_at_random(VIEW, np.random.default_rng(s)) for s in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
