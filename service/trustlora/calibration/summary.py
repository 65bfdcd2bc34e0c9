"""What a set of calibration images can and cannot certify, in words."""

import math
from dataclasses import replace

import numpy as np

from trustlora.calibration.held_out import CERTIFYING_SHARE, HeldOut, Role
from trustlora.decision.certify import fewest_accepted, risk_floor
from trustlora.errors import some
from trustlora.model.manifest import Defaults


def describe_held_out(held_out: HeldOut, labels: list[str], defaults: Defaults) -> str:
    kind = "of unknown classes" if held_out.real_unknowns else "stand-ins for unknown classes"
    lines = [
        f"Calibrating on {len(held_out.known):,} images, a corrupted copy of each, and "
        f"{len(held_out.unknown):,} {kind}."
    ]
    learnt = np.unique(held_out.known.labels[held_out.known_roles == Role.FITS])
    if unlearnt := [labels[i] for i in np.setdiff1d(np.arange(len(labels)), learnt)]:
        lines.append(
            f"Too few of them are of {some(unlearnt)}, so expect more of those to be rejected."
        )
    return "\n".join([*lines, *_certifiable(held_out, defaults)])


def _certifiable(held_out: HeldOut, defaults: Defaults) -> list[str]:
    if not held_out.unseen:
        return [
            "The classifier may have been trained on these, so thresholds will be `estimated`. "
            "To certify them, pass images that it never saw as --calibration."
        ]
    lines, traffic = [], defaults.traffic.mixture()
    if traffic.unknown and not held_out.real_unknowns:
        traffic = replace(traffic, unknown=0)
        lines.append(
            "With no real unknown-class images (--unknown, --unknown-class), thresholds are "
            "`estimated` unless a tenant's traffic.unknown is 0."
        )
    known, unknown = held_out.certifying_counts
    size = traffic.sample_size([known], unknown)
    if Role.SPARE in held_out.roles:
        lines.append("Images of one group are not independent, so only one of each can certify.")
    accepted = math.floor(size * (1 - traffic.unknown))
    floor = math.ceil(1e4 * risk_floor(accepted)) / 1e4
    lines.append(
        f"{size:,} of them can certify. The smallest max_risk that so many could is {floor:g}, "
        "and only with no errors."
    )
    if floor > defaults.max_risk:
        needed = math.ceil(fewest_accepted(defaults.max_risk) / CERTIFYING_SHARE)
        share = traffic.unknown / (1 - traffic.unknown)
        unknowns = f" and {math.ceil(2 * needed * share):,} unknown-class ones" * bool(share)
        lines.append(
            f"So max_risk {defaults.max_risk:g} will be `estimated`. Certifying it takes at least "
            f"{needed:,} independent calibration images{unknowns}."
        )
    return lines
