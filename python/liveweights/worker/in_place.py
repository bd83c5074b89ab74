"""The ways to write an update that call the model's own loader."""

from collections.abc import Callable
from typing import ClassVar

import torch

from liveweights.core.tensors import NamedTensors, Piece
from liveweights.protocol import Method
from liveweights.states import Staged
from liveweights.worker.loading import Batches
from liveweights.worker.plan import Share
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

    def finish(self) -> Share | None:
        self.batches.finish()
        if not self.served.readable:
            return None
        for name in self.plan.blocks if self.changes.in_shadow else ():
            self._hash_staged(name)
        return self._total()

    def _load(self, tensors: NamedTensors) -> None:
        storages = list(self.served.survey.storages)

        def load_into_shadow() -> None:
            self.shadow.swap(storages)
            try:
                self.served.model.load(tensors)
            finally:
                self.shadow.swap(storages)

        self._enter_writing()
        numbers = list(map(self.changes.number, storages))
        self.changes._spill([number for number in numbers if not self.changes._spares[number]])
        self.changes.complete()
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
            self._copy_by_plan(pieces)
        else:
            super().write(pieces)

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
        return self._total() if self.served.readable else None

    def _load(self, tensors: NamedTensors) -> None:
        self.unpack()
        self._enter(Staged.TORN)
        self.between_steps(lambda: self.served.model.load(tensors))

    def _repack(self, step: Callable[[], None]) -> None:
        before = self.state
        self._enter(Staged.TORN)
        self.between_steps(step)
        self._enter(before)
