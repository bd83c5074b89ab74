"""Digests and finite checks, fused with the copy where there is one.

A digest names values: it is the same on any device and however the tensor is cut across ranks. It catches accidents,
missing one in about 2**32; it is not a defence against someone who crafts a collision.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from liveweights.core import kernels
from liveweights.core.kernels import Array, seed_of
from liveweights.core.tensors import Piece, as_bytes

MODULUS = 2**64
_CPU = torch.device("cpu")
# Bounds the temporaries on a device, which are four times as large.
_DEVICE_CHUNK = 16 << 20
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


class Job(NamedTuple):
    """A region of the tensor `name`, held in `storage` from byte `at`.

    With a `source`, what it has of the region is first copied there, and only that is scanned.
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

    def held(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """The region's bytes in this storage, or in one that is laid out alike, by row."""
        _, _, rows, run = self.region
        return as_bytes(storage).as_strided((rows, run), (run + self.pad, 1), self.at)

    @property
    def window(self) -> tuple[int, int]:
        if self.source is None:
            return self.region.offset, self.region.offset + self.region.rows * self.region.stride
        low = self.source.start * self.dtype.itemsize
        return low, low + self.source.data.nbytes


class Scan(NamedTuple):
    """What a job found: its bytes' share of the tensor's digest, and whether they hold no NaN or infinity."""

    digest: int
    finite: bool


def scan(jobs: Sequence[Job]) -> list[Scan]:
    """Run the jobs: in one compiled call when all is on the CPU, else with torch on the current stream."""
    if all(job.storage.device == _CPU and (job.source is None or job.source.data.is_cpu) for job in jobs):
        return _scan_compiled(jobs)
    places: dict[torch.device, list[int]] = {}
    for index, job in enumerate(jobs):
        # Bytes that cross between the host and a device are hashed on the device.
        device = job.source.data.device if job.source and job.storage.device.type == "cpu" else job.storage.device
        places.setdefault(device, []).append(index)
    results: dict[int, Scan] = {}
    for device, indices in places.items():
        some = [jobs[index] for index in indices]
        scans = _scan_compiled(some) if device.type == "cpu" else scan_with_torch(some, device)
        results.update(zip(indices, scans, strict=True))
    return [results[index] for index in range(len(jobs))]


def scan_patched(job: Job, base: torch.UntypedStorage, indices: Array, steps: Array) -> Scan:
    """Run a job on what `base` holds in the same place, after the changes to its region that `delta.decode` gave."""
    if job.storage.device == _CPU and base.device == _CPU:
        row = np.array(_row(job), np.int64)
        return Scan(*kernels.patch_rows(row, base.data_ptr() + job.at, indices, steps, kernels.COEFFICIENTS))
    patch_with_torch(job, base, indices, steps)
    return scan([job])[0]


def tensor_digest(name: str, tensor: torch.Tensor) -> int:
    return scan([Job.reading(Piece.whole(name, tensor))])[0].digest


def total(digests: Iterable[int]) -> str:
    """The digest of a set of tensors."""
    return f"{sum(digests) % MODULUS:016x}"


@functools.cache
def _masks(dtype: torch.dtype) -> tuple[int, ...]:
    """The exponent, its lowest bit and the sign bit, repeated across a signed 64-bit word. Then the NaN byte, or 0."""
    exponent, bits = _EXPONENTS.get(dtype, 0), 8 * dtype.itemsize
    nan_byte = _NAN_BYTES.get(dtype, 0)
    masks = (exponent, exponent & -exponent, 1 << (bits - 1) if exponent or nan_byte else 0)
    repeated = (sum(mask << shift for shift in range(0, 64, bits)) for mask in masks)
    return *((word + 2**63) % MODULUS - 2**63 for word in repeated), nan_byte


def _row(job: Job) -> tuple[int, ...]:
    source = job.source.data.data_ptr() if job.source else 0
    memory, pitch = job.storage.data_ptr() + job.at, job.region.run + job.pad
    return memory, pitch, source, *job.region, *job.window, seed_of(job.name), *_masks(job.dtype)


def _scan_compiled(jobs: Sequence[Job]) -> list[Scan]:
    rows = list(map(_row, jobs))
    digests, finite = np.empty(len(rows), np.uint64), np.empty(len(rows), np.bool_)
    kernels.scan_rows(np.array(rows, np.int64).reshape(-1, kernels.COLUMNS), kernels.COEFFICIENTS, digests, finite)
    return list(map(Scan, digests.tolist(), finite.tolist()))


def scan_with_torch(jobs: Sequence[Job], device: torch.device) -> list[Scan]:
    """The same result as the compiled loop, on any device. It waits for the current stream once, at its end."""
    results = torch.zeros(len(jobs), 2, dtype=torch.int64, device=device)
    for job, (digest, not_finite) in zip(jobs, results, strict=True):
        (exponent, carry, sign, nan_byte), stride = _masks(job.dtype), job.region.stride
        for at, held in _steps(job):
            rows = held
            if job.source:
                taken = job.source.data.view(torch.uint8)[at - job.window[0] :].as_strided(held.shape, (stride, 1))
                held.copy_(taken, non_blocking=True)
                rows = taken if held.is_cpu else held
            pages = _in_pages(rows, at % kernels.PAGE, stride)
            digest += _hash(pages, seed_of(job.name), at // kernels.PAGE)
            not_finite |= (pages.view(torch.int64) & exponent).add_(carry).bitwise_and_(sign).any()
            if nan_byte:
                not_finite |= (pages == nan_byte).any()
    return [Scan(digest % MODULUS, not not_finite) for digest, not_finite in results.tolist()]


def patch_with_torch(job: Job, base: torch.UntypedStorage, indices: Array, steps: Array) -> None:
    size = job.dtype.itemsize
    offset, stride, run = job.region.offset // size, job.region.stride // size, job.region.run // size
    within = slice(*np.searchsorted(indices, (offset, offset + job.region.rows * stride)))
    rows, columns = np.divmod(indices[within] - offset, stride)
    places = torch.from_numpy((rows * (run + job.pad // size) + columns)[columns < run])
    values = torch.from_numpy(steps[within][columns < run].view(f"i{size}"))
    job.held(job.storage).copy_(job.held(base))
    held = as_bytes(job.storage)[job.at :][: job.region.rows * (job.region.run + job.pad) - job.pad].view(values.dtype)
    held.index_add_(0, places.to(held.device), values.to(held.device))


def _steps(job: Job) -> Iterator[tuple[int, torch.Tensor]]:
    """Some whole rows of the job's memory, or a part of one row, with their place in the whole tensor."""
    memory, (offset, stride, rows, run), (low, high) = job.held(job.storage), job.region, job.window
    at, high = max(low, offset), min(high, offset + (rows - 1) * stride + run)
    while at < high:
        row, column = divmod(at - offset, stride)
        if column >= run:
            at += stride - column
            continue
        width = min(run - column, high - at, _DEVICE_CHUNK)
        count = max(1, min((high - at - run) // stride + 1, _DEVICE_CHUNK // stride)) if width == run else 1
        yield at, memory[row : row + count, column : column + width]
        at += (count - 1) * stride + width


def _in_pages(rows: torch.Tensor, lead: int, stride: int) -> torch.Tensor:
    """Lay the rows out in zeroed pages, as in the whole tensor: zeros add nothing to the hash."""
    count = -(-(lead + (len(rows) - 1) * stride + rows.shape[1]) // kernels.PAGE)
    pages = torch.zeros(count, kernels.PAGE, dtype=torch.uint8, device=rows.device)
    pages.as_strided(rows.shape, (stride, 1), lead).copy_(rows)
    return pages


def _hash(pages: torch.Tensor, seed: int, first: int) -> torch.Tensor:
    """Signed products and sums wrap around to the same bits as the compiled loop's unsigned ones."""
    keys = kernels.page_key(np.uint64(seed), np.arange(first, first + len(pages), dtype=np.uint64))
    sums = pages.view(torch.int32).long().bitwise_and_(0xFFFFFFFF).mul_(_coefficients(pages.device)).sum(dim=1)
    return sums.mul_(torch.from_numpy(keys.view(np.int64)).to(pages.device, non_blocking=True)).sum()


@functools.cache
def _coefficients(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(kernels.COEFFICIENTS.view(np.uint32).astype(np.int64)).to(device)
