"""Writing an update straight to serving memory, while generation is held."""

import functools
from collections.abc import Callable, Sequence, Set

import torch

from liveweights.core.manifest import FUSED
from liveweights.core.tensors import Patch, Piece
from liveweights.errors import Kind, UpdateRefused
from liveweights.states import Staged
from liveweights.worker.by_twin import BATCH_BYTES, ByTwin
from liveweights.worker.changes import Changes, LiveWrites
from liveweights.worker.model import Addresses
from liveweights.worker.plan import Share
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.staging import BetweenSteps, Staging


def in_place(served: Served, shadow: Shadow, between_steps: BetweenSteps, *, unframed: bool = False) -> "InPlace":
    return (InPlace if served.survey.twin else ByLiveLoader)(served, shadow, between_steps, unframed=unframed)


class InPlace(ByTwin):
    """Writes what the copy plan and the twin give. The caller holds generation, and has checked for NaN."""

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps, *, unframed: bool = False) -> None:
        """An `unframed` bucket is one of many, so its tensors may wait for those of a later one."""
        super().__init__(served, shadow, between_steps)
        self.method, self._is_unframed = "in_place", unframed
        if unframed:
            self.waiting, self._arrived = served.waiting, served.arrived

    @functools.cached_property
    def changes(self) -> Changes:
        return LiveWrites(self.shadow, self.plan.table.storages)

    @property
    def copies_only(self) -> Set[str]:
        return frozenset()

    def write(self, pieces: list[Piece]) -> None:
        # Generation goes on between unframed buckets, and must not meet a new weight beside its old scale.
        pairs, copied = self.survey.manifest.with_its_scales if self._is_unframed else {}, self.survey.copied
        is_held = [piece.name in pairs and all(name in copied for name in pairs[piece.name]) for piece in pieces]
        super().write([piece for piece, held in zip(pieces, is_held, strict=True) if not held])
        for piece in (piece for piece, held in zip(pieces, is_held, strict=True) if held):
            if self.waiting.add(piece) and all(name in self.waiting.tensors for name in pairs[piece.name]):
                self._copy_by_plan([Piece.whole(*each) for each in self.waiting.take(pairs[piece.name]).items()])

    def patch(self, patches: list[Patch]) -> None:
        Staging.patch(self, patches)

    def settle(self) -> None:
        """Write all that need not wait for another bucket."""
        for name in self.waiting.end_call() if self._is_unframed else ():
            if group := self.survey.group_of.get(name):
                self._arrived[group].discard(name)
        self._catch_up()
        for group in [group for group in self._arrived if all(name in self.plan.blocks for name in group.names)]:
            self._finish_group(group, self._arrived.pop(group))
        self.flush()

    def run(self, write: Callable[[torch.nn.Module], None]) -> None:
        """Let other code write to the model as it likes."""

        def keeping_addresses() -> None:
            addresses = Addresses(self.served.model.modules)
            try:
                write(self.served.model.modules[0])
            finally:
                addresses.move_back()

        self.settle()
        self.unpack()
        self._enter(Staged.TORN)
        self._made.clear()
        self.between_steps(keeping_addresses)

    def unpack(self) -> None:
        """The live model is never post-processed again, so there is nothing to undo."""


class ByLiveLoader(InPlace):
    """For a model that has no twin: the live model's own loader writes it, a batch of tensors at a time."""

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps, *, unframed: bool = False) -> None:
        super().__init__(served, shadow, between_steps, unframed=unframed)
        self._batch: dict[str, torch.Tensor] = {}
        self._batch_bytes = 0

    def write(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            names = self._loaded_together(piece.name)
            if self.waiting.add(piece) and all(name in self.waiting.tensors for name in names):
                self._batch |= self.waiting.take(names)
                self._batch_bytes += piece.spec.nbytes
                if self._batch_bytes >= BATCH_BYTES:
                    self.flush()

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        if batch:
            self.unpack()
            self._enter(Staged.TORN)
            self.between_steps(lambda: self.served.model.load(list(batch.items())))

    def unpack(self) -> None:
        """Post-processing is not an unframed bucket's to undo or to run."""
        if not self._is_unframed and not self.served.unpacked:
            self._repack(self.served.unpack)

    def finish(self) -> Share | None:
        for name in self.waiting.tensors:
            (other,) = set(self._loaded_together(name)) - {name}
            raise UpdateRefused(f"{name} loads only together with {other}.", Kind.INCOMPLETE)
        self.flush()
        if self.served.unpacked:
            self._repack(self.served.pack)
        return None

    def _repack(self, step: Callable[[], None]) -> None:
        before = self.state
        self._enter(Staged.TORN)
        self.between_steps(step)
        self._enter(before)

    def _loaded_together(self, name: str) -> Sequence[str]:
        """DeepSeek's loader drops either of these two in silence unless the other comes in the same call."""
        pair = FUSED["fused_qkv_a_proj_with_mqa"]
        for one, other in (pair, pair[::-1]):
            if (partner := name.replace(f".{one}.", f".{other}.")) != name and partner in self.plan.specs:
                return [partner, name]
        return [name]
