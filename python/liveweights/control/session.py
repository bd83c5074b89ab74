"""A transaction that lasts over several stock calls: from a begin to its end, or under a pause until the continue."""

import asyncio
import contextlib

import msgspec

from liveweights import ops
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.errors import Conflict, Kind, LiveWeightsError, UpdateRefused, some
from liveweights.protocol import Role
from liveweights.states import Framing, Phase, Writing, advance


class Session(ServerTransaction):
    """Owns the account of what its client has sent, and takes each call to the coordinator.

    It runs on the front end's event loop. Callers hold `calls`, the lock under which stock's calls queue.
    """

    def __init__(self, coordinator: Coordinator, calls: asyncio.Lock, framing: Framing, role: Role, owner: str) -> None:
        super().__init__(owner=owner, framing=framing, role=role, commit=ops.Commit(in_flight="drain"))
        self._coordinator, self._calls = coordinator, calls
        self.buckets = 0
        """How many calls with tensors it has accepted."""
        self.gaps = ops.Gaps(missing=1)
        self.ends_whole = False
        """Whether the last of those calls was a folder or an IPC exchange that left nothing missing."""
        self.told: set[str] = set()
        """The clients that have heard that it is over: from an abort, or under a pause from a late bucket's refusal."""

    async def open(self, *first: ops.AnyOp) -> None:
        async with self._coordinator.lock:
            in_place = await self._coordinator.writes_in_place(self.role)
            writing = Writing.LIVE if in_place else self.writing
            begin = ops.Begin(id=self.id, role=self.role, framing=self.framing, writing=writing, partial=True)
            await self._step(*first, begin, in_place=in_place)
            self._await_client()

    async def stage(self, source: ops.Source, wishes: ops.Commit) -> None:
        """What any call `wishes`, such as a label or a flush, happens at the commit."""
        async with self._coordinator.lock:
            if self.framing is Framing.BEGIN:
                await self._step(ops.Stage(source), in_place=isinstance(source, ops.TensorSource) and source.is_custom)
            else:
                await self._stage_under_pause(source, aborts=wishes.in_flight == "abort")
                wishes = msgspec.structs.replace(wishes, in_flight="drain")
            self.commit, self.buckets = _combine(self.commit, wishes), self.buckets + 1
            self.ends_whole = not (isinstance(source, ops.Part) or self.gaps.missing)
            self._await_client()

    async def refuse(self, source: ops.Source | None, error: UpdateRefused) -> None:
        """A bucket was refused before it got to the schedulers. The others must not commit without it."""
        if self.framing is Framing.BEGIN:
            await self._coordinator.drop(self, str(error))
        elif not self.error:
            async with self._coordinator.lock:
                await self._note_refusal(source, was_staged=False)

    async def end(self, adopts: bool = True) -> None:
        """Vote and commit. `adopts` is that of `ops.Vote`."""
        async with self._coordinator.lock:
            await self._step(ops.Vote(adopts), in_place=not self.buckets)
            await self._coordinator.finish(self)

    async def decide(self) -> None:
        """Under a pause: commit if it is complete or nothing went wrong, and else drop it. `error` then says why."""
        if self.buckets and not (self.gaps.missing and self.gaps.owed):
            with contextlib.suppress(LiveWeightsError):
                await self.end()
        else:
            await self._coordinator.drop(self, f"These were refused and never came again: {some(self.gaps.owed)}.")

    def refuse_if_over(self) -> None:
        if self.error:
            if self.framing is Framing.PAUSE:
                self.told.add(self.owner)
            raise Conflict(
                f"The transaction is over. {self.error} Stock's buckets carry no id, so all are refused until "
                "/end_weight_update, a new /begin_weight_update or a new /pause_generation.",
                Kind.ABORTED,
            )

    async def _step(self, *steps: ops.AnyOp, in_place: bool = False, may_fail: bool = False) -> None:
        is_first_write = in_place and self.writing is Writing.SHADOW
        if is_first_write:
            self.writing = advance(self.writing, Writing.LIVE)
        outcomes = await self._coordinator.step(self, steps, stops_generation=is_first_write, may_fail=may_fail)
        if gaps := [outcome.gaps for outcome in outcomes if outcome.gaps]:
            self.gaps = ops.Gaps.worst(gaps)

    async def _stage_under_pause(self, source: ops.Source, aborts: bool) -> None:
        try:
            await self._step(ops.Stage(source), may_fail=True)
        except UpdateRefused:
            if not self.error:
                await self._note_refusal(source, was_staged=True)
            raise
        if aborts:  # Now, and not at the commit, which would also end the requests that come until then.
            async with self._coordinator.replicas.quiet("abort", even_paused=True):
                pass

    async def _note_refusal(self, source: ops.Source | None, was_staged: bool) -> None:
        await self._step(ops.Refused(source.names if isinstance(source, ops.BucketSource) else [], was_staged))
        self._await_client()

    def _await_client(self) -> None:
        self._coordinator.await_client(self, Phase.OPEN, self._outlives_silence)

    async def _outlives_silence(self) -> bool:
        """A complete update under a pause does. So does a whole model after a begin, which may be another client's."""
        async with self._calls:
            if self.phase is not Phase.OPEN or self.expiry:  # A call came while this waited for the lock.
                return True
            if self.gaps.missing or not (self.framing is Framing.PAUSE or self.ends_whole):
                return False
            with contextlib.suppress(LiveWeightsError):
                await self.end()
                if self.framing is Framing.BEGIN:
                    self.error = "It expired, and the whole model in it was committed."
                    self.told.add(self.owner)
            return True


def _combine(so_far: ops.Commit, wishes: ops.Commit) -> ops.Commit:
    return msgspec.structs.replace(
        so_far,
        version=so_far.version if wishes.version is None else wishes.version,
        in_flight="abort" if wishes.in_flight == "abort" else so_far.in_flight,
        flush=so_far.flush or wishes.flush,
        empty_cache=so_far.empty_cache or wishes.empty_cache,
        recapture=so_far.recapture or wishes.recapture,
        origin=wishes.origin or so_far.origin,
    )
