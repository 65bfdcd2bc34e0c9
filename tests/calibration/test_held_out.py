import contextlib

import numpy as np

from trustlora.calibration.held_out import HeldOut, Role
from trustlora.calibration.tables import standard_mixes
from trustlora.datasets.views import Examples, ViewFile


def test_copies_stay_with_their_image_and_a_thinner_table_changes_no_part():
    random = np.random.default_rng(0)
    with contextlib.closing(ViewFile.temporary(8)) as file:
        rows = np.array([file.append(v) for v in random.integers(0, 256, (40, 8, 8, 3), np.uint8)])
        known = Examples.ungrouped(file, rows[:30], rows[:30] % 4)
        unknown = Examples.ungrouped(file, rows[30:], np.full(10, -1))
        whole = HeldOut.arrange(known, unknown, seed=0, real=True)

        def parts(images):
            rows = zip(images.views(), images.kinds, images.labels, images.roles, strict=True)
            return {(view.tobytes(), *facts) for view, *facts in rows}

        assert len(parts(whole.first(0.5))) == 35
        assert parts(whole.first(0.5)) < parts(whole)
        assert (whole.roles[:30] == whole.roles[30:60]).all()
        assert set(whole.labels[whole.roles == Role.FITS]) == {-1, 0, 1, 2, 3}


def test_a_group_with_known_and_unknown_images_certifies_once_or_only_fits():
    indices = np.arange(600)
    both = Examples(None, indices, indices % 3 - 1, indices // 6)
    held_out = HeldOut.arrange(
        both.take(both.labels >= 0), both.take(both.labels < 0), 0, real=True
    )
    roles = np.concatenate([held_out.known_roles, held_out.unknown_roles])
    groups = (held_out.known + held_out.unknown).groups
    for group in range(100):
        assert sorted(roles[groups == group]) in ([0] * 6, [1] + [2] * 5)
    assert min(held_out.certifying_counts) > 10


def test_any_step_gives_tables_at_both_ends_and_the_default_first():
    assert list(standard_mixes(0.4)) == [
        "alpha-0.50", "alpha-0.00", "alpha-0.40", "alpha-0.80", "alpha-1.00",
        "negate-semantic", "negate-covariate",
    ]  # fmt: skip
