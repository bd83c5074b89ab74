"""The weight manager in each scheduler process. Every TP rank runs each operation in the same loop iteration."""

import contextlib
import enum
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec

from liveweights import ops
from liveweights.core import cuda
from liveweights.errors import Conflict, Kind, LiveWeightsError, UpdateRefused
from liveweights.ops import Outcome
from liveweights.protocol import KV_CACHE, Failure, Receipt, Role, State
from liveweights.states import Framing, Staged, Writing
from liveweights.transport.groups import form_own
from liveweights.worker.collaborators import Generation, Runners
from liveweights.worker.paused import PausedTransaction
from liveweights.worker.plan import Share
from liveweights.worker.rank import Rank
from liveweights.worker.served import digest_of
from liveweights.worker.sources import Sources
from liveweights.worker.stash import Stash
from liveweights.worker.tasks import Tasks
from liveweights.worker.transaction import Transaction

logger = logging.getLogger(__name__)

T = TypeVar("T")
_WRITING = (ops.Begin, ops.Stage, ops.Vote, ops.Commit, ops.Rollback, ops.Release)


class _Helper(enum.Enum):
    """The state of the thread that works on the transaction. It is abandoned when an operation runs out of time."""

    IDLE, AT_WORK, ABANDONED = range(3)


@dataclass(kw_only=True, slots=True)
class WeightManager:
    """Takes the place of SGLang's weight updater in a scheduler process, and runs the front end's `ops` on its `Rank`.

    Each operation is a coroutine on the scheduler's thread. It gives the rank's work to `tasks`, so that all ranks get
    all results or the same error, and take the same branch afterwards: `tasks.now` runs it on this thread,
    `tasks.later` on a helper thread, and `tasks.gather` only exchanges a value.
    """

    rank: Rank
    tasks: Tasks
    sources: Sources
    generation: Generation
    runners: Runners
    unavailable: bool = False
    """The weights or the KV cache are not there. It is the same on all ranks. While set, no forward pass runs."""
    writing: bool = False
    """Serving memory is being written. This too is the same on all ranks, and stops every forward pass."""
    _helper: _Helper = _Helper.IDLE

    @property
    def offload_tags(self) -> set[str]:
        return self.rank.released

    def submit(self, requested: Sequence[ops.AnyOp], reply: Callable[[Outcome], None]) -> None:
        """Start on the operations, and reply at this step or a later one. Nothing is raised."""
        self.tasks.start(self._run(requested, reply))

    async def _run(self, requested: Sequence[ops.AnyOp], reply: Callable[[Outcome], None]) -> None:
        outcome = Outcome()
        for op in requested:
            if outcome.failure:
                # The rest is skipped, but a sender must not be left waiting.
                if not isinstance(op, ops.Stage):
                    continue
                op = ops.Discard(op.source)
            try:
                if self._helper is _Helper.ABANDONED and isinstance(op, _WRITING):
                    raise Conflict(
                        "An update that ran out of time still waits for its source, such as a disk.", Kind.BUSY
                    )
                await _HANDLERS[type(op)](self, op, outcome)
            except Exception as error:  # An exception that is not caught here would end the server.
                if not isinstance(error, LiveWeightsError):
                    logger.exception("A weight operation failed.")
                    error = UpdateRefused(repr(error), Kind.INTERNAL)
                outcome.failure = outcome.failure or Failure(
                    message=str(error), kind=error.kind, status_code=error.status_code
                )
        outcome.state = self._state()
        self.unavailable = outcome.state.why_unavailable() is not None
        reply(outcome)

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
        self._finish_step(op.in_flight == "retract", op.adapter)
        held_since = transaction.opened if self.writing else started
        # Should this fail half way, no step may run before the abort that marks the damage.
        self.writing = True
        shares = self.tasks.now(transaction.commit)
        self.rank.committed(transaction, op.version, transaction.digest or _digest(transaction, shares))
        # An adapter may keep its label, which the requests that come later still have to get.
        self._switched(served.role, msgspec.structs.replace(op, version=served.contents.version) if op.adapter else op)
        now = time.perf_counter()
        outcome.receipt = msgspec.structs.replace(
            receipt,
            version=served.contents.version,
            digest=served.contents.digest,
            pause_seconds=now - held_since,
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
        self._finish_step(op.commit.in_flight == "retract", name := op.commit.adapter)
        if name is None:
            served = self.rank.resident(self.tasks.now(lambda: self.rank.rollback().role)[0])
            contents = served.contents
        else:
            if self.rank.adapters.is_first_version(name):
                self.tasks.now(lambda: self.generation.evict_adapter(name))
            served, contents = self.rank.record("target"), self.tasks.now(lambda: self.rank.adapters.rollback(name))[0]
        version, digest = contents.version, contents.digest
        self._switched(served.role, msgspec.structs.replace(op.commit, version=version))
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
        self._switched("target", ops.Commit(adapter=op.name))

    async def _relabel(self, op: ops.Relabel, outcome: Outcome) -> None:
        target = self.rank.record("target")
        target.contents = replace(target.contents, version=op.version)
        self.generation.relabel(op.version)

    async def _evict(self, op: ops.Evict, outcome: Outcome) -> None:
        if op.adapter is None:
            self.generation.evict(self.unavailable or self.writing, op.unavailable)
        elif op.adapter in self.rank.adapters.current:
            self.generation.evict_adapter(op.adapter)

    async def _report_load(self, op: ops.Load, outcome: Outcome) -> None:
        outcome.values = [self.generation.load()]

    async def _describe(self, op: ops.Describe, outcome: Outcome) -> None:
        if op.adapter:
            outcome.manifest = self.rank.adapters.manifest(op.adapter.name, op.adapter.config).to_wire()
        else:
            outcome.manifest = self.rank.record(op.role).survey.manifest.to_wire()

    async def _read_digests(self, op: ops.ReadDigests, outcome: Outcome) -> None:
        served, adapters = self.rank.resident(op.role), self.rank.adapters
        if name := op.adapter:
            ranks = await self.tasks.later(lambda: adapters.read(name, self.tasks.between_steps))
            outcome.digests = adapters.combine(name, ranks)
        else:
            outcome.digests = served.combine(await self.tasks.later(served.read_each))

    async def _read_tensor(self, op: ops.ReadTensor, outcome: Outcome) -> None:
        served = self.rank.resident("target")
        if served.can_fetch(op.name):
            outcome.values = served.to_rows(op.name, self.tasks.now(lambda: served.fetch(op.name, op.rows)))
        else:
            outcome.values = self.tasks.now(lambda: self.runners.read_tensor(op.name, op.rows))[0]

    async def _check(self, op: ops.Check, outcome: Outcome) -> None:
        self.rank.resident("target")
        self._finish_step(retract=False)
        if op.action == "reset_tensors":
            self.rank.forget_contents()
        ranks = self.tasks.now(lambda: self.runners.check(op))
        outcome.values = ranks if ranks[0] is not None else None

    async def _release(self, op: ops.Release, outcome: Outcome) -> None:
        self.runners.require_updatable()
        tags = [tag for tag in op.tags if tag not in self.rank.released]
        if not tags:
            return
        self._finish_step(retract=True)
        stashes: list[Stash | None] = []
        self.tasks.now(lambda: stashes.append(self.rank.stash(tags, op.keep_weights)))
        if KV_CACHE in tags:  # Its prefixes must not be found again, just as after a commit.
            self._switched("target", ops.Commit(flush=True, epoch=op.epoch))
        self.tasks.now(lambda: self.rank.release(tags, op.keep_weights, stashes[0]))

    async def _resume(self, op: ops.Resume, outcome: Outcome) -> None:
        tags = [tag for tag in op.tags if tag in self.rank.released]
        self.tasks.now(lambda: self.rank.map_again(tags))
        self.rank.resumed(tags)

    async def _join_group(self, op: ops.JoinGroup, outcome: Outcome) -> None:
        groups, form = self.sources.groups, self.runners.form_group if op.stock else form_own
        rank, formed = op.join.rank_offset + self.sources.rank, []
        try:
            await self.tasks.later(lambda: formed.append(groups.join(op.join, rank, form)))
        except LiveWeightsError:
            if any(formed):
                groups.leave(op.join.group)
            raise

    async def _leave_group(self, op: ops.LeaveGroup, outcome: Outcome) -> None:
        await self.tasks.later(lambda: self.sources.groups.leave(op.name))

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

    def _state(self) -> State:
        own = self.rank.state(self.sources.groups.names, [*self.sources.custom_loaders])
        return State.merge(self.tasks.gather(msgspec.structs.replace(own, gpus=cuda.describe(self.tasks.device))))

    async def _on_helper(self, work: Callable[[], T]) -> list[T]:
        self._helper = _Helper.AT_WORK
        try:
            return await self.tasks.later(work)
        finally:
            was, self._helper = self._helper, _Helper.IDLE
            if was is _Helper.ABANDONED:
                await self._abort(ops.Abort(), Outcome())

    def _finish_step(self, retract: bool, adapter: str | None = None) -> None:
        """Wait for the last forward pass. `retract` sends the running requests, or an adapter's, back to the queue."""
        self.tasks.now(lambda: self.generation.settle(retract, adapter))

    def _switched(self, role: Role, commit: ops.Commit) -> None:
        # The weights have changed by now, so a flush that fails is logged and is no refusal.
        with contextlib.suppress(LiveWeightsError):
            self.tasks.now(lambda: self.generation.switched(role, commit))

    def _hold(self) -> None:
        """Stop generation until the transaction ends."""
        self.writing = True
        self._finish_step(retract=False)

    # `Engine` sends these two over a socket of their own, and SGLang catches what they raise.

    def save_sharded_model(self, params: dict[str, Any]) -> None:
        self._save(lambda: self.runners.save_sharded(params))

    def save_remote_model(self, params: dict[str, Any]) -> None:
        self._save(lambda: self.runners.save_remote(params))

    def _save(self, save: Callable[[], None]) -> None:
        state = self._state()
        if state.weights != "ready" or self.writing:
            raise Conflict(f"The weights cannot be saved now. {state.why_unavailable() or 'They are being written.'}")
        self.tasks.now(save)

    def _bypassed(self, request: object) -> None:
        logger.error("%s went around the tokenizer manager, and is ignored.", type(request).__name__)

    # SGLang's scheduler expects these methods. None is called: the front end turns those requests into operations.
    update_weights_from_disk = update_weights_from_distributed = update_weights_from_tensor = _bypassed
    update_weights_from_ipc = init_weights_update_group = destroy_weights_update_group = _bypassed
    begin_weight_update = end_weight_update = get_weights_by_name = check_weights = _bypassed
    release_memory_occupation = resume_memory_occupation = _bypassed


def _digest(transaction: Transaction, shares: list[Share | None]) -> str | None:
    digest = digest_of(shares)
    if digest is None and None not in shares and not transaction.partial:
        message = "The ranks got different values for tensors that all of them hold. Do their hosts see the same files?"
        raise UpdateRefused(message, Kind.DIGEST)
    return digest


# Each operation is run by the method whose `op` parameter has its type.
_HANDLERS: dict[type, Callable[[WeightManager, Any, Outcome], Awaitable[None]]] = {
    method.__annotations__["op"]: method
    for method in vars(WeightManager).values()
    if "op" in getattr(method, "__annotations__", ())
}
