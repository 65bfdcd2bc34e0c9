"""Which images of a batch run on their mix's merged weights, and which together, unmerged."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class PassCost:
    """Of one pass, in seconds."""

    fixed: float
    per_image: float

    @classmethod
    def between(cls, one: float, many: float, count: int) -> "PassCost":
        """From the times of one image and of `count`."""
        per_image = min(max((many - one) / max(count - 1, 1), many / count / 100), many / count)
        return cls(many - count * per_image, per_image)

    def of(self, images: int) -> float:
        return self.fixed + images * self.per_image if images else 0


@dataclass(frozen=True)
class CostModel:
    merged: PassCost
    per_row: PassCost | None
    """None for a network that can only run merged."""

    def better_merged(self, sizes: Mapping[str, int], others: int = 0) -> set[str]:
        """Of these mixes, by their numbers of images. `others` run unmerged in any case."""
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
        """From how many mixes on one unmerged pass is quicker, in a batch of `images`."""
        if self.per_row is None:
            return None
        extra = self.per_row.of(images) - self.merged.of(images)
        return next((n for n in range(2, images + 1) if extra < (n - 1) * self.merged.fixed), None)
