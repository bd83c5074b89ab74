"""A rank's part of a checkpoint tensor, as boxes: a place in the tensor and a view of the trainer's memory."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from liveweights.core.digest import Region


class Shard(NamedTuple):
    """The box of the checkpoint tensor `name` that begins at the index `start`, and is as large as `data`."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: tuple[int, ...]
    data: torch.Tensor
    """With as many axes as the tensor, and any strides."""


@dataclass(frozen=True)
class Shards:
    """Weights that every rank of the default process group publishes, each with the boxes that it holds.

    A rank may hold any number of boxes of a tensor, or none. Two boxes are either apart or the same box, and then
    they are replicas, whose values must be equal.
    """

    shards: Sequence[Shard]
    config: Mapping[str, Any] = field(default_factory=dict)
    """The model's config.json, to be checked against the server's."""


class Box(NamedTuple):
    """A `Shard` of a tensor that is known from the context."""

    start: tuple[int, ...]
    data: torch.Tensor


def as_regions(box: Box, shape: Sequence[int], size: int) -> Iterator[tuple[Region, torch.Tensor]]:
    """A box as rows of bytes in a tensor with elements of `size` bytes, each with a view of its values as a matrix."""
    data, strides = box.data, _strides(shape)
    if not data.numel():
        return
    axes: list[tuple[int, int, int]] = []  # The length, and the stride in the whole tensor and in `data`.
    for length, outer, inner in zip(data.shape, strides, data.stride(), strict=True):
        if axes and axes[-1][1:] == (length * outer, length * inner):
            axes[-1] = axes[-1][0] * length, outer, inner
        elif length > 1:
            axes.append((length, outer, inner))
    run, _, across = axes.pop() if axes and axes[-1][1] == 1 else (1, 1, 1)
    rows, stride, down = axes.pop() if axes else (1, run, run)
    first = sum(map(operator.mul, box.start, strides))
    for index in itertools.product(*(range(axis[0]) for axis in axes)):
        offset, at = (sum(step * axis[side] for step, axis in zip(index, axes, strict=True)) for side in (1, 2))
        region = Region((first + offset) * size, stride * size, rows, run * size)
        yield region, data.as_strided((rows, run), (down, across), int(data.storage_offset()) + at)


def flat_boxes(first: int, data: torch.Tensor, shape: Sequence[int]) -> list[Box]:
    """Consecutive elements from the flat index `first`, as ZeRO-3 and FSDP1 hold them."""
    if not shape:
        return [Box((), data.view(()))] if len(data) else []
    boxes, strides = [], _strides(shape)
    while len(data):
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= len(data))
        start = _unravel(first, shape)
        length = min(len(data) // strides[axis], shape[axis] - start[axis])
        count = length * strides[axis]
        boxes.append(Box(start, data[:count].view(*[1] * axis, length, *shape[axis + 1 :])))
        first, data = first + count, data[count:]
    return boxes


def seen_through(view: torch.Tensor, shape: Sequence[int], boxes: Sequence[Box]) -> list[Box] | None:
    """The boxes of a contiguous tensor as boxes of a view of it. None unless that only slices and reorders axes."""
    strides, corner = _strides(shape), _unravel(int(view.storage_offset()), shape)
    by_stride = {stride: axis for axis, stride in enumerate(strides) if shape[axis] > 1}
    lengths, axes = [1] * len(shape), list[int | None]()
    for length, stride in zip(view.shape, view.stride(), strict=True):
        axes.append(axis := by_stride.pop(stride, None) if length > 1 else None)
        if axis is not None and corner[axis] + length <= shape[axis]:
            lengths[axis] = length
        elif length != 1:
            return None
    seen = []
    for start, data in boxes:
        low = list(map(max, start, corner))
        high = list(map(min, map(operator.add, start, data.shape), map(operator.add, corner, lengths)))
        if all(map(operator.lt, low, high)):
            at = int(data.storage_offset()) + sum(map(operator.mul, map(operator.sub, low, start), data.stride()))
            place = tuple(0 if axis is None else low[axis] - corner[axis] for axis in axes)
            size = [1 if axis is None else high[axis] - low[axis] for axis in axes]
            seen.append(
                Box(place, data.as_strided(size, [1 if axis is None else data.stride(axis) for axis in axes], at))
            )
    return seen


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _unravel(index: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(index // stride % length for stride, length in zip(_strides(shape), shape, strict=True))
