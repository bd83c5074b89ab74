"""Our part of SGLang's /metrics.

It is collected from plain numbers at each scrape. SGLang's registry keeps every label that it has ever seen in files,
and a run has many thousands of versions.
"""

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from liveweights.errors import Kind
from liveweights.protocol import Event, EventKind, Following, Receipt, Status, Step

_BOUNDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)


@dataclass
class _Histogram:
    """Of seconds. The last count is of those above every bound."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    total: float = 0.0

    @property
    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(self.counts), strict=True))


@dataclass
class Metrics:
    """Totals since the server started. `History` adds to them, on the front end's event loop."""

    updates: int = 0
    staging_seconds: float = 0.0
    pause_seconds: float = 0.0
    nbytes: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    unchanged: int = 0
    labels_reused: int = 0
    changed: float | None = None
    last_change: float = field(default_factory=time.time)
    phases: dict[str, _Histogram] = field(default_factory=lambda: {step: _Histogram() for step in get_args(Step)})

    def committed(self, receipt: Receipt) -> None:
        self.updates += 1
        self.staging_seconds += receipt.staging_seconds
        self.pause_seconds += receipt.pause_seconds
        self.nbytes += receipt.bytes_sent
        self.observe(receipt.phases)

    def observe(self, phases: Mapping[Any, float]) -> None:
        for step, seconds in phases.items():
            self.phases[step].counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
            self.phases[step].total += seconds

    def count(self, event: Event) -> None:
        self.events[event.kind] += 1
        self.refusals.update([event.error] if event.error else [])
        self.unchanged += event.unchanged
        self.labels_reused += event.label_reused
        if event.kind == "commit":
            self.changed = event.changed
        if event.kind in ("commit", "rollback") and not event.unchanged:
            self.last_change = event.time


@dataclass(eq=False)
class Collector:
    """What Prometheus' registry calls at each scrape, in the front end."""

    metrics: Metrics
    status: Callable[[], Status]

    def collect(self) -> Iterator[Any]:
        # SGLang must choose prometheus-client's mode before that is first imported.
        from prometheus_client import core

        yield from self._totals(core)
        yield from self._state(core, status := self.status())
        if status.following:
            yield from self._following(core, status.following)

    def _totals(self, core: Any) -> Iterator[Any]:
        metrics, counter, summary = self.metrics, core.CounterMetricFamily, core.SummaryMetricFamily
        yield summary(
            "liveweights_staging_seconds", "Time from begin to commit.", metrics.updates, metrics.staging_seconds
        )
        yield summary(
            "liveweights_pause_seconds", "Time that commits held generation.", metrics.updates, metrics.pause_seconds
        )
        yield counter("liveweights_received_bytes", "Bytes of committed updates.", metrics.nbytes)
        yield counter("liveweights_unchanged_updates", "Commits that changed nothing.", metrics.unchanged)
        yield counter(
            "liveweights_reused_labels", "Commits whose label had named other weights.", metrics.labels_reused
        )
        for name, about, kinds, counts in (
            ("liveweights_refusals", "Refused requests.", map(str, Kind), metrics.refusals),
            ("liveweights_events", "Entries of the history.", get_args(EventKind), metrics.events),
        ):
            family = counter(name, about, labels=["kind"])
            # Prometheus sees no increase in a series that first appears at 1, so each kind starts at 0.
            for kind, count in (dict.fromkeys(kinds, 0) | counts).items():
                family.add_metric([kind], count)
            yield family
        phases = core.HistogramMetricFamily("liveweights_phase_seconds", "Where updates spend time.", labels=["phase"])
        for step, histogram in metrics.phases.items():
            phases.add_metric([step], histogram.buckets, histogram.total)
        yield phases

    def _state(self, core: Any, status: Status) -> Iterator[Any]:
        metrics, gauge = self.metrics, core.GaugeMetricFamily
        yield gauge("liveweights_serving", "0 while generation gets a 503.", status.unavailable is None)
        yield gauge("liveweights_damaged", "1 after a write in place has failed.", status.weights == "damaged")
        yield gauge("liveweights_last_change_timestamp_seconds", "When the weights changed.", metrics.last_change)
        if metrics.changed is not None:
            yield gauge("liveweights_changed_ratio", "The share that the last commit changed.", metrics.changed)
        versions = gauge("liveweights_version_info", "What is served.", labels=["role", "version", "digest"])
        for role, model in status.models.items():
            versions.add_metric([role, model.version or "", model.digest or ""], 1)
        adapters = gauge(
            "liveweights_adapter_info", "What each adapter serves.", labels=["adapter", "version", "digest", "scale"]
        )
        for name, adapter in status.adapters.items():
            adapters.add_metric([name, adapter.version or "", adapter.digest or "", f"{adapter.scale:g}"], 1)
        released = gauge("liveweights_memory_released", "1 for a tag that is released.", labels=["tag"])
        for tag, state in status.memory.items():
            released.add_metric([tag], state == "released")
        yield from (versions, adapters, released)

    def _following(self, core: Any, following: Following) -> Iterator[Any]:
        gauge = core.GaugeMetricFamily
        yield gauge("liveweights_versions_behind", "Newer versions in the store.", following.behind or 0)
        behind = gauge("liveweights_adapter_versions_behind", "Newer versions of an adapter.", labels=["adapter"])
        for name, adapter in following.adapters.items():
            behind.add_metric([name], adapter.behind or 0)
        yield behind
        # A server that cannot read the store does not know that it is behind.
        is_stuck = any(each.error for each in (following, *following.adapters.values()))
        yield gauge("liveweights_follower_stuck", "1 while the store's newest cannot be read or served.", is_stuck)
