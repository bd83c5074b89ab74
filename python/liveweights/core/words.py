"""The compiled loops of the journal: collect the 16-bit words that differ from memory, and exchange them with it.

An entry is 64 bits: the word's address, and below it the word. An entry of 0 has been struck out.
"""

from typing import Any

import numpy as np
from numba import carray, njit

from liveweights.core.delta import find_changes
from liveweights.core.kernels import (
    CAST,
    MEMORY,
    OFFSET,
    PAGE,
    PITCH,
    ROWS,
    RUN,
    SOURCE,
    SOURCE_PITCH,
    STRIDE,
    hash_run,
    narrow,
    pointer,
)
from liveweights.core.simd import prefetch

DENSE = -1
"""The count of a row whose changes are not collected."""

_U = np.uint64
_SAMPLES, _SAMPLED_FROM = 32, 16 << 10
# Enough loads in flight to hide the latency of memory.
_AHEAD = 48


@njit(nogil=True, cache=True)
def most_words(nbytes: Any) -> Any:
    """How many words of a row may differ: one in eight, where the entries take half of what a copy would."""
    return np.maximum(nbytes // 16, 512)


@njit(nogil=True, cache=True)
def _looks_dense(job: Any, buffer: Any) -> bool:
    """Whether a sample is so far over the limit that a pass would be wasted."""
    words, differ = job[ROWS] * job[RUN] // 2, 0
    for sample in range(_SAMPLES if 2 * words >= _SAMPLED_FROM else 0):
        row, at = divmod(2 * int((sample + 1) * 0.6180339887498949 % 1.0 * words), job[RUN])
        source = job[SOURCE] + row * job[SOURCE_PITCH]
        new = narrow(source + 2 * at, buffer, 2) if job[CAST] else source + at
        old = job[MEMORY] + row * job[PITCH] + at
        differ += carray(pointer(old), 1, np.uint16)[0] != carray(pointer(new), 1, np.uint16)[0]
    return differ > _SAMPLES * 3 // 4


@njit(nogil=True, cache=True)
def _compare(job: Any, coefficients: Any, buffer: Any, found: Any, entries: Any) -> Any:
    total = flags = _U(0)
    count = 0
    for row in range(job[ROWS]):
        memory, first = job[MEMORY] + row * job[PITCH], job[OFFSET] + row * job[STRIDE]
        source = job[SOURCE] + row * job[SOURCE_PITCH]
        for done in range(0, job[RUN], PAGE):  # A page is hashed, and then compared while it is in the cache.
            size = min(PAGE, job[RUN] - done)
            values = narrow(source + 2 * done, buffer, size) if job[CAST] else source + done
            part, seen = hash_run(job, coefficients, values, values, first + done, size)
            total, flags = total + part, flags | seen
            old = carray(pointer(memory + done), size // 2, np.uint16)
            new = carray(pointer(values), size // 2, np.uint16)
            hits = find_changes(old, new, 0, size // 2, found)
            if count + hits > len(entries):
                return total, flags, DENSE
            for hit in range(hits):
                word = found[_U(hit)]
                entries[_U(count + hit)] = (_U(memory + done) + word + word) << _U(16) | _U(new[word])
            count += hits
    return total, flags, count


@njit(nogil=True, cache=True)
def compare_rows(table: Any, coefficients: Any, digests: Any, finite: Any, counts: Any, entries: Any) -> int:
    """Hash each row's SOURCE, and append an entry for each word that differs from MEMORY. Returns how many in all."""
    page, found, used = np.empty(PAGE, np.uint8), np.empty(PAGE // 2 + 4, _U), 0
    for index in range(len(table)):
        job, buffer = table[index], np.int64(page.ctypes.data)
        is_odd = (job[MEMORY] | job[PITCH] | job[SOURCE] | job[SOURCE_PITCH] | job[RUN]) & 1
        if is_odd or _looks_dense(job, buffer):
            counts[index] = DENSE
            continue
        room = entries[used : used + most_words(job[ROWS] * job[RUN])]
        digests[index], flags, counts[index] = _compare(job, coefficients, buffer, found, room)
        finite[index] = flags == 0
        used += max(counts[index], 0)
    return used


@njit(nogil=True, cache=True)
def exchange(entries: Any) -> None:
    shift, last = _U(16), len(entries) - 1
    for index in range(len(entries)):
        entry, ahead = entries[index], entries[min(index + _AHEAD, last)]
        prefetch(np.int64(ahead >> shift))
        if entry != 0:
            address = entry >> shift
            word = carray(pointer(np.int64(address)), 1, np.uint16)
            entries[index] = address << shift | _U(word[0])
            word[0] = np.uint16(entry)
