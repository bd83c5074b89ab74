"""The operations that change what is served: a transaction from its begin to its end, a rollback, and a removal."""

import contextlib
import enum
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from liveweights import ops
from liveweights.errors import Conflict, Kind, LiveWeightsError, UpdateRefused
from liveweights.ops import Outcome
from liveweights.protocol import Receipt, Role
from liveweights.states import Framing, Staged, Writing
from liveweights.worker.collaborators import Generation, Runners
from liveweights.worker.paused import PausedTransaction
from liveweights.worker.plan import Share
from liveweights.worker.rank import Rank
from liveweights.worker.served import digest_of
from liveweights.worker.sources import Sources
from liveweights.worker.tasks import Tasks
from liveweights.worker.transaction import Transaction

T = TypeVar("T")
_WRITING = (ops.Begin, ops.Stage, ops.Vote, ops.Commit, ops.Rollback, ops.Release)


class _Helper(enum.Enum):
    """The state of the thread that works on the transaction. It is abandoned when an operation runs out of time."""

    IDLE, AT_WORK, ABANDONED = range(3)


@dataclass(kw_only=True, slots=True)
class Updates:
    """Takes a rank's transaction through its steps together with the other ranks, and holds generation where needed.

    `WeightManager` runs its coroutines on the scheduler's thread.
    """

    rank: Rank
    tasks: Tasks
    sources: Sources
    generation: Generation
    runners: Runners
    writing: bool = False
    """Serving memory is being written. It is the same on all ranks. While set, no forward pass runs."""
    _helper: _Helper = _Helper.IDLE

    def require_possible(self, op: ops.AnyOp) -> None:
        if self._helper is _Helper.ABANDONED and isinstance(op, _WRITING):
            raise Conflict("An update that ran out of time still waits for its source, such as a disk.", Kind.BUSY)

    @property
    def _transaction(self) -> Transaction:
        if self.rank.transaction is None:
            raise Conflict("No transaction is open.")
        return self.rank.transaction

    @property
    def _paused(self) -> PausedTransaction:
        assert isinstance(self._transaction, PausedTransaction)
        return self._transaction

    async def _begin(self, op: ops.Begin, outcome: Outcome) -> None:
        if op.adapter:  # It needs nothing of the base, not even its weights.
            self.tasks.now(lambda: self.rank.begin(op))
            return
        self.runners.require_updatable()
        served = self.rank.resident(op.role)
        if op.base is not None:
            if None in self.tasks.gather(served.contents.digest):
                served.combine(await self.tasks.later(served.read_each))
            if served.contents.digest != op.base:
                raise Conflict(f"The delta's base is {op.base}, but {served.contents.digest} is served.", Kind.BASE)
        self.tasks.now(lambda: self.rank.begin(op))
        if op.writing.holds_generation:
            self._hold()
            if op.framing is Framing.BEGIN:  # The sender may write to serving memory itself, from now on.
                self.tasks.now(self._transaction.go_in_place().unpack)

    async def _stage(self, op: ops.Stage, outcome: Outcome) -> None:
        transaction, source = self._transaction, op.source
        is_custom = isinstance(source, ops.TensorSource) and source.load_format in self.sources.custom_loaders
        if is_custom and transaction.writing is Writing.SHADOW:
            self._hold()
        transaction.expect(source)

        def stage() -> ops.Gaps:
            self.sources.stage(source, transaction)
            return transaction.gaps()

        outcome.gaps = ops.Gaps.worst(await self._on_helper(stage))

    async def _refused(self, op: ops.Refused, outcome: Outcome) -> None:
        self._paused.refused(op)
        outcome.gaps = ops.Gaps.worst(self.tasks.gather(self._paused.gaps()))

    async def _recount(self, op: ops.Recount, outcome: Outcome) -> None:
        self._paused.recount()

    async def _discard(self, op: ops.Discard, outcome: Outcome) -> None:
        await self.tasks.later(lambda: self.sources.discard(op.source, "The server refused the update."))

    async def _vote(self, op: ops.Vote, outcome: Outcome) -> None:
        transaction = self._transaction
        if transaction.source is None:  # No bucket came, so the sender wrote to serving memory itself.
            self._hold()
            self.tasks.now(lambda: self.rank.adopt_live_writes(transaction, whole=op.adopts))
        # Each rank has read its source for itself, and may have found other deltas or another version there.
        quick, senders = zip(*self.tasks.gather((transaction.vote_is_quick, transaction.senders_digest)), strict=True)
        shares = self.tasks.now(transaction.vote) if all(quick) else await self._on_helper(transaction.vote)
        transaction.digest = _digest(transaction, shares)
        if transaction.digest and (others := set(senders) - {transaction.digest, None}):
            message = f"The staged digest is {transaction.digest}, not the sender's {min(others)}."
            raise UpdateRefused(message, Kind.DIGEST)
        outcome.receipt = transaction.receipt()

    async def _commit(self, op: ops.Commit, outcome: Outcome) -> None:
        transaction, started = self._transaction, time.perf_counter()
        served, receipt = transaction.served, transaction.receipt()
        self.finish_step(op.in_flight == "retract", op.adapter)
        held_since = transaction.opened if self.writing else started
        # Should this fail half way, no step may run before the abort that marks the damage.
        self.writing = True
        shares = self.tasks.now(transaction.commit)
        self.rank.committed(transaction, op.version, transaction.digest or _digest(transaction, shares))
        # An adapter may keep its label, which the requests that come later still have to get.
        self.switched(served.role, msgspec.structs.replace(op, version=served.contents.version) if op.adapter else op)
        now = time.perf_counter()
        outcome.receipt = msgspec.structs.replace(
            receipt,
            version=served.contents.version,
            digest=served.contents.digest,
            pause_seconds=now - held_since,
            phases=receipt.phases | {"commit": now - started},
        )
        self.writing = self.rank.holds_generation
        self.generation.observe(transaction.source or "live", now - transaction.opened)

    async def _cancel(self, op: ops.Cancel, outcome: Outcome) -> None:
        if self.rank.transaction:
            self.rank.transaction.cancelled.set()

    async def _abort(self, op: ops.Abort, outcome: Outcome) -> None:
        if self._helper is _Helper.IDLE:
            was_written = True  # Weights that cannot be shown to be sound are not served.
            try:
                was_written = not op.adapter and await self._was_written_directly()
            finally:
                self.writing = False
                self.tasks.now(lambda: self.rank.abort(was_written, op.adapter))
                self.writing = self.rank.holds_generation
        else:  # A thread cannot be stopped, and this one may still write. `_on_helper` aborts once it has ended.
            self._helper = _Helper.ABANDONED
            self._transaction.cancelled.set()

    async def _rollback(self, op: ops.Rollback, outcome: Outcome) -> None:
        started = time.perf_counter()
        self.finish_step(op.commit.in_flight == "retract", name := op.commit.adapter)
        if name is None:
            served = self.rank.resident(self.tasks.now(lambda: self.rank.rollback().role)[0])
            contents = served.contents
        else:
            if self.rank.adapters.is_first_version(name):
                self.tasks.now(lambda: self.generation.evict_adapter(name))
            served, contents = self.rank.record("target"), self.tasks.now(lambda: self.rank.adapters.rollback(name))[0]
        version, digest = contents.version, contents.digest
        self.switched(served.role, msgspec.structs.replace(op.commit, version=version))
        outcome.receipt = Receipt(
            version=version,
            digest=digest,
            transaction=op.commit.epoch,  # A rollback has no id of its own, and this is unique.
            role=served.role,
            staging="plan" if name else served.method,
            pause_seconds=time.perf_counter() - started,
            adapter=name,
        )

    async def _remove_adapter(self, op: ops.RemoveAdapter, outcome: Outcome) -> None:
        self.rank.adapters.version(op.name)
        self.tasks.now(lambda: self.generation.evict_adapter(op.name))
        self.tasks.now(lambda: self.rank.adapters.remove(op.name))
        self.switched("target", ops.Commit(adapter=op.name))

    async def _was_written_directly(self) -> bool:
        """After a stock begin a sender may write to serving memory itself, as by RDMA, and only reading it can tell."""
        transaction = self.rank.transaction
        if transaction is None or transaction.framing is not Framing.BEGIN:
            return False
        served, state = transaction.served, transaction.staging.state
        if not all(self.tasks.gather(served.condition == "ready" and state in (Staged.NOTHING, Staged.IN_SHADOW))):
            return False
        if all(self.tasks.gather(transaction.fingerprint is not None)):
            # The begin may have undone a quantized model's repacking, which is redone before the comparison.
            return not all(self.tasks.now(transaction.restore_packing))
        return digest_of(await self.tasks.later(served.read)) != transaction.before.digest

    async def _on_helper(self, work: Callable[[], T]) -> list[T]:
        self._helper = _Helper.AT_WORK
        try:
            return await self.tasks.later(work)
        finally:
            was, self._helper = self._helper, _Helper.IDLE
            if was is _Helper.ABANDONED:
                await self._abort(ops.Abort(), Outcome())

    def finish_step(self, retract: bool, adapter: str | None = None) -> None:
        """Wait for the last forward pass. `retract` sends the running requests, or an adapter's, back to the queue."""
        self.tasks.now(lambda: self.generation.settle(retract, adapter))

    def switched(self, role: Role, commit: ops.Commit) -> None:
        # The weights have changed by now, so a flush that fails is logged and is no refusal.
        with contextlib.suppress(LiveWeightsError):
            self.tasks.now(lambda: self.generation.switched(role, commit))

    def _hold(self) -> None:
        """Stop generation until the transaction ends."""
        self.writing = True
        self.finish_step(retract=False)


def _digest(transaction: Transaction, shares: list[Share | None]) -> str | None:
    digest = digest_of(shares)
    if digest is None and None not in shares and not transaction.partial:
        message = "The ranks got different values for tensors that all of them hold. Do their hosts see the same files?"
        raise UpdateRefused(message, Kind.DIGEST)
    return digest
