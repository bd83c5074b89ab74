"""The second copy of the weights, which staging fills and a commit exchanges with the live one."""

from collections.abc import Iterable

import torch
from torch import UntypedStorage

from liveweights.core import pages
from liveweights.core.tensors import as_bytes
from liveweights.errors import UpdateRefused

# Small enough to stay in the cache on a CPU, and to need no spare memory to speak of on a device.
_EXCHANGE_BYTES = {"cpu": 256 << 10, "cuda": 64 << 20}


class Shadow:
    """One storage for each live storage, so tied and shared tensors stay so. Allocated on first use, then reused."""

    def __init__(self, device: torch.device, *, swaps: bool) -> None:
        self.device = device
        self.swaps = swaps
        self._twins: dict[UntypedStorage, UntypedStorage] = {}

    def __call__(self, live: UntypedStorage) -> UntypedStorage:
        return self._twins[live]

    def cover(self, storages: Iterable[UntypedStorage]) -> None:
        if not (new := [storage for storage in storages if storage not in self._twins]):
            return
        sizes = [storage.nbytes() for storage in new]
        try:
            if self.device.type == new[0].device.type == "cpu":
                twins = pages.allocate(sizes)
            else:
                pinned = self.device.type == "cpu"
                empty = (torch.empty(size, dtype=torch.uint8, device=self.device, pin_memory=pinned) for size in sizes)
                twins = [tensor.untyped_storage() for tensor in empty]
        except (OSError, torch.OutOfMemoryError) as error:
            raise UpdateRefused(
                f"No room on {self.device} for a shadow of {sum(sizes)} bytes. Lower --mem-fraction-static, "
                "or set LIVEWEIGHTS_SHADOW=host or LIVEWEIGHTS_STAGING=in_place.",
                "memory",
            ) from error
        self._twins.update(zip(new, twins, strict=True))

    def swap(self, storages: Iterable[UntypedStorage]) -> None:
        """Exchange addresses below the tensors, so that every view and alias follows."""
        for storage in storages:
            storage._swap_data_ptr_(self._twins[storage])  # type: ignore[attr-defined]

    def exchange(self, storages: Iterable[UntypedStorage]) -> None:
        """Make the shadow's contents live, and keep the old ones in the shadow. Doing it twice undoes it."""
        if self.swaps:
            self.swap(storages)
            return
        for storage in storages:
            step = _EXCHANGE_BYTES["cpu" if storage.device.type == "cpu" else "cuda"]
            for live, twin in zip(as_bytes(storage).split(step), as_bytes(self(storage)).split(step), strict=True):
                old = live.clone()
                live.copy_(twin, non_blocking=True)
                twin.copy_(old, non_blocking=True)

    def drop(self) -> None:
        # After a swap, a mapping holds live storages too, and outlives its twins.
        pages.give_back(twin for live, twin in self._twins.items() if live.device.type == "cpu")
        self._twins.clear()
