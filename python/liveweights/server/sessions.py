"""Stock clients' buckets: one transaction between begin and end, and each a checked write in place outside them."""

import asyncio

import msgspec

from liveweights.errors import Conflict, UpdateRefused
from liveweights.protocol import MAX_LABEL, DiskSource, Role
from liveweights.server import ops
from liveweights.server.coordinator import Coordinator, Phase, Update

_OWNER = "a client of the stock routes"


class Sessions:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._replicas = coordinator, coordinator.replicas
        # Stock queues its calls, where a second publisher is refused.
        self._queue = asyncio.Lock()

    @property
    def _session(self) -> Update | None:
        update = self._coordinator.update
        return update if update and update.session else None

    async def begin(self, role: Role) -> None:
        async with self._queue:
            update = Update(owner=_OWNER, role=role, commit=ops.Commit(in_flight="drain"), stock=True, session=True)
            self._coordinator.claim(update)
            async with self._replicas.turn:
                in_place = await self._coordinator.writes_in_place(role)
                steps: list[ops.AnyOp] = [ops.Begin(id=update.id, role=role, partial=True, in_place=in_place)]
                try:
                    await self._coordinator.step(update, steps + [ops.Unpack()] * in_place, hold=in_place)
                except UpdateRefused:
                    self._close(update)
                    raise
                self._coordinator.wait(update, Phase.OPEN)

    async def bucket(self, source: ops.Source, role: Role | None, commit: ops.Commit) -> None:
        """`role` is None where the call does not single one out."""
        async with self._queue:
            update = self._session
            try:
                _check_label(commit.version)
                if update and role not in (None, update.role):
                    raise Conflict(f"The open transaction is for the {update.role}, and this bucket is for the {role}.")
            except UpdateRefused as error:
                await self._replicas.call(ops.Discard(source))
                if update:
                    await self._coordinator.drop(update, str(error))
                raise
            if update is None:
                loose = isinstance(source, ops.BucketSource | ops.TensorSource)
                update = Update(owner=_OWNER, role=role or "target", commit=commit, stock=True)
                await self._coordinator.run(update, source, partial=not isinstance(source, DiskSource), loose=loose)
                return
            async with self._replicas.turn:
                update.commit, update.buckets = _combine(update.commit, commit), update.buckets + 1
                is_custom = isinstance(source, ops.TensorSource) and source.is_custom
                await self._coordinator.step(update, [ops.Stage(source)], hold=is_custom)
                self._coordinator.wait(update, Phase.OPEN)

    async def relabel(self, version: str) -> None:
        _check_label(version)
        async with self._queue:
            if update := self._session:
                update.require_alive()
                update.commit.version = version
            else:
                await self._replicas.call(ops.Relabel(version))
                self._replicas.link.switched(version, None)

    async def end(self) -> None:
        async with self._queue:
            if (update := self._session) is None:
                raise Conflict("No transaction is open. Call /begin_weight_update first.")
            try:
                async with self._replicas.turn:
                    await self._coordinator.step(update, [ops.Vote()], hold=not update.buckets)
                    await self._coordinator.finish(update)
            finally:
                self._close(update)

    def _close(self, update: Update) -> None:
        if self._coordinator.update is update:
            self._coordinator.update = None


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


def _check_label(version: str | None) -> None:
    if version is not None and len(version) > MAX_LABEL:
        raise UpdateRefused(
            f"weight_version has at most {MAX_LABEL} characters, and this one has {len(version)}.", "limit"
        )
