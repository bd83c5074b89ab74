"""Our part of SGLang's /metrics.

It is collected from plain numbers at each scrape. SGLang's registry keeps every label that it has ever seen in files,
and a run has many thousands of versions.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from liveweights.protocol import Receipt, Status


@dataclass
class Metrics:
    """Totals since the server started. The coordinator adds to them, on the front end's event loop."""

    updates: int = 0
    staging_seconds: float = 0.0
    pause_seconds: float = 0.0
    nbytes: int = 0
    refusals: Counter[str] = field(default_factory=Counter)

    def committed(self, receipt: Receipt) -> None:
        self.updates += 1
        self.staging_seconds += receipt.staging_seconds
        self.pause_seconds += receipt.pause_seconds
        self.nbytes += receipt.bytes_sent

    def refused(self, kind: str) -> None:
        self.refusals[kind] += 1


@dataclass(eq=False)
class Collector:
    """What Prometheus' registry calls at each scrape, in the front end."""

    metrics: Metrics
    status: Callable[[], Status]

    def collect(self) -> Iterator[Any]:
        # SGLang must choose prometheus-client's mode before that is first imported.
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

        metrics, status = self.metrics, self.status()
        yield SummaryMetricFamily(
            "liveweights_staging_seconds", "Time from begin to commit.", metrics.updates, metrics.staging_seconds
        )
        yield SummaryMetricFamily(
            "liveweights_pause_seconds", "Time that commits held generation.", metrics.updates, metrics.pause_seconds
        )
        yield CounterMetricFamily("liveweights_received_bytes", "Bytes of committed updates.", metrics.nbytes)
        yield GaugeMetricFamily("liveweights_serving", "0 while generation gets a 503.", status.unavailable is None)
        refusals = CounterMetricFamily("liveweights_refusals", "Refused requests.", labels=["kind"])
        for kind, count in metrics.refusals.items():
            refusals.add_metric([kind], count)
        versions = GaugeMetricFamily(
            "liveweights_version_info", "What is served.", labels=["role", "version", "digest"]
        )
        for role, model in status.models.items():
            versions.add_metric([role, model.version or "", model.digest or ""], 1)
        adapters = GaugeMetricFamily(
            "liveweights_adapter_info", "What each LoRA adapter serves.", labels=["adapter", "version", "digest"]
        )
        for name, adapter in status.adapters.items():
            adapters.add_metric([name, adapter.version or "", adapter.digest or ""], 1)
        released = GaugeMetricFamily("liveweights_memory_released", "1 for a tag that is released.", labels=["tag"])
        for tag, state in status.memory.items():
            released.add_metric([tag], state == "released")
        yield from (refusals, versions, adapters, released)
        if status.following and status.following.behind is not None:
            yield GaugeMetricFamily(
                "liveweights_versions_behind", "Newer versions in the store.", status.following.behind
            )
