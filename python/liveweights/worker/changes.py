"""Where the bytes of an update wait: in the journal, or in the shadow. After the commit the old bytes wait there."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import UntypedStorage

from liveweights.core import table
from liveweights.core.kernels import MEMORY, PITCH, ROWS, RUN, Array
from liveweights.errors import UpdateRefused
from liveweights.protocol import JournalSize
from liveweights.worker.journal import ENTRY_BYTES, Journal
from liveweights.worker.plan import Span
from liveweights.worker.sampling import changed_share
from liveweights.worker.shadow import Shadow

# Orders the bytes of all storages on one line. No storage has a terabyte.
_STORAGE_SHIFT = 40


class Changes:
    """Owns all that one update has staged on one rank. Each storage's part is in the journal or in the shadow.

    A helper thread writes it. The scheduler's thread exchanges it with live memory: once to commit, twice to undo.
    """

    def __init__(self, shadow: Shadow, storages: Sequence[UntypedStorage] = ()) -> None:
        """Storages are numbered in this order, and then as `number` meets others."""
        self.shadow, self.journal = shadow, Journal(shadow.journal_room)
        self.is_lost = False
        """Set once the next update has taken the shadow, while that held some of the old weights."""
        self._storages, self._numbers = list(storages), {storage: at for at, storage in enumerate(storages)}
        self._live = _addresses(storages)
        self._spares = np.zeros_like(self._live)
        """By storage, its address in the shadow, or 0 if it is not there."""
        self._unfilled: set[int] = set()
        """The storages in the shadow that hold only what `_written` lists."""
        self._written: list[Array] = []
        self._lock, self._has_tried_to_leave = threading.Lock(), False

    @property
    def in_shadow(self) -> list[UntypedStorage]:
        return list(itertools.compress(self._storages, self._spares.tolist()))

    @property
    def size(self) -> JournalSize:
        spilled = sum(map(UntypedStorage.nbytes, self.in_shadow))
        return JournalSize(words=self.journal.nbytes // ENTRY_BYTES, nbytes=self.journal.nbytes, spilled_bytes=spilled)

    def changed_bytes(self) -> float:
        """In words that differ from live memory. The journal has counted its own, and the shadow is sampled."""
        journaled = self.journal.nbytes / ENTRY_BYTES * 2
        if not (numbers := np.flatnonzero(self._spares).tolist()):
            return journaled
        device = self._storages[numbers[0]].device
        numbers = [number for number in numbers if self._storages[number].device == device]
        sizes = np.array([self._storages[number].nbytes() for number in numbers])
        share = changed_share(self._live[numbers], self._spares[numbers], sizes, device)
        return journaled + share * int(sizes.sum())

    def number(self, storage: UntypedStorage) -> int:
        if storage not in self._numbers:
            self._numbers[storage] = len(self._storages)
            self._storages.append(storage)
            self._live, self._spares = np.append(self._live, storage.data_ptr()), np.append(self._spares, 0)
        return self._numbers[storage]

    def write(self, rows: Array, storages: Array) -> tuple[Array, Array]:
        """Stage rows of one device, whose MEMORY counts from the start of their storages. Returns `table.scan`'s.

        A place that was written before must be forgotten first.
        """
        digests, finite = np.empty(len(rows), np.uint64), np.empty(len(rows), np.bool_)
        is_dense = (self._spares[storages] != 0) | (not self.shadow.journals)
        if not is_dense.all():
            some = np.flatnonzero(~is_dense)
            found = self.journal.add(
                _at(rows[some], self._live[storages[some]]), storages[some], self._device(storages)
            )
            digests[some], finite[some], is_dense[some] = found.digests, found.finite, found.counts == table.DENSE
        if is_dense.any():
            digests[is_dense], finite[is_dense] = self._write_to_shadow(rows[is_dense], storages[is_dense])
        return digests, finite

    def forget(self, span: Span) -> None:
        number = self.number(span.storage)
        # The journal can forget only whole words, and half of one may lie outside the span.
        if (span.start | span.stop | span.pad) & 1 and not self._spares[number] and self.journal.holds(number):
            self._spill([number])
        self.journal.strike_out(number, span)

    def read(self, span: Span) -> torch.Tensor:
        """A copy of the span, from its first byte to its last, as it would be served after a commit."""
        number, whole = self.number(span.storage), Span(span.storage, span.start, span.end)
        if self._spares[number]:
            self._fill([number])
            return whole._replace(storage=self.shadow(span.storage)).view().to(span.storage.device, copy=True)
        # The journal's words are aligned, so the copy must hold those at its ends whole.
        wider = Span(span.storage, span.start & ~1, min(span.end + 1 & ~1, span.storage.nbytes()))
        copy = wider.view().clone()
        self.journal.apply(number, wider, copy.data_ptr())
        return copy[span.start - wider.start : span.end - wider.start]

    def complete(self) -> None:
        """A storage in the shadow is exchanged whole, so the bytes that no write reached need their live values."""
        self._fill(list(self._unfilled))
        if borrower := self.shadow.borrower:  # It reads live memory, which the commit is about to change.
            borrower.leave_shadow()

    def exchange(self) -> None:
        with self._lock:
            self.journal.exchange()
            self.shadow.exchange(self.in_shadow)

    def keep_for_rollback(self, changed_bytes: float) -> None:
        """After the commit. Starts moving the old weights out of the shadow, before the next update needs it."""
        self._written.clear()
        # A step that is far too large is not searched. Its size comes from a sample, hence the margin.
        self._has_tried_to_leave = changed_bytes > 2 * self.shadow.journal_room
        self.shadow.lend(self, leaves=not self._has_tried_to_leave)

    def leave_shadow(self) -> bool:
        """Try once to keep the old weights within a journal's room. Returns whether none are left in the shadow."""
        with self._lock:
            if not self._has_tried_to_leave and not self.is_lost:
                self._has_tried_to_leave = True
                with contextlib.suppress(UpdateRefused, torch.OutOfMemoryError):
                    self._leave_shadow()
            return self.shadow.borrower is not self

    def lose(self) -> None:
        """Waits for `leave_shadow`, after which nothing here reads the weights or the shadow again."""
        with self._lock:
            self.is_lost = True

    def _leave_shadow(self) -> None:
        shared, storages = self.shadow, self.in_shadow
        journal = Journal(shared.journal_room - self.journal.nbytes)
        dense = [storage for storage in storages if storage.device != storages[0].device]
        if alike := [storage for storage in storages if storage.device == storages[0].device]:
            rows = table.copies(_addresses(alike), _addresses(map(shared, alike)), [each.nbytes() for each in alike])
            counts = journal.add(rows, np.arange(len(alike)), alike[0].device).counts
            dense += [alike[number] for number in np.flatnonzero(counts == table.DENSE)]
        if self.journal.nbytes + journal.nbytes + sum(storage.nbytes() for storage in dense) > shared.journal_room:
            return
        self.shadow = shared.copy_of(dense)
        self.journal.take_over(journal)
        self._spares[:] = 0
        self._spares[[self._numbers[storage] for storage in dense]] = _addresses(map(self.shadow, dense))
        shared.given_back()

    def _write_to_shadow(self, rows: Array, storages: Array) -> tuple[Array, Array]:
        if new := np.unique(storages[self._spares[storages] == 0]).tolist():
            self._spill(new)
        has_holes = (rows[:, ROWS] > 1) & (rows[:, PITCH] != rows[:, RUN])
        if has_holes.any():
            self._fill(np.unique(storages[has_holes]).tolist())
        starts = (storages << _STORAGE_SHIFT) + rows[:, MEMORY]
        self._written.append(np.stack([starts, starts + rows[:, ROWS] * rows[:, RUN]], axis=1))
        return table.scan(_at(rows, self._spares[storages]), self._device(storages))

    def _spill(self, numbers: list[int]) -> None:
        storages = [self._storages[number] for number in numbers]
        self.shadow.take()
        # A whole shadow is allocated at once, in huge pages.
        self.shadow.cover(storages if self.shadow.journals or self._spares.any() else self._storages)
        self.shadow.cover(storages)
        self._spares[numbers] = _addresses(map(self.shadow, storages))
        self._unfilled.update(numbers)
        for number, storage in zip(numbers, storages, strict=True):
            if self.journal.holds(number):
                self._fill([number])
                self.journal.apply(number, Span.whole(storage), int(self._spares[number]))
                self.journal.strike_out(number, Span.whole(storage))

    def _fill(self, numbers: list[int]) -> None:
        for device in {self._storages[number].device for number in numbers}:
            if mine := [n for n in numbers if n in self._unfilled and self._storages[n].device == device]:
                sizes = np.array([self._storages[number].nbytes() for number in mine])
                starts, stops = _gaps(np.array(mine) << _STORAGE_SHIFT, sizes, self._written)
                storages, offsets = np.divmod(starts, 1 << _STORAGE_SHIFT)
                targets, sources = self._spares[storages] + offsets, self._live[storages] + offsets
                table.copy(table.copies(targets, sources, stops - starts), device)
                self._unfilled.difference_update(mine)

    def _device(self, storages: Array) -> torch.device:
        return self._storages[int(storages[0])].device


class LiveWrites(Changes):
    """Writes straight to serving memory, while generation is held. There is nothing to exchange."""

    def write(self, rows: Array, storages: Array) -> tuple[Array, Array]:
        # Post-processing may have moved a storage since the last write.
        rows = _at(rows, _addresses(self._storages)[storages])
        return table.scan(rows, self._device(storages) if len(rows) else table.CPU)


def _addresses(storages: Iterable[UntypedStorage]) -> Array:
    return np.array([storage.data_ptr() for storage in storages], np.int64)


def _at(rows: Array, addresses: Array) -> Array:
    rows[:, MEMORY] += addresses
    return rows


def _gaps(firsts: Array, sizes: Array, written: list[Array]) -> tuple[Array, Array]:
    """The ranges of the storages that start at `firsts` which nothing in `written` covers."""
    edges = [np.stack([at, at], axis=1) for at in (firsts, firsts + sizes)]
    ranges = np.concatenate([*edges, *written])
    ranges = ranges[np.isin(ranges[:, 0] >> _STORAGE_SHIFT, firsts >> _STORAGE_SHIFT)]
    ranges = ranges[np.argsort(ranges[:, 0])]
    starts, stops = np.maximum.accumulate(ranges[:-1, 1]), ranges[1:, 0]
    is_gap = (starts < stops) & (starts >> _STORAGE_SHIFT == stops >> _STORAGE_SHIFT)
    return starts[is_gap], stops[is_gap]
