"""One update of one model on one rank, from its first bucket to its commit."""

import functools
import time
from collections.abc import Callable

import torch

from liveweights.core.digest import Job
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Feed, NamedTensors, Piece, Spec
from liveweights.errors import Conflict, Kind
from liveweights.protocol import Receipt
from liveweights.worker.intake import Intake, require_finite
from liveweights.worker.plan import Share
from liveweights.worker.staging import InPlace, Staging


class Transaction:
    def __init__(self, id: str, staging: Staging, *, partial: bool, deferred: bool, loose: bool, aliases: bool) -> None:
        """A `deferred` one only checks its buckets, which must last, and writes them in place at the commit.

        A `loose` one is a single stock call outside begin and end: deferred, and not expected to make up a model.
        """
        self.id, self.staging, self.served = id, staging, staging.served
        self.partial, self.loose = partial, loose
        manifest = self.served.survey.manifest
        self.intake = Intake(manifest if aliases else manifest.without_aliases)
        self.written: set[str] = set()
        self.opened = time.perf_counter()
        self.source = "live"
        self.buckets = 0
        self.patched = False
        self.cancelled = False
        self.claim: str | None = None
        self.digest: str | None = None
        self._deferred: list[Callable[[], None]] | None = [] if deferred or loose else None

    @property
    def in_place(self) -> bool:
        return isinstance(self.staging, InPlace)

    @property
    def votes_at_once(self) -> bool:
        """Whether the vote has no bytes to read or write. All ranks say the same."""
        is_whole = not (self.partial or self.patched or self.intake.manifest.optional)
        return self.loose or (is_whole and self.staging.method == "plan")

    def stage(self, feed: Feed) -> None:
        self.buckets += 1
        if feed.specs is not None:
            self.intake.manifest.check(feed.specs)
            if not self.partial:
                self.intake.manifest.check_complete(feed.specs)
        for bucket in feed.buckets:
            if self.cancelled:
                raise Conflict(f"Transaction {self.id} was aborted.", Kind.ABORTED)
            pieces: list[Piece] = []
            for item in self.intake.accept(bucket):
                if isinstance(item, Piece):
                    pieces.append(item)
                    continue
                # A delta may follow its tensor's whole values, when several versions come in one update.
                self._stage_pieces(pieces)
                self.staging.patch(item)
                pieces, self.patched = [], True
            self._stage_pieces(pieces)
        self.written |= self.intake.names
        self.claim = feed.digest

    def stage_parameters(self, pairs: NamedTensors) -> None:
        """Stock's `direct` format: this rank's own parameters, by SGLang's names, around the loader."""
        self.buckets += 1
        tensors, survey = dict(pairs), self.served.survey
        parameters = dict(self.served.model.modules[0].named_parameters(remove_duplicate=False))
        Manifest(specs={name: Spec.of(p) for name, p in parameters.items()}).check(
            {n: Spec.of(t) for n, t in tensors.items()}
        )
        tensors = {name: tensor.to(parameters[name].dtype) for name, tensor in tensors.items()}
        require_finite([Job.reading(Piece.whole(*pair)) for pair in tensors.items()])
        own = set(survey.storages)

        def write(parameter: torch.Tensor, tensor: torch.Tensor) -> None:
            storage = self.staging.open(parameter.untyped_storage())
            target = torch.empty(0, dtype=parameter.dtype, device=storage.device)
            target.set_(storage, parameter.storage_offset(), parameter.shape, parameter.stride()).copy_(tensor)

        for name, tensor in tensors.items():
            parameter = parameters[name]
            if own and parameter.untyped_storage() not in own:
                self.intake.ignored.add(name)
                continue
            self._do(functools.partial(write, parameter, tensor))
            self.intake.nbytes += tensor.nbytes
            self.written.update(held for held, _ in survey.plan.contents.get(parameter.untyped_storage(), ()))
            self.written.update(survey.manifest.parts(name))

    def stage_custom(self, write: Callable[[torch.nn.Module], None], names: list[str]) -> None:
        """Let a custom loader write to the live model, unchecked."""
        self._do(functools.partial(self.go_in_place().run, write))
        self.buckets += 1
        self.written.update(part for name in names for part in self.intake.manifest.parts(name))

    def go_in_place(self) -> InPlace:
        if not isinstance(self.staging, InPlace):
            if self.intake.nbytes:
                raise Conflict("A custom loader writes in place, so it cannot follow staged buckets in a transaction.")
            self.staging = InPlace(self.served, self.staging.shadow, self.staging.between_steps)
        return self.staging

    def vote(self) -> Share | None:
        """Raises unless this rank can commit. Returns its share of the digest, if that is known by now."""
        self.intake.finish(self.partial)
        if self.partial and self.in_place:
            self.staging.forget_shares()  # Between a client's buckets, anything may have written to the live weights.
        return self.staging.finish() if self._deferred is None else None

    def commit(self) -> Share | None:
        """Returns this rank's share of the digest, if `vote` could not know it."""
        if self._deferred is None:
            self.staging.commit()
            return None
        waiting = set(self.served.unpaired)
        for write in self._deferred:
            write()
        if not self.loose:
            return self.staging.finish()
        self.staging.batches.flush()
        self.written = (self.written | waiting) - self.served.unpaired.keys()
        return None

    def close(self) -> None:
        """Let go of the sender's memory now. The deferred writes refer to this object, and so outlive it."""
        if self._deferred:
            self._deferred.clear()

    def receipt(self) -> Receipt:
        return Receipt(
            version=None,
            digest=self.digest,
            transaction=self.id,
            role=self.served.role,
            staging=self.staging.method,
            tensors=len(self.written),
            ignored=sorted(self.intake.ignored),
            delta=self.patched,
            bytes_sent=self.intake.nbytes,
            staging_seconds=time.perf_counter() - self.opened,
        )

    def _stage_pieces(self, pieces: list[Piece]) -> None:
        def write() -> None:
            self.staging.write([self.intake.cast(piece) for piece in pieces])

        if not pieces:
            return
        if self.in_place:
            require_finite([Job.reading(self.intake.cast(piece)) for piece in pieces])
        self._do(write)

    def _do(self, write: Callable[[], None]) -> None:
        if self._deferred is None:
            write()
        else:
            self._deferred.append(write)
