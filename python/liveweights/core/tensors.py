"""The words that every layer uses for tensors."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from liveweights.errors import UpdateRefused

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


class Piece(NamedTuple):
    """Consecutive elements of a tensor, from flat index `start`. The pieces of a tensor arrive in order."""

    name: str
    shape: tuple[int, ...]
    start: int
    data: torch.Tensor

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor) -> "Piece":
        return cls(name, tuple(tensor.shape), 0, tensor.detach().contiguous().view(-1))


class Patch(NamedTuple):
    """The changes to a tensor, as `core.delta` encodes them."""

    name: str
    spec: Spec
    blob: bytes


Bucket = list[Piece | Patch]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise UpdateRefused(f"{name!r} is not a dtype; expected a name such as 'bfloat16'.", "dtype")
    return dtype


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
