"""A trainer's tensors as columns of addresses and shapes, so that one call of a kernel can send or hash them all."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
import torch

from liveweights.core import table
from liveweights.core.kernels import SEED, STRIDE, Array, seed_of
from liveweights.core.tensors import Spec, spec_of

_PLAIN = {torch.Tensor, torch.nn.Parameter}


@dataclass(frozen=True)
class Resident:
    """Whole, contiguous tensors on one device, which all stay valid while any is read. It iterates as named tensors."""

    names: list[str]
    tensors: list[torch.Tensor]
    specs: list[Spec]
    addresses: Array
    sizes: Array
    """In bytes."""
    device: torch.device

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> "Resident | None":
        """None unless all of them are such tensors, and none is empty. It runs no Python of its own for a tensor."""
        values = list(tensors.values())
        if not values or not set(map(type, values)) <= _PLAIN:
            return None
        columns = (
            map(torch.Tensor.data_ptr, values),
            _each(values, "nbytes"),
            map(torch.Tensor.is_contiguous, values),
            _each(values, "device"),
            map(spec_of, _each(values, "shape"), _each(values, "dtype")),
        )
        try:  # All columns in one pass, since most of the cost is fetching each tensor into the cache.
            flat: list[Any] = list(chain.from_iterable(zip(*columns, strict=True)))
        except RuntimeError:  # A sparse tensor has no address.
            return None
        pointers, lengths, are_contiguous, devices, specs = (flat[at :: len(columns)] for at in range(len(columns)))
        if not (all(pointers) and all(lengths) and all(are_contiguous)) or len(set(devices)) > 1:
            return None
        if not table.runs_on(device := devices[0]):
            return None
        addresses, sizes = np.array(pointers, np.int64), np.array(lengths, np.int64)
        return cls(list(tensors), values, specs, addresses, sizes, device)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return zip(self.names, map(torch.Tensor.detach, self.tensors), strict=True)

    def __getitem__(self, part: slice) -> "Resident":
        lists = self.names[part], self.tensors[part], self.specs[part]
        return Resident(*lists, self.addresses[part], self.sizes[part], self.device)

    def where(self, mask: list[bool]) -> "Resident":
        lists = list(compress(self.names, mask)), list(compress(self.tensors, mask)), list(compress(self.specs, mask))
        return Resident(*lists, self.addresses[mask], self.sizes[mask], self.device)

    def matches(self, specs: Mapping[str, Spec]) -> bool:
        """Whether each tensor is there under its own name, with its shape and dtype."""
        return list(map(specs.get, self.names)) == self.specs

    def in_parts(self, nbytes: int) -> Iterator["Resident"]:
        """Consecutive tensors, about so many bytes at a time."""
        starts = np.unique((np.cumsum(self.sizes) - 1) // nbytes, return_index=True)[1].tolist()
        return (self[start:stop] for start, stop in pairwise([*starts, len(self.names)]))

    def digests(self) -> list[int]:
        rows = table.copies(self.addresses, 0, self.sizes)
        rows[:, STRIDE], rows[:, SEED] = self.sizes, list(map(seed_of, self.names))
        return table.scan(rows, self.device)[0].tolist()  # type: ignore[no-any-return]


def _each(values: list[torch.Tensor], attribute: str) -> Iterator[Any]:
    return map(operator.attrgetter(attribute), values)
