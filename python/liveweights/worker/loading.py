"""Feeding a model's own loader from a stream of pieces."""

from collections.abc import Callable

import torch

from liveweights.core.digest import Job
from liveweights.core.manifest import FUSED, Manifest
from liveweights.core.tensors import Piece
from liveweights.errors import Kind, UpdateRefused
from liveweights.worker.intake import require_finite

# What the loader gets between two forward steps: about 10 ms of copying on a CPU.
BATCH_BYTES = 32 << 20


class Batches:
    """Joins pieces into whole tensors, checks their values, and passes them to the loader a batch at a time.

    It owns copies of the tensors, since a transport reuses its memory. It runs on the helper thread.
    """

    def __init__(
        self,
        manifest: Manifest,
        load: Callable[[list[tuple[str, torch.Tensor]]], None],
        unpaired: dict[str, torch.Tensor],
    ) -> None:
        self.unpaired = unpaired
        self.digests: dict[str, int] = {}
        self._manifest = manifest
        self._load = load
        self._open: dict[str, torch.Tensor] = {}
        self._ready: list[tuple[str, torch.Tensor]] = []
        self._ready_bytes = 0

    def add(self, piece: Piece) -> None:
        name, stop = piece.name, piece.start + len(piece.data)
        if piece.start == 0:
            self._open[name] = piece.data.new_empty(piece.shape)
        self._open[name].view(-1)[piece.start : stop] = piece.data
        if stop < piece.spec.numel:
            return
        tensor = self._open.pop(name)
        (self.digests[name],) = require_finite([Job.reading(Piece.whole(name, tensor))])
        if partner := self._partner(name):
            if partner not in self.unpaired:
                self.unpaired[name] = tensor
                return
            self._ready.append((partner, self.unpaired.pop(partner)))
        self._ready.append((name, tensor))
        self._ready_bytes += tensor.nbytes
        if self._ready_bytes >= BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        ready, self._ready, self._ready_bytes = self._ready, [], 0
        if ready:
            self._load(ready)

    def finish(self) -> None:
        for name in self.unpaired:
            raise UpdateRefused(f"{name} loads only together with {self._partner(name)}.", Kind.INCOMPLETE)
        self.flush()

    def _partner(self, name: str) -> str | None:
        """DeepSeek's loader drops either of these two in silence unless the other comes in the same call."""
        pair = FUSED["fused_qkv_a_proj_with_mqa"]
        for one, other in (pair, pair[::-1]):
            if (partner := name.replace(f".{one}.", f".{other}.")) != name and partner in self._manifest.specs:
                return partner
        return None
