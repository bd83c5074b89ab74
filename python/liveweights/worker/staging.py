"""Writing an update by the copy plan, and what every way of writing one shares."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Set

import numpy as np
import torch

from liveweights.core import table
from liveweights.core.digest import FUSED_CAST, key_of, scan
from liveweights.core.kernels import Array
from liveweights.core.tensors import Packed, Patch, Piece
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Method
from liveweights.states import Staged, advance
from liveweights.worker.changes import Changes
from liveweights.worker.intake import not_finite
from liveweights.worker.model import span_of
from liveweights.worker.parts import BlockBox, PatchedPart, box_rows, patched
from liveweights.worker.plan import Share, Span
from liveweights.worker.plan_table import PlanTable, Rows
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow

__all__ = ["BetweenSteps", "BlockBox", "ByPlan", "Staging"]

BetweenSteps = Callable[[Callable[[], None]], None]
"""Runs a function on the scheduler's thread, between two forward steps, and waits for it."""

# Patched values wait for one call of the kernel, and should still be in the cache by then.
_PATCHED_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}


class Shares(MutableMapping[str, Share]):
    """This rank's part of the digest of each tensor that was hashed as it was staged, in arrays that a kernel fills."""

    def __init__(self, plan: PlanTable) -> None:
        self._plan = plan
        self.sums, self.known = np.zeros((len(plan.names), 2), np.uint64), np.zeros(len(plan.names), np.bool_)

    def __getitem__(self, name: str) -> Share:
        if not self.known[number := self._plan.index[name]]:
            raise KeyError(name)
        return Share._make(self.sums[number].tolist())

    def __setitem__(self, name: str, share: Share) -> None:
        number = self._plan.index[name]
        self.sums[number], self.known[number] = np.array(share, np.uint64), True

    def __delitem__(self, name: str) -> None:
        self.known[self._plan.index[name]] = False

    def __iter__(self) -> Iterator[str]:
        return (self._plan.names[number] for number in np.flatnonzero(self.known))

    def __len__(self) -> int:
        return int(self.known.sum())

    def clear(self) -> None:
        self.known[:] = False


class Staging(abc.ABC):
    """Owns the writes of one transaction on one rank, and knows how far they have got.

    It runs on a helper thread. Only `commit`, `abort` and what is passed to `between_steps` run on the scheduler's.
    """

    method: Method

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        self.served, self.plan, self.shadow, self.between_steps = served, served.survey.plan, shadow, between_steps
        self.state = Staged.NOTHING
        self.shares = Shares(self.plan.table)
        self._faulty: set[str] = set()

    @functools.cached_property
    def changes(self) -> Changes:
        return Changes(self.shadow, self.plan.table.storages)

    @property
    def copies_only(self) -> Set[str]:
        """The tensors that need nothing but the copy plan, and so may go to `write_packed` in place of `write`."""
        return frozenset()

    @abc.abstractmethod
    def write(self, pieces: list[Piece]) -> None: ...

    def write_packed(self, packed: Packed) -> None:
        """Whole tensors in their served dtypes, with no Python for any one of them."""
        plan = self.plan.table
        memory, tensors = packed.memory.to(plan.device), plan.indices(packed.names)
        self._start(tensors)
        self._write(plan.rows(tensors, memory.data_ptr() + packed.offsets))
        self._require_finite(packed.names)

    def patch(self, patches: list[Patch]) -> None:
        message = f"{patches[0].name}: a delta needs a copy plan, and staging is by {self.method}."
        raise UpdateRefused(message, Kind.BASE)

    def put(self, span: Span, data: torch.Tensor) -> None:
        """Stage a contiguous tensor as the new bytes of a span of live memory. They are neither hashed nor checked."""
        data, run = data.to(span.storage.device), span.stop - span.start
        assert data.is_contiguous() and data.nbytes == span.rows * run
        row = span.start, run + span.pad, data.data_ptr(), run, 0, run, span.rows, run, *key_of("", torch.uint8), 0
        self._enter_writing()
        self.changes.forget(span)
        self.changes.write(table.of([row]), np.array([self.changes.number(span.storage)]))

    def write_parameter(self, parameter: torch.Tensor, tensor: torch.Tensor) -> None:
        """Stage new values for one of the model's own tensors, which may have any strides."""
        self.flush()
        if not parameter.numel():
            return
        span = span_of(parameter)
        values = self.changes.read(span).clone()
        values.view(parameter.dtype).as_strided(parameter.shape, parameter.stride()).copy_(tensor)
        self.put(span, values)
        for name in {name for name, _ in self.plan.contents.get(span.storage, ())}:
            self._hash_staged(name)

    def checksum(self, name: str) -> object:
        """Stands for the values that were last written under this name."""
        return self.shares.get(name)

    def flush(self) -> None:  # noqa: B027
        """Write whatever is still waiting for a fuller batch."""

    @abc.abstractmethod
    def finish(self) -> Share | None:
        """Complete what is staged, and return this rank's share of the whole model's digest."""

    def commit(self) -> None:
        if self.state is Staged.IN_SHADOW:
            self._exchange(Staged.EXCHANGED)

    def abort(self) -> None:
        """This may follow `commit`, when another rank's has failed."""
        if self.state is Staged.EXCHANGED:
            self._exchange(Staged.IN_SHADOW)

    def _enter(self, state: Staged) -> None:
        self.state = advance(self.state, state)

    def _enter_writing(self) -> None:
        self._enter(Staged.TORN if self.method == "in_place" else Staged.IN_SHADOW)

    def _exchange(self, afterwards: Staged) -> None:
        self._enter(Staged.TORN)
        self.changes.exchange()
        self._enter(afterwards)

    def _copy_by_plan(self, pieces: list[Piece]) -> None:
        """Cast, copy, hash and check for NaN in one pass."""
        if not pieces:
            return
        plan, names = self.plan.table, set[str]()
        for count, piece in enumerate(pieces):
            if piece.start == 0 and piece.name in names:  # Its later values must not share a call with the earlier.
                self._copy_by_plan(pieces[:count])
                return self._copy_by_plan(pieces[count:])
            names.add(piece.name)
        self._start(plan.indices(piece.name for piece in pieces if piece.start == 0))
        sources = [self._for_kernel(piece) for piece in pieces if plan.blocks_of(piece.name)]
        jobs = ((b, plan.jobs[b]._replace(source=piece)) for piece in sources for b in plan.blocks_of(piece.name))
        self._write(_rows_of((block, row) for block, job in jobs for row in job.rows(0)))
        self._require_finite(names)

    def _for_kernel(self, piece: Piece) -> Piece:
        data, dtype, device = piece.data, self.plan.specs[piece.name].dtype, self.plan.table.device
        if data.device == device and (data.dtype == dtype or (data.dtype, dtype) == FUSED_CAST):
            return piece
        return piece._replace(data=data.to(device, dtype))

    def _start(self, tensors: Array) -> None:
        """Before the first piece of each of these, which replaces whatever was staged under its name."""
        plan = self.plan.table
        for number in tensors[self.shares.known[tensors]].tolist() if self.shadow.journals else ():
            for block in plan.blocks_of(plan.names[number]):
                self.changes.forget(Span.of(plan.jobs[block]))
        self.shares.sums[tensors], self.shares.known[tensors] = 0, True
        if self._faulty:
            self._faulty.difference_update(plan.names[number] for number in tensors)

    def _write(self, rows: Rows) -> None:
        """Stage rows of the plan, add up their digests, and note the tensors that hold NaN or infinity."""
        if len(rows.blocks):
            plan = self.plan.table
            self._enter_writing()
            digests, finite = self.changes.write(rows.table, plan.storage_of[rows.blocks])
            plan.add_shares(self.shares.sums, rows.blocks, digests)
            self._faulty.update(plan.names[number] for number in plan.tensor_of[rows.blocks[~finite]])

    def _require_finite(self, names: Iterable[str] | None = None) -> None:
        """Of these tensors, or of all."""
        if faulty := self._faulty and self._faulty.intersection(self._faulty if names is None else names):
            raise not_finite(name := min(faulty, key=self.plan.table.index.__getitem__), self.plan.specs[name].dtype)

    def _hash_staged(self, name: str) -> None:
        plan, blocks = self.plan.table, self.plan.table.blocks_of(name)
        copies = [(job, self.changes.read(Span.of(job))) for job in plan.jobs[blocks.start : blocks.stop]]
        scans = scan([job._replace(storage=c.untyped_storage(), at=int(c.storage_offset())) for job, c in copies])
        self.shares[name] = Share()
        plan.add_shares(self.shares.sums, np.array(blocks, np.int64), np.array([s.digest for s in scans], np.uint64))

    def _total(self) -> Share:
        """Tensors that this update has not written are read from serving memory."""
        plan, manifest, known = self.plan.table, self.served.survey.manifest, self.shares.known
        is_required = np.ones_like(known)
        is_required[plan.indices(manifest.optional & plan.index.keys())] = False
        unwritten = plan.read(np.flatnonzero(is_required & ~known))
        return Share._make(np.concatenate([self.shares.sums[is_required & known], unwritten]).sum(axis=0).tolist())


class ByPlan(Staging):
    """Stages this rank's slice of each tensor straight from the bucket. The model's loader is not called."""

    method: Method = "plan"

    @property
    def copies_only(self) -> Set[str]:
        return self.plan.blocks.keys()

    def write(self, pieces: list[Piece]) -> None:
        self._copy_by_plan(pieces)

    def write_boxes(self, boxes: list[BlockBox]) -> None:
        """The caller sees to it that each element of a block comes exactly once in a transaction."""
        plan = self.plan.table
        tensors = plan.indices(box.name for box in boxes)
        self._start(tensors[~self.shares.known[tensors]])
        boxes = [box._replace(data=box.data.to(plan.device)) for box in boxes]
        self._write(_rows_of(pair for box in boxes for pair in box_rows(box, self.plan)))
        self._require_finite()

    def patch(self, patches: list[Patch]) -> None:
        """Values that are not finite are refused only at the end, since a later version's delta may replace them."""
        plan, waiting = self.plan.table, list[PatchedPart]()
        limit, nbytes = _PATCHED_BYTES["cpu" if plan.device.type == "cpu" else "cuda"], 0
        for patch in (patch for patch in patches if patch.blob):
            if is_staged := patch.name in self.shares:  # By an earlier version's delta, in the same update.
                self._write_patched(waiting)
            self.shares[patch.name] = Share()
            self._faulty.discard(patch.name)
            for part in patched(patch, plan, self.changes if is_staged else None, limit):
                waiting.append(part)
                if (nbytes := nbytes + part.values.nbytes) >= limit:
                    self._write_patched(waiting)
                    nbytes = 0
        self._write_patched(waiting)

    def finish(self) -> Share | None:
        self._require_finite()
        self.changes.complete()
        return self._total()

    def _write_patched(self, parts: list[PatchedPart]) -> None:
        self._write(_rows_of((part.block, part.row) for part in parts))
        parts.clear()


def _rows_of(pairs: Iterable[tuple[int, tuple[int, ...]]]) -> Rows:
    """From each row with the number of its block."""
    pairs = list(pairs)
    return Rows(table.of([row for _, row in pairs]), np.array([block for block, _ in pairs], np.int64))
