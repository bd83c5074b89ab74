"""The words in which an update differs from live memory, with their addresses."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from liveweights.core import table
from liveweights.core.kernels import MEMORY, PITCH, ROWS, Array
from liveweights.worker.plan import Span

ENTRY_BYTES = 8
_ADDRESS = (1 << 48) - 1


class Journal:
    """Owns the entries of one update, on the device of the weights. `core.words` describes an entry.

    A helper thread fills it, and the scheduler's thread exchanges it. Storages go by the numbers that `Changes` gives.
    """

    def __init__(self, room: int) -> None:
        """`room` is the most bytes that it may take."""
        self.nbytes, self._room = 0, room
        self._chunks: list[torch.Tensor] = []
        self._calls: list[tuple[Array, Array, Array]] = []
        """For each chunk that is not yet in `_runs`: its rows' storages, counts and ranges of addresses."""
        self._runs: dict[int, list[tuple[int, int, torch.Tensor]]] = defaultdict(list)

    def add(self, rows: Array, storages: Array, device: torch.device) -> table.Compared:
        """Collect what these rows would change. Those that come back as DENSE have added nothing."""
        found = table.compare(rows, device, (self._room - self.nbytes) // ENTRY_BYTES)
        if len(found.entries):
            ranges = np.stack([rows[:, MEMORY], rows[:, MEMORY] + rows[:, ROWS] * rows[:, PITCH]], axis=1)
            self._chunks.append(found.entries)
            self._calls.append((storages, np.maximum(found.counts, 0), ranges))
            self.nbytes += found.entries.nbytes
        return found

    def take_over(self, other: "Journal") -> None:
        """For a journal that is only exchanged from now on."""
        self._chunks += other._chunks
        self.nbytes += other.nbytes

    def exchange(self) -> None:
        table.exchange(self._chunks)

    def holds(self, storage: int) -> bool:
        return bool(self._runs_of(storage))

    def apply(self, storage: int, span: Span, copy: int) -> None:
        """Write the span's new words to a copy of it, which starts at the address `copy` and is laid out alike."""
        shift = copy - span.storage.data_ptr() - span.start
        # Half the shift twice, since a whole one may not fit a signed 64-bit number.
        table.exchange([run[inside] + (shift << 15) + (shift << 15) for run, inside in self._within(storage, span)])

    def strike_out(self, storage: int, span: Span) -> None:
        """Forget the span's new words, before it is written again or goes to the shadow."""
        for run, inside in self._within(storage, span):
            run.masked_fill_(inside, 0)

    def _within(self, storage: int, span: Span) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        first, run = span.storage.data_ptr() + span.start, span.stop - span.start
        size = span.end - span.start
        for low, high, entries in self._runs_of(storage):
            if low < first + size and first < high and run:
                at = (entries >> 16 & _ADDRESS) - first
                yield entries, (at >= 0) & (at < size) & (at % (run + span.pad) < run)

    def _runs_of(self, storage: int) -> list[tuple[int, int, torch.Tensor]]:
        """The index is built at the first need, since most updates write each place once and never look back."""
        for chunk, (storages, counts, ranges) in zip(reversed(self._chunks), reversed(self._calls), strict=False):
            kept = counts > 0
            runs = chunk.split(counts[kept].tolist())
            for number, (low, high), run in zip(storages[kept].tolist(), ranges[kept].tolist(), runs, strict=True):
                self._runs[number].append((low, high, run))
        self._calls.clear()
        return self._runs.get(storage, [])
