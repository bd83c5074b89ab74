"""Host memory by the page: huge pages for speed, and giving pages back while their addresses stay."""

import ctypes
import mmap
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import UntypedStorage

from liveweights.core.kernels import Array

ALIGNMENT = 64
"""A cache line. Tensors that share a buffer start at its multiples."""
Size = TypeVar("Size", int, Array)

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def aligned(size: Size) -> Size:
    return size + -size % ALIGNMENT  # type: ignore[no-any-return]


def mapping(size: int) -> mmap.mmap:
    """An anonymous mapping of at least `size` bytes. Unlike malloc's, they go back to the system once dropped."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    _libc.madvise(torch.frombuffer(memory, dtype=torch.uint8).data_ptr(), len(memory), mmap.MADV_HUGEPAGE)
    return memory


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.empty`, but on the host in a mapping of its own."""
    if device.type != "cpu" or numel == 0:
        return torch.empty(numel, dtype=dtype, device=device)
    return torch.frombuffer(mapping(numel * dtype.itemsize), dtype=dtype)


def allocate(sizes: Sequence[int]) -> list[UntypedStorage]:
    """Separate storages out of one mapping, so that small ones get huge pages too."""
    padded = [aligned(size) for size in sizes]
    arena = mapping(sum(padded))
    storages, offset = [], 0
    for size, room in zip(sizes, padded, strict=True):
        storages.append(torch.frombuffer(arena, dtype=torch.uint8, count=size, offset=offset).untyped_storage())
        offset += room
    return storages


def give_back(storages: Iterable[UntypedStorage]) -> None:
    """Return the whole pages inside each storage to the system. They read as zeros afterwards."""
    for storage in storages:
        start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        stop = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
        if stop > start:
            _libc.madvise(start, stop - start, mmap.MADV_DONTNEED)
            _libc.madvise(start, stop - start, mmap.MADV_HUGEPAGE)
