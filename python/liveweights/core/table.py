"""Runs a table of rectangles (see `kernels`) in one call: compiled loops on the CPU, and Triton on a device.

Every address is one that the device can reach: its own memory, or pinned memory of the host.
"""

import functools
import importlib
import itertools
import logging
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from liveweights.core import kernels, words
from liveweights.core.kernels import COLUMNS, MEMORY, PITCH, ROWS, RUN, SOURCE, SOURCE_PITCH, Array

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
DENSE, most_words = words.DENSE, words.most_words
_MAX_THREADS, _ENTRIES_A_THREAD = 8, 1 << 16
# Fewer would waste much of a page, and a process has only so many mappings.
_ENTRIES_A_MAPPING = 1 << 14


class Compared(NamedTuple):
    """For each row its digest, whether it is finite and how many entries it has. The first two are void if DENSE."""

    digests: Array
    finite: Array
    counts: Array
    entries: torch.Tensor


def of(rows: Sequence[Sequence[int]]) -> Array:
    return np.array(rows, np.int64).reshape(-1, COLUMNS)


def copies(targets: Any, sources: Any, sizes: Any) -> Array:
    """A table that moves runs of plain bytes between these addresses."""
    table = np.zeros((len(sizes), COLUMNS), np.int64)
    table[:, MEMORY], table[:, SOURCE], table[:, ROWS] = targets, sources, 1
    table[:, RUN] = table[:, PITCH] = table[:, SOURCE_PITCH] = sizes
    return table


def copy(table: Array, device: torch.device) -> None:
    """Copy rows of one run each, where no digest is wanted."""
    if device.type == "cpu":
        kernels.copy_rows(table)
    else:
        _triton().scan(table, device)


def swap(table: Array, device: torch.device) -> None:
    """Exchange the bytes at SOURCE and at MEMORY, for rows of one run each."""
    if device.type == "cpu":
        kernels.swap_rows(table)
    else:
        _triton().swap(table, device)


def scan(table: Array, device: torch.device) -> tuple[Array, Array]:
    """Copy the rows that have a source. Returns each row's digest, and whether it holds no NaN or infinity."""
    if device.type != "cpu":
        return _triton().scan(table, device)  # type: ignore[no-any-return]
    digests, finite = np.empty(len(table), np.uint64), np.empty(len(table), np.bool_)
    kernels.scan_rows(table, kernels.COEFFICIENTS, digests, finite)
    return digests, finite


def compare(table: Array, device: torch.device, room: int) -> Compared:
    """As `scan`, but in place of copying, collect up to `room` entries for the words that a copy would change."""
    if device.type != "cpu":
        return Compared(*_triton().compare(table, device, room))
    digests, finite, counts = (np.empty(len(table), dtype) for dtype in (np.uint64, np.bool_, np.int64))
    limit = max(0, min(room, most_words(table[:, ROWS] * table[:, RUN]).sum()))
    # From the heap, each step's journal would leave holes that the next one does not fit.
    memory = mmap.mmap(-1, 8 * limit or 8, flags=mmap.MAP_PRIVATE)
    entries = np.frombuffer(memory, np.uint64, limit)
    used = words.compare_rows(table, kernels.COEFFICIENTS, digests, finite, counts, entries)
    if used < _ENTRIES_A_MAPPING:
        return Compared(digests, finite, counts, torch.from_numpy(entries[:used].view(np.int64).copy()))
    del entries  # A mapping cannot shrink under a view.
    memory.resize(8 * used)
    return Compared(digests, finite, counts, torch.frombuffer(memory, dtype=torch.int64))


def exchange(chunks: Sequence[torch.Tensor]) -> None:
    """Exchange the word of each entry with the one at its address. Doing it twice undoes it."""
    for device, some in itertools.groupby(chunks, lambda chunk: chunk.device):
        if device.type != "cpu":
            _triton().exchange(list(some))
        else:
            _exchange_on_host([chunk.numpy().view(np.uint64) for chunk in some])


def warm_up(device: torch.device) -> None:
    """Compile or load the kernels now. In an update that would hold the GIL, and in a commit all generation."""
    old, new = torch.zeros(2, dtype=torch.uint8, device=device), torch.ones(2, dtype=torch.uint8, device=device)
    table = copies([old.data_ptr()], [new.data_ptr()], [2])
    exchange([compare(table, device, 1).entries])
    scan(table, device)
    copy(table, device)
    swap(table, device)


@functools.cache
def runs_on(device: torch.device) -> bool:
    """For a trainer, whose device may have no Triton, or whose host no C compiler for Triton's launcher."""
    try:
        if device.type != "cpu":
            warm_up(device)
    except Exception as error:
        logger.warning("Tensors on %s are hashed on the host, since Triton does not run there: %r", device, error)
        return False
    return True


def _exchange_on_host(chunks: list[Array]) -> None:
    """Scattered words leave a core waiting for memory, and while generation is held the others have no work."""

    def exchange_part(part: int) -> None:
        for chunk in chunks:
            words.exchange(chunk[len(chunk) * part // parts : len(chunk) * (part + 1) // parts])

    parts = min(len(os.sched_getaffinity(0)), _MAX_THREADS, 1 + sum(map(len, chunks)) // _ENTRIES_A_THREAD)
    with ThreadPoolExecutor(parts) as threads:
        others = threads.map(exchange_part, range(1, parts))
        exchange_part(0)
        list(others)


def _triton() -> Any:
    """Imported at the first need, since a host with no accelerator may have no Triton."""
    return importlib.import_module("liveweights.core.device")
