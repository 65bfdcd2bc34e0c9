"""Activity: counts of each tenant's answers over time, kept in memory and stored soon after."""

import math
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from trustlora.background import BackgroundLoop
from trustlora.errors import Unavailable
from trustlora.store.activity import ActivityStore, Period

SpanName = Literal["10m", "1h", "24h", "30d"]
Counts = Mapping[str, float]
"""Keys are `kind:name`, as `tally` writes them. They are stored, so their form is fixed."""

_LATENCY_BINS_AN_OCTAVE = 8
_FLUSH_SECONDS = 2


@dataclass(frozen=True)
class Span:
    """A stretch of time that a chart shows: so many `periods` of `step` seconds."""

    step: int
    periods: int = 120

    def starts(self, now: float) -> range:
        last = int(now) // self.step * self.step
        return range(last - (self.periods - 1) * self.step, last + 1, self.step)


SPANS: dict[SpanName, Span] = {
    "10m": Span(5),
    "1h": Span(30),
    "24h": Span(900, 96),
    "30d": Span(21_600),
}
# It divides every step, so each of its periods lies within one of any span.
_SHORTEST_STEP = math.gcd(*(span.step for span in SPANS.values()))


def tally(
    answers: Iterable[tuple[str, str | None]],
    expected_rejection: float,
    seconds: Sequence[float | None],
    version: str,
    *,
    drift: bool,
) -> Counts:
    """Some requests' counts, from each answer's label and its reason for a rejection.

    `seconds` has each request's latency, or None where that is not to count. `version` is the
    model's name, a slash and the number.
    """
    counts: defaultdict[str, float] = defaultdict(float)
    for label, reason in answers:
        counts[f"{'rejected' if reason else 'accepted'}:{label}"] += 1
        counts["sum:expected"] += expected_rejection
        counts[f"{'referred' if reason else 'automated'}:{version}"] += 1
        if reason:
            counts[f"reason:{reason}"] += 1
    if drift:
        counts["sum:drift"] = len(seconds)
    for own in seconds:
        if own is not None:
            counts[f"latency:{round(_LATENCY_BINS_AN_OCTAVE * math.log2(max(own, 1e-6)))}"] += 1
    return counts


def total(parts: Iterable[Counts]) -> Counts:
    sums: Counter[str] = Counter()
    for counts in parts:
        sums.update(counts)
    return sums


def of_kind(counts: Counts, kind: str) -> dict[str, int]:
    opening = f"{kind}:"
    return {k.removeprefix(opening): round(n) for k, n in counts.items() if k.startswith(opening)}


def latency(counts: Counts, quantile: float) -> float | None:
    """A quantile of the latency in seconds, to within 5%."""
    bins = sorted((int(name), count) for name, count in of_kind(counts, "latency").items())
    left = quantile * sum(count for _, count in bins)
    for number, count in bins:
        if (left := left - count) <= 0:
            return 2 ** (number / _LATENCY_BINS_AN_OCTAVE)
    return None


class ActivityLog:
    """The counts of this process's answers, by tenant and period.

    It holds the open periods, and closed ones until they are stored or too old to be shown.
    """

    def __init__(self, store: ActivityStore) -> None:
        self._store = store
        self._writer = secrets.token_hex(8)
        self._periods: dict[str, dict[tuple[int, int], Counter[str]]] = {}
        """By tenant, then by step and start."""
        self._unstored: set[tuple[str, int, int]] = set()
        self._latest: defaultdict[str, dict[str, float]] = defaultdict(dict)
        """By tenant: counts of one shortest period, which no span's period has taken up yet."""
        self._latest_start = 0
        self._now = 0.0
        self._counting = threading.Lock()
        self.storing = threading.RLock()
        """Held while a tenant is deleted too, so that no write brings its rows back."""

    def add(self, tenant: str, counts: Counts, now: float) -> None:
        with self._counting:
            # A period that has left memory must never open again, or it would overwrite its row.
            self._now = max(self._now, now)
            if (start := int(self._now) // _SHORTEST_STEP * _SHORTEST_STEP) != self._latest_start:
                self._distribute()
                self._latest_start = start
            latest = self._latest[tenant]
            for name, count in counts.items():
                latest[name] = latest.get(name, 0) + count

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """Flushes in the background, and a last time on leaving."""
        try:
            with BackgroundLoop("activity", lambda: self.flush(time.time()), _FLUSH_SECONDS):
                yield
        finally:
            self.flush(time.time())

    def flush(self, now: float) -> None:
        with self.storing:
            with self._counting:
                self._distribute()
                self._now = now = max(self._now, now)
                pending, self._unstored = self._unstored, set()
                changed = {
                    Period(tenant, step, start, self._writer): dict(
                        self._periods[tenant][step, start]
                    )
                    for tenant, step, start in pending
                }
            oldest = {span.step: span.starts(now)[0] for span in SPANS.values()}
            try:
                if changed:
                    self._store.write(changed, oldest)
                pending = set()
            except Unavailable:
                pass  # Logged where it was raised. The next flush tries again.
            finally:
                with self._counting:
                    unstored = self._unstored | pending
                    self._unstored = {key for key in unstored if key[2] >= oldest[key[1]]}
                    self._let_go(now)

    def read(
        self, tenants: Collection[str], span: Span, now: float
    ) -> dict[str, dict[int, Counts]]:
        """All replicas' counts by tenant and start, for the periods that had traffic."""
        since = span.starts(now)[0]
        with self._counting:
            self._distribute()
            own: dict[Period, dict[str, float]] = {
                Period(tenant, step, start, self._writer): dict(counts)
                for tenant in tenants
                for (step, start), counts in self._periods.get(tenant, {}).items()
                if step == span.step and start >= since
            }
        totals: dict[str, dict[int, Counts]] = {tenant: {} for tenant in tenants}
        for period, counts in (self._store.read(tenants, span.step, since) | own).items():
            periods = totals[period.tenant]
            periods[period.start] = total([periods.get(period.start, {}), counts])
        return totals

    def forget(self, tenant: str) -> None:
        with self.storing:
            with self._counting:
                self._latest.pop(tenant, None)
                self._periods.pop(tenant, None)
                self._unstored = {key for key in self._unstored if key[0] != tenant}
            # This replica may have stored some after another deleted the tenant.
            with suppress(Unavailable):
                self._store.forget(tenant, self._writer)

    def _distribute(self) -> None:
        """Adds the latest counts to a period of each span, so that a request need add to one."""
        for tenant, counts in self._latest.items():
            periods = self._periods.setdefault(tenant, {})
            for span in SPANS.values():
                key = span.step, self._latest_start // span.step * span.step
                periods.setdefault(key, Counter()).update(counts)
                self._unstored.add((tenant, *key))
        self._latest.clear()

    def _let_go(self, now: float) -> None:
        for tenant, periods in list(self._periods.items()):
            for step, start in list(periods):
                if start + step <= now and (tenant, step, start) not in self._unstored:
                    del periods[step, start]
            if not periods:
                del self._periods[tenant]
