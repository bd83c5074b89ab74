"""The state of one rank's weights and memory, and each step that changes it.

    ready ──release──▶ released ──resume──▶ unwritten ──every tensor written──▶ ready
      └─a write in place fails─▶ damaged ──every tensor written──▶ ready

Weights that were kept over a release come back in the state that they had.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from liveweights import ops
from liveweights.core.manifest import Manifest
from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.protocol import (
    CUDA_GRAPH,
    SHOWN,
    TAGS,
    WEIGHTS,
    JournalSize,
    ModelStatus,
    Role,
    State,
    how_to_resume,
    worst,
)
from liveweights.states import Framing, Staged, Writing
from liveweights.worker.changes import Changes
from liveweights.worker.lora import Adapters, AdapterTransaction
from liveweights.worker.paused import PausedTransaction
from liveweights.worker.served import EVERYTHING, Contents, Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.sleep import Saver, stash_for_release
from liveweights.worker.staging import BetweenSteps
from liveweights.worker.stash import Stash
from liveweights.worker.transaction import Transaction

_SORTED = 512
_NO_LORA = "This server takes no adapters. Start it with --enable-lora, --max-lora-rank and --lora-target-modules."


class Undo(NamedTuple):
    """What a rollback needs: the changes that lead back to the previous weights, and the record of those."""

    served: Served
    changes: Changes
    size: JournalSize
    contents: Contents


@dataclass(kw_only=True)
class Rank:
    """Owns one scheduler process's models, shadow and open transaction.

    `WeightManager` calls it on the scheduler's thread. Nothing here is a collective, or knows of other ranks.
    """

    served: dict[Role, Served]
    shadow: Shadow
    saver: Saver
    between_steps: BetweenSteps
    stash_folder: str
    adapters: Adapters = field(default_factory=lambda: Adapters(_NO_LORA, Manifest(specs={})))
    transaction: Transaction | None = None
    _suspended: Transaction | None = None
    """The transaction that was open when a stock call loaded an adapter, for the length of that call."""
    released: set[str] = field(default_factory=set)
    """Memory tags. Changed in place and equally on all ranks, since SGLang's DP attention holds this same set."""
    _freed: set[str] = field(default_factory=set)
    """The released tags that the saver has not mapped again. A resume that failed half way leaves fewer here."""
    _undo: Undo | None = None
    _stash: Stash | None = None

    def resident(self, role: Role) -> Served:
        """The model's record, for a caller that will read or write its weights. Raises while they are released."""
        if WEIGHTS in self.released:
            raise Conflict(f"The weights are released. {how_to_resume([WEIGHTS])}", Kind.ASLEEP)
        return self.record(role)

    def record(self, role: Role) -> Served:
        """For a caller that needs only the manifest or the label, which outlast a release."""
        if role not in self.served:
            raise UpdateRefused("This server has no draft model.", Kind.ROLE)
        return self.served[role]

    @property
    def holds_generation(self) -> bool:
        return self.transaction is not None and self.transaction.writing.holds_generation

    def begin(self, begin: ops.Begin) -> None:
        if begin.adapter:
            opened = AdapterTransaction(begin, self.adapters, self.between_steps)
            self.transaction, self._suspended = opened, self.transaction
            return
        served = self.resident(begin.role)
        parts = begin, served, self.shadow, self.between_steps
        if begin.framing is Framing.PAUSE:
            if not self.shadow.journals:  # Now, while the first bucket can still go in place instead.
                self.shadow.cover(served.survey.storages)
            self.transaction = PausedTransaction(*parts, keeps_rollback=self._undo is not None)
        else:
            self.transaction = Transaction(*parts)
        is_known = served.contents.digest is not None
        if begin.framing is Framing.BEGIN and served.condition == "ready" and not is_known:
            self.transaction.fingerprint = served.fingerprint()

    def adopt_live_writes(self, transaction: Transaction, whole: bool) -> None:
        """For a transaction without buckets: the sender wrote to serving memory by its own means, such as RDMA."""
        served = transaction.served
        transaction.go_in_place().run(lambda _: served.model.derive())
        if served.unpacked and not served.awaits_packing and served.fingerprint() == transaction.fingerprint:
            served.unpacked = None  # Nothing was undone or written, so post-processing would run a second time.
        # Where storage is swapped nobody holds an address, so lost weights cannot have come back this way.
        if whole and not self.shadow.swaps:
            transaction.wrote(served.survey.manifest.specs or [EVERYTHING])

    def committed(self, transaction: Transaction, version: str | None, digest: str | None) -> None:
        """Record a commit that has succeeded on every rank."""
        if isinstance(transaction, AdapterTransaction):
            self.adapters.committed(transaction, version, digest)
            transaction.close()
            self.transaction, self._suspended = self._suspended, None
            return
        served, old, written = transaction.served, transaction.served.contents, transaction.written
        manifest, is_unframed = served.survey.manifest, transaction.writing is Writing.UNFRAMED
        # Buckets without a begin start a count of the tensors that are still to come, and the last of those ends it.
        counts = is_unframed or transaction.framing is Framing.PAUSE
        counted = (old.not_rewritten or served.needed) if counts else old.not_rewritten
        stale = frozenset() if transaction.is_whole else counted - written
        served.contents = Contents(
            version=old.version if version is None else version,
            digest=digest,
            dummy=old.dummy and not transaction.is_whole and bool(stale if counts else served.needed - written),
            not_rewritten=stale if written else old.not_rewritten,
        )
        # With LIVEWEIGHTS_STRICT=0 the manifest cannot say when a model is whole, so any transaction counts as one.
        is_counted = manifest.strict or not written or (is_unframed and manifest.specs)
        served.wrote(written if is_counted else [*manifest.specs, EVERYTHING])
        self._drop_undo()
        if transaction.writing is Writing.SHADOW:
            changes = transaction.staging.changes
            self._undo = Undo(served, changes, changes.size, old)
            changes.keep_for_rollback((transaction.changed or 0.0) * served.nbytes)
        if not is_unframed:
            served.stop_waiting()
        self._forget_shared_digest(served)
        transaction.close()
        self.transaction = None

    def abort(self, was_written: bool = False, adapter: str | None = None) -> None:
        """`was_written` says that serving memory has changed behind the transaction's back.

        With an `adapter`, a transaction that is not that adapter's stays open.
        """
        while isinstance(opened := self.transaction, AdapterTransaction) and adapter in (None, opened.name):
            self.transaction, self._suspended = self._suspended, None
            opened.close()
            opened.abort()
        if adapter is not None or (transaction := self.transaction) is None:
            return
        self.transaction = None
        transaction.close()
        if transaction.staging.state is Staged.IN_SHADOW and self.shadow.journals and not self.shadow.borrower:
            self.shadow.drop()  # What it spilled is of no use to a sparse step.
        try:
            transaction.staging.abort()
        finally:
            if was_written or transaction.staging.state is Staged.TORN:
                self._drop_undo()
                transaction.served.lose("damaged")

    @property
    def can_rollback(self) -> bool:
        return self._undo is not None and not self._undo.changes.is_lost and not self._is_writing

    @property
    def has_journal_staged(self) -> bool:
        return self.shadow.journals and self._is_writing

    @property
    def _is_writing(self) -> bool:
        return self.transaction is not None and self.transaction.staging.state is not Staged.NOTHING

    def rollback(self) -> Served:
        if self._undo is None or not self.can_rollback:
            raise Conflict("There is nothing to roll back.", Kind.ROLLBACK)
        served, changes, _, contents = self._undo
        self._drop_undo()
        try:
            changes.exchange()
        except Exception:
            served.lose("damaged")
            raise
        served.contents = contents
        self._forget_shared_digest(served)
        return served

    def forget_contents(self) -> None:
        """After a write that bypassed every transaction."""
        self._drop_undo()
        for served in self.served.values():
            served.forget_digest()

    def stash(self, tags: Sequence[str], keep_weights: bool) -> Stash | None:
        """The first half of a release: copy aside what must survive it. If this fails, nothing has been lost."""
        if WEIGHTS in tags and WEIGHTS in self.saver.frees and not self.saver.backs_up:
            return stash_for_release(self.served, keep_weights or self.saver.always_keeps, self.stash_folder)
        return None

    def release(self, tags: Sequence[str], keep_weights: bool, stash: Stash | None) -> None:
        self.released.update(tags)
        self._drop_undo()
        self.shadow.drop()
        if stash:
            self._stash = stash
            if not (keep_weights or self.saver.always_keeps):
                self.served["target"].lose("unwritten")
            if self.shadow.swaps:
                self.shadow.vacate(self.served["target"].survey.storages)
        for tag in tags:
            self.saver.pause(tag)
            self._freed.add(tag)

    def map_again(self, tags: Sequence[str]) -> None:
        """The first half of a resume, which can fail for lack of memory and can then be repeated."""
        for tag in [tag for tag in tags if tag in self._freed]:
            self.saver.resume(tag)
            self._freed.remove(tag)
        if WEIGHTS in tags and self._stash:
            self._stash.restore()
            self.adapters.serve_all()

    def resumed(self, tags: Sequence[str]) -> None:
        """The second half, once the first has succeeded on every rank."""
        self.released.difference_update(tags)
        if WEIGHTS in tags:
            self._stash = None

    def state(self, groups: list[str], custom_loaders: list[str]) -> State:
        models = self.served.values()
        # Only some are sorted, since all of a large model would hold the scheduler's thread for each call.
        shown = (
            ("draft." * (each.role == "draft"), list(itertools.islice(each.unwritten, _SORTED))) for each in models
        )
        unwritten = [prefix + name for prefix, names in shown for name in names]
        kept = self._undo.size if self._undo and not self._undo.changes.is_lost else JournalSize()
        return State(
            models={served.role: self._status(served) for served in models},
            can_rollback=self.can_rollback,
            memory={tag: "released" if tag in self.released else "resident" for tag in TAGS},
            away=[tag for tag in TAGS if tag in self.released and (tag != CUDA_GRAPH or tag in self.saver.frees)],
            frees_memory=bool(self.saver.frees),
            weights="released" if WEIGHTS in self.released else worst(served.condition for served in models),
            unwritten=heapq.nsmallest(SHOWN, unwritten),
            unwritten_count=sum(len(each.unwritten) for each in models),
            groups=groups,
            custom_loaders=custom_loaders,
            journal=kept if self.shadow.journals else None,
            journal_room=self.shadow.journal_room,
            rollback_lost=self._undo is not None and self._undo.changes.is_lost,
            lora=self.adapters.limits,
            adapters=self.adapters.status(),
        )

    def _drop_undo(self) -> None:
        self._undo = None
        self.shadow.end_loan()

    def _status(self, served: Served) -> ModelStatus:
        return ModelStatus(
            version=served.contents.version,
            digest=None if served.unwritten else served.contents.digest,
            manifest=served.survey.manifest.fingerprint,
            staging=served.method,
            commit="swap" if self.shadow.swaps else "copy",
            dummy=served.contents.dummy,
            not_rewritten=len(served.contents.not_rewritten),
            nbytes=served.nbytes,
        )

    def _forget_shared_digest(self, changed: Served) -> None:
        """An MTP draft is part of the target's checkpoint, so an update of the target may have reached it."""
        if changed.role == "target" and len(changed.model.modules) > 1:
            self.served["draft"].forget_digest()
