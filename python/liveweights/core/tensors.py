"""The types in which tensors pass from a transport to the worker, and small helpers for their bytes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from liveweights.core import kernels
from liveweights.core.kernels import Array
from liveweights.errors import Kind, UpdateRefused

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@functools.lru_cache(4096)
def spec_of(shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    """One object for all tensors of a kind. A model has few kinds, and thousands of new tuples start the collector."""
    return Spec(tuple(shape), dtype)


class Piece(NamedTuple):
    """Consecutive elements of a tensor, from flat index `start`. The pieces of a tensor arrive in order."""

    name: str
    shape: tuple[int, ...]
    start: int
    data: torch.Tensor

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor) -> "Piece":
        return cls(name, tuple(tensor.shape), 0, tensor.detach().contiguous().view(-1))

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.data.dtype)


class Patch(NamedTuple):
    """The changes to a tensor, as `core.delta` encodes them."""

    name: str
    spec: Spec
    blob: bytes


Bucket = list[Piece | Patch]


@dataclass(frozen=True)
class Packed:
    """A bucket of pieces that lie in one buffer of bytes, as columns. Its tensors are made only when it is iterated."""

    memory: torch.Tensor
    names: list[str]
    specs: list[Spec]
    starts: Array
    offsets: Array
    sizes: Array
    """Like `offsets`, in bytes."""
    is_whole: Array
    """Whether a piece is all of its tensor."""

    def __iter__(self) -> Iterator[Piece]:
        places = zip(self.starts.tolist(), self.offsets.tolist(), self.sizes.tolist(), strict=True)
        for name, (shape, dtype), (start, offset, size) in zip(self.names, self.specs, places, strict=True):
            yield Piece(name, shape, start, self.memory[offset : offset + size].view(dtype))

    def __len__(self) -> int:
        return len(self.names)

    def where(self, mask: Array) -> "Packed":
        names, specs = (list(itertools.compress(column, mask.tolist())) for column in (self.names, self.specs))
        arrays = (column[mask] for column in (self.starts, self.offsets, self.sizes, self.is_whole))
        return Packed(self.memory, names, specs, *arrays)  # type: ignore[arg-type]


@dataclass(kw_only=True)
class Feed:
    """What a transport gives. In a stream, a bucket's memory is valid only until the next is asked for."""

    buckets: Iterable[Bucket | Packed]
    specs: Mapping[str, Spec] | None = None
    """Everything that will come, where that is known before it does."""
    digest: str | None = None
    """What the sender says that the model will be. Set by the time that `buckets` ends."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config.json that came with the tensors, if one did."""
    confirm: Callable[[], None] = lambda: None
    """Raises if the memory behind the buckets changed, as a file's can. For a reader that goes back to them later."""


def buckets_of(tensors: NamedTensors, nbytes: int = 16 << 20) -> Iterator[Bucket]:
    """Group tensors that stay valid, such as a file's."""
    bucket: Bucket = []
    size = 0
    for name, tensor in tensors:
        bucket.append(Piece.whole(name, tensor))
        size += tensor.nbytes
        if size >= nbytes:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise UpdateRefused(f"{name!r} is not a dtype; expected a name such as 'bfloat16'.", Kind.DTYPE)
    return dtype


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Casts if need be. It is for bytes that this core will not soon read."""
    is_alike = target.is_cpu and source.is_cpu and target.dtype == source.dtype and target.shape == source.shape
    if is_alike and target.is_contiguous() and source.is_contiguous():
        kernels.stream(source.data_ptr(), target.data_ptr(), target.nbytes)
    else:
        target.copy_(source)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def tensor_of(data: bytes) -> torch.Tensor:
    """A copy. Unlike `torch.frombuffer`, this takes no bytes too."""
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def as_tensor(data: torch.Tensor, spec: Spec) -> torch.Tensor:
    """View bytes as a tensor. Packed after an odd number of narrower elements, they are copied to align them."""
    return (data.clone() if data.storage_offset() % spec.dtype.itemsize else data).view(spec.dtype).view(spec.shape)
