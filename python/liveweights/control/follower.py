"""Pulling versions from a store: one on request, or each new one as it appears."""

import asyncio
import logging
import threading
import time

from liveweights.control.coordinator import Coordinator
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused
from liveweights.protocol import Following, Publish, Pull, Receipt, StoreSource
from liveweights.settings import Settings
from liveweights.store.store import open_store

logger = logging.getLogger(__name__)

# A version that failed is read again only so often. A newer one is tried at once.
_RETRY_SECONDS = 30.0


class Follower:
    def __init__(self, coordinator: Coordinator, settings: Settings) -> None:
        self.level = threading.Event()
        """Set once the server has first been at the newest version."""
        self._coordinator, self._settings = coordinator, settings
        self._labels: list[str] = []
        self._error: str | None = None
        # A version that was pulled by name, or rolled back to, stays until the store has a newer one than this.
        self._seen: str | None = None

    @property
    def status(self) -> Following | None:
        if self._settings.follow is None:
            return None
        state, labels = self._coordinator.replicas.known, self._labels
        served = state.models["target"].version if state else None
        behind = len(labels) - (labels.index(served) + 1 if served in labels else 0)
        return Following(
            store=self._settings.follow, newest=labels[-1] if labels else None, behind=behind, error=self._error
        )

    async def pull(self, request: Pull) -> Receipt:
        url = request.store or self._settings.follow
        if url is None:
            raise UpdateRefused("store is needed, since this server was not started with --follow.", Kind.STORE)
        labels = await _labels(url)
        if not labels:
            raise UpdateRefused(f"The store at {url} has no versions.", Kind.STORE)
        version = request.version or labels[-1]
        source = StoreSource(url=url, version=version)
        receipt = await self._coordinator.publish(
            Publish(source=source, version=version, in_flight=request.in_flight, owner="a pull from a store")
        )
        if url == self._settings.follow:
            self._labels, self._seen, self._error = labels, labels[-1], None
        return receipt

    async def follow(self, url: str) -> None:
        failed: str | None = None
        retry_at = 0.0
        while True:
            newest = None
            try:
                self._labels = await _labels(url)
                newest = self._labels[-1] if self._labels else None
                if await self._is_due(newest) and (newest != failed or time.monotonic() > retry_at):
                    await self.pull(Pull(version=newest))
                    self._seen = newest
                if newest is None and not self.level.is_set():
                    logger.warning("%s has no versions yet, so the start-up checkpoint is served.", url)
                if self._seen == newest:
                    self._error = None
                    self.level.set()
            except Exception as error:  # Whatever the store does, the server goes on with what it has.
                if str(error) != self._error:
                    logger.warning("Cannot follow %s: %s", url, error)
                    self._coordinator.metrics.refused(error.kind if isinstance(error, LiveWeightsError) else Kind.STORE)
                self._error, failed, retry_at = str(error), newest, time.monotonic() + _RETRY_SECONDS
            await asyncio.sleep(self._settings.follow_seconds)

    async def _is_due(self, newest: str | None) -> bool:
        """Weights that were resumed and are not there come back from the store too."""
        state = await self._coordinator.replicas.state()
        is_free = state.weights != "released" and self._coordinator.current is None
        is_lost = state.weights != "ready" and state.models["target"].digest is None
        return newest is not None and is_free and (newest != self._seen or is_lost)


async def _labels(url: str) -> list[str]:
    return await asyncio.to_thread(lambda: [version.label for version in open_store(url).versions()])
