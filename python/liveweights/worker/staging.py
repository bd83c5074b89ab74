"""The ways to write an update: into the shadow by the copy plan or by the model's loader, or in place."""

import abc
from collections.abc import Callable, Iterable
from typing import ClassVar

from torch import UntypedStorage

from liveweights.core.tensors import Patch, Piece, copy_into
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Method
from liveweights.states import Staged, advance
from liveweights.worker.intake import require_finite
from liveweights.worker.plan import Image, Share, Span, live
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow

BetweenSteps = Callable[[Callable[[], None]], None]
"""Runs a function on the scheduler's thread, between two forward steps, and waits for it."""


class Staging(abc.ABC):
    """Owns the writes of one transaction on one rank, and knows how far they have got.

    It runs on a helper thread. Only `commit`, `abort` and what is passed to `between_steps` run on the scheduler's.
    """

    method: ClassVar[Method]

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        self.served, self.plan, self.shadow, self.between_steps = served, served.survey.plan, shadow, between_steps
        self.state = Staged.NOTHING
        self.touched: set[UntypedStorage] = set()
        """The live storages whose shadows hold the update."""
        self.shares: dict[str, Share] = {}
        """This rank's part of the digest of each tensor that was hashed as it was copied."""

    @abc.abstractmethod
    def write(self, pieces: list[Piece]) -> None: ...

    def patch(self, patch: Patch) -> None:
        raise UpdateRefused(f"{patch.name}: a delta needs a copy plan, and staging is by {self.method}.", Kind.BASE)

    def checksum(self, name: str) -> object:
        """Stands for the values that were last written under this name."""
        return self.shares.get(name)

    def flush(self) -> None:  # noqa: B027
        """Write whatever is still waiting for a fuller batch."""

    @abc.abstractmethod
    def open(self, storage: UntypedStorage) -> UntypedStorage:
        """Where to write what is meant for `storage`. It holds the newest values of every tensor there."""

    @abc.abstractmethod
    def finish(self) -> Share | None:
        """Complete what is staged, and return this rank's share of the whole model's digest."""

    def commit(self) -> None:
        if self.state is Staged.IN_SHADOW:
            self._exchange(Staged.EXCHANGED)

    def abort(self) -> None:
        """This may follow `commit`, when another rank's has failed."""
        if self.state is Staged.EXCHANGED:
            self._exchange(Staged.IN_SHADOW)

    def _enter(self, state: Staged) -> None:
        self.state = advance(self.state, state)

    def _exchange(self, afterwards: Staged) -> None:
        self._enter(Staged.TORN)
        self.shadow.exchange(self.touched)
        self._enter(afterwards)

    def _take_shadow(self) -> None:
        self.shadow.cover(self.served.survey.storages)
        self._enter(Staged.IN_SHADOW)

    def _copy_live(self, spans: Iterable[Span]) -> None:
        for span in spans:
            copy_into(span.view(self.shadow), span.view())

    def _copy_by_plan(self, pieces: list[Piece], image: Image) -> None:
        """Copy, hash and check for NaN in one pass."""
        digests = require_finite([job for piece in pieces for job in self.plan.jobs(piece.name, image, piece)])
        for piece, share in zip(pieces, self.plan.shares((piece.name for piece in pieces), digests), strict=True):
            self.shares[piece.name] = Share.sum([self.shares[piece.name], share]) if piece.start else share

    def _read(self, names: list[str]) -> list[Share]:
        """Hash and check tensors as they will be served."""

        def image(storage: UntypedStorage) -> UntypedStorage:
            return self.shadow(storage) if storage in self.touched else storage

        return self.plan.shares(names, require_finite([job for name in names for job in self.plan.jobs(name, image)]))

    def _total(self, read: Callable[[list[str]], Iterable[Share]]) -> Share:
        required = self.served.survey.manifest.required
        known = (share for name, share in self.shares.items() if name in required)
        return Share.sum([*known, *read(list(required - self.shares.keys()))])


class ByPlan(Staging):
    """Copies this rank's slice of each tensor straight into the shadow. The model's loader is not called."""

    method = "plan"

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        super().__init__(served, shadow, between_steps)
        self._in_shadow: set[str] = set()

    def write(self, pieces: list[Piece]) -> None:
        self._copy_by_plan(pieces, self._touch)
        self._in_shadow.update(piece.name for piece in pieces)

    def patch(self, patch: Patch) -> None:
        if patch.blob:
            self.shares.pop(patch.name, None)
            # Values that are not finite are refused at the end, unless a later version's delta replaces them.
            if share := self.plan.patch(patch, self.shadow if patch.name in self._in_shadow else live, self._touch):
                self.shares[patch.name] = share
            self._in_shadow.add(patch.name)

    def open(self, storage: UntypedStorage) -> UntypedStorage:
        names = [name for name, _ in self.plan.contents.get(storage, ())]
        self._fill(names)
        for name in names:
            self.shares.pop(name, None)
        return self._touch(storage)

    def finish(self) -> Share:
        # A storage is exchanged whole, so the tensors that it shares with a new one need their live values there.
        # A tensor may lie in several storages, so filling one storage can touch the next.
        while stale := {name for s in self.touched for name, _ in self.plan.contents.get(s, ())} - self._in_shadow:
            self._fill(stale)
        optional = self._in_shadow & self.served.survey.manifest.optional
        self._read(list(optional - self.shares.keys()))  # A delta may have put NaN in one.
        return self._total(self._read)

    def _touch(self, storage: UntypedStorage) -> UntypedStorage:
        if storage not in self.touched:
            if not self.touched:
                self._take_shadow()
            self.touched.add(storage)
            self._copy_live(self.plan.padding(storage))
        return self.shadow(storage)

    def _fill(self, names: Iterable[str]) -> None:
        for name in set(names) - self._in_shadow:
            for block in self.plan.blocks[name]:
                self._touch(block.storage)
                self._copy_live([block.span])
            self._in_shadow.add(name)
