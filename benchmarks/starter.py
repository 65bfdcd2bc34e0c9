"""Measures the starter's quality through HTTP, against a running `trustlora serve`.

    python -m benchmarks.starter DATA [--url http://127.0.0.1:8000]

DATA holds cifar10/test/CLASS/, outliers32/test/near/ and outliers32/test/far/.
It creates the tenant `benchmark` and deletes it afterwards. `default` must be unchanged.
"""

import argparse
import io
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from benchmarks.commands import predict
from trustlora.datasets.corruptions import corrupt_at_random
from trustlora.datasets.folders import find_classes, find_images, read_image
from trustlora.evaluation.metrics import aurc

TENANT = "benchmark"

Item = tuple[bytes, str | None]
"""An image file and its true label, which is None for an unknown class."""


@dataclass(frozen=True)
class TestSets:
    """Each is shuffled, so any prefix is a fair sample. `corrupted[i]` is a copy of `clean[i]`."""

    clean: list[Item]
    corrupted: list[Item]
    unknown: list[Item]
    """Near and far in turn."""

    @classmethod
    def load(cls, data: Path) -> "TestSets":
        random = np.random.default_rng(2024)
        classes = find_classes(data / "cifar10/test")
        known = [(path, label) for label, paths in classes.items() for path in paths]
        known = [known[i] for i in random.permutation(len(known))]
        corrupted = []
        for path, label in known:
            file = io.BytesIO()
            Image.fromarray(corrupt_at_random(np.asarray(read_image(path)), random)).save(
                file, "PNG"
            )
            corrupted.append((file.getvalue(), label))
        near, far = (
            random.permutation(find_images(data / "outliers32/test" / kind))
            for kind in ("near", "far")
        )
        unknown = [
            (path.read_bytes(), None) for pair in zip(near, far, strict=False) for path in pair
        ]
        return cls([(path.read_bytes(), label) for path, label in known], corrupted, unknown)

    @property
    def fixed_mixture(self) -> list[Item]:
        return self.corrupted + self.unknown[: len(self.corrupted) // 4]

    @property
    def default_traffic(self) -> list[Item]:
        """60% clean, 30% corrupted and 10% unknown, with each picture once."""
        cut = len(self.clean) * 2 // 3
        return self.clean[:cut] + self.corrupted[cut:] + self.unknown[: round(len(self.clean) / 9)]


class Answers:
    """One tenant's answers under its present policy, each asked for once."""

    def __init__(self, client: httpx.Client, tenant: str) -> None:
        self._client = client
        self._tenant = tenant
        self._results: dict[bytes, dict] = {}

    def of(self, items: list[Item]) -> list[dict]:
        new = [image for image, _ in items if image not in self._results]
        self._results.update(zip(new, predict(self._client, new, self._tenant), strict=True))
        return [self._results[image] for image, _ in items]

    def field(self, items: list[Item], name: str) -> np.ndarray:
        return np.array([result[name] for result in self.of(items)])

    def wrong(self, items: list[Item]) -> np.ndarray:
        return self.field(items, "label") != np.array([label for _, label in items])

    def msp(self, items: list[Item]) -> np.ndarray:
        return np.array([result["top"][0]["probability"] for result in self.of(items)])

    def accuracy(self, items: list[Item]) -> str:
        return f"{100 * (1 - self.wrong(items).mean()):.2f}% of {len(items)}"


def report_default(default: Answers, strict: Answers, sets: TestSets) -> None:
    print(f"α = 0.5, clean accuracy: {default.accuracy(sets.clean)}")
    print(f"α = 0.5, corrupted accuracy: {default.accuracy(sets.corrupted)}")
    traffic = sets.default_traffic
    report_policy(
        "Default policy", default.field(traffic, "decision") == "accept", default, traffic
    )
    confidence, accuracy = default.field(traffic, "confidence"), 1 - default.wrong(traffic)
    print(f"Default traffic: confidence {confidence.mean():.2%}, accuracy {accuracy.mean():.2%}")
    # The mix is the same, so the scores are too. Only the threshold needs asking for.
    threshold = strict.field(traffic[:1], "threshold")
    report_policy("max_risk 0.02", default.field(traffic, "score") >= threshold, default, traffic)


def report_policy(name: str, accepted: np.ndarray, answers: Answers, traffic: list[Item]) -> None:
    risk = binomtest(int(answers.wrong(traffic)[accepted].sum()), int(accepted.sum()))
    low, high = risk.proportion_ci()
    print(
        f"{name}: accepts {accepted.mean():.2%} of {len(traffic)}, of which "
        f"{risk.statistic:.2%} are wrong (95% interval {low:.2%} to {high:.2%})"
    )


def report_aurc(default: Answers, base: Answers, mixture: list[Item]) -> None:
    areas = {}
    for name, answers in (("α = 0.5", default), ("base", base)):
        wrong = answers.wrong(mixture)
        areas[name] = aurc(answers.field(mixture, "score"), wrong)
        print(
            f"{name}, AURC on {len(mixture)}: {areas[name]:.1f} with its score, "
            f"{aurc(answers.msp(mixture), wrong):.1f} with MSP, "
            f"{aurc(1.0 - wrong, wrong):.1f} with a perfect ranking"
        )
    print(f"AURC is {1 - areas['α = 0.5'] / areas['base']:.1%} under the base's with MSP")


def report_dial(name: str, answers: Answers, sets: TestSets, count: int) -> None:
    clean, unknown = sets.clean[:count], sets.unknown[:count]
    is_known = [True] * len(clean) + [False] * len(unknown)
    auroc = roc_auc_score(is_known, answers.msp(clean + unknown))
    print(
        f"{name}: clean {answers.accuracy(clean)}, corrupted "
        f"{answers.accuracy(sets.corrupted[:count])}, MSP's AUROC for unknowns {100 * auroc:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--dial-images", type=int, default=1000, help="of each kind, per mix")
    options = parser.parse_args()
    sets = TestSets.load(options.data)

    with httpx.Client(base_url=options.url, timeout=600) as client:

        def under(**policy: object) -> Answers:
            client.put(f"/v1/tenants/{TENANT}", json={"threshold": 0, **policy}).raise_for_status()
            return Answers(client, TENANT)

        default = Answers(client, "default")
        report_default(default, under(threshold=None, max_risk=0.02), sets)
        base = under(weights={"covariate": 0, "semantic": 0}, score="msp")
        report_aurc(default, base, sets.fixed_mixture)
        print(f"base, corrupted accuracy: {base.accuracy(sets.corrupted)}")

        report_dial("α = 0.5", default, sets, options.dial_images)
        for alpha in (0, 1):
            report_dial(f"α = {alpha}", under(alpha=alpha), sets, options.dial_images)

        probe, negation = sets.clean[:128], f"/v1/tenants/{TENANT}/negate/semantic"
        before = under().field(probe, "score")
        client.put(negation).raise_for_status()
        report_dial("semantic negated", Answers(client, TENANT), sets, options.dial_images)
        client.delete(negation).raise_for_status()
        gap = np.abs(Answers(client, TENANT).field(probe, "score") - before).max()
        print(f"Negation undone: scores moved by at most {gap:.1g}")
        client.delete(f"/v1/tenants/{TENANT}").raise_for_status()


if __name__ == "__main__":
    main()
