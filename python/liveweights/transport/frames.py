"""Packing a stream of tensors into frames of a fixed size, for the ring and for broadcasts. Nothing is pickled."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import numpy as np
import torch

from liveweights.core import kernels, table
from liveweights.core.digest import FUSED_CAST
from liveweights.core.manifest import MAX_AXES, Manifest
from liveweights.core.pages import ALIGNMENT, aligned
from liveweights.core.resident import Resident
from liveweights.core.tensors import Bucket, Feed, NamedTensors, Packed, Patch, Spec, dtype_name, parse_dtype, tensor_of
from liveweights.errors import Kind, UpdateRefused

MAX_ENTRIES = 1024
MAX_HEADER_BYTES = 2 << 20
_TOO_LARGE = 1 << 62
# A delta is small, but applying it takes as long as its tensor is large. A frame is sent once its deltas stand for this
# many bytes, so that the receiver works while the sender encodes more.
_PATCHED_BYTES = 16 << 20
# A sender looks between two items whether the update is lost already.
_ITEM_BYTES = 64 << 20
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


class OutgoingMany(NamedTuple):
    """Tensors, each to be sent as its one of `dtypes`, or else as it is."""

    tensors: Resident
    dtypes: list[torch.dtype] | None


Item = Outgoing | OutgoingMany | Patch


def device_of(item: Item) -> torch.device | None:
    if isinstance(item, Patch):
        return None
    return item.tensor.device if isinstance(item, Outgoing) else item.tensors.device


def whole(tensors: NamedTensors, manifest: Manifest | None = None) -> Iterator[Outgoing | OutgoingMany]:
    """The tensors as items of a stream. With a manifest, each is cast to its served dtype on the way."""

    def dtype_of(name: str, own: Spec | torch.Tensor) -> torch.dtype:
        return ((manifest and (manifest.specs.get(name) or manifest.spec(name))) or own).dtype

    def many(part: Resident) -> OutgoingMany:
        is_as_served = manifest is None or part.matches(manifest.specs)
        return OutgoingMany(part, None if is_as_served else list(map(dtype_of, part.names, part.specs)))

    if not isinstance(tensors, Resident):
        return (Outgoing(name, tensor, dtype_of(name, tensor)) for name, tensor in tensors)
    return map(many, tensors.in_parts(_ITEM_BYTES))


class Packer:
    """Fills a sink's slots on the sending thread, cutting tensors where a slot ends. `add` keeps no tensor."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._slot: torch.Tensor | None = None
        self._header = Header()
        self._patched = 0

    def add(self, item: Item) -> None:
        if isinstance(item, OutgoingMany):
            self._add_many(*item)
        elif isinstance(item, Patch):
            self._patched += item.spec.nbytes
            self._add(item.name, item.spec, tensor_of(item.blob), torch.uint8, len(item.blob))
        else:
            self._add(item.name, Spec(tuple(item.tensor.shape), item.dtype), item.tensor.contiguous(), item.dtype)

    def _add_many(self, tensors: Resident, wanted: list[torch.dtype] | None) -> None:
        """The tensors that fit a slot whole are cast and copied by one call of a kernel."""
        own = _column(tensors.specs, "dtype")
        dtypes, casts = wanted or own, np.zeros(len(own), np.int64)
        if dtypes != own:
            casts[:] = [0 if a == b else 1 if (a, b) == FUSED_CAST else -1 for a, b in zip(own, dtypes, strict=True)]
        sizes, labels = tensors.sizes >> np.abs(casts), {dtype: dtype_name(dtype) for dtype in set(dtypes)}
        padded, first = aligned(sizes), 0
        while first < len(dtypes):
            slot, header = self._open_slot(), self._header
            some = slice(first, first + MAX_ENTRIES - len(header.entries))
            ends = header.nbytes + np.cumsum(padded[some])
            fits = (ends <= slot.numel()) & (casts[some] >= 0) & (slot.device == tensors.device)
            if not (count := int(np.logical_and.accumulate(fits).sum())):
                if 2 * header.nbytes > slot.numel() >= padded[first]:
                    self._flush()  # Both ends are quicker with whole tensors, so it opens the next frame.
                else:
                    self.add(Outgoing(tensors.names[first], tensors.tensors[first], dtypes[first]))
                    first += 1
                continue
            some, first = slice(first, first + count), first + count
            offsets, header.nbytes = ends[:count] - padded[some], int(ends[count - 1])
            rows = table.copies(slot.data_ptr() + offsets, tensors.addresses[some], sizes[some])
            rows[:, kernels.CAST] = casts[some]
            table.copy(rows, slot.device)
            kinds, shapes = map(labels.get, dtypes[some]), _column(tensors.specs[some], "shape")
            columns = tensors.names[some], kinds, shapes, offsets.tolist(), sizes[some].tolist(), [0] * count
            header.entries += map(FrameEntry, *columns)
            self._flush_if_full(slot)

    def _add(
        self, name: str, spec: Spec, source: torch.Tensor, dtype: torch.dtype, delta_bytes: int | None = None
    ) -> None:
        start, size, total = 0, dtype.itemsize, source.numel()
        while True:
            slot, offset = self._open_slot(), self._header.nbytes
            count = min(total - start, (slot.numel() - offset) // size)
            if source.is_cpu and slot.is_cpu and source.dtype == dtype:  # Making views costs as much as copying 100 KB.
                kernels.stream(source.data_ptr() + start * size, slot.data_ptr() + offset, count * size)
            else:
                slot[offset : offset + count * size].view(dtype).copy_(source.detach().view(-1)[start : start + count])
            entry = FrameEntry(name, dtype_name(spec.dtype), spec.shape, offset, count * size, start, delta_bytes)
            self._header.entries.append(entry)
            self._header.nbytes += aligned(entry.nbytes)
            self._flush_if_full(slot)
            if (start := start + count) == total:
                return

    def _open_slot(self) -> torch.Tensor:
        if self._slot is None:
            self._slot = self._sink.slot()
        return self._slot

    def _flush_if_full(self, slot: torch.Tensor) -> None:
        is_full = self._header.nbytes >= slot.numel() or len(self._header.entries) == MAX_ENTRIES
        if is_full or self._patched >= _PATCHED_BYTES:
            self._flush()

    def finish(self, digest: str | None) -> None:
        self._header.last, self._header.digest = True, digest
        self._flush()

    def give_up(self, reason: str) -> None:
        self._header = Header(last=True, error=reason[:1000])
        self._flush()

    def _flush(self) -> None:
        self._open_slot()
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
                memory = slot[: min(header.nbytes, slot.numel()) // ALIGNMENT * ALIGNMENT]
                has_deltas = set(_column(header.entries, "delta_bytes")) != {None}
                packed = _packed(header.entries, memory)
                yield _with_deltas(header.entries, packed, blob) if has_deltas else packed

    feed = Feed(buckets=buckets())
    return feed


def _column(rows: Iterable[object], field: str) -> list[Any]:
    return list(map(operator.attrgetter(field), rows))


def _packed(entries: list[FrameEntry], memory: torch.Tensor) -> Packed:
    """A frame has many entries of few kinds, and Python looks only at the kinds."""
    kinds = defaultdict[Any, int](itertools.count().__next__)
    numbers = list(map(kinds.__getitem__, map(operator.attrgetter("shape", "dtype", "delta_bytes"), entries)))
    specs = [Spec(shape, parse_dtype(dtype)) for shape, dtype, _ in kinds]
    facts = [
        (spec.dtype.itemsize if delta_bytes is None else 1, _whole_size(spec))
        for spec, (_, _, delta_bytes) in zip(specs, kinds, strict=True)
    ]
    units, whole_sizes = np.array(facts)[numbers].T
    places = np.array([_column(entries, field) for field in ("start", "offset", "nbytes")], np.uint64)
    starts, offsets, sizes = places.astype(np.int64)
    is_wrong = (places >= _TOO_LARGE).any(axis=0) | ((offsets | sizes) % units != 0) | (offsets + sizes > len(memory))
    if is_wrong.any():
        raise UpdateRefused(
            f"{entries[is_wrong.argmax()].name}: its place in the frame is not a valid one.", Kind.PAYLOAD
        )
    names, is_whole = _column(entries, "name"), (starts == 0) & (sizes == whole_sizes)
    return Packed(memory, names, list(map(specs.__getitem__, numbers)), starts, offsets, sizes, is_whole)


def _whole_size(spec: Spec) -> int:
    """The manifest has not checked the shape yet, and the product of very many axes takes minutes."""
    return min(spec.nbytes, _TOO_LARGE) if len(spec.shape) <= MAX_AXES else _TOO_LARGE


def _with_deltas(entries: list[FrameEntry], packed: Packed, blob: bytearray) -> Bucket:
    """`blob` holds the start of a delta that earlier frames have not finished."""
    bucket: Bucket = []
    pieces = iter(packed.where(np.array([entry.delta_bytes is None for entry in entries])))
    for entry, spec in zip(entries, packed.specs, strict=True):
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
