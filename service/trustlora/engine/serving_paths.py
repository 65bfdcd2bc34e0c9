"""What a certificate must know of how a model is run."""

from typing import Literal, NamedTuple

Int8Use = Literal["never", "where_labelled", "where_as_good", "always"]
"""Which plans run in int8. `where_labelled` is for a machine on which it is no quicker: only those
that labels of int8's answers certify, so that a close timing at start takes no certificate away."""


class ServingPaths(NamedTuple):
    """The ways in which one model's answers may differ from those of float32 and Pillow.

    Half precision and the device's decoder are not among them: each is checked at start, and is
    used only if it agrees.
    """

    int8: Int8Use = "never"
    reduces_jpegs: bool = False


REFERENCE_PATH = ServingPaths()
