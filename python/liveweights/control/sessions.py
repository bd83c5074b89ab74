"""Stock clients' buckets: one transaction between begin and end, and each a checked write in place outside them."""

import asyncio
from collections.abc import Sequence

import msgspec

from liveweights import ops, protocol
from liveweights.control.coordinator import Coordinator, Phase, Update
from liveweights.control.repeats import Repeats
from liveweights.core.manifest import Manifest
from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.protocol import MAX_LABEL, DiskSource, Role
from liveweights.transport.disk import Checkpoint

_OWNER = "a client of the stock routes"


class Sessions:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._replicas = coordinator, coordinator.replicas
        self.repeats = Repeats(coordinator)
        # Stock queues its calls, where a second publisher is refused.
        self._queue = asyncio.Lock()
        self._role_is_chosen = False

    @property
    def current(self) -> Update | None:
        """The transaction between a begin and its end."""
        return self._coordinator.session

    async def begin(self, role: Role | None) -> None:
        """With no `role`, the first bucket chooses: the draft if it says so, and else the target."""
        async with self._queue:
            update = Update(
                owner=_OWNER, role=role or "target", commit=ops.Commit(in_flight="drain"), stock=True, session=True
            )
            self._coordinator.claim(update)
            self._role_is_chosen = role is not None
            try:
                await self._open(update)
            except UpdateRefused:
                self._close(update)
                raise

    async def bucket(self, source: ops.Source, role: Role | None, commit: ops.Commit) -> None:
        """`role` is None where the call does not single one out."""
        async with self._queue:
            update = self.current
            try:
                _check_label(commit.version)
                if update:
                    await self._admit(update, source, role)
            except UpdateRefused as error:
                await self._replicas.call(ops.Discard(source))
                await self.spoil(error)
                raise
            if update is None:
                await self._alone(Update(owner=_OWNER, role=role or "target", commit=commit, stock=True), source)
                return
            async with self._replicas.turn:
                update.commit, update.buckets = _combine(update.commit, commit), update.buckets + 1
                is_custom = isinstance(source, ops.TensorSource) and source.is_custom
                await self._coordinator.step(update, [ops.Stage(source)], hold=is_custom)
                self._coordinator.wait(update, Phase.OPEN)

    async def spoil(self, error: UpdateRefused) -> None:
        """A bucket was refused before it got to the schedulers, and the others must not commit without it."""
        if update := self.current:
            await self._coordinator.drop(update, str(error))

    async def relabel(self, version: str) -> None:
        _check_label(version)
        async with self._queue:
            if update := self.current:
                _require_alive(update)
                update.commit.version = version
            else:
                await self._replicas.call(ops.Relabel(version))
                self._replicas.link.switched(version, None)

    async def end(self, adopts: bool = True) -> None:
        async with self._queue:
            if (update := self.current) is None:
                raise Conflict("No transaction is open. Call /begin_weight_update first.")
            try:
                async with self._replicas.turn:
                    await self._coordinator.step(update, [ops.Vote(adopts)], hold=not update.buckets)
                    await self._coordinator.finish(update)
            finally:
                self._close(update)

    async def _open(self, update: Update, first: Sequence[ops.AnyOp] = ()) -> None:
        async with self._replicas.turn:
            in_place = await self._coordinator.writes_in_place(update.role)
            begin = ops.Begin(id=update.id, role=update.role, partial=True, in_place=in_place)
            await self._coordinator.step(update, [*first, begin, *[ops.Unpack()] * in_place], hold=in_place)
            self._coordinator.wait(update, Phase.OPEN)

    async def _admit(self, update: Update, source: ops.Source, role: Role | None) -> None:
        _require_alive(update)
        if role is not None and role != update.role:
            if self._role_is_chosen:
                raise Conflict(
                    f"The open transaction is for the {update.role}, and this bucket is for the {role}. "
                    "Give each its own begin and end."
                )
            update.role = role
            await self._open(update, first=[ops.Abort()])
        self._role_is_chosen = True
        # The transaction may be partial, but a checkpoint may not.
        if isinstance(source, DiskSource):
            described = (await self._replicas.call(ops.Describe(update.role)))[0].manifest
            assert described is not None
            manifest, specs = Manifest.from_wire(described), (await asyncio.to_thread(Checkpoint, source.path)).specs
            manifest.check(specs)
            manifest.check_complete(specs)

    async def _alone(self, update: Update, source: ops.Source) -> None:
        """A bucket is part of a model. A folder or a checkpoint-engine exchange is a whole checkpoint."""
        loose = isinstance(source, ops.BucketSource | ops.TensorSource)
        # Committed in the same call, a broadcast would hold generation for as long as its sender stays away.
        awaits_peer = isinstance(source, ops.BucketSource)
        await self._coordinator.run(update, source, partial=loose, loose=loose, commit=not awaits_peer)
        if awaits_peer:
            await self._coordinator.commit(protocol.Commit(transaction=update.id))

    def _close(self, update: Update) -> None:
        if self._coordinator.session is update:
            self._coordinator.session = None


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


def _require_alive(update: Update) -> None:
    if update.error:
        raise Conflict(
            f"The transaction is over. {update.error} Call /begin_weight_update to start again.", Kind.ABORTED
        )


def _check_label(version: str | None) -> None:
    if version is not None and len(version) > MAX_LABEL:
        raise UpdateRefused(
            f"weight_version has at most {MAX_LABEL} characters, and this one has {len(version)}.", Kind.LIMIT
        )
