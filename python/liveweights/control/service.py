"""Everything that the server offers, behind one object that HTTP routes, stock methods and `Engine` all call."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from liveweights import ops, protocol
from liveweights.control.coordinator import Coordinator
from liveweights.control.follower import Follower
from liveweights.control.metrics import Collector
from liveweights.control.replicas import Link, Replicas
from liveweights.control.sessions import Sessions
from liveweights.core.memory import parse_tags
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused
from liveweights.protocol import Digests, Done, ManifestInfo, OfRole, Status
from liveweights.settings import Settings
from liveweights.transport.ring import host_id

T = TypeVar("T")


class Service:
    def __init__(self, link: Link, settings: Settings) -> None:
        self.replicas = Replicas(link, settings)
        self.coordinator = Coordinator(self.replicas)
        self.sessions = Sessions(self.coordinator)
        self.follower = Follower(self.coordinator, settings)
        self._host = host_id() if link.single_host else None

    async def attend(self, work: Awaitable[T]) -> T:
        """See an operation through even if its caller leaves, and say of a refusal what is being served."""
        try:
            return await asyncio.shield(work)
        except LiveWeightsError as error:
            self.coordinator.metrics.refused(error.kind)
            state = await self.replicas.state()
            serving = f'Version "{state.models["target"].version}" is still being served.'
            note = "" if error.kind == Kind.ASLEEP else self.replicas.unavailable or serving
            raise type(error)(f"{error} {note}".strip(), error.kind) from None

    async def pause(self, mode: str, pause: Callable[[], Awaitable[None]]) -> None:
        """Around SGLang's own `pause`, which waits for aborted requests that a paused scheduler would never end."""
        pausing = asyncio.ensure_future(pause())
        while mode == "abort" and (await asyncio.wait([pausing], timeout=0.5))[1]:
            await self.replicas.call(ops.Evict())
        await pausing

    async def continue_generation(self, resume: Callable[[], Awaitable[None]]) -> None:
        """Around SGLang's own `resume`."""
        await resume()
        await self.replicas.evict_if_damaged()

    def wait_until_ready(self) -> None:
        """Blocks the thread that warms the server up, until a follower serves its store's newest version."""
        settings = self.replicas.settings
        if settings.follow and not self.follower.level.wait(settings.operation_timeout):
            raise LiveWeightsError(
                f"Never got to the newest version of {settings.follow}, so the server stays unready."
            )

    def collector(self) -> Collector:
        """For a Prometheus registry."""
        return Collector(self.coordinator.metrics, self.known_status)

    async def status(self) -> Status:
        await self.replicas.state()
        return self.known_status()

    def known_status(self) -> Status:
        state, link, update = (
            self.replicas.known,
            self.replicas.link,
            self.coordinator.update or self.coordinator.session,
        )
        assert state is not None
        return Status(
            **msgspec.structs.asdict(state),
            version=state.models["target"].version,
            digest=state.models["target"].digest,
            unavailable=self.replicas.unavailable,
            transaction=update.describe() if update else None,
            last=self.coordinator.last,
            following=self.follower.status,
            device=link.device,
            tp_size=link.tp_size,
            dp_size=link.dp_size,
            host=self._host,
            revision=protocol.REVISION,
        )

    async def manifest(self, request: OfRole) -> ManifestInfo:
        manifest = (await self.replicas.call(ops.Describe(request.role)))[0].manifest
        assert manifest is not None
        return manifest

    async def digests(self, request: OfRole) -> Digests:
        first, *others = [
            outcome.digests for outcome in await self.read(ops.ReadDigests(request.role)) if outcome.digests
        ]
        agreed = {
            name: value if all(other.tensors[name] == value for other in others) else None
            for name, value in first.tensors.items()
        }
        return Digests(tensors=agreed)

    async def read(self, op: ops.AnyOp) -> list[ops.Outcome]:
        async with self.replicas.turn:
            return await self.replicas.call(op)

    async def join(self, request: protocol.Join, stock: bool = False) -> Done:
        await self.replicas.call(ops.JoinGroup(request, stock))
        return Done(f"Joined group {request.group!r}.")

    async def leave(self, name: str) -> Done:
        if name not in (await self.replicas.state()).groups:
            raise UpdateRefused(f"There is no group {name!r:.300}.", Kind.GROUP)
        await self.read(ops.LeaveGroup(name))
        return Done(f"Left group {name!r}.")

    async def sleep(self, request: protocol.Sleep) -> Done:
        replicas, coordinator, why = self.replicas, self.coordinator, "Memory was released."
        release = ops.Release(uuid.uuid4().hex, parse_tags(request.tags), request.keep_weights)
        if await self._tags(request.tags, "resident") and coordinator.update:
            await coordinator.drop(coordinator.update, why)
        async with replicas.turn:
            tags = await self._tags(request.tags, "resident")
            if tags and coordinator.update:  # It began while this call waited for its turn.
                await coordinator.fail(coordinator.update, why)
            replicas.releasing = bool(tags)
            try:
                # With nothing known to be resident, a replica whose last release failed still has to be asked.
                async with replicas.quiet("drain" if tags else "keep", even_paused=True):
                    await replicas.call(release)
            finally:
                replicas.releasing = False
        freed = "" if (await replicas.state()).frees_memory else " Nothing was freed: start with --enable-memory-saver."
        return Done(f"Released: {', '.join(tags) or 'nothing more'}.{freed}")

    async def wake(self, request: protocol.Wake) -> Done:
        async with self.replicas.turn:
            if tags := await self._tags(request.tags, "released"):
                await self.replicas.call(ops.Resume(tags))
        return Done(f"Resumed: {', '.join(tags) or 'nothing more'}. {self.replicas.unavailable or ''}".strip())

    async def _tags(self, asked: list[str] | None, now: str) -> list[str]:
        memory = (await self.replicas.state()).memory
        return [tag for tag in parse_tags(asked) if memory[tag] == now]
