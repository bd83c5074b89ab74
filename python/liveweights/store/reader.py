"""Read stored versions, one checked tensor at a time."""

from collections.abc import Collection, Iterator

import numpy as np
import torch

from liveweights.core import delta
from liveweights.core.digest import tensor_digest
from liveweights.core.tensors import Patch, Piece
from liveweights.errors import Kind, UpdateRefused
from liveweights.store.backend import Backend
from liveweights.store.format import DELTAS, MANIFEST, Extent, Record, StoredManifest, checksum, unseal

# Patches are small and lie in the order that they are read, and object storage charges a round trip for each read.
_READ_AHEAD = 4 << 20


class Reader:
    """Reads the files of one version, on its caller's thread."""

    def __init__(self, backend: Backend, record: Record) -> None:
        self._backend, self.record = backend, record
        path = record.path(MANIFEST)
        self.manifest = unseal(backend.read(path), StoredManifest, backend.where(path))
        self._unchecked_headers = {extent.file: extent for extent in self.manifest.headers}
        self._window_start, self._window = 0, b""

    def whole(self, name: str) -> torch.Tensor:
        entry = self.manifest.tensors[name]
        if entry.whole is None or entry.whole.size != entry.spec.nbytes:
            raise UpdateRefused(f"Version {self.record.label!r} does not hold all of {name}.", Kind.STORE)
        if header := self._unchecked_headers.pop(entry.whole.file, None):
            self._read(header, "its header")
        data = np.frombuffer(self._read(entry.whole, name), np.uint8)
        tensor = torch.empty(entry.shape, dtype=entry.spec.dtype, device="cpu")
        tensor.view(-1).view(torch.uint8).numpy()[:] = data
        return tensor

    def changes(self) -> Iterator[Piece | Patch]:
        """What turns this version's base into it."""
        for name, entry in self.manifest.tensors.items():
            if entry.patch:
                yield Patch(name, entry.spec, self._read(entry.patch, name))
            elif not entry.same:
                yield Piece.whole(name, self.whole(name))

    def advance(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """This version's tensor from its base's, which may be changed in place."""
        entry = self.manifest.tensors[name]
        if entry.patch:
            blob = self._read(entry.patch, name)
            try:
                delta.apply(tensor, blob)
            except UpdateRefused as error:
                raise UpdateRefused(f"Version {self.record.label!r}, {name}: {error}", Kind.STORE) from error
        return tensor if entry.patch or entry.same else self.whole(name)

    def check(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor_digest(name, tensor) != int(self.manifest.tensors[name].digest, 16):
            raise UpdateRefused(
                f"Version {self.record.label!r}: {name} does not match its recorded digest.", Kind.STORE
            )
        return tensor

    def files(self) -> Iterator[tuple[str, bytes]]:
        for name, xxh3 in self.manifest.files.items():
            yield name, self._checked(self._backend.read(f"files/{xxh3}"), xxh3, f"files/{xxh3}", name)

    def _read(self, extent: Extent, what: str) -> bytes:
        path, start, end = self.record.path(extent.file), extent.start, extent.start + extent.size
        if not extent.size:
            return b""
        if extent.file != DELTAS:
            return self._checked(self._backend.read(path, start, end), extent.xxh3, path, what)
        if start < self._window_start or end > self._window_start + len(self._window):
            self._window_start, self._window = start, self._backend.read(path, start, max(end, start + _READ_AHEAD))
        data = self._window[start - self._window_start : end - self._window_start]
        return self._checked(data, extent.xxh3, path, what)

    def _checked(self, data: bytes, xxh3: str, path: str, what: str) -> bytes:
        if checksum(data) != xxh3:
            raise UpdateRefused(
                f"{self._backend.where(path)}, of version {self.record.label!r}, is damaged or cut short: "
                f"{what} does not match its checksum.",
                Kind.STORE,
            )
        return data


def rebuild(chain: list[Reader], names: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of the last version of a chain."""
    for name in chain[-1].manifest.tensors:
        if names is not None and name not in names:
            continue
        start = max((index for index, link in enumerate(chain) if link.manifest.tensors[name].whole), default=0)
        tensor = chain[start].whole(name)
        for link in chain[start + 1 :]:
            tensor = link.advance(name, tensor)
        yield name, chain[-1].check(name, tensor)
