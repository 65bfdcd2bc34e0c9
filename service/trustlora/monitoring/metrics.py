"""Prometheus metrics. Labels come from fixed sets or the tenant list, never from a request."""

from collections.abc import Iterable
from functools import cache, partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

disable_created_metrics()

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_TENTHS = [step / 10 for step in range(1, 11)]
_DECISIONS = ("accept", "reject")
_LIMIT_STATUSES = (408, 413, 429, 504)


class Metrics:
    """The process's Prometheus registry and its instruments, which all models share."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="trustlora", registry=self.registry)
        gauge = partial(Gauge, namespace="trustlora", registry=self.registry)
        histogram = partial(Histogram, namespace="trustlora", registry=self.registry)

        self._predictions = counter("predictions", "Images answered.", ["tenant", "decision"])
        self._percentiles = histogram(
            "score_percentile", "Scores' places among calibration's.", ["tenant"], buckets=_TENTHS
        )

        self._request_seconds = histogram(
            "request_duration_seconds", "Time to answer.", ["route", "status"], buckets=_SECONDS
        )
        # Looking a series up by its labels takes longer than counting in it.
        self._seconds_of = cache(
            lambda route, kind: self._request_seconds.labels(route, f"{kind}xx")
        )
        self._decisions_of: dict[str, list[Counter]] = {}
        self._percentiles_of: dict[str, Histogram] = {}
        self._refusals = counter("refusals", "Requests that met a limit.", ["status"])
        for status in _LIMIT_STATUSES:
            self._refusals.labels(status)
        self.front_end_requests = counter(
            "front_end_requests", "Requests through a front end, by what it did.", ["body"]
        )
        self.front_end_images = counter("front_end_images", "Images that front ends have scored.")
        self.worker_up = gauge("worker_up", "0 while the worker is dead or stuck.")
        self.database_up = gauge("database_up", "0 while the database cannot be read.")
        self.replicas = gauge("replicas", "Living replicas on this database.")
        self.out_of_memory = counter("out_of_memory", "Batches that did not fit in memory.")
        self.queue_images = gauge("queue_images", "Images admitted and not yet answered.")
        self.pending_tables = gauge("pending_tables", "Calibration tables still to be made.")
        self.batch_size = histogram(
            "batch_size", "Images in a batch.", buckets=[2**power for power in range(9)]
        )
        self.batch_seconds = histogram(
            "batch_duration_seconds", "Time on the device, merging included.", buckets=_SECONDS
        )
        self.trust_images = counter("trust_images", "Images that TRUST has scored.")
        self.trust_steps = counter("trust_steps", "The steps that those took.")
        self.trust_queue_images = gauge("trust_queue_images", "Images waiting for a TRUST score.")
        self.unmerged_images = counter("unmerged_images", "Images run without merged weights.")
        self.int8_images = counter("int8_images", "Images run in int8.")
        self.constant_images = counter("constant_images", "Images run on constant weights.")
        self.cache_hits = counter("cache_hits", "Passes that found their merged weights.")
        self.cache_misses = counter("cache_misses", "Passes that wanted them, and found none.")
        self.cache_evictions = counter("cache_evictions", "Mixes dropped to make room.")
        self.cache_bytes = gauge("cache_bytes", "Size of the cached merged weights.")
        self.cache_mixes = gauge("cache_mixes", "Mixes in the cache.")
        self.loaded_versions = gauge("loaded_versions", "Model versions on the device.")
        self.loaded_backbones = gauge("loaded_backbones", "The backbones that those share.")
        self.version_loads = counter("version_loads", "Loads of stored versions.", ["outcome"])
        self.shadow_images = counter("shadow_images", "Images meant for a shadow.", ["outcome"])
        self.review_images = counter("review_images", "Images meant for review.", ["outcome"])
        self.jobs = counter("jobs", "Jobs that ended on this replica.", ["outcome"])
        for outcome in ("kept", "repeated", "evicted", "lost"):
            self.review_images.labels(outcome)
        for outcome in ("done", "failed"):
            self.jobs.labels(outcome)
        for outcome in ("loaded", "failed"):
            self.version_loads.labels(outcome)
        for outcome in ("answered", "dropped"):
            self.shadow_images.labels(outcome)

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        self._seconds_of(route, status // 100).observe(seconds)
        if status in _LIMIT_STATUSES:
            self._refusals.labels(status).inc()

    def add_tenant(self, tenant: str) -> None:
        self._decisions_of[tenant] = [self._predictions.labels(tenant, own) for own in _DECISIONS]

    def count_predictions(
        self, tenant: str, accepted: int, rejected: int, percentiles: Iterable[float]
    ) -> None:
        for series, count in zip(self._decisions_of[tenant], (accepted, rejected), strict=True):
            if count:
                series.inc(count)
        for percentile in percentiles:
            if tenant not in self._percentiles_of:
                self._percentiles_of[tenant] = self._percentiles.labels(tenant)
            self._percentiles_of[tenant].observe(percentile)

    def drop_tenant(self, tenant: str) -> None:
        for decision in _DECISIONS:
            self._predictions.remove(tenant, decision)
        self._percentiles.remove(tenant)
        del self._decisions_of[tenant]
        self._percentiles_of.pop(tenant, None)
