"""The names of a server's LoRA adapters: their removal, and stock's load and unload over the one update path."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Mapping

from liveweights import ops, protocol
from liveweights.control import stock_fields
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused, some
from liveweights.protocol import DiskSource, Done, PublishOptions
from liveweights.states import Framing
from liveweights.transport import adapter_folder

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_IN_MEMORY = "__tensor__"
"""Stock's path for an adapter that came as tensors."""


class AdapterNames:
    """Owns which names take requests, and where stock's clients loaded theirs from. It runs on the event loop.

    An adapter that stock's unload finds in use is retired: its name is gone at once, and the schedulers keep it until
    its requests have ended. A load under that name is then a swap, which those requests survive.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._replicas = coordinator, coordinator.replicas
        self._lock = asyncio.Lock()
        self._loaded: dict[str, tuple[str, bool]] = {}
        """The path and pinning of each of stock's adapters, the least recently used first. It outlasts an unload."""
        self._retired: dict[str, asyncio.Task[None]] = {}
        self._max_loaded: int | None = None
        coordinator.on_adapter_switched = self._switched
        self._replicas.gate.before_admission = self._reload

    def start(self, loaded: Mapping[str, tuple[str, bool]], max_loaded: int | None) -> None:
        """With --lora-paths and --max-loaded-loras."""
        self._loaded, self._max_loaded = dict(loaded), max_loaded

    @property
    def paths(self) -> dict[str, str]:
        """By each name that takes requests, stock's `lora_path` for it."""
        state = self._replicas.known
        names = [name for name in (state.adapters if state else self._loaded) if name not in self._retired]
        return {name: self._loaded.get(name, (_IN_MEMORY,))[0] for name in names}

    async def remove(self, request: protocol.RemoveAdapter) -> Done:
        async with self._coordinator.lock:
            await self._remove(request.adapter, request.in_flight)
            self._switched(request.adapter)
        return Done(f"Removed the adapter {request.adapter!r}.")

    async def load_folder(self, name: str, path: str, pinned: bool, client: str) -> None:
        async with self._lock:
            await self._load_folder(name, path, pinned, client)
            await self._trim(but=[name])

    async def load_tensors(self, adapter: ops.AdapterUpdate, source: ops.TensorSource, client: str) -> None:
        async with self._lock:
            await self._load(adapter, source, _IN_MEMORY, client)
            await self._trim(but=[adapter.name])

    async def unload(self, name: str) -> None:
        """Like stock's, it waits for the adapter's requests, but not for those that cannot go on."""
        replicas, deadline = self._replicas, time.monotonic() + self._replicas.settings.drain_timeout
        async with self._lock:
            await replicas.state()
            if name not in self.paths:
                message = f"LoRA with name {name:.300} does not exist. Loaded LoRAs: {some(self.paths) or 'none'}."
                raise UpdateRefused(message, Kind.ADAPTER)
            removal = self._retired[name] = asyncio.create_task(self._remove_when_unused(name))
            while not removal.done() and time.monotonic() < deadline:
                if replicas.gate.running_on[name] and (replicas.link.paused or replicas.unavailable):
                    return
                await asyncio.wait([removal], timeout=_POLL_SECONDS)

    async def _load_folder(self, name: str, path: str, pinned: bool, client: str) -> None:
        folder = await asyncio.to_thread(adapter_folder.describe, path)
        if folder.config is None:
            raise UpdateRefused(f"{path} holds no adapter_config.json.", Kind.FILE)
        adapter = ops.AdapterUpdate(name=name, config=folder.config, pinned=pinned, added_tokens=folder.added_tokens)
        await self._load(adapter, DiskSource(path=folder.weights), path, client)

    async def _load(self, adapter: ops.AdapterUpdate, source: ops.Source, path: str, client: str) -> None:
        await self._replicas.state()
        if not (name := adapter.name) or name in self.paths:
            await self._replicas.call(ops.Discard(source))
            if not name:
                raise UpdateRefused("lora_name is empty.")
            raise UpdateRefused(
                f"Failed to load LoRA adapter {name:.300} because it is already loaded. "
                "Publisher.publish(adapter=...) replaces one.",
                Kind.ADAPTER,
            )
        commit = ops.Commit(adapter=name)
        transaction = ServerTransaction(owner=client, framing=Framing.CALL, commit=commit, adapter=adapter)
        await self._coordinator.run(transaction, source, PublishOptions())
        self._loaded[name] = path, bool(adapter.pinned)

    async def _trim(self, but: Collection[str]) -> None:
        """Keep to --max-loaded-loras, at the cost of stock's idle adapters. A published one's name never disappears."""
        for name, (_, pinned) in list(self._loaded.items()):
            if self._max_loaded is None or len(self.paths) <= self._max_loaded:
                return
            async with self._coordinator.lock:
                if name in self.paths and not (name in but or pinned or self._replicas.gate.running_on[name]):
                    await self._remove(name, "drain")

    async def _reload(self, names: Collection[str]) -> bool:
        """As in stock, a request brings back an adapter that came from a folder. True if it had to wait."""
        known = [name for name in names if name in self._loaded]
        for name in known:
            self._loaded[name] = self._loaded.pop(name)
        if self._max_loaded is not None and len(names) > self._max_loaded:
            return False  # SGLang refuses that request.
        if not (gone := [name for name in known if name not in self.paths and self._loaded[name][0] != _IN_MEMORY]):
            return False
        async with self._lock:
            for name in gone:
                if name in self._loaded and name not in self.paths:
                    try:
                        await asyncio.shield(self._load_folder(name, *self._loaded[name], "a request"))
                    except LiveWeightsError as error:
                        raise ValueError(f"Failed to implicitly load LoRA adapter {name}: {error}") from error
                    await asyncio.shield(self._trim(but=names))
        return True

    async def _remove_when_unused(self, name: str) -> None:
        gate, coordinator = self._replicas.gate, self._coordinator
        while self._retired.get(name) is asyncio.current_task():
            if gate.running_on[name] or coordinator.is_updating(name):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            async with coordinator.lock:
                if self._retired.get(name) is asyncio.current_task() and not coordinator.is_updating(name):
                    with contextlib.suppress(LiveWeightsError):  # It then stays out of sight until the next load.
                        await self._remove(name, "abort")
                        del self._retired[name]
                    return

    async def _remove(self, name: str, in_flight: protocol.InFlight) -> None:
        """The caller holds the update lock."""
        if (current := self._coordinator.current) and self._coordinator.is_updating(name):
            raise current.busy()
        policy: protocol.InFlight = in_flight if name in (await self._replicas.state()).adapters else "keep"
        async with self._replicas.without_requests(policy, even_paused=False, adapter=name):
            await self._replicas.call(ops.RemoveAdapter(name))
        self._coordinator.history.add("removal", stock_fields.caller(), adapter=name)

    def _switched(self, name: str) -> None:
        """From now on the name is no longer retired, and its old folder no longer stands for it."""
        self._retired.pop(name, None)
        self._loaded.pop(name, None)
