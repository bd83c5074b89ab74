"""A transaction that lasts over several stock calls: from a begin to its end, or under a pause until the continue."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import msgspec

from liveweights import ops
from liveweights.control.coordinator import Coordinator, ServerTransaction
from liveweights.errors import Conflict, Kind, LiveWeightsError, UpdateRefused, some
from liveweights.protocol import Receipt, Role
from liveweights.states import Framing, Phase, Writing, advance


@dataclass(kw_only=True)
class Pause:
    """What has happened since generation was paused, and before a session opened under that pause."""

    client: str = ""
    last: Receipt | None = None
    """The server's last commit when it was paused."""
    label_before: str | None = None
    """Set once /update_weight_version has replaced it, perhaps for weights that are still to come."""
    refused: list[ops.Source | None] = field(default_factory=list)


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
        self.last_was_whole = False
        """Whether the last of those calls was a folder or an IPC exchange that left nothing missing."""
        self.has_new_sender = False
        """Whether generation was paused again since its last bucket, as by a trainer that has been restarted."""
        self.informed: set[str] = set()
        """The clients that have heard that it is over: from an abort, or under a pause from a late bucket's refusal."""

    async def open(self, *first: ops.AnyOp) -> None:
        async with self._coordinator.lock:
            in_place = await self._coordinator.writes_in_place(self.role)
            writing = Writing.LIVE if in_place else self.writing
            begin = ops.Begin(id=self.id, role=self.role, framing=self.framing, writing=writing, partial=True)
            await self._step(*first, begin, in_place=in_place)
            self._start_expiry()

    async def stage(self, source: ops.Source, asked: ops.Commit) -> None:
        """What the call has `asked` for, such as a label or a flush, happens at the commit."""
        async with self._coordinator.lock:
            if self.framing is Framing.BEGIN:
                await self._step(ops.Stage(source), in_place=isinstance(source, ops.TensorSource) and source.is_custom)
            else:
                await self._stage_under_pause(source, aborts=asked.in_flight == "abort")
                asked = msgspec.structs.replace(asked, in_flight="drain")
            self.commit, self.buckets = _combine(self.commit, asked), self.buckets + 1
            self.last_was_whole = not (isinstance(source, ops.Part) or self.gaps.missing)
            self._start_expiry()

    async def refuse(self, source: ops.Source | None, why: str = "") -> None:
        """A bucket was refused before it got to the schedulers. The others must not commit without it."""
        if self.framing is Framing.BEGIN:
            await self._coordinator.abort(self, why)
        elif not self.error:
            async with self._coordinator.lock:
                await self._note_refusal(source, was_staged=False)

    async def end(self, adopts: bool = True) -> None:
        """Vote and commit. If no bucket came, `adopts` takes the sender to have written all weights directly."""
        async with self._coordinator.lock:
            await self._step(ops.Vote(adopts), in_place=not self.buckets)
            await self._coordinator.finish(self)

    async def decide(self) -> None:
        """Under a pause: drop it if tensors are missing and some were refused and not sent again. Else commit."""
        if self.buckets and not (self.gaps.missing and self.gaps.owed):
            with contextlib.suppress(LiveWeightsError):
                await self.end()
        else:
            await self._coordinator.abort(self, f"These were refused and never came again: {some(self.gaps.owed)}.")

    def refuse_if_over(self) -> None:
        if self.error:
            if self.framing is Framing.PAUSE:
                self.informed.add(self.owner)
            raise Conflict(
                f"The transaction is over. {self.error} Stock's buckets carry no id, so all are refused until "
                "/end_weight_update, a new /begin_weight_update or a new /pause_generation.",
                Kind.ABORTED,
            )

    async def _step(self, *steps: ops.AnyOp, in_place: bool = False, survives_refusal: bool = False) -> None:
        is_first_write = in_place and self.writing is Writing.SHADOW
        if is_first_write:
            self.writing = advance(self.writing, Writing.LIVE)
        outcomes = await self._coordinator.step(
            self, steps, stops_generation=is_first_write, survives_refusal=survives_refusal
        )
        if gaps := [outcome.gaps for outcome in outcomes if outcome.gaps]:
            self.gaps = ops.Gaps.worst(gaps)

    async def _stage_under_pause(self, source: ops.Source, aborts: bool) -> None:
        first, self.has_new_sender = [ops.Recount()] * self.has_new_sender, False
        try:
            await self._step(*first, ops.Stage(source), survives_refusal=True)
        except UpdateRefused:
            if not self.error:
                await self._note_refusal(source, was_staged=True)
            raise
        if aborts:  # Now, and not at the commit, which would also end the requests that come until then.
            async with self._coordinator.replicas.without_requests("abort", even_paused=True):
                pass

    async def _note_refusal(self, source: ops.Source | None, was_staged: bool) -> None:
        await self._step(ops.Refused(source.names if isinstance(source, ops.BucketSource) else [], was_staged))
        self._start_expiry()

    def _start_expiry(self) -> None:
        self._coordinator.start_expiry(self, Phase.OPEN, self._outlives_silence)

    async def _outlives_silence(self) -> bool:
        """A complete update under a pause does. So does a whole model after a begin, which may be another client's."""
        async with self._calls:
            if self.phase is not Phase.OPEN or self.expiry:  # A call came while this waited for the lock.
                return True
            if self.gaps.missing or not (self.framing is Framing.PAUSE or self.last_was_whole):
                return False
            with contextlib.suppress(LiveWeightsError):
                await self.end()
                if self.framing is Framing.BEGIN:
                    self.error = "It expired, and the whole model in it was committed."
                    self.informed.add(self.owner)
            return True


def _combine(so_far: ops.Commit, asked: ops.Commit) -> ops.Commit:
    return msgspec.structs.replace(
        so_far,
        version=so_far.version if asked.version is None else asked.version,
        in_flight="abort" if asked.in_flight == "abort" else so_far.in_flight,
        flush=so_far.flush or asked.flush,
        empty_cache=so_far.empty_cache or asked.empty_cache,
        recapture=so_far.recapture or asked.recapture,
        origin=asked.origin or so_far.origin,
    )
