"""Pulling versions from a store: one on request, or each new one as it appears."""

import asyncio
import contextlib
import json
import logging
import threading
import time
from collections.abc import Awaitable

import msgspec

from liveweights import ops
from liveweights.control.coordinator import Coordinator
from liveweights.core.peft import CONFIG_FILE
from liveweights.errors import Conflict, Kind, LiveWeightsError, UpdateRefused, some
from liveweights.protocol import Following, InFlight, Publish, Pull, Receipt, StoreSource
from liveweights.settings import Settings
from liveweights.store.format import Record
from liveweights.store.log import Snapshot, open_log
from liveweights.store.reader import Reader
from liveweights.store.spool import Spool

logger = logging.getLogger(__name__)

# A version that failed is read again only so often. A newer one is tried at once.
RETRY_SECONDS = 30.0


class Follower:
    """Resolves a store's labels for the ranks, and owns the server's place in the store that it follows.

    It runs on the front end's event loop, and reads the store on threads. It compares records and never labels,
    because a label can come to name other weights. The model's follower owns one more for each adapter in the store.
    """

    def __init__(self, coordinator: Coordinator, settings: Settings, adapter: str | None = None) -> None:
        self.started = threading.Event()
        """Set once the server serves a version of the store, or has found the store empty."""
        self._coordinator, self._settings = coordinator, settings
        self._adapter, self._adapters = adapter, dict[str, Follower]()
        self._versions: list[Record] = []
        self._error: str | None = None
        # Only later versions are pulled, so one that was pulled by name or rolled back to stays until there is one.
        self._reached: Record | None = None
        # The last pull and the one that a rollback would restore, each with the digest that the server gave it.
        self._pulled: list[tuple[Record, str | None]] = []
        self._failures: dict[Record, LiveWeightsError] = {}
        self._retry_at = 0.0

    @property
    def status(self) -> Following | None:
        if self._settings.follow is None:
            return None
        served = self._served()
        return Following(
            store=self._settings.follow,
            newest=self._versions[-1].label if self._versions else None,
            behind=len(self._after(served[0] if served else None)),
            error=self._error,
            adapters={name: status for name, each in self._adapters.items() if (status := each.status)},
        )

    async def pull(self, request: Pull) -> Receipt:
        url = request.store or self._settings.follow
        if url is None:
            raise UpdateRefused("store is needed, since this server was not started with --follow.", Kind.STORE)
        log = await _read_log(url, request.adapter)
        if request.adapter == self._adapter:
            return await self._pull_on_request(url, log, request)
        return await self._of(str(request.adapter), url)._pull_on_request(url, log, request)

    async def _pull_on_request(self, url: str, log: Snapshot, request: Pull) -> Receipt:
        if not log.last and (known := await asyncio.to_thread(open_log(url).adapters)):
            raise UpdateRefused(
                f"The store at {url} has only adapters. Name one: {some(map(repr, known))}.", Kind.STORE
            )
        if request.version is None and (log.last in log.damaged or not log.listed):
            raise UpdateRefused(log.damaged.get(log.last, f"The store at {url} has no versions."), Kind.STORE)
        record = log.listed[-1] if request.version is None else log.find(request.version)
        receipt = await self._pull(url, log, record, request.in_flight)
        if url == self._settings.follow:
            self._versions, self._reached, self._error, self._failures = log.listed, log.listed[-1], None, {}
        return receipt

    async def publish(self, request: Publish, source: StoreSource) -> Receipt:
        """For /publish_weights from a store. The label is resolved here, once for all ranks."""
        log = await _read_log(source.url, request.adapter)
        return await self._publish(request, source.url, log, log.find(source.version))

    async def follow(self, url: str) -> None:
        while True:
            await self._reporting(url, self._poll_all(url))
            error = self._error
            if not self.started.is_set() and (self._reached or not (error or self._versions)):
                if not self._versions:
                    logger.warning("%s has no versions yet, so the start-up checkpoint is served.", url)
                self.started.set()
            await asyncio.sleep(self._settings.follow_seconds)

    def _of(self, adapter: str, url: str) -> "Follower":
        """Only the followed store's adapters are remembered."""
        follower = Follower(self._coordinator, self._settings, adapter)
        return self._adapters.setdefault(adapter, follower) if url == self._settings.follow else follower

    async def _reporting(self, url: str, poll: Awaitable[LiveWeightsError | None]) -> None:
        try:
            error: Exception | None = await poll
        except Exception as raised:  # Whatever the store does, the server goes on with what it has.
            error = raised
        if error and str(error) != self._error:
            kind = error.kind if isinstance(error, LiveWeightsError) else Kind.STORE
            reason = f"Cannot follow {url}: {error}"
            self._coordinator.history.add("refusal", "the follower", reason, error=kind, adapter=self._adapter)
        self._error = str(error) if error else None

    async def _poll_all(self, url: str) -> LiveWeightsError | None:
        """The model first. An adapter that fails says so in its own status, and holds up nothing else."""
        error = await self._poll(url)
        names = await asyncio.to_thread(lambda: open_log(url).adapters())
        self._adapters = {name: self._of(name, url) for name in names}
        for follower in list(self._adapters.values()):
            await follower._reporting(url, follower._poll(url))
        return error

    async def _poll(self, url: str) -> LiveWeightsError | None:
        """Try at most one version. Returns what is wrong with the store's newest."""
        log = await _read_log(url, self._adapter)
        self._versions = log.listed
        self._failures = {record: error for record, error in self._failures.items() if log.keeps(record.number)}
        if record := await self._choose(url, log):
            try:
                await self._pull(url, log, record, "keep")
                self._reached = record
                self._failures.pop(record, None)
            except LiveWeightsError as error:
                self._failures[record], self._retry_at = error, time.monotonic() + RETRY_SECONDS
        if log.last in log.damaged:
            return UpdateRefused(log.damaged[log.last], Kind.STORE)
        return self._failures.get(self._versions[-1]) if self._versions else None

    async def _choose(self, url: str, log: Snapshot) -> Record | None:
        """The newest version that would be an advance and has not failed. Without one, now and then a retry."""
        state = await self._coordinator.replicas.state()
        if state.weights == "released" or self._coordinator.current is not None:
            return None
        # After a wake, or a failed write in place, any version is better than none.
        is_lost = not self._adapter and state.weights != "ready" and state.models["target"].digest is None
        wanted = self._after(None if is_lost else self._reached)[::-1]
        if not is_lost and self._reached and self._reached.number in log.damaged:  # What is served is still sound.
            wanted = [record for record in wanted if record.time > self._reached.time]
        for record in wanted:
            if record not in self._failures:
                return record
            if isinstance(self._failures[record], Conflict):  # The version is not at fault, so no older one will do.
                is_urgent = is_lost or self._failures[record].kind != Kind.ABORTED
                return record if is_urgent or time.monotonic() > self._retry_at else None
        if not wanted or time.monotonic() < self._retry_at:
            return None
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if is_lost or self._reached is None:
            self._failures.clear()
        elif not self._adapter and state.models["target"].staging == "in_place":
            # Failing again would destroy the weights being served, so the version must first read without an error.
            if self._failures[wanted[0]].kind not in (Kind.STORE, Kind.UNAVAILABLE, Kind.INTERNAL):
                return None
            tensors = await asyncio.to_thread(Reader(open_log(url).backend).tensors, log.chain(wanted[0]))
            await asyncio.to_thread(sum, (1 for _ in tensors))
        return wanted[0]

    async def _pull(self, url: str, log: Snapshot, record: Record, in_flight: InFlight) -> Receipt:
        source = StoreSource(url=url, version=record.label)
        request = Publish(
            source=source, version=record.label, in_flight=in_flight, owner="a pull from a store", adapter=self._adapter
        )
        before = self._served()
        receipt = await self._publish(request, url, log, record)
        if url == self._settings.follow:
            self._pulled = [(record, receipt.digest), *([before] if before else [])]
        return receipt

    async def _publish(self, request: Publish, url: str, log: Snapshot, record: Record) -> Receipt:
        if request.adapter:
            files = await asyncio.to_thread(Reader(open_log(url).backend).files, record, {CONFIG_FILE})
            request = msgspec.structs.replace(request, adapter_config=json.loads(files[CONFIG_FILE]))
        source = ops.StoredSource(url, msgspec.json.encode(log.excerpt(record)))
        stack = contextlib.ExitStack()
        try:
            # Held here too, so that what a fast rank has fetched is still there when a slow one begins.
            await asyncio.to_thread(lambda: stack.enter_context(Spool(open_log(url).backend).hold()))
            return await self._coordinator.publish(request, source)
        finally:
            await asyncio.to_thread(stack.close)

    def _served(self) -> tuple[Record, str | None] | None:
        """The record of the weights being served, if they are from the followed store."""
        if (state := self._coordinator.replicas.known) is None:
            return None
        if (model := state.adapters.get(self._adapter) if self._adapter else state.models["target"]) is None:
            return None
        # A record's own digest is the server's only if they hold the same names and dtypes.
        same = [(record, model.digest) for record in self._versions if record.digest == model.digest]
        pulled = [(record, digest) for record, digest in self._pulled if model.digest in (None, digest)]
        return next((match for match in (*same, *pulled) if match[0].label == model.version), None)

    def _after(self, record: Record | None) -> list[Record]:
        """The listed versions that are later than this one, oldest first."""
        if record is None:
            return self._versions
        if record in self._versions:
            return self._versions[self._versions.index(record) + 1 :]
        # It was pruned, or the store was begun again. Either way the newest differs from it.
        return [each for each in self._versions if each.time > record.time] or self._versions[-1:]


async def _read_log(url: str, adapter: str | None = None) -> Snapshot:
    log = await asyncio.to_thread(lambda: open_log(url).of(adapter).read())
    if adapter and not log.last:
        known = some(map(repr, await asyncio.to_thread(open_log(url).adapters))) or "none"
        raise UpdateRefused(f"The store at {url} has no adapter {adapter!r}. It has {known}.", Kind.STORE)
    return log
