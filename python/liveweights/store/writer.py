"""Compare a model with the version before it, and write what differs."""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import safetensors.torch
import torch

from liveweights.core import delta
from liveweights.core.digest import total
from liveweights.core.hostcopy import HostCopy
from liveweights.core.tensors import NamedTensors, Spec, dtype_name
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.store.backend import Backend
from liveweights.store.format import (
    DELTAS,
    MANIFEST,
    Entry,
    Extent,
    Record,
    StoredManifest,
    checksum,
    safetensors_spans,
    seal,
)
from liveweights.store.log import Log

SHARD_BYTES = 512 << 20


class Base(NamedTuple):
    """A stored version, in memory, for the next one to be compared with."""

    record: Record
    manifest: StoredManifest
    tensors: HostCopy


class Writer:
    """Writes one version, on the trainer rank that publishes. It takes over `base`'s tensors and overwrites them."""

    def __init__(self, base: Base | None, pairs: NamedTensors, dtype: torch.dtype | None) -> None:
        self._tensors = base.tensors if base else HostCopy()
        self._blobs: dict[str, bytes | None] = {}  # Each tensor's delta: empty if unchanged, None to store it whole.
        for name, tensor in pairs:
            if name in self._blobs or name == "__metadata__":
                raise UpdateRefused(
                    f"{name}: the name is given twice, or is one that safetensors reserves.", Kind.STORE
                )
            if tensor.is_meta or tensor.layout != torch.strided:
                raise UpdateRefused(f"{name}: expected a dense tensor that has values.", Kind.STORE)
            # 8-bit floats are quantized values, which mean something else without their scales.
            cast = dtype if tensor.is_floating_point() and tensor.itemsize > 1 else None
            self._blobs[name] = self._tensors.put_delta(name, tensor, cast)
        if not self._blobs:
            raise UpdateRefused("There are no tensors to publish.", Kind.STORE)
        self._specs = {name: Spec.of(self._tensors[name]) for name in self._blobs}
        # Deltas need the same names, shapes and dtypes in both versions.
        self._base = base if base and base.manifest.specs == self._specs else None
        if self._base is None:
            self._blobs = dict.fromkeys(self._blobs)
        if len(self._tensors) > len(self._blobs):  # Let go of the tensors that only the base had.
            kept = {name: self._tensors[name] for name in self._blobs}
            self._tensors = HostCopy(spare=kept)
            for name, tensor in kept.items():
                self._tensors.put(name, tensor)
        self.model_size = sum(spec.nbytes for spec in self._specs.values())
        self.delta_size = sum(
            self._specs[name].nbytes if blob is None else len(blob) for name, blob in self._blobs.items()
        )

    def commit(
        self, backend: Backend, log: Log, label: str, keyframe: bool, files: Mapping[str, bytes], adapter: str | None
    ) -> Base:
        keyframe = keyframe or self._base is None
        name = f"{int(time.time())}-{secrets.token_hex(8)}"
        try:
            manifest, size = self._write(backend, f"{log.data}/{name}", keyframe, files)
            record = Record(
                number=0,
                label=label,
                digest=total(int(entry.digest, 16) for entry in manifest.tensors.values()),
                size=size,
                changed=self._share_changed(),
                time=time.time(),
                keyframe=keyframe,
                folder=name,
                base=None,
                delta_size=self.delta_size,
                model_size=self.model_size,
                adapter=adapter,
            )
            return Base(log.append(record, self._base.record if self._base else None), manifest, self._tensors)
        except BaseException:
            # The record may exist despite the error. If the log cannot be read, leave the folder for a prune.
            with suppress(UpdateRefused):
                if all(record.folder != name for record in log.read().records.values()):
                    backend.remove_folder(f"{log.data}/{name}")
            raise

    def _write(
        self, backend: Backend, folder: str, keyframe: bool, files: Mapping[str, bytes]
    ) -> tuple[StoredManifest, int]:
        inherited = self._base.manifest.files if self._base else {}
        manifest = StoredManifest({name: self._entry(name) for name in self._blobs}, [], dict(inherited), list(files))
        size = 0
        for name, blob in self._blobs.items():
            if blob:
                manifest.tensors[name].patch = Extent(DELTAS, size, len(blob), checksum(blob))
                size += len(blob)
        if size:
            backend.write(f"{folder}/{DELTAS}", b"".join(filter(None, self._blobs.values())))

        whole = {name: spec for name, spec in self._specs.items() if keyframe or self._blobs[name] is None}
        for file, names in shards(whole):
            data = serialize({name: self._tensors[name] for name in names})
            backend.write(f"{folder}/{file}", data)
            view = memoryview(data)
            header, spans = safetensors_spans(view)
            manifest.headers.append(Extent(file, 0, header, checksum(view[:header])))
            for name, span in spans.items():
                manifest.tensors[name].whole = Extent(file, span.start, span.stop - span.start, checksum(view[span]))
            size += len(data)

        for name, data in files.items():
            manifest.files[name] = checksum(data)
            if manifest.files[name] != inherited.get(name):
                backend.create(f"files/{manifest.files[name]}", data, folder)
        data = seal(manifest)
        backend.write(f"{folder}/{MANIFEST}", data)
        return manifest, size + len(data)

    def _entry(self, name: str) -> Entry:
        shape, dtype = self._specs[name]
        return Entry(dtype_name(dtype), shape, total([self._tensors.digest(name)]), same=self._blobs[name] == b"")

    def _share_changed(self) -> float:
        counts = {name: spec.numel for name, spec in self._specs.items()}
        changed = sum(counts[name] if blob is None else delta.changed(blob) for name, blob in self._blobs.items())
        return changed / max(sum(counts.values()), 1)


def shards(specs: Mapping[str, Spec]) -> Iterator[tuple[str, list[str]]]:
    """Split tensors, in their order, into files named as Hugging Face names them."""
    groups: list[list[str]] = []
    room = 0
    for name, spec in specs.items():
        if not groups or spec.nbytes > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(name)
        room -= spec.nbytes
    for number, names in enumerate(groups, 1):
        yield "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors", names


def serialize(tensors: dict[str, torch.Tensor]) -> bytes:
    try:
        return safetensors.torch.save(tensors, {"format": "pt"})
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise UpdateRefused(f"safetensors cannot hold one of {some(tensors)}: {error}.", Kind.STORE) from error
