"""Read stored versions, one checked tensor at a time."""

from collections.abc import Collection, Iterator, Sequence

import torch

from liveweights.core import delta
from liveweights.core.digest import tensor_digest
from liveweights.core.tensors import Patch, Piece, parse_dtype
from liveweights.errors import Kind, UpdateRefused
from liveweights.store.backend import Backend
from liveweights.store.format import MANIFEST, Entry, Extent, Record, StoredManifest, checksum, unseal
from liveweights.store.ranges import PARALLEL, read_spans
from liveweights.store.spool import Spool
from liveweights.transport.threads import spawn

Part = tuple[Record, Extent, str]
"""Some bytes of a version, and the name of their tensor."""


class Reader:
    """Reads for one `Store` call or one rank's pull, on its caller's thread. It owns the manifests that it has read.

    It takes records and not labels, so it reads the same versions whatever happens to the log meanwhile.
    """

    def __init__(self, backend: Backend, spool: Spool | None = None) -> None:
        self._backend, self._spool = backend, spool
        self._read = (spool or backend).read
        self._manifests: dict[str, StoredManifest] = {}

    def manifest(self, record: Record) -> StoredManifest:
        if record.folder not in self._manifests:
            self._manifests[record.folder] = self._fetch_manifest(record)
        return self._manifests[record.folder]

    def tensors(
        self, chain: Sequence[Record], names: Collection[str] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of a chain's last version, in its order: all, or those among `names`."""
        return ((piece.name, piece.data.view(piece.shape)) for piece in self.pieces(chain, names))

    def pieces(self, chain: Sequence[Record], names: Collection[str] | None = None) -> Iterator[Piece]:
        """The same tensors, each as one flat piece."""
        return self._rebuild(chain[-1], self.parts(chain, names))

    def parts(self, chain: Sequence[Record], names: Collection[str] | None = None) -> dict[str, list[Part]]:
        """What each of those tensors is built from: its last whole values, then the deltas since."""
        for start in range(0, len(chain), PARALLEL):
            for reading in [spawn(self.manifest, record) for record in chain[start : start + PARALLEL]]:
                reading.result()
        links = [(record, self.manifest(record)) for record in reversed(chain)]
        parts: dict[str, list[Part]] = {name: [] for name in links[0][1].tensors if names is None or name in names}
        for name, found in parts.items():
            for record, manifest in links:
                entry = manifest.tensors.get(name)
                if entry is None or entry.whole or record.keyframe or not (entry.patch or entry.same):
                    found.append((record, _whole(record, name, entry), name))
                    break
                if entry.patch:
                    found.append((record, entry.patch, name))
            found.reverse()
        return parts

    def changes(self, steps: Sequence[Record], names: Collection[str] | None = None) -> Iterator[Piece | Patch]:
        """What turns the base of the first version into each of these in turn."""
        for record in steps:
            # There may be hundreds of steps, so their manifests are not kept.
            manifest = self._manifests.get(record.folder) or self._fetch_manifest(record)
            changed = {n: e for n, e in manifest.tensors.items() if not e.same and (names is None or n in names)}
            parts = [(record, entry.patch or _whole(record, name, entry), name) for name, entry in changed.items()]
            contents = self._contents(parts, {record.folder: manifest})
            for (name, entry), data in zip(changed.items(), contents, strict=True):
                yield Patch(name, entry.spec, bytes(data)) if entry.patch else _piece(name, entry, data)

    def advance(self, record: Record, tensors: dict[str, torch.Tensor]) -> None:
        """Turn the tensors of a version's base into its own, in place."""
        for change in self.changes([record]):
            if isinstance(change, Patch):
                _apply(record, change.name, tensors[change.name], change.blob)
            else:
                tensors[change.name] = change.data.view(change.shape)

    def check(self, record: Record, name: str, tensor: torch.Tensor) -> None:
        if tensor_digest(name, tensor) != int(self.manifest(record).tensors[name].digest, 16):
            raise UpdateRefused(f"Version {record.label!r}: {name} does not match its recorded digest.", Kind.STORE)

    def files(self, record: Record, names: Collection[str] | None = None) -> dict[str, bytes]:
        """The config and tokenizer files: all, or those among `names`."""
        files = {}
        for name, xxh3 in self.manifest(record).files.items():
            if names is None or name in names:
                files[name] = bytes(self._read(f"files/{xxh3}"))
                if checksum(files[name]) != xxh3:
                    raise self._damaged(record, f"files/{xxh3}", name)
        return files

    def _fetch_manifest(self, record: Record) -> StoredManifest:
        path = record.path(MANIFEST)
        try:
            return unseal(self._read(path), StoredManifest, self._backend.where(path))
        except UpdateRefused:
            if self._spool:
                self._spool.forget(path)
            raise

    def _rebuild(self, target: Record, parts: dict[str, list[Part]]) -> Iterator[Piece]:
        entries = self.manifest(target).tensors
        contents = self._contents([part for each in parts.values() for part in each], self._manifests)
        for name, ((origin, _, _), *deltas) in parts.items():
            piece = _piece(name, self.manifest(origin).tensors[name], next(contents))
            for record, _, _ in deltas:
                _apply(record, name, piece.data, bytes(next(contents)))
            if not entries[name].whole:  # Checksums cover stored bytes, but not that these deltas fit that base.
                self.check(target, name, piece.data)
            yield piece

    def _contents(self, parts: list[Part], manifests: dict[str, StoredManifest]) -> Iterator[memoryview]:
        """The checked bytes of each part. A safetensors file's header is checked before its first tensor."""
        headers = {(folder, header.file): header for folder, each in manifests.items() for header in each.headers}
        reads: list[tuple[Record, Extent, str | None]] = []
        for part in parts:
            if header := headers.pop((part[0].folder, part[1].file), None):
                reads.append((part[0], header, None))
            reads.append(part)
        spans = [(record.path(extent.file), extent.start, extent.start + extent.size) for record, extent, _ in reads]
        for (record, extent, name), data in zip(reads, read_spans(self._read, spans), strict=True):
            if checksum(data) != extent.xxh3:
                raise self._damaged(record, record.path(extent.file), "its header" if name is None else name)
            if name is not None:
                yield data

    def _damaged(self, record: Record, path: str, what: str) -> UpdateRefused:
        if self._spool:
            self._spool.forget(path)
        return UpdateRefused(
            f"{self._backend.where(path)}, of version {record.label!r}, is damaged or cut short: "
            f"{what} does not match its checksum.",
            Kind.STORE,
        )


def _whole(record: Record, name: str, entry: Entry | None) -> Extent:
    if entry is None or entry.whole is None or entry.whole.size != entry.spec.nbytes:
        raise UpdateRefused(f"Version {record.label!r} does not hold all of {name}.", Kind.STORE)
    return entry.whole


def _piece(name: str, entry: Entry, data: memoryview) -> Piece:
    dtype = parse_dtype(entry.dtype)
    # torch refuses an empty buffer.
    values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return Piece(name, entry.shape, 0, values)


def _apply(record: Record, name: str, tensor: torch.Tensor, blob: bytes) -> None:
    try:
        delta.apply(tensor, blob)
    except UpdateRefused as error:
        raise UpdateRefused(f"Version {record.label!r}, {name}: {error}", Kind.STORE) from error
