"""The one update path, as the front end drives it: begin, stage, vote, and then commit or abort.

The front end is the process of SGLang's HTTP server and tokenizer manager. "Stock" means SGLang without this plugin:
its own weight routes, and the clients that call them.
"""

import asyncio
import functools
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from liveweights import ops, protocol
from liveweights.control import stock_fields
from liveweights.control.history import History
from liveweights.control.replicas import Replicas
from liveweights.control.transaction import ServerTransaction
from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.protocol import DiskSource, Done, OpenTransaction, Publish, Receipt, Role
from liveweights.states import Framing, Phase, Writing, advance
from liveweights.transport import adapter_folder

__all__ = ["Coordinator", "ServerTransaction"]


class Coordinator:
    """Owns the server's one open transaction, and takes it through its phases. It runs on the front end's event loop.

    The TP ranks of a replica agree among themselves. Only this class can make the DP replicas agree, so it commits
    when all have voted, and aborts on all when any has failed.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.history = History()
        self.lock = asyncio.Lock()
        """The update lock. Whatever reads or writes weights holds it, for one call and not for a transaction."""
        self.current: ServerTransaction | None = None
        self.last: Receipt | None = None
        self.dropped_vote: OpenTransaction | None = None
        """For the status: it tells `Publisher.level` that this server has missed a commit that others may have made."""
        self._origin_before: tuple[str, str] | None = None
        """The model path and load format that a rollback must report again, if the last commit changed them."""
        self.on_adapter_switched: Callable[[str], None] = lambda name: None

    async def publish(self, request: Publish, source: ops.Source | None = None) -> Receipt:
        """`source` replaces a `request.source` that is a store, whose version `Follower` has looked up."""
        resolved = source or request.source
        assert not isinstance(resolved, protocol.StoreSource)
        adapter, resolved = await _adapter_of(request, resolved)
        transaction = ServerTransaction(
            owner=request.owner,
            framing=Framing.PUBLISH,
            commit=ops.Commit(version=request.version, in_flight=request.in_flight, adapter=request.adapter),
            role=request.role,
            adapter=adapter,
            id=request.transaction or uuid.uuid4().hex,
            canaries=request.canaries,
        )
        return await self.run(transaction, resolved, request)

    async def run(
        self, transaction: ServerTransaction, source: ops.Source, options: protocol.PublishOptions
    ) -> Receipt:
        """A whole transaction from one source. Of `options` it reads `partial`, `base`, `aliases` and `commit`."""
        try:
            self.reserve(transaction)
        except Conflict:
            await self.replicas.call(ops.Discard(source))
            raise
        async with self.lock:
            if transaction.runs_beside and self.current and self.is_updating(transaction.commit.adapter):
                busy = self.current.busy()
                await self.replicas.call(ops.Discard(source))
                raise busy
            if (
                transaction.writing is Writing.SHADOW
                and not transaction.adapter
                and await self.writes_in_place(transaction.role)
            ):
                in_place = Writing.DEFERRED if isinstance(source, DiskSource) else Writing.LIVE
                transaction.writing = advance(transaction.writing, in_place)
            begin = ops.Begin(
                id=transaction.id,
                role=transaction.role,
                framing=transaction.framing,
                writing=transaction.writing,
                partial=options.partial,
                base=options.base,
                aliases=options.aliases,
                adapter=transaction.adapter,
            )
            steps: list[ops.AnyOp] = [begin, ops.Stage(source), ops.Vote()]
            if options.commit and self._can_commit_with_the_vote(transaction, source):
                outcomes = await self.step(transaction, [*steps, transaction.commit], stops_generation=True)
                return self._committed(transaction, outcomes)
            outcomes = await self.step(transaction, steps, stops_generation=transaction.writing.holds_generation)
            if options.commit:
                return await self.finish(transaction)
            self.start_expiry(transaction, Phase.VOTED)
            return _receipt(outcomes)

    async def commit(self, request: protocol.CommitRequest) -> Receipt:
        """Commit a transaction that has voted. It can be repeated, since a publisher may not have got the answer."""
        async with self.lock:
            if transaction := self._voted(request.transaction):
                return await self.finish(transaction)
        if self.last and self.last.transaction == request.transaction:
            return self.last
        message = f"Transaction {request.transaction} is not waiting for a commit. It expired or was aborted."
        raise Conflict(message, Kind.EXPIRED)

    async def extend(self, request: protocol.CommitRequest) -> Done:
        """Start a vote's expiry timer again, while its publisher waits for other servers or for a check."""
        if not ((transaction := self._voted(request.transaction)) and transaction.expiry):
            return Done("No such transaction is waiting.")
        self.start_expiry(transaction, Phase.VOTED)
        return Done(f"Transaction {transaction.id} goes on waiting.")

    async def rollback(self, request: protocol.RollbackRequest) -> Receipt:
        self.require_idle()
        async with self.lock:
            state, name = await self.replicas.state(), request.adapter
            if name is not None and not (name in state.adapters and state.adapters[name].can_rollback):
                message = f"There is nothing to roll back for the adapter {name!r}. Only its last update can be undone."
                raise Conflict(message, Kind.ROLLBACK)
            if name is None and not state.can_rollback:
                raise Conflict(
                    "There is nothing to roll back. Only the last staged update can be undone: until memory is "
                    "released, and if it changed most values, until the next one starts to write.",
                    Kind.ROLLBACK,
                )
            commit = ops.Commit(in_flight=request.in_flight, origin=None if name else self._origin_before, adapter=name)
            record = functools.partial(self._record_rollback, commit)
            async with self.replicas.without_requests(request.in_flight, even_paused=False, adapter=name):
                return record(await self.replicas.call(ops.Rollback(commit), if_late=record))

    def require_idle(self) -> None:
        if self.current:
            raise self.current.busy()

    def is_updating(self, adapter: str | None) -> bool:
        return self.current is not None and self.current.commit.adapter == adapter

    def reserve(self, transaction: ServerTransaction) -> None:
        """Make it the open transaction, or raise if there is one."""
        transaction.before = self.replicas.known
        if transaction.runs_beside:
            return
        self.require_idle()
        if self.last and self.last.transaction == transaction.id:
            raise Conflict(f"Transaction {transaction.id} has been committed. Give each update an id of its own.")
        self.current = transaction

    async def writes_in_place(self, role: Role) -> bool:
        """True if the model has no shadow, or if its weights are not being served anyway."""
        state = await self.replicas.state()
        return state.weights != "ready" or (role in state.models and state.models[role].staging == "in_place")

    async def step(
        self,
        transaction: ServerTransaction,
        steps: Sequence[ops.AnyOp],
        *,
        stops_generation: bool = False,
        survives_refusal: bool = False,
    ) -> list[ops.Outcome]:
        """Run operations on every replica. The caller holds the update lock.

        `stops_generation` marks the first step that writes to serving memory. The `in_flight` policy is applied to
        the running requests before that one. A failure aborts the transaction, unless it `survives_refusal`.
        """
        in_flight, is_sent = transaction.commit.in_flight if stops_generation else "keep", False
        # Under a pause nothing can drain. A stock update then skips the drain, and that of a Publisher is refused.
        even_paused = transaction.framing is not Framing.PUBLISH
        try:
            transaction.require_alive()
            transaction.enter(Phase.STAGING)
            async with self.replicas.without_requests(
                in_flight,
                even_paused=even_paused,
                cancelled=lambda: transaction.error,
                adapter=transaction.commit.adapter,
            ):
                transaction.require_alive()
                is_sent = True
                record = functools.partial(self._record_commit, transaction)
                outcomes = await self.replicas.call(*steps, if_late=record if transaction.commit in steps else bool)
            if transaction.framing in (Framing.PUBLISH, Framing.CALL) and isinstance(steps[-1], ops.Vote):
                _require_agreement(outcomes)
            return outcomes
        except Exception as error:
            if not is_sent:
                await self.replicas.call(*(ops.Discard(op.source) for op in steps if isinstance(op, ops.Stage)))
            if transaction.error or not (survives_refusal and isinstance(error, UpdateRefused)):
                await self.abort_locked(transaction, str(error))
            raise

    async def finish(self, transaction: ServerTransaction) -> Receipt:
        """Commit after the vote. The caller holds the update lock."""
        is_first_write, started = not transaction.writing.holds_generation, time.monotonic()
        outcomes = await self.step(transaction, [transaction.commit], stops_generation=is_first_write)
        _receipt(outcomes).phases["commit"] = time.monotonic() - started  # With the wait for a drain.
        return self._committed(transaction, outcomes)

    def start_expiry(
        self, transaction: ServerTransaction, phase: Phase, keep: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """Start the expiry timer. When it runs out the transaction is dropped, unless `keep` returns true."""

        async def expire() -> None:
            await asyncio.sleep(timeout := self.replicas.settings.timeout)
            transaction.expiry = None
            if not (keep and await keep()):
                why = f"It expired after {timeout:g} seconds without a call from its owner."
                await self.abort(transaction, why, "expiry")

        transaction.enter(phase)
        transaction.expiry = asyncio.create_task(expire())

    async def abort(self, transaction: ServerTransaction, why: str, event: protocol.EventKind = "abort") -> None:
        """Abort a transaction from outside, whatever it is doing. A commit that is under way still goes through."""
        is_first, transaction.error = not transaction.error, transaction.error or why
        if transaction.phase is Phase.STAGING:
            await self.replicas.call(ops.Cancel())
        async with self.lock:
            await self.abort_locked(transaction, why)
        if is_first and transaction.phase is Phase.FAILED:
            self.history.dropped(transaction, event)

    async def abort_locked(self, transaction: ServerTransaction, why: str) -> None:
        """Abort on every replica. The caller holds the update lock."""
        if self.current is not transaction and not transaction.runs_beside:
            return
        if transaction.phase is Phase.VOTED:
            self.dropped_vote = transaction.describe()
        transaction.error = transaction.error or why
        try:
            await self.replicas.call(ops.Abort(transaction.commit.adapter))
        finally:
            transaction.enter(Phase.FAILED)
            self._close(transaction)
            await self.replicas.evict_if_damaged()

    def _close(self, transaction: ServerTransaction) -> None:
        if self.current is transaction:
            self.current = None

    def _voted(self, id: str) -> ServerTransaction | None:
        current = self.current
        return current if current and current.id == id and current.phase is Phase.VOTED else None

    def _can_commit_with_the_vote(self, transaction: ServerTransaction, source: ops.Source) -> bool:
        """One call to the scheduler in place of two, which saves waiting for a forward step."""
        if self.replicas.link.count > 1:
            return False
        # A drain has to come between the vote and the commit, or generation would stop for the whole transfer.
        drains = transaction.commit.in_flight in ("drain", "abort")
        is_slow = transaction.writing is Writing.SHADOW or isinstance(source, ops.BucketSource)
        return not (drains and (is_slow or self.replicas.gate.running))

    def _committed(self, transaction: ServerTransaction, outcomes: list[ops.Outcome]) -> Receipt:
        transaction.enter(Phase.COMMITTED)
        transaction.error = ""  # An abort that came during the commit was too late.
        self._close(transaction)
        return self._record_commit(transaction, outcomes)

    def _record_commit(self, transaction: ServerTransaction, outcomes: list[ops.Outcome]) -> Receipt:
        if not transaction.adapter:
            self._origin_before = self.replicas.link.origin if transaction.commit.origin else None
        receipt = msgspec.structs.replace(_receipt(outcomes), seconds=time.monotonic() - transaction.opened)
        assert self.replicas.known
        self.history.committed(transaction, receipt, self.replicas.known)
        return self._switched(receipt, transaction.commit, is_last=not transaction.runs_beside)

    def _record_rollback(self, commit: ops.Commit, outcomes: list[ops.Outcome]) -> Receipt:
        self.history.rolled_back(stock_fields.caller(), receipt := _receipt(outcomes))
        return self._switched(receipt, commit)

    def _switched(self, receipt: Receipt, commit: ops.Commit, is_last: bool = True) -> Receipt:
        if is_last:
            self.last, self.dropped_vote = receipt, None
        if receipt.adapter is not None:
            self.on_adapter_switched(receipt.adapter)
        elif receipt.role == "target":
            self.replicas.link.switched(receipt.version, commit.origin)
        return receipt


async def _adapter_of(request: Publish, source: ops.Source) -> tuple[ops.AdapterUpdate | None, ops.Source]:
    """The adapter that a request names, and its source, which for a folder is the file of tensors in it."""
    if request.adapter is None:
        if request.adapter_config is not None or request.pinned is not None:
            raise UpdateRefused("adapter_config and pinned need an adapter.")
        return None, source
    if request.role != "target":
        raise UpdateRefused("Only the target takes adapters.", Kind.ROLE)
    adapter = ops.AdapterUpdate(name=request.adapter, config=request.adapter_config, pinned=request.pinned)
    if isinstance(source, DiskSource):
        folder = await asyncio.to_thread(adapter_folder.describe, source.path)
        adapter.config, adapter.added_tokens = adapter.config or folder.config, folder.added_tokens
        source = DiskSource(path=folder.weights)
    return adapter, source


def _require_agreement(votes: list[ops.Outcome]) -> None:
    if len(digests := {vote.receipt.digest for vote in votes if vote.receipt and vote.receipt.digest}) > 1:
        raise UpdateRefused(
            f"The replicas would serve different weights, with the digests {some(sorted(digests))}. "
            "Do their hosts see the same files?",
            Kind.DIGEST,
        )


def _receipt(outcomes: list[ops.Outcome]) -> Receipt:
    """The receipt of the replica whose commit held generation longest."""
    return max((outcome.receipt for outcome in outcomes if outcome.receipt), key=lambda each: each.pause_seconds)
