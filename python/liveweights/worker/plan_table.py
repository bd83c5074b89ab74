"""A copy plan compiled into arrays, so that a bucket takes one call of a kernel however many tensors it holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import UntypedStorage

from liveweights.core import table
from liveweights.core.digest import MODULUS, Job
from liveweights.core.kernels import MEMORY, OFFSET, SOURCE, SOURCE_PITCH, STRIDE, Array
from liveweights.core.tensors import Spec

if TYPE_CHECKING:
    from liveweights.worker.plan import Block


class Rows(NamedTuple):
    """A table whose MEMORY counts from the start of a storage, and for each row its block's number in the plan."""

    table: Array
    blocks: Array


class PlanTable:
    """Owns a row for each block of a plan, and numbers the tensors and storages. It never changes once it is made."""

    def __init__(self, specs: Mapping[str, Spec], blocks: Mapping[str, Sequence["Block"]]) -> None:
        self.names = list(specs)
        self.index = {name: number for number, name in enumerate(specs)}
        self.jobs: list[Job] = []
        """By block. A loader that copies a tensor to one place twice, as for a tied head, has one block here."""
        storages: dict[UntypedStorage, int] = {}
        firsts, weights = [0], []
        for name, spec in specs.items():
            for job, weight in _distinct(name, spec, blocks.get(name, ())):
                self.jobs.append(job)
                weights.append(weight)
            firsts.append(len(self.jobs))
        self.storage_of = np.array([storages.setdefault(job.storage, len(storages)) for job in self.jobs], np.int64)
        self.storages = list(storages)
        self.device = self.storages[0].device if storages else table.CPU
        self._firsts = np.array(firsts)
        self.tensor_of = np.repeat(np.arange(len(specs)), np.diff(self._firsts))
        self._weights = np.array(weights, np.uint64).reshape(-1, 2)
        self._table = table.of([row for job in self.jobs for row in job.rows(0)])

    def indices(self, names: Iterable[str]) -> Array:
        return np.fromiter(map(self.index.__getitem__, names), np.int64)

    def blocks_of(self, name: str) -> range:
        number = self.index[name]
        return range(self._firsts[number], self._firsts[number + 1])

    def rows(self, tensors: Array, sources: Array | None = None) -> Rows:
        """Of whole tensors, by their numbers. `sources` are the addresses of their new values."""
        counts = self._firsts[tensors + 1] - self._firsts[tensors]
        blocks = np.repeat(self._firsts[tensors] - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        rows = self._table[blocks]
        if sources is not None:
            rows[:, SOURCE], rows[:, SOURCE_PITCH] = np.repeat(sources, counts) + rows[:, OFFSET], rows[:, STRIDE]
        return Rows(rows, blocks)

    def add_shares(self, shares: Array, blocks: Array, digests: Array) -> None:
        """Add the digests of some rows to `shares`, which has a `plan.Share` for each tensor."""
        np.add.at(shares, self.tensor_of[blocks], self._weights[blocks] * digests[:, None])

    def read(self, tensors: Array) -> Array:
        """The shares of these tensors, from serving memory."""
        rows, blocks = self.rows(tensors)
        addresses = np.array([storage.data_ptr() for storage in self.storages], np.int64)
        rows[:, MEMORY] += addresses[self.storage_of[blocks]]
        shares = np.zeros((len(self.names), 2), np.uint64)
        self.add_shares(shares, blocks, table.scan(rows, self.device)[0])
        return shares[tensors]


def _distinct(name: str, spec: Spec, blocks: Sequence["Block"]) -> Iterator[tuple[Job, tuple[int, int]]]:
    """Each block once, with what its digest is multiplied by in the two sums of a `plan.Share`."""
    weights: dict[Job, tuple[int, int]] = {}
    for block in blocks:
        job = Job(name, spec.dtype, block.region, block.storage, block.at, pad=block.pad)
        digest, skew = weights.get(job, (0, 0))
        weights[job] = digest + bool(block.copies), (skew + 1 - block.copies) % MODULUS
    return iter(weights.items())
