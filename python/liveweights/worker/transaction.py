"""One update of one model on one rank, from its first bucket to its commit."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from liveweights import ops
from liveweights.core.digest import Job
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Bucket, Feed, NamedTensors, Packed, Piece, Spec
from liveweights.errors import Conflict, Kind
from liveweights.protocol import Receipt
from liveweights.states import Framing, Writing, advance
from liveweights.worker.by_twin import ByTwin
from liveweights.worker.in_place import InPlace, in_place
from liveweights.worker.intake import Intake, require_finite
from liveweights.worker.pacing import paced
from liveweights.worker.plan import Share
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.staging import BetweenSteps, ByPlan, Staging


class Transaction:
    """Owns one rank's part of an update: it passes buckets through the checks of `Intake` to a `Staging`.

    The `stage` methods run on a helper thread, and `commit` on the scheduler's. No method starts a collective.
    """

    def __init__(self, begin: ops.Begin, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        self.id, self.framing, self.writing, self.partial = begin.id, begin.framing, begin.writing, begin.partial
        self.served, self.before = served, served.contents
        manifest = served.survey.manifest
        self.intake = Intake(manifest if begin.aliases else manifest.without_aliases)
        self.staging: Staging
        if self.writing is Writing.SHADOW:
            only_copies = served.method == "plan" and manifest.strict and not served.survey.groups
            self.staging = (ByPlan if only_copies else ByTwin)(served, shadow, between_steps)
        else:
            self.staging = in_place(served, shadow, between_steps, unframed=self.writing is Writing.UNFRAMED)
        self.written: set[str] = set()
        """The manifest's names of the tensors that have come. `wrote` adds to it."""
        self._needed_written = 0
        self.is_whole = False
        """Whether those are all that this rank needs. The helper keeps it, to spare the scheduler's thread."""
        self.cancelled = threading.Event()
        """Set on the scheduler's thread, to stop the helper."""
        self.opened = time.perf_counter()
        self.phases = {"stage": 0.0, "vote": 0.0}
        """The seconds of work in each, without the waits for a sender."""
        self.changed: float | None = None
        self.source: str | None = None
        """The transport of the last bucket. None until one has come."""
        self.senders_digest: str | None = None
        self.digest: str | None = None
        """Of the whole model as it will be served. Known once all ranks have voted."""
        self.fingerprint: object = None
        """Of the live weights at a stock begin, where no digest says what they were."""
        self._deferred_writes: list[Callable[[], None]] = []
        self._share: Share | None = None
        """This rank's vote, if the last source completed the model."""
        self._uses_loader, self._has_base = False, begin.base is not None
        self._confirm: Callable[[], None] = lambda: None

    @property
    def defers(self) -> bool:
        return self.writing in (Writing.DEFERRED, Writing.UNFRAMED)

    @property
    def vote_is_quick(self) -> bool:
        """Whether the vote has nothing left to do, and so needs no helper thread."""
        return self.writing is Writing.UNFRAMED or self._share is not None

    def expect(self, source: ops.Source) -> None:
        """Before each source is opened."""
        self.source, self._share = str(source.__struct_config__.tag), None

    def gaps(self) -> ops.Gaps:
        return ops.Gaps(missing=len(self.served.needed) - self._needed_written)

    def wrote(self, names: Iterable[str]) -> None:
        new = set(names) - self.written
        self._needed_written += len(new & self.served.needed)
        self.written |= new

    def stage(self, feed: Feed) -> None:
        """Check and write all that a transport yields."""
        self._confirm, self._uses_loader = feed.confirm, True
        try:
            self._stage(feed)
        finally:
            feed.confirm()  # A file that was cut short is the cause of whatever else was wrong with it.

    def _stage(self, feed: Feed) -> None:
        if feed.specs is not None:
            self.intake.manifest.check(feed.specs)
            if not self.partial:
                self.intake.manifest.check_complete(feed.specs, but=self.served.survey.elsewhere)
        self.intake.manifest.check_config(feed.config)
        for bucket in paced(feed.buckets) if self.writing is Writing.SHADOW else feed.buckets:
            if self.cancelled.is_set():
                raise Conflict(f"Transaction {self.id} was aborted.", Kind.ABORTED)
            with self.timed("stage"):
                self._stage_bucket(bucket)
        self.senders_digest = feed.digest
        # Here, on the helper thread, the vote of a whole update costs no wait for another forward step.
        is_direct = self.framing in (Framing.PUBLISH, Framing.CALL) and self.writing is Writing.SHADOW
        self.is_whole = self.intake.is_between_tensors and self._needed_written == len(self.served.needed)
        if is_direct and self.is_whole:
            self._share = self.finish()

    def _stage_bucket(self, bucket: Bucket | Packed) -> None:
        if not (rest := self._stage_packed(bucket) if isinstance(bucket, Packed) else bucket):
            return
        accepted = self.intake.accept(rest)
        self.wrote(item.name for item in accepted)
        # In order: a delta may follow its tensor's whole values, when several versions come in one update.
        for kind, items in itertools.groupby(accepted, type):
            (self._stage_pieces if kind is Piece else self.staging.patch)(list(items))  # type: ignore[arg-type]

    def _stage_packed(self, bucket: Packed) -> Bucket:
        """Stage in one call the tensors that need nothing but the copy plan. Returns the others."""
        if self.defers or self.writing is not Writing.SHADOW:
            return list(bucket)
        plain, others = self.intake.sort_out(bucket, self.staging.copies_only)
        if plain:
            self.wrote(plain.names)
            self.staging.write_packed(plain)
        return others

    def stage_parameters(self, pairs: NamedTensors) -> None:
        """Stock's `direct` format: this rank's own parameters under SGLang's names, which bypass the loader."""
        tensors, survey = dict(pairs), self.served.survey
        parameters = dict(self.served.model.modules[0].named_parameters(remove_duplicate=False))
        own = Manifest(specs={name: Spec.of(parameter) for name, parameter in parameters.items()})
        own.check({name: Spec.of(tensor) for name, tensor in tensors.items()})
        tensors = {name: tensor.to(parameters[name].dtype) for name, tensor in tensors.items()}
        require_finite([Job.reading(Piece.whole(*pair)) for pair in tensors.items()])
        updatable = set(survey.storages)

        for name, tensor in tensors.items():
            storage = parameters[name].untyped_storage()
            if updatable and storage not in updatable:  # A draft shares it with the target.
                self.intake.ignored.add(name)
                continue
            self._write(functools.partial(self.staging.write_parameter, parameters[name], tensor))
            self.intake.nbytes += tensor.nbytes
            self.wrote([*(held for held, _ in survey.plan.contents.get(storage, ())), *survey.manifest.parts(name)])

    def stage_custom(self, write: Callable[[torch.nn.Module], None], names: list[str]) -> None:
        """Let a custom loader write to the live model, unchecked."""
        self._write(functools.partial(self.go_in_place().run, write))
        self.wrote(part for name in names for part in self.intake.manifest.parts(name))

    def go_in_place(self) -> InPlace:
        if not isinstance(self.staging, InPlace):
            if self.intake.nbytes:
                raise Conflict("A custom loader writes in place, so it cannot follow staged buckets in a transaction.")
            self.writing = advance(self.writing, Writing.LIVE)
            self.staging = in_place(self.served, self.staging.shadow, self.staging.between_steps)
        return self.staging

    def vote(self) -> Share | None:
        """Raises unless this rank can commit. Returns its share of the digest, if that is known by now."""
        if self._share is not None:
            return self._share
        self.intake.finish()
        if not self.partial:
            self.intake.manifest.check_complete(self.written, but=self.served.survey.elsewhere)
        elif self.writing is not Writing.UNFRAMED and not self._has_base and self._uses_loader:
            self.intake.manifest.check_scales(self.written)
        if self.partial and self.writing is Writing.LIVE:
            self.staging.shares.clear()  # Between a client's buckets, anything may have written to the live weights.
        return None if self.defers else self.finish()

    def finish(self) -> Share | None:
        with self.timed("vote"):
            share, self.changed = self.staging.finish(), self._share_changed()
        return share

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.phases[phase] += time.perf_counter() - started

    def commit(self) -> Share | None:
        """Make the new weights live. Returns this rank's share of the digest, if `vote` could not know it."""
        if not self.defers:
            self.staging.commit()
            return None
        waiting = set(self.served.waiting.tensors)
        self._confirm()
        if self.writing is Writing.UNFRAMED and self._uses_loader:
            self.served.unpack_to_rewrite(self.written)
        for write in self._deferred_writes:
            write()
        self._confirm()
        if self.writing is Writing.DEFERRED:
            return self.staging.finish()
        self.go_in_place().settle()
        self.written = (self.written | waiting) - self.served.waiting.tensors.keys()
        self.served.awaits_packing = True
        if self.served.unpacked and self.served.unwritten <= self.written:
            self.served.pack()
        return None

    def restore_packing(self) -> bool:
        """At an abort after a stock begin. Returns whether the parameters are as `fingerprint` had them then."""
        served = self.served
        if served.fingerprint() == self.fingerprint:
            served.unpacked = None  # There was nothing to undo, and post-processing must not run a second time.
            return True
        if served.unpacked:
            served.pack()
        return served.fingerprint() == self.fingerprint

    def close(self) -> None:
        """Let go of the sender's memory now. The deferred writes refer to this object, and so would outlive it."""
        self._deferred_writes.clear()
        self._confirm = lambda: None

    def receipt(self) -> Receipt:
        return Receipt(
            version=None,
            digest=self.digest,
            transaction=self.id,
            role=self.served.role,
            staging=self.staging.method,
            tensors=len(self.written),
            ignored=sorted(self.intake.ignored),
            delta=self.intake.patches > 0,
            bytes_sent=self.intake.nbytes,
            journal=self.staging.changes.size if self.staging.shadow.journals else None,
            staging_seconds=time.perf_counter() - self.opened,
            changed=self.changed,
            phases=dict(self.phases),
        )

    def _share_changed(self) -> float | None:
        """A write in place has nothing left to compare with."""
        if self.writing is not Writing.SHADOW:
            return None
        return min(1.0, self.staging.changes.changed_bytes() / max(self.served.nbytes, 1))

    def _stage_pieces(self, pieces: list[Piece]) -> None:
        # The shadow is checked as it is written. In serving memory that would be too late.
        if self.defers or self.writing is not Writing.SHADOW:
            require_finite([Job.reading(self.intake.cast(piece)) for piece in pieces])
        # The copy plan casts as it copies.
        copied = self.staging.copies_only
        self._write(lambda: self.staging.write([p if p.name in copied else self.intake.cast(p) for p in pieces]))

    def _write(self, write: Callable[[], None]) -> None:
        if self.defers:
            self._deferred_writes.append(write)
        else:
            write()
