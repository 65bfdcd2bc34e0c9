"""Which images of a batch run on their mix's merged weights, and which together, unmerged."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class PassCost:
    """The time of one forward pass in seconds, as a linear function of its images."""

    fixed: float
    per_image: float

    @classmethod
    def between(cls, one: float, many: float, count: int) -> "PassCost":
        """The line through the times of one image and of `count`."""
        per_image = min(max((many - one) / max(count - 1, 1), many / count / 100), many / count)
        return cls(many - count * per_image, per_image)

    def of(self, images: int) -> float:
        return self.fixed + images * self.per_image if images else 0


@dataclass(frozen=True)
class CostModel:
    """The measured costs of a merged and of an unmerged pass, which choose between the two."""

    merged: PassCost
    per_row: PassCost | None
    """None for a network that can only run merged."""

    def better_merged(self, sizes: Mapping[str, int], others: int = 0) -> set[str]:
        """The mixes that are quicker to run merged, given each one's number of images.

        `others` more images run unmerged in any case.
        """
        if self.per_row is None:
            return set(sizes)
        per_row = self.per_row

        def total(merged: set[str]) -> float:
            rest = others + sum(size for mix, size in sizes.items() if mix not in merged)
            return sum(self.merged.of(sizes[mix]) for mix in merged) + per_row.of(rest)

        # Either some images run unmerged, and each group is then judged alone, or none does.
        large = {mix for mix, n in sizes.items() if self.merged.of(n) < n * per_row.per_image}
        return min(set(sizes), large, key=total)

    def crossover(self, images: int) -> int | None:
        """The fewest mixes in a batch of `images` for which one unmerged pass is quicker."""
        if self.per_row is None:
            return None
        extra = self.per_row.of(images) - self.merged.of(images)
        return next((n for n in range(2, images + 1) if extra < (n - 1) * self.merged.fixed), None)
