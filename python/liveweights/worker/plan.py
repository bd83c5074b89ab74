"""The copy plan: where each checkpoint tensor lies in this rank's fused, sharded storage."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import UntypedStorage

from liveweights.core.digest import MODULUS, Job, Region
from liveweights.core.tensors import Spec, as_bytes
from liveweights.worker.plan_table import PlanTable


class Span(NamedTuple):
    """A range of bytes in a storage. With several `rows`, it repeats with `pad` other bytes in between."""

    storage: UntypedStorage
    start: int
    stop: int
    rows: int = 1
    pad: int = 0

    @classmethod
    def whole(cls, storage: UntypedStorage) -> "Span":
        return cls(storage, 0, storage.nbytes())

    @classmethod
    def of(cls, job: Job) -> "Span":
        return Block(job.region, job.storage, job.at, pad=job.pad).span

    @property
    def end(self) -> int:
        """Of the last row."""
        return self.stop + (self.rows - 1) * (self.stop - self.start + self.pad)

    @property
    def between_rows(self) -> "Span":
        return Span(self.storage, self.stop, self.stop + self.pad, self.rows - 1, self.stop - self.start)

    def view(self) -> torch.Tensor:
        memory, run = as_bytes(self.storage), self.stop - self.start
        if self.rows == 1:
            return memory[self.start : self.stop]
        return memory.as_strided((self.rows, run), (run + self.pad, 1), self.start)

    def reading(self) -> Job:
        run = self.stop - self.start
        return Job("", torch.uint8, Region(0, max(run, 1), self.rows, run), self.storage, self.start, pad=self.pad)


class Block(NamedTuple):
    """A region of a checkpoint tensor, which this rank holds in `storage` from byte `at`."""

    region: Region
    storage: UntypedStorage
    at: int
    copies: int = 1
    """For the first block of a region, how many there are on all ranks. For the others, 0."""
    pad: int = 0
    """The bytes between two rows in `storage`, as in experts that are padded to a kernel's width."""

    @property
    def span(self) -> Span:
        if self.pad:
            return Span(self.storage, self.at, self.at + self.region.run, self.region.rows, self.pad)
        return Span(self.storage, self.at, self.at + self.region.nbytes)


class Share(NamedTuple):
    """A rank's part of a digest. Over all ranks, `skew` adds up to zero when replicated elements are equal."""

    digest: int = 0
    skew: int = 0

    @classmethod
    def of(cls, digest: int, copies: int) -> "Share":
        """For elements with this digest. `copies` is that of their `Block`."""
        return cls(digest if copies else 0, (1 - copies) * digest % MODULUS)

    @classmethod
    def sum(cls, shares: Iterable["Share"]) -> "Share":
        digest = skew = 0
        for share in shares:
            digest, skew = digest + share[0], skew + share[1]
        return cls(digest % MODULUS, skew % MODULUS)


@dataclass(frozen=True)
class Plan:
    """One rank's blocks of each tensor. It is made at start-up and never changes, so any thread may read it."""

    specs: Mapping[str, Spec]
    blocks: Mapping[str, Sequence[Block]]
    """Only for tensors that the ranks together hold whole and unchanged. Empty for one that other ranks hold."""

    @functools.cached_property
    def contents(self) -> dict[UntypedStorage, list[tuple[str, Span]]]:
        contents = defaultdict(list)
        for name, blocks in self.blocks.items():
            for block in blocks:
                contents[block.storage].append((name, block.span))
        return dict(contents)

    @functools.cached_property
    def elsewhere(self) -> frozenset[str]:
        return frozenset(name for name, blocks in self.blocks.items() if not blocks)

    @functools.cached_property
    def table(self) -> PlanTable:
        return PlanTable(self.specs, self.blocks)

    def gaps(self, storage: UntypedStorage, but: frozenset[str] = frozenset()) -> list[Span]:
        """The bytes that no tensor fills, such as padding, and those of the tensors in `but`.

        All bytes between a block's rows count, even if another tensor lies there.
        """
        filled = [span for name, span in self.contents.get(storage, ()) if name not in but]
        gaps, at = [span.between_rows for span in filled if span.rows > 1], 0
        for start, stop in [*sorted((span.start, span.end) for span in filled), (storage.nbytes(), 0)]:
            if start > at:
                gaps.append(Span(storage, at, start))
            at = max(at, stop)
        return gaps

    def fetch(self, name: str) -> torch.Tensor:
        """The bytes of the whole tensor, with zeros for what other ranks contribute."""
        whole = torch.zeros(self.specs[name].nbytes, dtype=torch.uint8)
        for block in self.blocks[name]:
            if block.copies:
                offset, stride, rows, run = block.region
                whole.as_strided((rows, run), (stride, 1), offset).copy_(block.span.view().view(rows, run))
        return whole


def share_out(
    specs: Mapping[str, Spec], mine: Mapping[str, list[Block]], regions: Sequence[Mapping[str, list[Region]]], rank: int
) -> Plan:
    """Make this rank's plan, given every rank's regions, so that each element counts once in a digest."""
    blocks = {}
    for name, spec in specs.items():
        copies = Counter(_merged(region) for theirs in regions for region in theirs.get(name, ()))
        if sum(region.nbytes for region in copies) != spec.nbytes:
            continue
        for theirs in regions[:rank]:
            for region in theirs.get(name, ()):
                copies.pop(_merged(region), None)
        blocks[name] = [block._replace(copies=copies.pop(_merged(block.region), 0)) for block in mine.get(name, ())]
    return Plan(specs, blocks)


def _merged(region: Region) -> Region:
    """Adjacent rows as one run, so that a padded and a plain copy of the same bytes count as replicas."""
    return Region.dense(region.offset, region.nbytes) if region.stride == region.run else region
