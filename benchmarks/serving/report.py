"""The serving benchmark's results, as Markdown tables and a plot."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.markdown import header, row
from benchmarks.serving.race import ENTRIES
from benchmarks.serving.servers import MERGED, MERGED_FLOAT32, OURS, PEFT

BARE = {"forward": "The bare forward pass", "decoding": "Bare decoding", "limit": "Both: the limit"}
RATIOS = {
    "Against LitServe on one model": (f"{OURS}/1", f"{MERGED}/1"),
    "Against LitServe on one model in float32": (f"{OURS}/1", f"{MERGED_FLOAT32}/1"),
    "Against LitServe with PEFT, 16 tenants": (f"{OURS}/16", f"{PEFT}/16"),
    "Against the limit": (f"{OURS}/1", "limit"),
    "64 tenants against 1": (f"{OURS}/64", f"{OURS}/1"),
    "1,000 tenants against 64": (f"{OURS}/1000", f"{OURS}/64"),
}


def tables(races: dict[str, dict]) -> Iterator[str]:
    def rates(key: str) -> Iterator[str]:
        for race in races.values():
            own = race["rates"][key]
            yield f"{np.mean(own):.1f} ({min(own):.0f} to {max(own):.0f})"

    def times(key: str) -> Iterator[str]:
        for race in races.values():
            yield ", ".join(f"{1000 * seconds:.0f}" for seconds in race["latencies"][key])

    yield header("Images a second", "Tenants", *races)
    yield from (row(name, f"{n:,}", *rates(f"{name}/{n}")) for name, n in ENTRIES)
    yield from (row(title, "", *rates(key)) for key, title in BARE.items())
    yield header("Ratio", *races)
    for title, pair in RATIOS.items():
        means = ([np.mean(race["rates"][key]) for key in pair] for race in races.values())
        yield row(title, *(f"{first / second:.2f}" for first, second in means))
    yield header("p50, p99 in ms", "Tenants", *races)
    yield from (row(name, f"{n:,}", *times(f"{name}/{n}")) for name, n in ENTRIES)
    yield header("Peak MiB", *races)
    for name in dict(ENTRIES):
        yield row(name, *(f"{race['peak_mib'][name]:,.0f}" for race in races.values()))
    for model, race in races.items():
        keys = (
            "chosen",
            "callers",
            "arrival_rate",
            "requests",
            "lone_p50",
            "cache_mib",
            "int8_share",
            "constant_share",
            "switch_seconds",
        )
        yield f"\n{model}: { {key: race[key] for key in keys} }"


def plot(races: dict[str, dict], path: Path) -> None:
    figure = Figure((10.5, 4), layout="constrained")
    titles = [f"{name}: {n:,} tenant{'s' * (n > 1)}" for name, n in ENTRIES]
    colours = ["#3b5bdb" if name == OURS else "#a0a7b5" for name, _ in ENTRIES]
    for axes, (model, race) in zip(
        figure.subplots(1, len(races), sharey=True, squeeze=False)[0], races.items(), strict=True
    ):
        rates = np.array([race["rates"][f"{name}/{n}"] for name, n in ENTRIES])
        means = rates.mean(axis=1)
        spans = np.abs([means - rates.min(axis=1), rates.max(axis=1) - means])
        axes.barh(titles, means, xerr=spans, color=colours, error_kw={"linewidth": 0.8})
        axes.axvline(
            np.mean(race["rates"]["limit"]), color="black", linestyle=":", label="The limit"
        )
        axes.set(title=model, xlabel="Images a second", ylim=(len(titles) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="lower left", frameon=False)
    figure.savefig(path, dpi=110)
