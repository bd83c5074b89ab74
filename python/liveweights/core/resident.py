"""A trainer's tensors as columns of addresses and shapes, so that one call of a kernel can send or hash them all."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from liveweights.core import table
from liveweights.core.kernels import SEED, STRIDE, Array, seed_of
from liveweights.core.tensors import Spec

_PLAIN = {torch.Tensor, torch.nn.Parameter}


@dataclass(frozen=True)
class Resident:
    """Whole, contiguous tensors on one device, which all stay valid while any is read. It iterates as named tensors."""

    names: list[str]
    tensors: list[torch.Tensor]
    specs: list[Spec]
    addresses: list[int]
    device: torch.device

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> "Resident | None":
        """None unless all of them are such tensors, and none is empty. It runs no Python of its own for a tensor."""
        values = list(tensors.values())
        if not values or not set(map(type, values)) <= _PLAIN or set(_each(values, "layout")) != {torch.strided}:
            return None
        devices, addresses = set(_each(values, "device")), list(map(torch.Tensor.data_ptr, values))
        if len(devices) > 1 or not all(addresses) or not all(map(torch.Tensor.is_contiguous, values)):
            return None
        if not table.runs_on(device := devices.pop()):
            return None
        pairs = zip(map(tuple, _each(values, "shape")), _each(values, "dtype"), strict=True)
        specs = list(map(tuple.__new__, itertools.repeat(Spec), pairs))
        return cls(list(tensors), values, specs, addresses, device)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return zip(self.names, map(torch.Tensor.detach, self.tensors), strict=True)

    def __getitem__(self, part: slice) -> "Resident":
        names, tensors, specs, addresses = self.names[part], self.tensors[part], self.specs[part], self.addresses[part]
        return replace(self, names=names, tensors=tensors, specs=specs, addresses=addresses)

    def only(self, names: Set[str]) -> "Resident":
        mask = list(map(names.__contains__, self.names))
        columns: Any = self.names, self.tensors, self.specs, self.addresses
        return Resident(*(list(itertools.compress(column, mask)) for column in columns), self.device)  # type: ignore[call-arg, arg-type]

    @property
    def sizes(self) -> Array:
        """In bytes."""
        return np.fromiter(_each(self.tensors, "nbytes"), np.int64)

    def in_parts(self, nbytes: int) -> Iterator["Resident"]:
        """Consecutive tensors, about so many bytes at a time."""
        starts = np.unique((np.cumsum(self.sizes) - 1) // nbytes, return_index=True)[1].tolist()
        return (self[start:stop] for start, stop in itertools.pairwise([*starts, len(self.names)]))

    def digests(self) -> list[int]:
        rows = table.copies(self.addresses, 0, sizes := self.sizes)
        rows[:, STRIDE], rows[:, SEED] = sizes, list(map(seed_of, self.names))
        return table.scan(rows, self.device)[0].tolist()  # type: ignore[no-any-return]


def _each(values: list[torch.Tensor], attribute: str) -> Iterator[Any]:
    return map(operator.attrgetter(attribute), values)
