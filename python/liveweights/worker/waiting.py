"""Whole tensors that wait for the others that they are loaded with."""

import mmap
import os
import tempfile
from collections.abc import Iterable

import torch

from liveweights.core.digest import Job, scan
from liveweights.core.pages import aligned
from liveweights.core.tensors import Piece, Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.worker.intake import not_finite


class Waiting:
    """Joins pieces into whole tensors and checks their values. It owns copies, since a transport reuses its memory.

    Up to `room` bytes are in memory. A sender whose order leaves more than that waiting has the rest kept in nameless
    files in `folder`. One thread uses it at a time.
    """

    def __init__(self, room: int = 1 << 62, folder: str | None = None) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.digests: dict[str, int] = {}
        """Of the last values that came under each name, also once they have been taken."""
        self.room, self.folder = room, folder
        self._unfinished: dict[str, torch.Tensor] = {}
        self._in_memory: dict[str, int] = {}
        self._nbytes = 0
        self._file_left = torch.empty(0, dtype=torch.uint8)
        self._from_earlier_calls: set[str] = set()
        self._came_last: dict[str, tuple[int, set[str]]] = {}
        """For a tensor that others had waited for since an earlier call: its digest then, and those others."""

    def add(self, piece: Piece) -> bool:
        """Returns whether this piece has completed its tensor."""
        name, stop = piece.name, piece.start + len(piece.data)
        if piece.start == 0:
            self._remove([name])
            self._unfinished[name] = self._allocate(name, piece.spec, piece.data.device)
        self._unfinished[name].view(-1)[piece.start : stop] = piece.data
        if stop < piece.spec.numel:
            return False
        tensor = self._unfinished.pop(name)
        (found,) = scan([Job.reading(Piece.whole(name, tensor))])
        if not found.finite:
            raise not_finite(name, tensor.dtype)
        self.tensors[name], self.digests[name] = tensor, found.digest
        return True

    def take(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Those of these that are here."""
        names = [name for name in names if name in self.tensors]
        earlier = self._from_earlier_calls.intersection(names)
        for name in names:
            if earlier and name not in earlier:
                self._came_last[name] = self.digests[name], earlier
            else:
                self._came_last.pop(name, None)
        return self._remove(names)

    def end_call(self) -> list[str]:
        """After a stock call with no transaction around it. Drops, and returns, what it has sent a second time.

        A retry of the call that completed a module would otherwise wait, and be loaded with the next version's first
        tensors. From then on each version's last tensors would be served with the first ones of the next.
        """
        repeated = []
        for name in self.tensors.keys() & self._came_last.keys():
            digest, earlier = self._came_last[name]
            if self.digests[name] == digest and earlier.isdisjoint(self.tensors):
                repeated.append(name)
        self._remove(repeated)
        self._from_earlier_calls = set(self.tensors)
        return repeated

    def clear(self) -> None:
        for held in (self.tensors, self.digests, self._unfinished, self._in_memory, self._came_last):
            held.clear()
        self._from_earlier_calls.clear()
        self._nbytes, self._file_left = 0, torch.empty(0, dtype=torch.uint8)

    def _remove(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        removed = {name: self.tensors.pop(name) for name in names if name in self.tensors}
        self._nbytes -= sum(self._in_memory.pop(name, 0) for name in removed)
        self._from_earlier_calls.difference_update(removed)
        return removed

    def _allocate(self, name: str, spec: Spec, device: torch.device) -> torch.Tensor:
        self._nbytes -= self._in_memory.pop(name, 0)
        if self._nbytes + spec.nbytes <= self.room or not spec.nbytes:
            self._in_memory[name] = spec.nbytes
            self._nbytes += spec.nbytes
            return torch.empty(spec.shape, dtype=spec.dtype, device=device)
        if len(self._file_left) < spec.nbytes:
            self._file_left = self._new_file(name, max(spec.nbytes, self.room))
        memory, self._file_left = self._file_left[: spec.nbytes], self._file_left[aligned(spec.nbytes) :]
        return memory.view(spec.dtype).view(spec.shape)

    def _new_file(self, name: str, nbytes: int) -> torch.Tensor:
        try:
            with tempfile.TemporaryFile(dir=self.folder) as file:
                os.posix_fallocate(file.fileno(), 0, nbytes)  # A full disk would otherwise show as SIGBUS.
                return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)
        except OSError as error:
            raise UpdateRefused(
                f"{name} has to wait for the rest of its module, and cannot be kept in {self.folder}: "
                f"{error.strerror}. Send the tensors in the model's order, or set LIVEWEIGHTS_STASH_FOLDER.",
                Kind.MEMORY,
            ) from error
