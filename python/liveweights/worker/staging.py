"""The ways to stage: by the copy plan or the loader into the shadow, or in place.

They run on a helper thread while generation goes on, but for `commit` and what they pass to `between_steps`.
"""

import abc
from collections.abc import Callable, Iterable
from typing import ClassVar

import torch
from torch import UntypedStorage

from liveweights.core.tensors import NamedTensors, Patch, Piece, copy_into
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Method
from liveweights.worker.intake import require_finite
from liveweights.worker.loading import Batches
from liveweights.worker.model import Addresses
from liveweights.worker.plan import Image, Share, Span, live
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow

BetweenSteps = Callable[[Callable[[], None]], None]
"""Runs a function on the scheduler's thread, and waits for it."""


class Staging(abc.ABC):
    method: ClassVar[Method]

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        self.served, self.plan, self.shadow, self.between_steps = served, served.survey.plan, shadow, between_steps
        self.wrote = False
        """Whether the shadow, or in place the model, no longer holds what it did."""
        self.torn = False
        """Whether the model is neither what it was nor what was sent, should the update end now."""
        self._exchanged = False
        self.touched: set[UntypedStorage] = set()
        self.batches = Batches(served.survey.manifest, self._load, {})
        self._shares: dict[str, Share] = {}
        """Of the tensors that were hashed as they were copied, and need not be read again."""

    def write(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self.batches.add(piece)

    def patch(self, patch: Patch) -> None:
        raise UpdateRefused(f"{patch.name}: a delta needs a copy plan, and staging is by {self.method}.", Kind.BASE)

    @abc.abstractmethod
    def open(self, storage: UntypedStorage) -> UntypedStorage:
        """Where to write what is meant for `storage`. It holds the newest values of every tensor there."""

    @abc.abstractmethod
    def finish(self) -> Share | None:
        """Complete what is staged, and return this rank's share of its digest."""

    def forget_shares(self) -> None:
        self._shares.clear()

    def commit(self) -> None:
        self.torn = True
        self.shadow.exchange(self.touched)
        self.torn, self._exchanged = False, not self._exchanged

    def abort(self) -> None:
        """This may follow `commit`, when another rank's has failed."""
        if self._exchanged:
            self.commit()

    def _load(self, tensors: NamedTensors) -> None:
        self.between_steps(lambda: self.served.model.load(tensors))

    def _image(self, storage: UntypedStorage) -> UntypedStorage:
        return self.shadow(storage) if storage in self.touched else storage

    def _read(self, names: list[str]) -> list[Share]:
        digests = require_finite([job for name in names for job in self.plan.jobs(name, self._image)])
        return self.plan.shares(names, digests)

    def _replay(self, pieces: list[Piece], image: Image) -> None:
        digests = require_finite([job for piece in pieces for job in self.plan.jobs(piece.name, image, piece)])
        for piece, share in zip(pieces, self.plan.shares((piece.name for piece in pieces), digests), strict=True):
            self._shares[piece.name] = Share.sum([self._shares[piece.name], share]) if piece.start else share

    def _total(self, read: Callable[[list[str]], Iterable[Share]]) -> Share:
        required = self.served.survey.manifest.required
        known = (share for name, share in self._shares.items() if name in required)
        return Share.sum([*known, *read(list(required - self._shares.keys()))])

    def _copy_live(self, spans: Iterable[Span]) -> None:
        for span in spans:
            copy_into(span.view(self.shadow), span.view())


class ByPlan(Staging):
    method = "plan"

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        super().__init__(served, shadow, between_steps)
        self._current: set[str] = set()

    def write(self, pieces: list[Piece]) -> None:
        self._replay(pieces, self._touch)
        self._current.update(piece.name for piece in pieces)

    def patch(self, patch: Patch) -> None:
        if patch.blob:
            self._shares.pop(patch.name, None)
            # Values that are not finite are refused at the end, unless a later version's delta mends them.
            if share := self.plan.patch(patch, self.shadow if patch.name in self._current else live, self._touch):
                self._shares[patch.name] = share
            self._current.add(patch.name)

    def open(self, storage: UntypedStorage) -> UntypedStorage:
        names = [name for name, _ in self.plan.contents.get(storage, ())]
        self._fill(names)
        for name in names:
            self._shares.pop(name, None)
        return self._touch(storage)

    def finish(self) -> Share:
        # A tensor may lie in several storages, so filling one storage can touch the next.
        while stale := {name for s in self.touched for name, _ in self.plan.contents.get(s, ())} - self._current:
            self._fill(stale)
        optional = self._current & self.served.survey.manifest.optional
        self._read(list(optional - self._shares.keys()))  # A delta may have put NaN in one.
        return self._total(self._read)

    def _touch(self, storage: UntypedStorage) -> UntypedStorage:
        if storage not in self.touched:
            if not self.wrote:
                self.shadow.cover(self.served.survey.storages)
                self.wrote = True
            self.touched.add(storage)
            self._copy_live(self.plan.padding(storage))
        return self.shadow(storage)

    def _fill(self, names: Iterable[str]) -> None:
        for name in set(names) - self._current:
            for block in self.plan.blocks[name]:
                self._touch(block.storage)
                self._copy_live([block.span])
            self._current.add(name)


class ByLoader(Staging):
    method = "loader"

    def open(self, storage: UntypedStorage) -> UntypedStorage:
        self.batches.flush()
        self._start()
        return self.shadow(storage)

    def finish(self) -> Share | None:
        self.batches.finish()
        return self._total(self._read) if self.served.readable else None

    def _start(self) -> None:
        """What the loader reads or leaves alone is not known, so the shadow starts as a copy of everything."""
        if not self.wrote:
            self.shadow.cover(self.served.survey.storages)
            self.wrote = True
            self.touched.update(self.served.survey.storages)
            self._copy_live(map(Span.whole, self.touched))

    def _load(self, tensors: NamedTensors) -> None:
        def load_into_shadow() -> None:
            self.shadow.swap(self.touched)
            try:
                self.served.model.load(tensors)
            finally:
                self.shadow.swap(self.touched)

        self._start()
        self.between_steps(load_into_shadow)


class InPlace(Staging):
    """Generation must be held throughout."""

    method = "in_place"

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps, *, repacks: bool = True) -> None:
        """Without `repacks` this is one bucket of many, and the loader runs alone, as stock runs it."""
        super().__init__(served, shadow, between_steps)
        self._repacks = repacks and served.survey.method == "in_place"
        self._unpacked: Addresses | None = None
        if not repacks:
            self.batches.unpaired = served.unpaired

    def write(self, pieces: list[Piece]) -> None:
        """The caller has checked that the values are finite: here, finding out is too late."""
        if self.served.survey.method == "plan" and self.served.survey.manifest.strict:
            self.wrote = self.torn = True
            self._replay(pieces, live)
        else:
            super().write(pieces)

    def open(self, storage: UntypedStorage) -> UntypedStorage:
        self.batches.flush()
        self.wrote = self.torn = True
        return storage

    def run(self, write: Callable[[torch.nn.Module], None]) -> None:
        """Let other code write to the model as it likes."""
        self.batches.flush()
        self.unpack()
        self.wrote = self.torn = True
        self.between_steps(lambda: write(self.served.model.modules[0]))

    def unpack(self) -> None:
        if self._repacks and not self._unpacked:
            self._unpacked = Addresses(self.served.model.modules)
            self._repack(self.served.model.unpack)

    def pack(self) -> None:
        addresses, self._unpacked = self._unpacked, None
        if addresses:
            self._repack(self.served.model.pack)
            self._repack(addresses.move_back)

    def commit(self) -> None:
        """All is where it belongs already."""

    def abort(self) -> None:
        self.pack()

    def finish(self) -> Share | None:
        self.batches.finish()
        self.pack()
        return self._total(self.plan.read) if self.served.readable else None

    def _load(self, tensors: NamedTensors) -> None:
        self.unpack()
        self.wrote = self.torn = True
        super()._load(tensors)

    def _repack(self, step: Callable[[], None]) -> None:
        was_torn, self.torn = self.torn, True
        self.between_steps(step)
        self.torn = was_torn
