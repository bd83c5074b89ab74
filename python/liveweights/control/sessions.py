"""Stock clients' calls as transactions. Their requests carry no id, so only their order says what belongs where."""

import asyncio

import msgspec

from liveweights import ops
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.core.manifest import Manifest
from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.protocol import MAX_LABEL, DiskSource, PublishOptions, Role
from liveweights.states import Framing, Phase, Writing, advance
from liveweights.transport.disk import Checkpoint

_OWNER = "a client of the stock routes"


class Sessions:
    """Owns the transaction between a stock client's begin and end, and gives any other bucket one of its own.

    It runs on the front end's event loop. Callers hold `lock`.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._replicas = coordinator, coordinator.replicas
        self.lock = asyncio.Lock()
        """Stock queues calls that come at the same time, where a second `Publisher` is refused."""
        self.current: ServerTransaction | None = None
        """One that has failed stays here until its end, so that its late buckets are refused."""
        self.buckets = 0
        self._selector: Role | None = None

    async def begin(self, role: Role | None) -> None:
        """With no `role`, the first bucket chooses: the draft if it says so, and else the target."""
        commit = ops.Commit(in_flight="drain")
        transaction = ServerTransaction(owner=_OWNER, framing=Framing.BEGIN, role=role or "target", commit=commit)
        self._coordinator.reserve(transaction)
        self.current, self.buckets, self._selector = transaction, 0, role
        try:
            await self._open(transaction)
        except UpdateRefused:
            self.current = None
            raise

    async def bucket(self, source: ops.Source, role: Role | None, commit: ops.Commit) -> None:
        """`role` is None where the call does not single one out. `commit` is what the call asks to happen then."""
        transaction = self.current
        try:
            _check_label(commit.version)
            if transaction:
                await self._admit(transaction, source, role)
        except UpdateRefused as error:
            await self.refuse(source, error)
            raise
        if transaction is None:
            await self._alone(source, role or "target", commit)
            return
        async with self._coordinator.lock:
            transaction.commit, self.buckets = _combine(transaction.commit, commit), self.buckets + 1
            is_custom = isinstance(source, ops.TensorSource) and source.is_custom
            await self._step(transaction, ops.Stage(source), in_place=is_custom)
            self._coordinator.await_client(transaction, Phase.OPEN)

    async def refuse(self, source: ops.Source | None, error: UpdateRefused) -> None:
        """A bucket was refused before it got to the schedulers. The others must not commit without it."""
        if source:
            await self._replicas.call(ops.Discard(source))
        if self.current:
            await self._coordinator.drop(self.current, str(error))

    async def relabel(self, version: str) -> None:
        _check_label(version)
        if self.current:
            _require_alive(self.current)
            self.current.commit.version = version
        else:
            await self._replicas.call(ops.Relabel(version))
            self._replicas.link.switched(version, None)

    async def end(self, adopts: bool = True) -> None:
        """`adopts` is that of `ops.Vote`."""
        if (transaction := self.current) is None:
            raise Conflict("No transaction is open. Call /begin_weight_update first.")
        try:
            async with self._coordinator.lock:
                await self._step(transaction, ops.Vote(adopts), in_place=not self.buckets)
                await self._coordinator.finish(transaction)
        finally:
            self.current = None

    async def _open(self, transaction: ServerTransaction, *first: ops.AnyOp) -> None:
        async with self._coordinator.lock:
            in_place = await self._coordinator.writes_in_place(transaction.role)
            writing = Writing.LIVE if in_place else transaction.writing
            begin = ops.Begin(
                id=transaction.id, role=transaction.role, framing=transaction.framing, writing=writing, partial=True
            )
            await self._step(transaction, *first, begin, in_place=in_place)
            self._coordinator.await_client(transaction, Phase.OPEN)

    async def _step(self, transaction: ServerTransaction, *steps: ops.AnyOp, in_place: bool) -> None:
        is_first_write = in_place and transaction.writing is Writing.SHADOW
        if is_first_write:
            transaction.writing = advance(transaction.writing, Writing.LIVE)
        await self._coordinator.step(transaction, steps, stops_generation=is_first_write)

    async def _admit(self, transaction: ServerTransaction, source: ops.Source, role: Role | None) -> None:
        _require_alive(transaction)
        if role is not None and role != transaction.role:
            if self._selector or self.buckets:
                raise Conflict(
                    f"The open transaction is for the {transaction.role}, and this bucket is for the {role}. "
                    "Give each its own begin and end."
                )
            transaction.role = role
            await self._open(transaction, ops.Abort())
        # The transaction may be partial, but a checkpoint may not.
        if isinstance(source, DiskSource):
            manifest = Manifest.from_wire(await self._replicas.manifest(transaction.role))
            specs = (await asyncio.to_thread(Checkpoint, source.path)).specs
            manifest.check(specs)
            manifest.check_complete(specs)

    async def _alone(self, source: ops.Source, role: Role, commit: ops.Commit) -> None:
        """A bucket is a part of a model. A folder or a checkpoint-engine exchange is a whole one."""
        is_part = isinstance(source, ops.BucketSource | ops.TensorSource)
        writing = Writing.UNFRAMED if is_part else Writing.SHADOW
        transaction = ServerTransaction(owner=_OWNER, framing=Framing.CALL, writing=writing, role=role, commit=commit)
        await self._coordinator.run(transaction, source, PublishOptions(partial=is_part))


def _combine(so_far: ops.Commit, bucket: ops.Commit) -> ops.Commit:
    """What any bucket asks for happens at the commit."""
    return msgspec.structs.replace(
        so_far,
        version=so_far.version if bucket.version is None else bucket.version,
        in_flight="abort" if bucket.in_flight == "abort" else so_far.in_flight,
        flush=so_far.flush or bucket.flush,
        empty_cache=so_far.empty_cache or bucket.empty_cache,
        recapture=so_far.recapture or bucket.recapture,
        origin=bucket.origin or so_far.origin,
    )


def _require_alive(transaction: ServerTransaction) -> None:
    if transaction.error:
        message = f"The transaction is over. {transaction.error} Call /begin_weight_update to start again."
        raise Conflict(message, Kind.ABORTED)


def _check_label(version: str | None) -> None:
    if version is not None and len(version) > MAX_LABEL:
        message = f"weight_version has at most {MAX_LABEL} characters, and this one has {len(version)}."
        raise UpdateRefused(message, Kind.LIMIT)
