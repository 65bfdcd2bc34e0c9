import contextlib

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.tables import standard_mixes
from trustlora.images.views import Examples, ViewFile


def test_copies_stay_with_their_image_and_a_thinner_table_changes_no_part():
    random = np.random.default_rng(0)
    with contextlib.closing(ViewFile(8)) as file:
        rows = np.array([file.append(v) for v in random.integers(0, 256, (40, 8, 8, 3), np.uint8)])
        known = Examples(file, rows[:30], rows[:30] % 4)
        unknown = Examples(file, rows[30:], np.full(10, -1))
        whole = HeldOut.shuffled(known, unknown, True, seed=0)

        def parts(images):
            rows = zip(images.views(), images.kinds, images.labels, images.certifies, strict=True)
            return {(view.tobytes(), *facts) for view, *facts in rows}

        assert len(parts(whole.first(0.5))) == 35
        assert parts(whole.first(0.5)) < parts(whole)
        assert (whole.certifies[:30] == whole.certifies[30:60]).all()
        assert set(whole.labels[~whole.certifies]) == {-1, 0, 1, 2, 3}


def test_any_step_gives_tables_at_both_ends_and_the_default_first():
    assert list(standard_mixes(0.4)) == [
        "alpha-0.50", "alpha-0.00", "alpha-0.40", "alpha-0.80", "alpha-1.00",
        "negate-semantic", "negate-covariate",
    ]  # fmt: skip
