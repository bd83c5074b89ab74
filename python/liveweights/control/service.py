"""Everything that the server offers, behind one object that HTTP routes, stock methods and `Engine` all call."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from liveweights import ops, protocol
from liveweights.control import stock_fields
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.control.follower import Follower
from liveweights.control.lora import AdapterNames
from liveweights.control.metrics import Collector
from liveweights.control.repeats import Repeats
from liveweights.control.replicas import Link, Replicas
from liveweights.control.stock_calls import StockCalls
from liveweights.errors import ROLLBACK_LOST, Conflict, Kind, LiveWeightsError, UpdateRefused, encodable
from liveweights.protocol import Digests, Done, OfRole, Status, parse_tags
from liveweights.settings import Settings
from liveweights.states import Phase
from liveweights.transport.ring import host_id

T = TypeVar("T")


class Service:
    """Owns all that `control` keeps for one server, and has the calls that are not part of a transaction.

    It lives in SGLang's tokenizer manager, and runs on that event loop.
    """

    def __init__(self, link: Link, settings: Settings) -> None:
        self.replicas = Replicas(link, settings)
        self.coordinator = Coordinator(self.replicas)
        self.history = self.coordinator.history
        self.stock = StockCalls(self.coordinator)
        self.adapters = AdapterNames(self.coordinator)
        self.repeats = Repeats(self._situation)
        self.follower = Follower(self.coordinator, settings)
        self._host = host_id() if link.single_host else None

    async def run(self, work: Awaitable[T], adapter: str | None = None, request: object = None) -> T:
        """Finish a call even if its client hangs up. Record a refusal, and add to it what is being served."""
        try:
            return await asyncio.shield(work)
        except LiveWeightsError as error:
            if not isinstance(request, OfRole):  # Those only read, for a dry run too.
                self._refused(str(error), error.kind, adapter, request)
            state = await self.replicas.state()
            serving = f'Version "{state.models["target"].version}" is still being served.'
            if adapter is not None:
                old = state.adapters[adapter] if adapter in self.adapters.paths else None
                label = f' at version "{old.version}"' if old and old.version is not None else ""
                serving = f"The adapter {adapter!r} is still being served{label}." if old else ""
            note = "" if error.kind == Kind.ASLEEP else self.replicas.unavailable or serving
            if state.rollback_lost and adapter is None:
                note += f" It {ROLLBACK_LOST}"
            raise type(error)(f"{error} {note}".strip(), error.kind) from None

    async def pause(self, mode: str, pause: Callable[[], Awaitable[None]]) -> None:
        """Around SGLang's own `pause`, which waits for aborted requests that a paused scheduler would never end."""
        pausing = asyncio.ensure_future(pause())
        while mode == "abort" and (await asyncio.wait([pausing], timeout=0.5))[1]:
            await self.replicas.call(ops.Evict())
        await pausing
        await self.stock.new_pause(stock_fields.client())

    async def continue_generation(self, resume: Callable[[], Awaitable[None]]) -> None:
        """Around SGLang's own `resume`, which runs in any case. Raises if the pause's update has been dropped."""

        async def decide_and_resume() -> None:
            try:
                dropped = await self.stock.end_pause(stock_fields.client())
            finally:
                await resume()
            dropped = await self.stock.end_pause(stock_fields.client()) or dropped  # A bucket may have come in between.
            await self.replicas.evict_if_damaged()
            if dropped:
                raise Conflict(f"{dropped} Generation goes on.", Kind.INCOMPLETE)

        await self.run(decide_and_resume())

    async def read_version(self) -> None:
        """Before a route answers with the label: a client that checks under its pause must see the one that it sent."""
        if (session := self.stock.pause_session) and session.commit.version is not None:
            await self.stock.decide()

    def wait_until_ready(self) -> None:
        """Blocks the thread that warms the server up, until a follower serves a version of its store."""
        settings = self.replicas.settings
        if settings.follow and not self.follower.started.wait(settings.operation_timeout):
            raise LiveWeightsError(f"Cannot load any version of {settings.follow}, so the server is not ready.")

    def collector(self) -> Collector:
        """For a Prometheus registry."""
        return Collector(self.history.metrics, self.known_status)

    async def status(self) -> Status:
        await self.stock.commit_if_complete()
        await self.replicas.state()
        return self.known_status()

    def known_status(self) -> Status:
        state, link, transaction = self.replicas.known, self.replicas.link, self._transaction
        assert state is not None
        return Status(
            **msgspec.structs.asdict(state),
            version=state.models["target"].version,
            digest=state.models["target"].digest,
            unavailable=self.replicas.unavailable,
            transaction=transaction.describe() if transaction else None,
            dropped_vote=self.coordinator.dropped_vote,
            last=self.coordinator.last,
            following=self.follower.status,
            device=link.device,
            tp_size=link.tp_size,
            dp_size=link.dp_size,
            host=self._host,
            quantization=link.quantization,
            revision=protocol.REVISION,
        )

    async def publish(self, request: protocol.Publish) -> protocol.Receipt:
        if isinstance(request.source, protocol.StoreSource):
            return await self.follower.publish(request, request.source)
        return await self.coordinator.publish(request)

    async def abort(self, request: protocol.AbortRequest) -> Done:
        transaction = self._transaction
        if transaction is None or request.transaction not in (None, transaction.id):
            return Done("No such transaction is open.")
        await self.coordinator.abort(transaction, "It was aborted.")
        if (session := self.stock.session) and session is transaction:
            session.informed.add(stock_fields.client())
        outcome = "had been committed" if transaction.phase is Phase.COMMITTED else "was aborted"
        return Done(f"Transaction {transaction.id} {outcome}.")

    async def manifest(self, request: OfRole) -> protocol.ManifestInfo:
        name = request.adapter
        adapter = None if name is None else ops.AdapterUpdate(name=name, config=request.adapter_config)
        return await self.replicas.manifest(request.role, adapter)

    async def digests(self, request: OfRole) -> Digests:
        """A tensor on which the replicas differ has none."""
        outcomes = await self.read(ops.ReadDigests(request.role, request.adapter))
        agreed, *others = [outcome.digests.tensors for outcome in outcomes if outcome.digests]
        for other in others:
            agreed |= dict.fromkeys(name for name, _ in agreed.items() - other.items())
        return Digests(tensors=agreed)

    async def events(self) -> list[protocol.Event]:
        await self.stock.commit_if_complete()
        return list(self.history.events)

    async def note_refusal(self, note: protocol.RefusalNote) -> Done:
        """A publisher does not know whether its update got as far as this server."""
        if not self.history.knows(note.transaction):
            self._refused(note.reason, note.kind if note.kind in list(Kind) else Kind.REQUEST, note.adapter, note)
        return Done("Noted.")

    async def note_phases(self, note: protocol.PhasesNote) -> Done:
        self.history.metrics.observe(note.phases)
        return Done("Noted.")

    async def read(self, op: ops.AnyOp) -> list[ops.Outcome]:
        await self.stock.decide()
        async with self.coordinator.lock:
            return await self.replicas.call(op)

    async def join(self, request: protocol.Join, stock: bool = False) -> Done:
        await self.replicas.call(ops.JoinGroup(request, stock))
        return Done(f"Joined group {request.group!r}.")

    async def leave(self, name: str) -> Done:
        if name not in (await self.replicas.state()).groups:
            raise UpdateRefused(f"There is no group {name!r:.300}.", Kind.GROUP)
        async with self.coordinator.lock:
            await self.replicas.call(ops.LeaveGroup(name))
        return Done(f"Left group {name!r}.")

    async def sleep(self, request: protocol.Sleep) -> Done:
        replicas, coordinator, why = self.replicas, self.coordinator, "Memory was released."
        release = ops.Release(uuid.uuid4().hex, parse_tags(request.tags), request.keep_weights)
        if tags := await self._tags(request.tags, "resident"):
            await self.stock.decide()
        if tags and coordinator.current:
            await coordinator.abort(coordinator.current, why)
        async with coordinator.lock:
            tags = await self._tags(request.tags, "resident")
            if tags and (late := coordinator.current):  # It began while this call waited for the lock.
                await coordinator.abort_locked(late, why)
                self.history.dropped(late, "abort")
            replicas.releasing = bool(tags)
            try:
                # With nothing known to be resident, a replica whose last release failed still has to be asked.
                async with replicas.without_requests("drain" if tags else "keep", even_paused=True):
                    await replicas.call(release)
            finally:
                replicas.releasing = False
        if tags:
            kept = " The weights are kept." if request.keep_weights and protocol.WEIGHTS in tags else ""
            self.history.add("sleep", stock_fields.caller(), f"Released: {', '.join(tags)}.{kept}")
        freed = "" if (await replicas.state()).frees_memory else " Nothing was freed: start with --enable-memory-saver."
        return Done(f"Released: {', '.join(tags) or 'nothing more'}.{freed}")

    async def wake(self, request: protocol.Wake) -> Done:
        async with self.coordinator.lock:
            if tags := await self._tags(request.tags, "released"):
                await self.replicas.call(ops.Resume(tags))
                self.history.add("wake", stock_fields.caller(), f"Resumed: {', '.join(tags)}.")
        return Done(f"Resumed: {', '.join(tags) or 'nothing more'}. {self.replicas.unavailable or ''}".strip())

    @property
    def _transaction(self) -> ServerTransaction | None:
        """The open one, or else a stock client's that has failed, until a reply has said so."""
        session = self.stock.session
        return self.coordinator.current or (None if session and session.informed else session)

    def _refused(self, reason: str, kind: str, adapter: str | None, request: object) -> None:
        """`request` is one of ours or of stock's, whose fields nothing may have checked."""

        def text(value: object) -> str | None:
            return encodable(value[: protocol.MAX_LABEL]) if isinstance(value, str) else None

        self.history.add(
            "refusal",
            getattr(request, "owner", None) or stock_fields.caller(),
            reason,
            error=kind,
            version=text(getattr(request, "version", None) or getattr(request, "weight_version", None)),
            role="draft" if getattr(request, "role", None) == "draft" else "target",
            adapter=text(adapter),
            transaction=text(getattr(request, "transaction", None)),
        )

    def _situation(self) -> object:
        """Changes whenever something has happened to the weights."""
        transaction, state = self._transaction, self.replicas.known
        weights = state and (state.weights, state.models)
        return self.coordinator.last, transaction and (transaction.id, transaction.error), weights

    async def _tags(self, asked: list[str] | None, now: str) -> list[str]:
        memory = (await self.replicas.state()).memory
        return [tag for tag in parse_tags(asked) if memory[tag] == now]
