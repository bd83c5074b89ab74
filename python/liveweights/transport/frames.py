"""Packing a stream of tensors into frames of a fixed size, for the ring and for broadcasts. Nothing is pickled."""

import operator
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple, Protocol

import msgspec
import numpy as np
import torch

from liveweights.core import kernels
from liveweights.core.tensors import Bucket, Feed, Packed, Patch, Spec, dtype_name, parse_dtype
from liveweights.errors import Kind, UpdateRefused

MAX_ENTRIES = 1024
MAX_HEADER_BYTES = 2 << 20
_ALIGNMENT = 64
# A delta is small, but applying it takes as long as its tensor is large. A frame is sent once its deltas stand for this
# many bytes, so that the receiver works while the sender encodes more.
_PATCHED_BYTES = 16 << 20
Count = Annotated[int, msgspec.Meta(ge=0)]


class FrameEntry(msgspec.Struct, array_like=True, gc=False):
    """A piece of a tensor or of a delta, and where it lies in a frame."""

    name: str
    dtype: str
    shape: tuple[Count, ...]
    offset: Count
    nbytes: Count
    start: Count
    """The flat index of a piece, or the place of these bytes in a delta."""
    delta_bytes: Count | None = None


class Header(msgspec.Struct, array_like=True):
    """What a frame holds. The last one has the update's digest, or an error."""

    entries: list[FrameEntry] = []
    nbytes: Count = 0
    last: bool = False
    digest: str | None = None
    error: str | None = None
    """Why the sender gave up."""


class Outgoing(NamedTuple):
    """A tensor, to be sent as `dtype`."""

    name: str
    tensor: torch.Tensor
    dtype: torch.dtype


class Sink(Protocol):
    """The sending end of a transport."""

    def slot(self) -> torch.Tensor:
        """Wait for a free buffer of bytes."""

    def send(self, header: Header) -> None:
        """Send what was put in the last slot."""


class Packer:
    """Fills a sink's slots on the sending thread, cutting tensors where a slot ends. `add` keeps no tensor."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._slot: torch.Tensor | None = None
        self._header = Header()
        self._patched = 0

    def add(self, item: Outgoing | Patch) -> None:
        if isinstance(item, Patch):
            spec, delta_bytes = item.spec, len(item.blob)
            source, dtype = torch.from_numpy(np.frombuffer(bytearray(item.blob), np.uint8)), torch.uint8
            self._patched += spec.nbytes
        else:
            spec, delta_bytes = Spec(tuple(item.tensor.shape), item.dtype), None
            source, dtype = item.tensor.contiguous(), item.dtype
        start, size, total = 0, dtype.itemsize, source.numel()
        while True:
            if self._slot is None:
                self._slot = self._sink.slot()
            slot, offset = self._slot, self._header.nbytes
            count = min(total - start, (slot.numel() - offset) // size)
            if source.is_cpu and slot.is_cpu and source.dtype == dtype:  # Making views costs as much as copying 100 KB.
                kernels.stream(source.data_ptr() + start * size, slot.data_ptr() + offset, count * size)
            else:
                slot[offset : offset + count * size].view(dtype).copy_(source.detach().view(-1)[start : start + count])
            entry = FrameEntry(item.name, dtype_name(spec.dtype), spec.shape, offset, count * size, start, delta_bytes)
            self._header.entries.append(entry)
            self._header.nbytes += -(-entry.nbytes // _ALIGNMENT) * _ALIGNMENT
            is_full = self._header.nbytes >= slot.numel() or len(self._header.entries) == MAX_ENTRIES
            if is_full or self._patched >= _PATCHED_BYTES:
                self._flush()
            if (start := start + count) == total:
                return

    def finish(self, digest: str | None) -> None:
        self._header.last, self._header.digest = True, digest
        self._flush()

    def give_up(self, reason: str) -> None:
        self._header = Header(last=True, error=reason[:1000])
        self._flush()

    def _flush(self) -> None:
        if self._slot is None:
            self._sink.slot()
        header, self._header, self._slot, self._patched = self._header, Header(), None, 0
        self._sink.send(header)


def decode_header(data: bytes | memoryview) -> Header:
    try:
        return msgspec.msgpack.decode(data, type=Header)
    except msgspec.DecodeError as error:
        raise UpdateRefused(f"A frame's header is damaged: {error}.", Kind.PAYLOAD) from error


def unpack(frames: Iterable[tuple[Header, torch.Tensor]]) -> Feed:
    def buckets() -> Iterator[Bucket | Packed]:
        blob = bytearray()
        for header, slot in frames:
            if header.error is not None:
                raise UpdateRefused(f"The sender gave up: {header.error}", Kind.SENDER)
            feed.digest = header.digest
            if header.entries:
                memory = slot[: min(header.nbytes, slot.numel()) // _ALIGNMENT * _ALIGNMENT]
                has_deltas = any(entry.delta_bytes is not None for entry in header.entries)
                packed = _packed(header.entries, memory)
                yield _with_deltas(header.entries, packed, blob) if has_deltas else packed

    feed = Feed(buckets=buckets())
    return feed


def _packed(entries: list[FrameEntry], memory: torch.Tensor) -> Packed:
    dtypes = {name: parse_dtype(name) for name in {entry.dtype for entry in entries}}
    filled = memory.numel()
    for entry in entries:
        size = dtypes[entry.dtype].itemsize if entry.delta_bytes is None else 1
        if (entry.offset | entry.nbytes) % size or entry.offset + entry.nbytes > filled or entry.start >> 62:
            raise UpdateRefused(f"{entry.name}: its place in the frame is not a valid one.", Kind.PAYLOAD)
    columns = (np.fromiter(map(operator.attrgetter(name), entries), np.int64) for name in ("start", "offset", "nbytes"))
    specs = [(entry.shape, dtypes[entry.dtype]) for entry in entries]
    return Packed(memory, [entry.name for entry in entries], specs, *columns)


def _with_deltas(entries: list[FrameEntry], packed: Packed, blob: bytearray) -> Bucket:
    """`blob` holds the start of a delta that earlier frames have not finished."""
    bucket: Bucket = []
    pieces = iter(packed.where(np.array([entry.delta_bytes is None for entry in entries])))
    for entry, spec in zip(entries, map(Spec._make, packed.specs), strict=True):
        if entry.delta_bytes is None:
            bucket.append(next(pieces))
            continue
        blob += packed.memory[entry.offset : entry.offset + entry.nbytes].cpu().numpy().data
        if len(blob) > 2 * spec.nbytes + 1024:
            raise UpdateRefused(f"{entry.name}: the delta is larger than its tensor.", Kind.DELTA)
        if len(blob) >= entry.delta_bytes:
            bucket.append(Patch(entry.name, spec, bytes(blob)))
            blob.clear()
    return bucket
