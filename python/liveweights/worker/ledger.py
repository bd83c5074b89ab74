"""Digests of the tensors that cannot be read back, such as bf16 weights that the server has quantized.

For each, the ledger has the digest of what was loaded, and a fingerprint of the serving memory that this became.
Reading the tensor is hashing that memory again: the digest holds only while the fingerprint does.
"""

from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
import torch

from liveweights.core.digest import MODULUS
from liveweights.worker.model import fingerprints, span_of
from liveweights.worker.plan import Share, Span
from liveweights.worker.twin import TensorGroup, Twin

Digests = dict[str, int | None]
"""None where it is not known what was loaded."""
CHANGED = Share(skew=1)
"""The share of a tensor whose memory something else has written. No digest comes of it."""


class Ledger:
    """Owns one rank's table. That is staged like a weight, so a commit, an abort and a rollback all keep it true.

    Any thread may read it.
    """

    def __init__(self, twin: Twin, groups: Iterable[TensorGroup], copies: Mapping[str, int]) -> None:
        """`copies` has all ranks' names. Its values are those of `Block.copies`, or -1 where this rank has no part."""
        self.copies, self._twin = copies, twin
        self.names = {group: names for group in groups if (names := [each for each in group.names if each in copies])}
        starts = np.cumsum([0, *map(len, self.names.values())]).tolist()
        self._rows = {group: slice(*starts[index : index + 2]) for index, group in enumerate(self.names)}
        # A row has the fingerprint, the digest, and whether that is known.
        self.table = torch.zeros(starts[-1], 3, dtype=torch.int64, device=twin.device)

    def start(self, digests: Mapping[str, int]) -> None:
        """Note that serving memory was loaded from tensors with these digests."""
        for group, rows in self._rows.items():
            self.table[rows] = self.entry(group, self._live_spans(group), digests)[1]

    def entry(
        self, group: TensorGroup, outputs: Sequence[Span], digests: Mapping[str, int | None]
    ) -> tuple[Span, torch.Tensor]:
        """A place in the table, and what to stage there along with these outputs."""
        seal = _seal(outputs)
        rows = [(seal, digests.get(name) or 0, digests.get(name) is not None) for name in self.names[group]]
        return span_of(self.table[self._rows[group]]), torch.from_numpy(np.array(rows, np.uint64).view(np.int64))

    def read(self, group: TensorGroup) -> Digests | None:
        """Of serving memory. None if that is no longer what was loaded."""
        rows = self.table[self._rows[group]].cpu().numpy().view(np.uint64).tolist()
        if rows[0][0] != _seal(self._live_spans(group)):
            return None
        return {name: row[1] if row[2] else None for name, row in zip(self.names[group], rows, strict=True)}

    def shares(self, staged: Mapping[TensorGroup, Digests | None]) -> dict[str, Share | None]:
        """For every rank's names, in the same order on all. Groups that are not `staged` are read."""
        shares: dict[str, Share | None] = dict.fromkeys(self.copies, Share())
        for group, names in self.names.items():
            digests = staged[group] if group in staged else self.read(group)
            for name in names:
                shares[name] = CHANGED if digests is None else self._share(name, digests[name])
        return shares

    def add_to(
        self, planned: Share | None, required: Set[str], staged: Mapping[TensorGroup, Digests | None]
    ) -> Share | None:
        """This rank's share of the whole model's digest, from that of the tensors with a copy plan."""
        shares = [planned, *(share for name, share in self.shares(staged).items() if name in required)]
        return None if None in shares else Share.sum(filter(None, shares))

    def _share(self, name: str, digest: int | None) -> Share | None:
        return None if digest is None else Share.of(digest, self.copies[name])

    def _live_spans(self, group: TensorGroup) -> list[Span]:
        return list(map(span_of, self._twin.live_tensors(group.outputs).values()))


def _seal(outputs: Sequence[Span]) -> int:
    """Never 0, which a new table holds."""
    return (sum((2 * index + 1) * each for index, each in enumerate(fingerprints(outputs))) + 1) % MODULUS or 1
