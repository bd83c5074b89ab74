"""Rows of a table for what is not a run of a tensor's elements: a delta, and a box from a trainer's shard."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from liveweights.core import delta
from liveweights.core.digest import Job, Region, key_of
from liveweights.core.kernels import Array
from liveweights.core.tensors import Patch, Piece
from liveweights.worker.changes import Changes
from liveweights.worker.plan import Plan, Span
from liveweights.worker.plan_table import PlanTable


class BlockBox(NamedTuple):
    """A region of a tensor that lies within `plan.blocks[name][block]`. `data` holds its rows, one after another."""

    name: str
    block: int
    region: Region
    data: torch.Tensor


class PatchedPart(NamedTuple):
    """Part of a block with a delta applied, and the row that stages those values."""

    block: int
    row: tuple[int, ...]
    values: torch.Tensor


def patched(patch: Patch, plan: PlanTable, staged: Changes | None, limit: int) -> Iterator[PatchedPart]:
    """This rank's new values, about `limit` bytes at a time. The delta's base is what is `staged`, or else is live."""
    indices, steps = delta.decode(patch.blob, patch.spec)
    key = key_of(patch.name, patch.spec.dtype)
    for block in plan.blocks_of(patch.name):
        for job in _cut(plan.jobs[block], limit):
            span, pitch = Span.of(job), job.region.run + job.pad
            if staged:
                values = staged.read(span)
                staged.forget(span)
            else:
                values = Span(span.storage, span.start, span.end).view().clone()
            _add_steps(values, job, indices, steps)
            yield PatchedPart(block, (job.at, pitch, values.data_ptr(), pitch, *job.region, *key, 0), values)


def box_rows(box: BlockBox, plan: Plan) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each with the number of its block in the plan's table. A block that repeats another's place has none."""
    places = [(each.region, each.storage, each.at, each.pad) for each in plan.blocks[box.name]]
    if places.index(places[box.block]) < box.block:
        return
    number = plan.table.blocks_of(box.name)[len(set(places[: box.block]))]
    job, (offset, stride, rows, run) = plan.table.jobs[number], box.region
    held, pitch, size = job.region, job.region.run + job.pad, job.dtype.itemsize
    row, column = divmod(offset - held.offset, held.stride) if held.rows > 1 else (0, offset - held.offset)
    if column + run <= held.run and (held.rows == 1 or rows == 1 or stride % held.stride == 0):
        place = job.at + row * pitch + column, stride if held.rows == 1 else stride // held.stride * pitch
        yield number, (*place, box.data.data_ptr(), run, *box.region, *key_of(box.name, job.dtype), 0)
        return
    for row, data in enumerate(box.data.view(torch.uint8).view(rows, run)):  # Its runs cross the block's rows.
        source = Piece(box.name, (), (offset + row * stride) // size, data.view(job.dtype))
        yield from ((number, each) for each in job._replace(source=source).rows(0))


def _cut(job: Job, limit: int) -> Iterator[Job]:
    offset, stride, rows, run = job.region
    if rows == 1:
        for done in range(0, run, limit):
            yield job._replace(region=Region.dense(offset + done, min(limit, run - done)), at=job.at + done, pad=0)
        return
    step = max(1, limit // run)
    for row in range(0, rows, step):
        region = Region(offset + row * stride, stride, min(step, rows - row), run)
        yield job._replace(region=region, at=job.at + row * (run + job.pad))


def _add_steps(values: torch.Tensor, job: Job, indices: Array, steps: Array) -> None:
    size = job.dtype.itemsize
    offset, stride, run = job.region.offset // size, job.region.stride // size, job.region.run // size
    low, high = np.searchsorted(indices, (offset, offset + (job.region.rows - 1) * stride + run))
    places, steps = indices[low:high] - offset, steps[low:high]
    if job.region.rows > 1:
        rows, columns = np.divmod(places, stride)
        places, steps = (rows * (run + job.pad // size) + columns)[columns < run], steps[columns < run]
    if values.is_cpu:
        delta.add_steps(values.numpy().view(steps.dtype), places, steps)
    else:
        signed = torch.from_numpy(steps.view(f"i{size}")).to(values.device)
        values.view(signed.dtype).index_add_(0, torch.from_numpy(places).to(values.device), signed)
