"""The second copy of the weights, which staging fills and a commit exchanges with the live one."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import UntypedStorage

from liveweights.core import cuda, pages, table
from liveweights.core.tensors import as_bytes
from liveweights.errors import Kind, UpdateRefused
from liveweights.worker.host_memory import available_bytes


class Borrower(Protocol):
    """A committed update whose old weights lie in the shadow. `worker.changes.Changes` is one."""

    def leave_shadow(self) -> bool: ...

    def lose(self) -> None: ...


class Shadow:
    """Owns one spare storage for each live storage of a rank, so that tied and shared tensors stay so.

    It is allocated on first use and then reused. A helper thread fills it, and the scheduler's thread exchanges it.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        swaps: bool,
        journals: bool = False,
        journal_room: int = 0,
        in_background: Callable[[Callable[[], object]], object] = lambda work: None,
    ) -> None:
        self.device = device
        self.swaps = swaps
        """Whether an exchange moves addresses and no bytes. That is safe only where nothing else holds them."""
        self.journals = journals
        """Whether updates go to a journal, and only their dense storages come here."""
        self.journal_room = journal_room
        """The most bytes of one journal, be it an update's or a rollback's."""
        self.borrower: Borrower | None = None
        self._in_background = in_background
        self._spares: dict[UntypedStorage, UntypedStorage] = {}
        self._unpin: list[Callable[[], object]] = []

    def __call__(self, live: UntypedStorage) -> UntypedStorage:
        return self._spares[live]

    def cover(self, storages: Iterable[UntypedStorage]) -> None:
        """Allocate a spare for each that has none."""
        if not (new := [storage for storage in storages if storage not in self._spares]):
            return
        on_host = [storage for storage in new if "cpu" in (storage.device.type, self.device.type)]
        try:
            spares = {live: _empty(live.nbytes(), live.device).untyped_storage() for live in set(new) - set(on_host)}
            spares.update(zip(on_host, self._allocate_on_host(on_host) if on_host else (), strict=True))
        except (OSError, torch.OutOfMemoryError, torch.cuda.CudaError) as error:
            raise UpdateRefused(
                f"No room on {self.device} for a shadow of {sum(storage.nbytes() for storage in new)} bytes. "
                "Lower --mem-fraction-static, or set LIVEWEIGHTS_SHADOW=host or LIVEWEIGHTS_STAGING=in_place.",
                Kind.MEMORY,
            ) from error
        self._spares.update(spares)

    def copy_of(self, storages: Sequence[UntypedStorage]) -> "Shadow":
        """Another shadow, which has only these storages."""
        other = Shadow(self.device, swaps=self.swaps)
        other.cover(storages)
        for storage in storages:
            as_bytes(other(storage)).copy_(as_bytes(self(storage)))
        cuda.synchronize(self.device)  # The caller goes on to free the originals, which another stream may then reuse.
        return other

    def lend(self, borrower: Borrower, leaves: bool) -> None:
        """Let a committed update keep the old weights here, until it has moved them out or the next one comes."""
        self.end_loan()
        self.borrower = borrower
        if leaves:
            self._in_background(borrower.leave_shadow)

    def given_back(self) -> None:
        """The borrower has left. After a sparse step, a server that journals has no use for the memory."""
        if self.journals:
            self._free()
        self.borrower = None

    def take(self) -> None:
        """Before an update writes here. Old weights that cannot move out are lost."""
        if (borrower := self.borrower) and not borrower.leave_shadow():
            self.end_loan()

    def end_loan(self) -> None:
        if borrower := self.borrower:
            borrower.lose()
        self.borrower = None

    def swap(self, storages: Iterable[UntypedStorage]) -> None:
        """Exchange addresses below the tensors, so that every view and alias follows."""
        for storage in storages:
            storage._swap_data_ptr_(self._spares[storage])  # type: ignore[attr-defined]

    def exchange(self, storages: Sequence[UntypedStorage]) -> None:
        """Make the shadow's contents live, and keep the old ones in the shadow. Doing it twice undoes it."""
        if self.swaps:
            self.swap(storages)
            return
        for device in {storage.device for storage in storages}:
            places = [(s.data_ptr(), self(s).data_ptr(), s.nbytes()) for s in storages if s.device == device]
            table.swap(table.copies(*zip(*places, strict=True)), device)

    def vacate(self, storages: Sequence[UntypedStorage]) -> None:
        """At a release, point the storages at fresh huge pages, which a resume fills faster than their own pages."""
        with contextlib.suppress(UpdateRefused):  # With no room to map it, their own pages will do.
            self.cover(storages)
            self.swap(storages)
        self.drop()

    def drop(self) -> None:
        """Free all spares."""
        self.end_loan()
        self._free()

    def _free(self) -> None:
        while self._unpin:
            self._unpin.pop()()
        # After a swap, live storages share a mapping with the spares, so dropping those would not unmap it.
        pages.give_back(spare for spare in self._spares.values() if spare.device.type == "cpu")
        self._spares.clear()

    def _allocate_on_host(self, lives: Sequence[UntypedStorage]) -> list[UntypedStorage]:
        sizes = [live.nbytes() for live in lives]
        # A mapping is granted whatever its size, and the kernel would end the server once it is written.
        if self.journals and sum(sizes) > available_bytes():
            raise OSError
        spares = pages.allocate(sizes)
        if any(live.device.type == "cuda" for live in lives):
            # Torch's pinned allocator rounds each size up to a power of two, and keeps what is freed.
            start, stop, runtime = (
                spares[0].data_ptr(),
                spares[-1].data_ptr() + spares[-1].nbytes(),
                torch.cuda.cudart(),
            )
            torch.cuda.check_error(runtime.cudaHostRegister(start, stop - start, 0))
            self._unpin.append(weakref.finalize(self, runtime.cudaHostUnregister, start))
        return spares


def _empty(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)
