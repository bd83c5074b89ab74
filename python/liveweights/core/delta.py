"""Lossless deltas between two tensors of one shape and dtype. docs/store-format.md lays out the bytes.

A change is one number, made of how many unchanged elements precede it and the sign of its step (new bits minus old).
Most steps are of one unit; a larger one adds a second number. Each number splits into a token (its length and top two
bits), which zstd codes by frequency, and its low bits, which are noise and are kept as they are.
"""

import struct
import threading
import zlib
from typing import Any

import numba
import numpy as np
import numpy.typing as npt
import torch
import zstandard
from numba import uint64
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from liveweights.core.kernels import Array, hash_change, seed_of
from liveweights.core.simd import LANES, count_ones, differing
from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_HEADER = struct.Struct("<QQ")  # The bytes of the two frames of tokens.
_CHUNK = 2048  # Elements compared before their changes are coded, so that those are still in the cache.
_SAMPLES = 512
_MAX_TOKEN = 127  # That of 2**64 - 1.
# Matches among tokens are chance and cost more than they save, so zstd gets the weakest search that it has.
_ZSTD = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17)

_kernel = numba.njit(nogil=True, cache=True)


class _Contexts(threading.local):
    """Each thread's zstd contexts. They are kept, since making one costs more than coding a tensor's tokens."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_ZSTD).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Contexts()


def encode(base: torch.Tensor, new: torch.Tensor) -> bytes | None:
    """The changes from `base` to `new`: b"" if there are none, None if the whole tensor is the better thing to send.

    Both are contiguous and on the CPU. In every case `base` holds the bits of `new` afterwards.
    """
    return encode_and_hash("", base, new)[0]


def encode_and_hash(name: str, base: torch.Tensor, new: torch.Tensor) -> tuple[bytes | None, int]:
    """`encode`, and with a delta what the tensor's digest gains by it, which spares reading the tensor again."""
    if base.shape != new.shape or base.dtype != new.dtype:
        raise UpdateRefused(f"A delta needs two tensors alike, got {Spec.of(base)} and {Spec.of(new)}.", Kind.DELTA)
    old_bits, new_bits = _bits(base), _bits(new)
    # Past a quarter of the elements, coding and scattering cost more than they save. No integer fits a complex128.
    limit = base.numel() // 4 if base.dtype.itemsize in _UNSIGNED else 0
    gaps, steps = np.empty(limit, np.uint8), np.empty(limit, np.uint8)
    low = np.empty((limit * old_bits.itemsize + old_bits.size // 8) // 8 + 2, np.uint64)
    count, large, low_bits, gain = _scan(old_bits, new_bits, gaps, steps, low, seed_of(name))
    if count < 0:
        np.copyto(old_bits, new_bits)
        return None, 0
    if count == 0:
        return b"", 0
    frames = _zstd.compress(gaps[:count].data), _zstd.compress(steps[:large].data)
    body = b"".join([_HEADER.pack(*map(len, frames)), *frames, low.view(np.uint8)[: (low_bits + 7) // 8].data])
    return body + zlib.crc32(body).to_bytes(4, "little") if len(body) + 4 < base.nbytes else None, gain


def decode(blob: bytes, spec: Spec) -> tuple[npt.NDArray[np.int64], Array]:
    """Rising flat indices, and for each the unsigned step that, wrapping, takes its old bits to its new bits."""
    step_dtype = np.dtype(f"u{min(spec.dtype.itemsize, 8)}")
    if not blob:
        return np.empty(0, np.int64), np.empty(0, step_dtype)
    body = memoryview(blob)[:-4]
    if len(body) < _HEADER.size or zlib.crc32(body) != int.from_bytes(blob[-4:], "little"):
        raise UpdateRefused("The delta is damaged or cut short: it does not match its checksum.", Kind.DELTA)
    if spec.dtype.itemsize not in _UNSIGNED:
        raise UpdateRefused(f"A tensor of {spec.dtype} takes no delta; send it whole.", Kind.DELTA)
    gap_bytes, step_bytes = _HEADER.unpack_from(body)
    body = body[_HEADER.size :]
    gaps, steps = _tokens(body[:gap_bytes], spec), _tokens(body[gap_bytes:][:step_bytes], spec)
    rest = np.frombuffer(body[gap_bytes + step_bytes :], np.uint8)
    low = np.zeros(rest.size // 8 + 2, np.uint64)
    low.view(np.uint8)[: rest.size] = rest
    indices, values = np.empty(gaps.size, np.int64), np.empty(gaps.size, step_dtype)
    if not _expand(gaps, steps, low, 8 * rest.size, spec.numel, indices, values):
        raise UpdateRefused(f"The delta does not fit a tensor of {spec.numel} elements of {spec.dtype}.", Kind.DELTA)
    return indices, values


def apply(tensor: torch.Tensor, blob: bytes) -> None:
    """Turn the base of `blob` into the new tensor, in place. A refused blob leaves it as it was."""
    add_steps(_bits(tensor), *decode(blob, Spec.of(tensor)))


def changed(blob: bytes) -> int:
    """How many elements a blob from `encode` changes."""
    return zstandard.frame_content_size(memoryview(blob)[_HEADER.size :]) if blob else 0


def _bits(tensor: torch.Tensor) -> Array:
    return tensor.view(-1).view(_UNSIGNED[min(tensor.dtype.itemsize, 8)]).numpy()


def _tokens(frame: memoryview, spec: Spec) -> Array:
    try:
        # zstd takes as much memory as the frame claims, so the claim is checked first.
        if not 0 <= (count := zstandard.frame_content_size(frame)) <= spec.numel:
            raise UpdateRefused(f"The delta claims {count} changes to a tensor of {spec.numel} elements.", Kind.DELTA)
        return np.frombuffer(_zstd.decompress(frame, allow_extra_data=False), np.uint8)
    except zstandard.ZstdError as error:
        raise UpdateRefused(f"The delta is damaged: {error}.", Kind.DELTA) from error


@_kernel
def _mostly_differs(old: Array, new: Array) -> bool:
    """Whether a sample is so far over the limit that a scan would be wasted."""
    if old.size < _CHUNK:
        return False
    hits = 0
    for sample in range(_SAMPLES):
        index = int(sample * 0.6180339887498949 % 1.0 * old.size)  # Golden steps fall in line with no row length.
        hits += old[index] != new[index]
    return hits > _SAMPLES // 3


@_kernel
def find_changes(old: Array, new: Array, start: int, stop: int, found: Array) -> int:
    """List in `found` the indices from `start` to `stop` at which the two differ, and count them."""
    count = 0
    tail = stop - (stop - start) % LANES
    for block in range(start, tail, LANES):
        mask = differing(old, new, block)
        slot = uint64(count)
        count += count_ones(mask)
        # Writing three slots, needed or not, spares a branch that would be mispredicted in most blocks.
        while True:
            for _ in range(3):
                found[slot] = uint64(block) + trailing_zeros(mask)
                mask &= mask - uint64(1)
                slot += uint64(1)
            if not mask:
                break
    for index in range(tail, stop):
        found[count] = index
        count += old[index] != new[index]
    return count


@_kernel
def _split(number: Any, low: Array, position: Any, word: Any) -> tuple[Any, Any, Any]:
    """Append the low bits of `number` to `low`. Gives its token, the next bit position and the unfinished word."""
    width = uint64(62) - leading_zeros(number | uint64(2))
    top = number >> width
    bits, offset = number - (top << width), position & uint64(63)
    word |= bits << offset
    low[position >> uint64(6)] = word
    carry = bits >> uint64(1) >> (uint64(63) - offset)
    return uint64(2) * width + top, position + width, carry if offset + width >= uint64(64) else word


@_kernel
def _scan(old: Array, new: Array, gaps: Array, steps: Array, low: Array, seed: int) -> tuple[int, int, Any, Any]:
    """Code the changes and write them to `old`.

    Returns how many there are (-1 if too many), how many large steps and low bits, and what the hash gains.
    """
    if _mostly_differs(old, new):
        return -1, 0, 0, uint64(0)
    found = np.empty(_CHUNK + 4, np.uint64)
    spare = uint64(64 - 8 * old.itemsize)
    count, large, following, position, word, gain = 0, 0, uint64(0), uint64(0), uint64(0), uint64(0)
    for start in range(0, old.size, _CHUNK):
        hits = find_changes(old, new, start, min(start + _CHUNK, old.size), found)
        if count + hits > gaps.size:
            return -1, 0, 0, uint64(0)
        for hit in range(hits):
            index = found[uint64(hit)]
            step = np.int64((uint64(new[index]) - uint64(old[index])) << spare) >> np.int64(spare)
            gain += hash_change(uint64(seed), index * uint64(old.itemsize), uint64(old[index]), uint64(new[index]))
            old[index] = new[index]
            negative = uint64(step < 0)
            size = (uint64(step) ^ (uint64(0) - negative)) + negative
            is_large = size > uint64(1)
            token, position, word = _split(uint64(2) * (index - following) + negative, low, position, word)
            gaps[uint64(count + hit)] = uint64(2) * token + uint64(is_large)
            # No branch: a step of one adds no low bits, and its token is overwritten.
            steps[uint64(large)], position, word = _split(size - uint64(1) - uint64(is_large), low, position, word)
            large += is_large
            following = index + uint64(1)
        count += hits
    low[position >> uint64(6)] = word
    return count, large, np.int64(position), gain


@_kernel
def _join(token: Any, low: Array, position: Any) -> tuple[Any, Any]:
    """The number that `_split` took apart, and the next bit position."""
    width = max(uint64(token) >> uint64(1), uint64(1)) - uint64(1)
    index, offset = min(position >> uint64(6), uint64(low.size - 2)), position & uint64(63)
    bits = low[index] >> offset | low[index + uint64(1)] << uint64(1) << (uint64(63) - offset)
    top = uint64(token) - uint64(2) * width
    return top << width | bits & ((uint64(1) << width) - uint64(1)), position + width


@_kernel
def _expand(gaps: Array, steps: Array, low: Array, low_bits: int, numel: int, indices: Array, values: Array) -> bool:
    """Fill `indices` and `values`. False if a change lies outside the tensor or the parts do not add up."""
    widest = (uint64(1) << uint64(8 * values.itemsize - 1)) - uint64(2)
    large, following, position = 0, uint64(0), uint64(0)
    for slot in range(indices.size):
        number, position = _join(gaps[slot] >> 1, low, position)
        gap, negative, size = number >> uint64(1), number & uint64(1), uint64(1)
        if gaps[slot] & 1:
            if large == steps.size or steps[large] > _MAX_TOKEN:
                return False
            excess, position = _join(steps[large], low, position)
            if excess > widest:
                return False
            large, size = large + 1, excess + uint64(2)
        if gap >= uint64(numel) - following:
            return False
        indices[slot] = following + gap
        values[slot] = (size ^ (uint64(0) - negative)) + negative
        following += gap + uint64(1)
    return bool(large == steps.size and 0 <= low_bits - np.int64(position) < 8)


@_kernel
def add_steps(bits: Array, indices: Array, steps: Array) -> None:
    for slot in range(indices.size):
        bits[indices[slot]] += steps[slot]
