"""What a certificate must know of how a model is run."""

from typing import Literal, NamedTuple

Int8Use = Literal["never", "where_as_good", "always"]


class ServingPaths(NamedTuple):
    """The ways in which one model's answers may differ from those of float32 and Pillow.

    Half precision and the device's decoder are not among them: each is checked at start, and is
    used only if it agrees.
    """

    int8: Int8Use = "never"
    reduces_jpegs: bool = False


REFERENCE_PATH = ServingPaths()
