"""The checks on a stream of buckets, which leave pieces under the manifest's own names."""

import math
from collections import defaultdict
from collections.abc import Set

import numpy as np
import torch

from liveweights.core import digest
from liveweights.core.digest import Job
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Bucket, Packed, Patch, Piece, Spec
from liveweights.errors import Kind, UpdateRefused, some


class Intake:
    """Owns what one transaction's checks must remember from bucket to bucket. It runs on the helper thread.

    Names, shapes and dtypes are checked here. Values are checked in the pass that copies them.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.ignored: set[str] = set()
        self.nbytes = self.patches = 0
        self._tied = {*manifest.aliases, *manifest.aliases.values()}
        self._tied_digests: dict[str, int] = defaultdict(int)
        self._unfinished: dict[str, tuple[Spec, int]] = {}

    def sort_out(self, bucket: Packed, wanted: Set[str]) -> tuple[Packed, Bucket]:
        """Accept the `wanted` tensors that are whole and just as the manifest has them. The rest is for `accept`."""
        names, specs = bucket.names, self.manifest.specs
        is_plain, distinct = bucket.is_whole.copy(), set(names)
        # Tensors are looked at one by one only in a bucket that is not all as expected.
        if list(map(specs.get, names)) != bucket.specs or not wanted >= distinct:
            is_plain &= [specs.get(n) == spec and n in wanted for n, spec in zip(names, bucket.specs, strict=True)]
        if len(distinct) < len(names):
            is_plain[:] = False
        elif special := distinct.intersection([*self._tied, *self._unfinished]):
            is_plain &= np.array([name not in special for name in names])
        self.nbytes += int(bucket.sizes[is_plain].sum())
        return (bucket, []) if is_plain.all() else (bucket.where(is_plain), list(bucket.where(~is_plain)))

    def accept(self, bucket: Bucket) -> Bucket:
        """Raises, or returns the bucket with fused tensors split, tied ones renamed and ignored ones left out."""
        specs = {item.name: item.spec for item in bucket}
        if len(specs) < len(bucket):  # A name came twice, perhaps in two shapes.
            for item in bucket:
                self.manifest.check({item.name: item.spec})
        for name in self._unfinished:
            specs.pop(name, None)
        self.manifest.check(specs)
        accepted: Bucket = []
        for item in bucket:
            self.nbytes += item.data.nbytes if isinstance(item, Piece) else len(item.blob)
            if isinstance(item, Piece):
                self._check_order(item)
            if item.name in self.manifest.ignored:
                self.ignored.add(item.name)
            else:
                accepted += self._split(item) if isinstance(item, Piece) else [self._check_patch(item)]
        return accepted

    @property
    def is_between_tensors(self) -> bool:
        return not self._unfinished

    def finish(self) -> None:
        if self._unfinished:
            raise UpdateRefused(f"The update ended in the middle of {some(self._unfinished)}.", Kind.INCOMPLETE)

    def forget_ties(self) -> None:
        """Tied tensors that come from now on are not compared with those that came before."""
        self._tied_digests.clear()

    def cast(self, piece: Piece) -> Piece:
        spec = self.manifest.specs.get(piece.name)
        return piece if not spec or spec.dtype == piece.data.dtype else piece._replace(data=piece.data.to(spec.dtype))

    def _check_order(self, piece: Piece) -> None:
        """Pieces come in order. One that starts at 0 begins its tensor again, as a retry does."""
        sent, end = piece.spec, piece.start + piece.data.numel()
        spec, expected = self._unfinished.pop(piece.name, (sent, 0))
        if piece.start not in (0, expected) or spec != sent or end > spec.numel:
            raise UpdateRefused(
                f"{piece.name}: expected elements from {expected}, got {piece.start} to {end}.", Kind.SHAPE
            )
        if end < spec.numel:
            self._unfinished[piece.name] = spec, end

    def _split(self, piece: Piece) -> list[Piece]:
        parts = self.manifest.parts(piece.name) or [piece.name]
        if len(parts) == 1:
            renamed = piece if parts[0] == piece.name else piece._replace(name=parts[0])
            if piece.name in self._tied:
                self._check_tie(piece.name, renamed)
            return [renamed]
        pieces, first = [], 0
        for part in parts:
            shape = self.manifest.specs[part].shape
            low = max(first, piece.start)
            high = min(first + math.prod(shape), piece.start + len(piece.data))
            if low < high:
                pieces.append(Piece(part, shape, low - first, piece.data[low - piece.start : high - piece.start]))
            first += math.prod(shape)
        return pieces

    def _check_tie(self, sent_as: str, piece: Piece) -> None:
        so_far = self._tied_digests[sent_as] if piece.start else 0
        self._tied_digests[sent_as] = (so_far + digest.scan([Job.reading(self.cast(piece))])[0].digest) % digest.MODULUS
        if piece.start + len(piece.data) < piece.spec.numel:
            return
        for other, value in self._tied_digests.items():
            if self.manifest.parts(other) == [piece.name] and value != self._tied_digests[sent_as]:
                raise UpdateRefused(
                    f"{sent_as} and {other} are tied in this model, but their values differ.", Kind.TIED
                )

    def _check_patch(self, patch: Patch) -> Patch:
        parts = self.manifest.parts(patch.name)
        if len(parts) != 1 or patch.spec != self.manifest.specs[parts[0]]:
            raise UpdateRefused(f"{patch.name}: a delta needs the checkpoint's name and the served dtype.", Kind.BASE)
        self.patches += 1
        return patch._replace(name=parts[0])


def require_finite(jobs: list[Job]) -> list[int]:
    """Run the jobs, and return their digests."""
    scans = digest.scan(jobs)
    for job, result in zip(jobs, scans, strict=True):
        if not result.finite:
            raise not_finite(job.name, job.dtype)
    return [result.digest for result in scans]


def not_finite(name: str, dtype: torch.dtype) -> UpdateRefused:
    return UpdateRefused(f"{name}: holds NaN or infinity as {dtype}; expected finite values.", Kind.FINITE)
