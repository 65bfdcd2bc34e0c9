"""The names that people give to splits, in folders, files and columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from trustlora.datasets.entries import Split, fold

_KEYWORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("calib", "calibration"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_CONTAINERS = ("images", "image", "imgs", "img", "jpegimages", "data", "dataset", "upload")
_FILLERS = (*_CONTAINERS, "set", "split", "folder", "dir", "files", "labels", "list")
_KEYWORD = re.compile(f"({'|'.join(_KEYWORDS)})(?:{'|'.join(_FILLERS)})?")
_HELD_OUT = re.compile(r"(h[oe]ld)[ _-](out)")
# Of a split's words, these name nothing that a picture could show.
_ONLY_FOR_SPLITS = re.compile(r"h[oe]ld[ _-]?out|trainval|set|split|data")
_FOLD = re.compile(r"(fold|split)[ _-]?\d+")


@dataclass(frozen=True)
class SplitName:
    """A name with a split's word in it. `test_tube` is one too, so it is only evidence."""

    split: Split
    is_bare: bool
    """Whether the name is that word alone."""
    rest: tuple[str, ...]
    """Its other words, less those such as `set` and `images`: `seg` for `seg_train`."""

    @property
    def looseness(self) -> int:
        """0 for `train`, 1 for `Training Set`, and 2 for `seg_train`."""
        return 2 if self.rest else 0 if self.is_bare else 1


@lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName | None:
    spaced = _HELD_OUT.sub(r"\1\2", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    words = re.findall(r"[^\W\d_]+", spaced)
    found = {word: match[1] for word in words if (match := _KEYWORD.fullmatch(word))}
    splits = {_KEYWORDS[keyword] for keyword in found.values()}
    if splits == {"train", "val"}:  # As in `train_val`, which is all that may train.
        splits = {"train"}
    if len(splits) != 1:  # `train_test_split` holds splits, and is none.
        return None
    rest = tuple(word for word in words if word not in found and word not in _FILLERS)
    return SplitName(splits.pop(), spaced in _KEYWORDS, rest)


def split_in(name: str) -> Split | None:
    """The split that a name mentions, whatever else it says."""
    return own.split if (own := split_name(name)) else None


def plain_split(name: str) -> Split | None:
    """The split that a name stands for, if it says nothing else."""
    return own.split if (own := split_name(name)) and not own.rest else None


def is_surely_a_split(name: str) -> bool:
    """Whether a name could be no class's, as `trainset` and `fold_2` cannot, though `train` can."""
    folded = fold(name)
    return bool(_FOLD.fullmatch(folded) or (plain_split(name) and _ONLY_FOR_SPLITS.search(folded)))


def splits_among(names: Iterable[str]) -> dict[str, Split]:
    """The names that stand for splits: `train`, or `seg_train` if there is also `seg_test`."""
    found = {name: own for name in set(names) if (own := split_name(name))}
    kinds: dict[tuple[str, ...], set[Split]] = {}
    for own in found.values():
        kinds.setdefault(own.rest, set()).add(own.split)
    return {n: own.split for n, own in found.items() if not own.rest or len(kinds[own.rest]) > 1}


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds images."""
    return fold(name) in _CONTAINERS
