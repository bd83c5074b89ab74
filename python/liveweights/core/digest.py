"""Digests and finite checks, fused with the copy where there is one.

A digest names values: it is the same on any device and however the tensor is cut across ranks. It catches accidents,
missing one in about 2**32; it is not a defence against someone who crafts a collision.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from liveweights.core import table
from liveweights.core.kernels import seed_of
from liveweights.core.tensors import Piece

MODULUS = 2**64
FUSED_CAST = torch.float32, torch.bfloat16
"""The kernels cast these as they copy. Torch does the rarer casts."""
_EXPONENTS = {
    torch.float64: 0x7FF << 52,
    torch.float32: 0xFF << 23,
    torch.bfloat16: 0xFF << 7,
    torch.float16: 0x1F << 10,
    torch.float8_e5m2: 0x1F << 2,
    torch.float8_e4m3fn: 0x7F,
}
# These have no infinity and one NaN, which no exponent tells from a number.
_NAN_BYTES = {torch.float8_e4m3fnuz: 0x80, torch.float8_e5m2fnuz: 0x80, torch.float8_e8m0fnu: 0xFF}


class Region(NamedTuple):
    """Some bytes of a whole tensor: `rows` runs of `run` bytes from `offset`, `stride` apart."""

    offset: int
    stride: int
    rows: int
    run: int

    @classmethod
    def dense(cls, offset: int, nbytes: int) -> "Region":
        return cls(offset, max(nbytes, 1), 1, nbytes)

    @property
    def nbytes(self) -> int:
        return self.rows * self.run

    def within(self, low: int, high: int) -> Iterator[tuple[int, int, int, int]]:
        """Its bytes from `low` to `high` of the tensor, as up to three rectangles: row, column, rows and run."""
        offset, stride, rows, run = self
        at, high = max(low, offset), min(high, offset + (rows - 1) * stride + run)
        while at < high and run:
            row, column = divmod(at - offset, stride)
            if column >= run:
                at += stride - column
                continue
            width = min(run - column, high - at)
            count = (high - at - run) // stride + 1 if width == run else 1
            yield row, column, count, width
            at += (count - 1) * stride + width


class Job(NamedTuple):
    """A region of the tensor `name`, held in `storage` from byte `at`.

    With a `source` on the same device, what it has of the region is first copied there, and only that is scanned.
    """

    name: str
    dtype: torch.dtype
    region: Region
    storage: torch.UntypedStorage
    at: int
    source: Piece | None = None
    pad: int = 0
    """The bytes between two rows in `storage`, which are left alone."""

    @classmethod
    def reading(cls, piece: Piece) -> "Job":
        data, size = piece.data, piece.data.element_size()
        region = Region.dense(piece.start * size, data.nbytes)
        return cls(piece.name, data.dtype, region, data.untyped_storage(), int(data.storage_offset()) * size)

    def rows(self, base: int) -> list[tuple[int, ...]]:
        """As rows of a table, with the storage at the address `base`."""
        (offset, stride, rows, run), key = self.region, key_of(self.name, self.dtype)
        memory, pitch = base + self.at, run + self.pad
        if self.source is None:
            return [(memory, pitch, 0, 0, offset, stride, rows, run, *key, 0)]
        data, size = self.source.data, self.dtype.itemsize
        low, cast = self.source.start * size, int(data.dtype != self.dtype)
        assert not cast or (data.dtype, self.dtype) == FUSED_CAST
        found = []
        for row, column, count, width in self.region.within(low, low + data.numel() * size):
            first = offset + row * stride + column
            source = data.data_ptr() + (first - low << cast), stride << cast
            found.append((memory + row * pitch + column, pitch, *source, first, stride, count, width, *key, cast))
        return found


class Scan(NamedTuple):
    """What a job found: its bytes' share of the tensor's digest, and whether they hold no NaN or infinity."""

    digest: int
    finite: bool


def scan(jobs: Sequence[Job]) -> list[Scan]:
    """Run the jobs, in one call for each device."""
    digests, finite = np.zeros(len(jobs), np.uint64), np.ones(len(jobs), np.bool_)
    for device in {job.storage.device for job in jobs}:
        mine = (pair for pair in enumerate(jobs) if pair[1].storage.device == device)
        rows = [(index, row) for index, job in mine for row in job.rows(job.storage.data_ptr())]
        owners = np.array([index for index, _ in rows], np.int64)
        parts, is_finite = table.scan(table.of([row for _, row in rows]), device)
        np.add.at(digests, owners, parts)
        finite[owners[~is_finite]] = False
    return list(map(Scan, digests.tolist(), finite.tolist()))


def tensor_digest(name: str, tensor: torch.Tensor) -> int:
    piece = Piece.whole(name, tensor if table.runs_on(tensor.device) else tensor.cpu())
    return scan([Job.reading(piece)])[0].digest


def total(digests: Iterable[int]) -> str:
    """The digest of a set of tensors."""
    return f"{sum(digests) % MODULUS:016x}"


def key_of(name: str, dtype: torch.dtype) -> tuple[int, ...]:
    """A table's columns from SEED to NAN_BYTE."""
    return seed_of(name), *_masks(dtype)


@functools.cache
def _masks(dtype: torch.dtype) -> tuple[int, ...]:
    """The exponent, its lowest bit and the sign bit, repeated across a signed 64-bit word. Then the NaN byte, or 0."""
    exponent, bits = _EXPONENTS.get(dtype, 0), 8 * dtype.itemsize
    nan_byte = _NAN_BYTES.get(dtype, 0)
    masks = (exponent, exponent & -exponent, 1 << (bits - 1) if exponent or nan_byte else 0)
    repeated = (sum(mask << shift for shift in range(0, 64, bits)) for mask in masks)
    return *((word + 2**63) % MODULUS - 2**63 for word in repeated), nan_byte
