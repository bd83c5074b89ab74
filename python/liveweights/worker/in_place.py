"""The ways to write an update that call the model's own loader."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import UntypedStorage

from liveweights.core.tensors import NamedTensors, Piece
from liveweights.protocol import Method
from liveweights.states import Staged
from liveweights.worker.loading import Batches
from liveweights.worker.plan import Share, Span, live
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.staging import BetweenSteps, Staging


class ByLoader(Staging):
    """Calls the model's own loader between two forward steps, while the model's storages point at the shadow."""

    method: ClassVar[Method] = "loader"

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        super().__init__(served, shadow, between_steps)
        self.batches = Batches(served.survey.manifest, self._load, {})

    def write(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self.batches.add(piece)

    def checksum(self, name: str) -> object:
        return self.batches.digests.get(name)

    def flush(self) -> None:
        self.batches.flush()

    def open(self, storage: UntypedStorage) -> UntypedStorage:
        self.flush()
        self._start()
        return self.shadow(storage)

    def finish(self) -> Share | None:
        self.batches.finish()
        return self._total(self._read) if self.served.readable else None

    def _start(self) -> None:
        """What the loader reads or leaves alone is not known, so the shadow starts as a copy of everything."""
        if not self.touched:
            self._take_shadow()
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


class InPlace(ByLoader):
    """Writes to serving memory. The caller holds generation, and has checked that the values are finite."""

    method = "in_place"

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps, *, unframed: bool = False) -> None:
        """An `unframed` bucket is one of many, so post-processing is not this object's to undo or to run."""
        super().__init__(served, shadow, between_steps)
        self._repacks = not unframed and served.survey.method == "in_place"
        if unframed:
            self.batches.unpaired = served.unpaired

    def write(self, pieces: list[Piece]) -> None:
        if self.served.survey.method == "plan" and self.served.survey.manifest.strict:
            self._enter(Staged.TORN)
            self._copy_by_plan(pieces, live)
        else:
            super().write(pieces)

    def open(self, storage: UntypedStorage) -> UntypedStorage:
        self.flush()
        self._enter(Staged.TORN)
        return storage

    def run(self, write: Callable[[torch.nn.Module], None]) -> None:
        """Let other code write to the model as it likes."""
        self.flush()
        self.unpack()
        self._enter(Staged.TORN)
        self.between_steps(lambda: write(self.served.model.modules[0]))

    def unpack(self) -> None:
        if self._repacks and not self.served.unpacked:
            self._repack(self.served.unpack)

    def finish(self) -> Share | None:
        self.batches.finish()
        if self.served.unpacked:
            self._repack(self.served.pack)
        return self._total(self.plan.read) if self.served.readable else None

    def _load(self, tensors: NamedTensors) -> None:
        self.unpack()
        self._enter(Staged.TORN)
        self.between_steps(lambda: self.served.model.load(tensors))

    def _repack(self, step: Callable[[], None]) -> None:
        before = self.state
        self._enter(Staged.TORN)
        self.between_steps(step)
        self._enter(before)
