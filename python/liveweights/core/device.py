"""`core.table`'s operations on an accelerator, in one launch for a whole table. Importing this needs Triton.

Each runs on the calling thread's stream, and waits for it. A table's addresses are the device's own, a peer's, or
those of host memory that is registered with it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from liveweights.core import cuda, kernels
from liveweights.core import device_kernels as compiled
from liveweights.core.kernels import MEMORY, OFFSET, PITCH, ROWS, RUN, SOURCE, SOURCE_PITCH, STRIDE, Array
from liveweights.core.words import DENSE, most_words

_PROGRAM_UNITS = compiled.UNITS.value * compiled.STEPS.value
_WIDE_BYTES = 2 * compiled.WIDE_WORDS.value


def scan(table: Array, device: torch.device) -> tuple[Array, Array]:
    """Copy where a row has a source. Returns each row's digest, and whether its values are finite."""
    launch = _Launch(table, device)
    launch.run(compiled.SCAN)
    return launch.found()


def compare(table: Array, device: torch.device, room: int) -> tuple[Array, Array, Array, torch.Tensor]:
    """As `scan`, but write nothing. Also returns how many words differ in each row, and the journal's entries for them.

    A row that is too dense, or does not fit in `room` entries, is DENSE and has no entries. It takes two launches:
    the first counts, so that the second can write the entries in order, and into no more memory than they need.
    """
    is_odd = np.bitwise_or.reduce(table[:, [MEMORY, PITCH, SOURCE, SOURCE_PITCH, RUN]], axis=1) % 2 == 1
    launch = _Launch(table, device, skipped=is_odd)
    counted = torch.empty(launch.bounds[-1], dtype=torch.int64, device=device)
    launch.run(compiled.COUNT, counted)
    by_program = counted.cpu().numpy()
    counts = np.diff(_bounds(by_program)[launch.bounds])
    counts[is_odd | (counts > most_words(table[:, ROWS] * table[:, RUN]))] = DENSE
    for row in np.flatnonzero(counts > 0) if counts[counts > 0].sum() > room else ():
        counts[row] = counts[row] if counts[row] <= room else DENSE
        room -= max(counts[row], 0)
    places = _bounds(by_program * np.repeat(counts > 0, np.diff(launch.bounds)))
    entries = torch.zeros(places[-1], dtype=torch.int64, device=device)
    if len(entries):
        launch.run(compiled.COLLECT, torch.from_numpy(places).to(device), entries)
    return *launch.found(), counts, entries


def swap(table: Array, device: torch.device) -> None:
    """Exchange the bytes of each row's source and memory."""
    _Launch(table, device).run(compiled.SWAP)
    cuda.synchronize(device)


def exchange(chunks: Sequence[torch.Tensor]) -> None:
    """Swap the word in each of the journal's entries with the one at its address. Doing it twice undoes it."""
    addresses, lengths = np.array([(each.data_ptr(), len(each)) for each in chunks], np.int64).reshape(-1, 2).T
    bounds = _bounds(-(-lengths // _PROGRAM_UNITS))
    if bounds[-1]:
        table = torch.from_numpy(np.column_stack([addresses, lengths, bounds[:-1]])).to(device := chunks[0].device)
        with torch.accelerator.device_index(device.index):
            compiled.exchange[(int(bounds[-1]),)](table, len(table), num_warps=compiled.WARPS)
        cuda.synchronize(device)


class _Launch:
    """Owns a table's copy on the device and the rows' results, for one call on one thread."""

    def __init__(self, table: Array, device: torch.device, skipped: Array | bool = False) -> None:
        starts = np.bitwise_or.reduce(table[:, [MEMORY, SOURCE, OFFSET, RUN]], axis=1)
        steps = np.bitwise_or.reduce(table[:, [PITCH, SOURCE_PITCH, STRIDE]], axis=1) * (table[:, ROWS] > 1)
        is_wide = (starts | steps) % _WIDE_BYTES == 0
        units = np.where(skipped, 0, table[:, ROWS] * -(-table[:, RUN] // np.where(is_wide, _WIDE_BYTES, 2)))
        self.bounds = _bounds(-(-units // _PROGRAM_UNITS))
        """Each row's first program, and then the number of programs."""
        self._table = torch.from_numpy(np.column_stack([table, is_wide, self.bounds[:-1]]).ravel()).to(device)
        self._found = torch.zeros(len(table), 2, dtype=torch.int64, device=device)

    def run(self, mode: Any, counts: torch.Tensor | None = None, entries: torch.Tensor | None = None) -> None:
        found, device = self._found, self._found.device
        outputs = [found if each is None else each for each in (counts, entries)]  # Unused, but must be pointers.
        if programs := int(self.bounds[-1]):
            with torch.accelerator.device_index(device.index):
                arguments = self._table, len(found), _coefficients(device), found, *outputs, mode.value
                compiled.walk[(programs,)](*arguments, num_warps=compiled.WARPS)

    def found(self) -> tuple[Array, Array]:
        digests, flags = self._found.cpu().numpy().T
        return digests.astype(np.uint64), flags == 0


def _bounds(sizes: Array) -> Array:
    """Where each begins when they are laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


@functools.cache
def _coefficients(device: torch.device) -> torch.Tensor:
    """Each twice: once for each half of the 32-bit word that it multiplies."""
    return torch.from_numpy(kernels.COEFFICIENTS.view(np.int32).repeat(2)).to(device)
