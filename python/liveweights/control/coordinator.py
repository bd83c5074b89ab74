"""The one update path, as the tokenizer manager drives it: begin, stage, vote, and commit or abort.

A server has at most one transaction, and this is its owner of record. Its phases:

    staging ⇄ open (a stock client, between its buckets)
       ├─▶ voted (a publisher is deciding for a fleet) ─▶ committed or aborted
       └─▶ failed (a stock client's, which refuses every bucket until end, abort or another begin)
"""

import asyncio
import enum
import logging
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from liveweights import ops, protocol
from liveweights.control.metrics import Metrics
from liveweights.control.replicas import Replicas
from liveweights.errors import Conflict, Kind
from liveweights.protocol import DiskSource, OpenTransaction, Publish, Receipt, Role

logger = logging.getLogger(__name__)


class Phase(enum.StrEnum):
    STAGING = "staging"
    OPEN = "open"
    VOTED = "voted"
    FAILED = "failed"


@dataclass(kw_only=True)
class Update:
    owner: str
    role: Role = "target"
    commit: ops.Commit
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    stock: bool = False
    """Commits under a pause whatever the policy, as stock does."""
    session: bool = False
    """Between a stock client's begin and end."""
    phase: Phase = Phase.STAGING
    held: bool = False
    """It writes in place, so the schedulers run no step until it ends."""
    buckets: int = 0
    canaries: int = 0
    error: str = ""
    opened: float = field(default_factory=time.monotonic)
    expiry: asyncio.Task[None] | None = None

    def require_alive(self) -> None:
        if self.error:
            raise Conflict(f"Transaction {self.id} is over. {self.error}", Kind.ABORTED)

    def describe(self) -> OpenTransaction:
        seconds = time.monotonic() - self.opened
        return OpenTransaction(
            id=self.id,
            owner=self.owner,
            phase=self.phase,
            version=self.commit.version,
            seconds=seconds,
            canaries=self.canaries,
        )


class Coordinator:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.metrics = Metrics()
        self.update: Update | None = None
        self.session: Update | None = None
        """The same between a stock client's begin and end. Failed, it stays here, and holds up nobody else."""
        self.last: Receipt | None = None
        self._origin_before: tuple[str, str] | None = None

    async def publish(self, request: Publish) -> Receipt:
        commit = ops.Commit(version=request.version, in_flight=request.in_flight)
        update = Update(
            owner=request.owner,
            role=request.role,
            commit=commit,
            id=request.transaction or uuid.uuid4().hex,
            canaries=request.canaries,
        )
        return await self.run(
            update,
            request.source,
            partial=request.partial,
            base=request.base,
            aliases=request.aliases,
            commit=request.commit,
        )

    async def run(
        self,
        update: Update,
        source: ops.Source,
        *,
        partial: bool,
        loose: bool = False,
        base: str | None = None,
        aliases: bool = True,
        commit: bool = True,
    ) -> Receipt:
        """A whole transaction from one source."""
        try:
            self.claim(update)
        except Conflict:
            await self.replicas.call(ops.Discard(source))
            raise
        async with self.replicas.turn:
            in_place = not loose and await self.writes_in_place(update.role)
            begin = ops.Begin(
                id=update.id,
                role=update.role,
                partial=partial,
                in_place=in_place,
                deferred=isinstance(source, DiskSource),
                loose=loose,
                base=base,
                aliases=aliases,
            )
            steps: list[ops.AnyOp] = [begin, ops.Stage(source), ops.Vote()]
            # A lone replica with no requests to wait for has nobody to decide with, and saves a forward step's wait.
            at_once = (
                commit and self.replicas.link.count == 1 and not (self._waits(update) and self.replicas.gate.running)
            )
            if at_once and (loose or in_place or not self._waits(update)):
                return self._committed(update, await self.step(update, [*steps, update.commit], hold=in_place or loose))
            receipt = await self.step(update, steps, hold=in_place)
            if commit:
                return await self.finish(update)
            self.wait(update, Phase.VOTED)
            assert receipt is not None
            return receipt

    async def commit(self, request: protocol.Commit) -> Receipt:
        """Can be repeated, since a publisher may not have heard the answer."""
        async with self.replicas.turn:
            if self.update and self.update.id == request.transaction and self.update.phase is Phase.VOTED:
                return await self.finish(self.update)
        if self.last and self.last.transaction == request.transaction:
            return self.last
        raise Conflict(
            f"Transaction {request.transaction} is not waiting for a commit. It expired or was aborted.", Kind.EXPIRED
        )

    async def abort(self, request: protocol.Abort) -> protocol.Done:
        update = self.update or self.session
        if update is None or request.transaction not in (None, update.id):
            return protocol.Done("No such transaction is open.")
        await self.drop(update, "It was aborted.")
        if self.session is update:
            self.session = None
        committed = self.last is not None and self.last.transaction == update.id
        return protocol.Done(f"Transaction {update.id} {'had been committed' if committed else 'was aborted'}.")

    async def rollback(self, request: protocol.Rollback) -> Receipt:
        self.require_idle()
        async with self.replicas.turn:
            if not (await self.replicas.state()).can_rollback:
                raise Conflict(
                    "There is nothing to roll back. Only the last staged update can be undone, and only until the "
                    "next one starts to write or memory is released.",
                    Kind.ROLLBACK,
                )
            commit = ops.Commit(in_flight=request.in_flight, origin=self._origin_before)
            async with self.replicas.quiet(request.in_flight, even_paused=False):
                receipt = (await self.replicas.call(ops.Rollback(commit)))[0].receipt
                assert receipt is not None
                return self._switched(receipt, commit)

    def require_idle(self) -> None:
        if other := self.update:
            raise Conflict(
                f"Transaction {other.id} is held by {other.owner}, for {other.describe().seconds:.1f} seconds so far. "
                "Wait for it, or call /abort_weight_update.",
                Kind.BUSY,
            )

    def claim(self, update: Update) -> None:
        self.require_idle()
        if self.last and self.last.transaction == update.id:
            raise Conflict(f"Transaction {update.id} has been committed. Give each update an id of its own.")
        self.update = update
        if update.session:
            self.session = update

    async def writes_in_place(self, role: Role) -> bool:
        state = await self.replicas.state()
        return state.weights != "ready" or (role in state.models and state.models[role].staging == "in_place")

    async def step(self, update: Update, steps: Sequence[ops.AnyOp], *, hold: bool = False) -> Receipt | None:
        """Run operations of the transaction, during its turn. Any failure ends it on every replica.

        `hold` says that they write in place, so the running requests get their due before, and not at the commit.
        """
        if update.expiry:
            update.expiry.cancel()
        sent = False
        try:
            update.require_alive()
            update.phase = Phase.STAGING
            in_flight = update.commit.in_flight if hold and not update.held else "keep"
            async with self.replicas.quiet(in_flight, even_paused=update.stock, cancelled=lambda: update.error):
                update.require_alive()
                update.held |= hold
                sent = True
                outcomes = await self.replicas.call(*steps)
        except Exception as error:
            if not sent:
                await self.replicas.call(*(ops.Discard(op.source) for op in steps if isinstance(op, ops.Stage)))
            await self.fail(update, str(error))
            raise
        receipts = [outcome.receipt for outcome in outcomes if outcome.receipt]
        return max(receipts, key=lambda receipt: receipt.pause_seconds, default=None)

    async def finish(self, update: Update) -> Receipt:
        return self._committed(update, await self.step(update, [update.commit], hold=True))

    def wait(self, update: Update, phase: Phase) -> None:
        """The next move is the client's, which has a limited time for it."""

        async def expire() -> None:
            await asyncio.sleep(timeout := self.replicas.settings.timeout)
            update.expiry = None
            logger.warning("Transaction %s of %r expired.", update.id, update.owner)
            self.metrics.refused(Kind.EXPIRED)
            await self.drop(update, f"It expired after {timeout:g} seconds without a word from its owner.")

        update.phase, update.expiry = phase, asyncio.create_task(expire())

    async def drop(self, update: Update, why: str) -> None:
        """End a transaction from outside, whatever it is doing."""
        update.error = update.error or why
        if update.phase is Phase.STAGING:
            await self.replicas.call(ops.Cancel())
        async with self.replicas.turn:
            await self.fail(update, why)

    async def fail(self, update: Update, why: str) -> None:
        """During a turn."""
        if self.update is not update:
            return
        if update.expiry:
            update.expiry.cancel()
        try:
            await self.replicas.call(ops.Abort())
        finally:
            update.phase, update.error = Phase.FAILED, update.error or why
            self.update = None
            await self.replicas.evict_if_damaged()

    def _waits(self, update: Update) -> bool:
        return update.commit.in_flight in ("drain", "abort")

    def _committed(self, update: Update, receipt: Receipt | None) -> Receipt:
        assert receipt is not None
        self.update = None
        self._origin_before = self.replicas.link.origin if update.commit.origin else None
        receipt = msgspec.structs.replace(receipt, seconds=time.monotonic() - update.opened)
        self.metrics.committed(receipt)
        return self._switched(receipt, update.commit)

    def _switched(self, receipt: Receipt, commit: ops.Commit) -> Receipt:
        self.last = receipt
        if receipt.role == "target":
            self.replicas.link.switched(receipt.version, commit.origin)
        return receipt
