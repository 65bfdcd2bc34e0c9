"""The tasks: a data set with one class left out, and test images that no choice has looked at."""

import os
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.commands import link

SETS = {
    "steel": "steel",
    "photo": "pacs/photo",
    "cartoon": "pacs/cartoon",
    "sketch": "pacs/sketch",
}
MAX_RISK = 0.1
KNOWN, UNKNOWN = 500, 60
# Only the table at α = 0.5 is used, and it gets all the images whatever these say.
FEWER_TABLES = ("--alpha-step", 1, "--table-share", 0.05)

_TEST_PERCENT = 40


def is_for_test(path: Path) -> bool:
    return zlib.crc32(f"{path.parent.name}/{path.name}".encode()) % 100 < _TEST_PERCENT


@dataclass(frozen=True)
class Task:
    name: str
    seed: int
    data: Path
    work: Path

    @property
    def paths(self) -> list[Path]:
        paths = sorted((self.data / SETS[self.name]).glob("*/*"))
        return [paths[place] for place in np.random.default_rng(self.seed).permutation(len(paths))]

    @property
    def classes(self) -> list[str]:
        return sorted({path.parent.name for path in self.paths})

    @property
    def left_out(self) -> str:
        """Seeds from 0 on take every other class first, and then the rest."""
        return (self.classes[::2] + self.classes[1::2])[self.seed]

    @property
    def folder(self) -> Path:
        return self.work / f"{self.name}-{self.seed}"

    def images(self, *, test: bool) -> tuple[list[Path], list[Path]]:
        """The known and the unknown ones."""
        own, left_out = [path for path in self.paths if is_for_test(path) == test], self.left_out
        known = [path for path in own if path.parent.name != left_out]
        return known, [path for path in own if path.parent.name == left_out]

    def fit_arguments(self, out: str, *, with_unknowns: bool = True) -> list[str]:
        known, unknown = self.images(test=False)
        link(self.folder / "known", known[:KNOWN])
        link(self.folder / "unknown", unknown[:UNKNOWN])
        arguments = ["fit", self.folder / "known", "--out", self.folder / out, "--seed", self.seed]
        arguments += ["--unknown", self.folder / "unknown"] * with_unknowns
        return list(map(str, [*arguments, "--max-risk", MAX_RISK]))

    def fit_with_release(self, checkout: Path) -> Path:
        if not (self.folder / "release/model.json").exists():
            arguments = [*self.fit_arguments("release"), *map(str, FEWER_TABLES)]
            environment = os.environ | {"PYTHONPATH": str(checkout / "service")}
            command = [sys.executable, "-m", "trustlora", *arguments]
            subprocess.run(command, env=environment, cwd=checkout, check=True)
        return self.folder / "release"
