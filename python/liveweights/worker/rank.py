"""Everything that one rank knows of its weights, and each step that changes it. No step here is a collective."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import UntypedStorage

from liveweights.core.memory import CUDA_GRAPH, SHOWN, TAGS, WEIGHTS, Memory
from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.protocol import ModelStatus, Role, State
from liveweights.worker.served import Contents, Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.sleep import Saver, stash_for_release
from liveweights.worker.staging import BetweenSteps, ByLoader, ByPlan, InPlace, Staging
from liveweights.worker.stash import Stash
from liveweights.worker.transaction import Transaction

# Stands for the tensors of a model that has no manifest.
_EVERYTHING = "every tensor"


class Undo(NamedTuple):
    served: Served
    storages: set[UntypedStorage]
    contents: Contents


@dataclass(kw_only=True)
class Rank:
    served: dict[Role, Served]
    shadow: Shadow
    saver: Saver
    between_steps: BetweenSteps
    stash_folder: str
    memory: Memory = field(default_factory=Memory)
    transaction: Transaction | None = None
    _undo: Undo | None = None
    _stash: Stash | None = None
    _paused: set[str] = field(default_factory=set)

    def model(self, role: Role) -> Served:
        if role not in self.served:
            raise UpdateRefused("This server has no draft model.", Kind.ROLE)
        return self.served[role]

    def begin(
        self, id: str, role: Role, *, partial: bool, in_place: bool, deferred: bool, loose: bool, aliases: bool = True
    ) -> None:
        self.memory.require_weights()
        served = self.model(role)
        staging: Staging
        if in_place or loose or served.method == "in_place":
            staging = InPlace(served, self.shadow, self.between_steps, repacks=not loose)
        else:
            staging = (ByPlan if served.method == "plan" else ByLoader)(served, self.shadow, self.between_steps)
            deferred = False
        self.transaction = Transaction(id, staging, partial=partial, deferred=deferred, loose=loose, aliases=aliases)

    def adopt_live_writes(self, transaction: Transaction, whole: bool = True) -> None:
        """A transaction without buckets: the sender wrote to live memory by its own means, such as RDMA."""
        transaction.go_in_place().run(lambda _: transaction.served.model.derive())
        # Where storage is swapped nobody holds an address, so lost weights cannot have come back this way.
        if whole and not self.shadow.swaps:
            transaction.written.update(transaction.served.survey.manifest.specs or [_EVERYTHING])

    def committed(self, transaction: Transaction, version: str | None, digest: str | None) -> None:
        served, old = transaction.served, transaction.served.contents
        manifest, written = served.survey.manifest, transaction.written
        stale = ((old.not_rewritten or self._needed(served)) if transaction.loose else old.not_rewritten) - written
        served.contents = Contents(
            version=old.version if version is None else version,
            digest=digest,
            dummy=old.dummy and bool(stale if transaction.loose else self._needed(served) - written),
            not_rewritten=stale if written else old.not_rewritten,
        )
        # A manifest that may be wrong cannot say when a model is whole, so a transaction is taken for one.
        is_counted = manifest.strict or not written or (transaction.loose and manifest.specs)
        self.memory.wrote(served.role, written if is_counted else [*manifest.specs, _EVERYTHING])
        self._undo = None if transaction.in_place else Undo(served, transaction.staging.touched, old)
        if not transaction.loose:
            served.unpaired.clear()
        self._forget_shared_digests(served)
        transaction.close()
        self.transaction = None

    def abort(self) -> None:
        transaction, self.transaction = self.transaction, None
        if transaction is None:
            return
        transaction.close()
        staging = transaction.staging
        if staging.wrote:
            self._undo = None
        try:
            staging.abort()
        finally:
            if staging.torn:
                self._lose(transaction.served, damaged=True)

    @property
    def can_rollback(self) -> bool:
        return self._undo is not None and not (self.transaction and self.transaction.staging.wrote)

    def rollback(self) -> Served:
        if self._undo is None or not self.can_rollback:
            raise Conflict("There is nothing to roll back.", Kind.ROLLBACK)
        (served, storages, contents), self._undo = self._undo, None
        try:
            self.shadow.exchange(storages)
        except Exception:
            self._lose(served, damaged=True)
            raise
        served.contents = contents
        self._forget_shared_digests(served)
        return served

    def forget_contents(self) -> None:
        """After a write that went around every transaction."""
        self._undo = None
        for served in self.served.values():
            served.contents = replace(served.contents, digest=None)

    def stash(self, tags: Sequence[str], keep_weights: bool) -> Stash | None:
        """The part of a release that can fail without harm."""
        needed = WEIGHTS in tags and WEIGHTS in self.saver.frees and not self.saver.backs_up
        return (
            stash_for_release(self.served, keep_weights or self.saver.always_keeps, self.stash_folder)
            if needed
            else None
        )

    def release(self, tags: Sequence[str], keep_weights: bool, stash: Stash | None) -> None:
        self.memory.released.update(tags)
        self._undo = None
        self.shadow.drop()
        if stash:
            self._stash = stash
            if not (keep_weights or self.saver.always_keeps):
                self._lose(self.served["target"], damaged=False)
            if self.shadow.swaps:
                self.shadow.vacate(self.served["target"].survey.storages)
        for tag in tags:
            self.saver.pause(tag)
            self._paused.add(tag)

    def reclaim(self, tags: Sequence[str]) -> None:
        """The part of a resume that can fail. It can be repeated, and the state changes only with `resumed`."""
        for tag in [tag for tag in tags if tag in self._paused]:
            self.saver.resume(tag)
            self._paused.remove(tag)
        if WEIGHTS in tags and self._stash:
            self._stash.restore()

    def resumed(self, tags: Sequence[str]) -> None:
        self.memory.released.difference_update(tags)
        if WEIGHTS in tags:
            self._stash = None

    def state(self, groups: list[str]) -> State:
        memory = self.memory
        unwritten = [
            f"{'draft.' * (role == 'draft')}{name}" for role, names in memory.unwritten.items() for name in names
        ]
        return State(
            models={role: self._status(served) for role, served in self.served.items()},
            can_rollback=self.can_rollback,
            memory={tag: "released" if tag in memory.released else "resident" for tag in TAGS},
            away=[tag for tag in TAGS if tag in memory.released and (tag != CUDA_GRAPH or tag in self.saver.frees)],
            frees_memory=bool(self.saver.frees),
            weights=memory.condition,
            unwritten=sorted(unwritten)[:SHOWN],
            unwritten_count=len(unwritten),
            groups=groups,
        )

    def _status(self, served: Served) -> ModelStatus:
        return ModelStatus(
            version=served.contents.version,
            digest=None if served.role in self.memory.unwritten else served.contents.digest,
            manifest=served.survey.manifest.fingerprint,
            staging=served.method,
            commit="swap" if self.shadow.swaps else "copy",
            dummy=served.contents.dummy,
            not_rewritten=len(served.contents.not_rewritten),
        )

    def _needed(self, served: Served) -> frozenset[str]:
        """With expert parallelism, a sender may give each rank only its own tensors."""
        return served.survey.manifest.required - served.survey.plan.elsewhere

    def _lose(self, served: Served, *, damaged: bool) -> None:
        self.memory.lose(served.role, self._needed(served) or [_EVERYTHING], damaged=damaged)
        served.contents = replace(served.contents, digest=None, not_rewritten=frozenset())
        served.unpaired.clear()

    def _forget_shared_digests(self, changed: Served) -> None:
        """An MTP draft is part of the target's checkpoint, so a target update may have reached it."""
        if changed.role == "target" and len(changed.model.modules) > 1:
            self.served["draft"].contents = replace(self.served["draft"].contents, digest=None)
