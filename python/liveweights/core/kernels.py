"""The compiled loops that copy, hash and check bytes in one pass, without the GIL.

The hash is linear in the bytes: the sum, mod 2**64, of each 32-bit word times a coefficient of its place in a page,
times a key of that page. Slices of a tensor can therefore be hashed anywhere, in any order, and added up.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash
from numba import carray, njit, types
from numba.extending import intrinsic

from liveweights.core.simd import LINE, fence, scan_lines, stream_line

Array = npt.NDArray[Any]

PAGE = 4096
# A table has a row for each rectangle of bytes: ROWS runs of RUN bytes. They lie at MEMORY, PITCH apart, and belong at
# OFFSET, STRIDE apart, in the whole tensor. Unless SOURCE is 0 their new values are there, SOURCE_PITCH apart: as they
# will be served, or with CAST as float32 for a bfloat16 tensor. `digest.key_of` gives the five from SEED on.
MEMORY, PITCH, SOURCE, SOURCE_PITCH, OFFSET, STRIDE, ROWS, RUN, SEED, EXPONENT, CARRY, SIGN, NAN_BYTE, CAST = range(14)
COLUMNS = CAST + 1

_U = np.uint64
_LOW_HALF, _HALF = _U(0xFFFFFFFF), _U(32)


def seed_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) >> 1


@njit(nogil=True, cache=True)
def page_key(seed: Any, page: Any) -> Any:
    """SplitMix64, made odd so that no difference is multiplied away. Takes a page number or an array of them."""
    key = seed + (page + _U(1)) * _U(0x9E3779B97F4A7C15)
    key = (key ^ (key >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> _U(27))) * _U(0x94D049BB133111EB)
    return (key ^ (key >> _U(31))) | _U(1)


# Two odd 32-bit coefficients in each entry. Stored digests depend on these values.
COEFFICIENTS = page_key.py_func(_U(0), np.arange(PAGE // 8, dtype=_U)) | (_U(1) << _HALF)


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], target.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@njit(inline="always")
def _term(word: Any, coefficient: Any) -> Any:
    return (word & _LOW_HALF) * (coefficient & _LOW_HALF) + (word >> _HALF) * (coefficient >> _HALF)


@njit(inline="always")
def hash_change(seed: Any, at: Any, old: Any, new: Any) -> Any:
    """What the hash gains when the element at byte `at` changes its bits. All are unsigned."""
    shift, coefficient = at % _U(8) * _U(8), COEFFICIENTS[at % _U(PAGE) // _U(8)]
    return (_term(new << shift, coefficient) - _term(old << shift, coefficient)) * page_key(seed, at // _U(PAGE))


@njit(nogil=True, cache=True)
def _words(source: Any, memory: Any, count: Any, coefficients: Any, exponent: Any, carry: Any) -> Any:
    """An exponent of all ones, plus one, carries into the sign bit: that finds NaN and infinity in every lane."""
    lines = count * 8 // LINE if source == memory or memory % LINE == 0 else 0
    total, flags = scan_lines(source, memory, lines, coefficients, exponent, carry)
    origin, target = carray(pointer(source), count, _U), carray(pointer(memory), count, _U)
    factors = carray(pointer(coefficients), count, _U)
    for i in range(lines * LINE // 8, count):
        word = origin[i]
        if source != memory:
            target[i] = word
        total += _term(word, factors[i])
        flags |= (word & exponent) + carry
    return total, flags


@njit(nogil=True, cache=True)
def _part_word(source: Any, memory: Any, count: Any, first: Any) -> Any:
    origin, target = carray(pointer(source), count, np.uint8), carray(pointer(memory), count, np.uint8)
    word = _U(0)
    for i in range(count):
        byte = origin[i]
        if source != memory:
            target[i] = byte
        word |= _U(byte) << _U(8 * (first + i))
    return word


@njit(nogil=True, cache=True)
def _holds_byte(source: Any, count: Any, byte: Any) -> Any:
    origin, found = carray(pointer(source), count, np.uint8), False
    for i in range(count):
        found |= origin[i] == byte
    return found


@njit(nogil=True, cache=True)
def hash_run(job: Any, coefficients: Any, source: Any, memory: Any, first: Any, count: Any) -> Any:
    """Hash `count` bytes that belong at `first` in the whole tensor, on their way from `source` to `memory`."""
    exponent, carry, sign, nan_byte = _U(job[EXPONENT]), _U(job[CARRY]), _U(job[SIGN]), np.uint8(job[NAN_BYTE])
    total = flags = _U(0)
    done = 0
    while done < count:
        at, left = first + done, count - done
        place = at % PAGE // 8
        if at % 8 or left < 8:
            size = min(8 - at % 8, left)
            word = _part_word(source + done, memory + done, size, at % 8)
            part, seen = _term(word, coefficients[place]), (word & exponent) + carry
        else:
            size = min(PAGE - at % PAGE, left) // 8 * 8
            factors = np.int64(coefficients.ctypes.data) + 8 * place
            part, seen = _words(source + done, memory + done, size // 8, factors, exponent, carry)
        total += part * page_key(_U(job[SEED]), _U(at // PAGE))
        flags |= seen
        done += size
    # A pass of its own, so that the loop above has no branch for it.
    return total, (flags & sign) | _U(nan_byte != 0 and _holds_byte(source, count, nan_byte))


@njit(nogil=True, cache=True)
def narrow(source: Any, target: Any, count: Any) -> Any:
    """Round float32 to `count` bytes of bfloat16, to the nearest even as torch does. Returns `target`."""
    wide, short = carray(pointer(source), count // 2, np.uint32), carray(pointer(target), count // 2, np.uint16)
    for i in range(count // 2):
        bits = wide[i]
        rounded = np.uint32(bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
        short[i] = 0x7FC0 if bits & np.uint32(0x7FFFFFFF) > np.uint32(0x7F800000) else rounded
    return target


@njit(nogil=True, cache=True)
def scan_rows(table: Any, coefficients: Any, digests: Any, finite: Any) -> None:
    """Hash the bytes of each row of `table`, and copy them from SOURCE to MEMORY unless that is 0."""
    buffer = np.empty(PAGE, np.uint8)
    for index in range(len(table)):
        job = table[index]
        total = flags = _U(0)
        step = PAGE if job[CAST] else max(job[RUN], 1)
        for row in range(job[ROWS]):
            memory, first = job[MEMORY] + row * job[PITCH], job[OFFSET] + row * job[STRIDE]
            source = job[SOURCE] + row * job[SOURCE_PITCH] if job[SOURCE] else memory
            for done in range(0, job[RUN], step):
                count = min(step, job[RUN] - done)
                values = narrow(source + 2 * done, np.int64(buffer.ctypes.data), count) if job[CAST] else source
                part, seen = hash_run(job, coefficients, values, memory + done, first + done, count)
                total, flags = total + part, flags | seen
        digests[index], finite[index] = total, flags == 0
    fence()


@njit(nogil=True, cache=True)
def copy_rows(table: Any) -> None:
    """`scan_rows` without the hash, for rows of one run."""
    buffer = np.empty(PAGE, np.uint8)
    for job in table:
        if not job[CAST]:
            _stream(job[SOURCE], job[MEMORY], job[RUN])
            continue
        for done in range(0, job[RUN], PAGE):
            count = min(PAGE, job[RUN] - done)
            _stream(narrow(job[SOURCE] + 2 * done, np.int64(buffer.ctypes.data), count), job[MEMORY] + done, count)
    fence()


@njit(nogil=True, cache=True)
def swap_rows(table: Any) -> None:
    """Exchange the bytes at SOURCE and at MEMORY, for rows of one run."""
    for job in table:
        one, other = carray(pointer(job[MEMORY]), job[RUN], np.uint8), carray(pointer(job[SOURCE]), job[RUN], np.uint8)
        for at in range(job[RUN]):
            one[at], other[at] = other[at], one[at]


@njit(nogil=True, cache=True)
def stream(source: Any, target: Any, count: Any) -> None:
    """Copy bytes around the cache. Lines that another core has just read are slow to take back from its cache."""
    _stream(source, target, count)
    fence()


@njit(nogil=True, cache=True)
def _stream(source: Any, target: Any, count: Any) -> None:
    head = min(-target % LINE, count)
    tail = count - (count - head) % LINE
    for at in range(head, tail, LINE):
        stream_line(source + at, target + at)
    origin, memory = carray(pointer(source), count, np.uint8), carray(pointer(target), count, np.uint8)
    for at in range(head):
        memory[at] = origin[at]
    for at in range(tail, count):
        memory[at] = origin[at]
