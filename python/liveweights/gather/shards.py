"""A tensor as one rank holds it (whole, or as a DTensor, FSDP1 or ZeRO-3 shard), and how to read all of it."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Hashable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from liveweights.core import pages
from liveweights.core.tensors import Spec
from liveweights.gather.boxes import Box, flat_boxes

# Backends stage an all-gather in a buffer as large as its result, so a large tensor is gathered in parts.
_CPU_PART_BYTES = 1 << 20
_DEVICE_PART_BYTES = 64 << 20


class RankTensor:
    """A reference to a tensor in one trainer rank's memory. This class is for a whole one, and subclasses for shards.

    Tensors with equal `identity` are tied.
    """

    __slots__ = ("identity", "local", "spec")
    sharded = False
    copies = False  # Whether `read` gives new memory, which the caller may write to.
    resident = True  # Whether `local` holds this rank's values.

    def __init__(self, tensor: torch.Tensor) -> None:
        self.local = tensor
        self.spec = spec = Spec(tuple(tensor.shape), tensor.dtype)
        place = self.memory() if tensor.is_meta else tensor.data_ptr() or id(self)
        self.identity: Hashable = (place, spec, tensor.stride(), tensor.device)

    def read(self) -> torch.Tensor:
        """The whole tensor. Collective if `sharded`."""
        return self.local.detach()

    def boxes(self) -> list[Box] | None:
        """The values that this rank holds, each with its place. None if only `read` can give them."""
        return [Box((0,) * len(self.spec.shape), self.local.detach())]

    def groups(self) -> list[dist.ProcessGroup]:
        return []

    def memory(self) -> Hashable:
        """The same for all views that start at one place, such as a matrix and its transpose."""
        return self.local.untyped_storage()._cdata, self.local.storage_offset()


class InBoxes(RankTensor):
    """A tensor of a `Shards`. Only `Holdings` knows who has the rest of it, so it is read there."""

    sharded = copies = True

    def __init__(self, spec: Spec, boxes: list[Box]) -> None:
        self.spec, self._boxes, self.identity = spec, boxes, id(self)

    def boxes(self) -> list[Box]:
        return self._boxes


class _DTensor(RankTensor):
    """A shard under FSDP2 or tensor parallelism."""

    sharded = True

    def __init__(self, tensor: Any) -> None:
        from torch.distributed.tensor import Shard

        self._tensor = tensor = tensor.detach()
        self.local = tensor.to_local()
        self.spec = Spec.of(tensor)
        # Not by address: a rank whose shard is empty has none, and all ranks must see the same ties.
        self.identity = (self.memory(), self.spec, tensor.stride())
        self._split = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
        placements = [tensor.placements[dim] for dim in self._split]
        self.copies = placements == [Shard(0)] and type(placements[0]) is Shard and type(self.local) is torch.Tensor

    def read(self) -> torch.Tensor:
        mesh = self._tensor.device_mesh
        if not self.copies:
            return self._tensor.to(mesh.device_type).full_tensor()  # type: ignore[no-any-return]
        group = mesh.get_group(self._split[0])
        rows, *rest = self.spec.shape
        share = -(-rows // group.size()) * math.prod(rest)
        return _concatenate(self.local, share, self.spec, group, torch.device(mesh.device_type))

    def boxes(self) -> list[Box] | None:
        mesh = self._tensor.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return []
        runs = _runs(self.spec.shape, tuple(self._tensor.placements), tuple(mesh.shape), tuple(coordinate))
        if runs is None or type(self.local) is not torch.Tensor:
            return None
        if not (self.local.numel() or all(runs)):  # An empty shard can have any shape.
            return []
        if [sum(run[2] for run in axis) for axis in runs] != list(self.local.shape):
            return None
        return [
            Box(tuple(run[0] for run in corner), self.local[tuple(slice(at, at + n) for _, at, n in corner)])
            for corner in itertools.product(*runs)
        ]

    def groups(self) -> list[dist.ProcessGroup]:
        return [self._tensor.device_mesh.get_group(dim) for dim in self._split]


class _Zero3(RankTensor):
    """A ZeRO-3 partition. It is read directly, since `GatheredParameters` fails during a prefetch."""

    sharded = True

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self._group: Any = parameter.ds_process_group or dist.group.WORLD
        self.local = parameter.ds_tensor
        self.spec = Spec(tuple(parameter.ds_shape), parameter.dtype)
        self.identity = id(parameter)
        self.resident = parameter.ds_tensor.final_location != "nvme"
        self.copies = self.resident and self.local.dtype == parameter.dtype  # A partition may be quantized.

    def read(self) -> torch.Tensor:
        parameter = self._parameter
        if self.copies:
            return _concatenate(self.local, parameter.ds_tensor.ds_numel, self.spec, self._group, parameter.device)
        with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
            return parameter.detach()  # type: ignore[no-any-return]

    def boxes(self) -> list[Box] | None:
        if not self.copies:
            return None
        first = self._group.rank() * self._parameter.ds_tensor.ds_numel
        return flat_boxes(first, self.local.detach().view(-1)[: max(self.spec.numel - first, 0)], self.spec.shape)

    def groups(self) -> list[dist.ProcessGroup]:
        return [self._group]

    def memory(self) -> Hashable:
        return self.identity


class _Flat(RankTensor):
    """One parameter of an FSDP1 unit. `summon_full_params` would gather the unit, which may be the whole model."""

    sharded = copies = True

    def __init__(self, handle: Any, index: int, start: int) -> None:
        flat = handle.flat_param
        shard = getattr(flat, "_local_shard", flat).detach()  # Set at the first forward; always full precision.
        self._handle, self._start, self._share = handle, start, shard.numel()
        self._strides = flat._strides[index]
        self.spec = Spec(tuple(flat._shapes[index]), shard.dtype)
        self.identity = (id(flat), index)
        self._owners = handle.world_size if handle.uses_sharded_strategy else 1
        self._rank = handle.rank % self._owners
        span, offset = self._span(self._rank), start - self._rank * self._share
        self.local = shard[offset + span.start : offset + span.stop] if span.stop > span.start else shard[:0]
        # After `parameter.data = ...` the flat parameter is stale until the next forward.
        name, module, _ = flat._param_infos[index]
        own = module._parameters.get(name)
        if own is not None and Spec.of(own) == Spec.of(self.local) and handle.is_sharded(flat):
            self.local = own.detach()

    def _span(self, rank: int) -> slice:
        """The elements of this parameter that `rank` owns."""
        first = rank * self._share - self._start
        return slice(*(min(max(edge, 0), self.spec.numel) for edge in (first, first + self._share)))

    def read(self) -> torch.Tensor:
        whole = pages.empty(self.spec.numel, self.spec.dtype, self._handle.device)
        whole[self._span(self._rank)] = self.local
        for group in self.groups():
            for rank in range(self._owners):
                if (part := whole[self._span(rank)]).numel():
                    dist.broadcast(part.view(torch.uint8), group=group, group_src=rank)
        return whole.as_strided(self.spec.shape, self._strides)

    def boxes(self) -> list[Box] | None:
        if not torch.empty_strided(self.spec.shape, self._strides, device="meta").is_contiguous():
            return None
        return flat_boxes(self._span(self._rank).start, self.local.reshape(-1), self.spec.shape)

    def groups(self) -> list[dist.ProcessGroup]:
        return [self._handle.process_group] if self._owners > 1 else []

    def memory(self) -> Hashable:
        return self.identity


@functools.lru_cache(maxsize=1024)
def _runs(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> list[list[tuple[int, int, int]]] | None:
    """For each axis of a DTensor's shard, its runs of indices: the first in the tensor and in the shard, how many."""

    def chunk(indices: Any, count: int, number: int) -> Any:
        size = -(-len(indices) // count)
        return indices[number * size : (number + 1) * size]

    axes = [np.arange(length) for length in shape]
    for placement, count, number in zip(placements, mesh, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            # A strided shard is cut as if the later placements had come first, as when FSDP2 wraps TP.
            factor = int(getattr(placement, "split_factor", 1))
            parts = (chunk(axes[placement.dim], factor, part) for part in range(factor))
            axes[placement.dim] = np.concatenate([chunk(part, count, number) for part in parts])
        elif not placement.is_replicate():
            return None
    edges = ([*np.flatnonzero(np.diff(axis, prepend=-2) != 1).tolist(), len(axis)] for axis in axes)
    return [
        [(int(axis[at]), at, end - at) for at, end in itertools.pairwise(each)]
        for axis, each in zip(axes, edges, strict=True)
    ]


def _kind(tensor: object) -> type[RankTensor]:
    kind = type(tensor)
    if kind is torch.Tensor:
        return RankTensor
    if "ds_id" in getattr(tensor, "__dict__", ()):
        return _Zero3
    if kind is not torch.nn.Parameter:
        dtensors = sys.modules.get("torch.distributed.tensor")  # Slow to import, and without it there are none.
        if dtensors and isinstance(tensor, dtensors.DTensor):
            return _DTensor
    return RankTensor


def is_sharded(value: object) -> bool:
    return _kind(value) is not RankTensor


def wrap(tensor: torch.Tensor) -> RankTensor:
    return _kind(tensor)(tensor)


def flat_parameters(handle: Any) -> Iterator[tuple[torch.nn.Module, str, RankTensor]]:
    """The parameters that an FSDP1 unit has flattened, each with its module and its name there."""
    flat = handle.flat_param
    offsets = zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
    starts = [start for (start, _), padding in offsets if not padding]
    found = {}
    for index, (name, module, _) in enumerate(flat._param_infos):
        found[module, name] = _Flat(handle, index, starts[index])
        yield module, name, found[module, name]
    for shared in flat._shared_param_infos:
        yield shared.module, shared.param_name, found[shared.prim_module, shared.prim_param_name]


def _concatenate(
    local: torch.Tensor, share: int, spec: Spec, group: dist.ProcessGroup, device: torch.device
) -> torch.Tensor:
    """Join the ranks' shards, which have `share` elements each, or fewer at the end of the tensor."""
    mine = local.detach().reshape(-1).view(torch.uint8)
    whole = pages.empty(group.size() * share, spec.dtype, device).view(group.size(), share).view(torch.uint8)
    row = whole[group.rank()]
    row[: len(mine)] = mine
    step = max((_CPU_PART_BYTES if device.type == "cpu" else _DEVICE_PART_BYTES) // group.size(), 1)
    for start in range(0, len(row), step):
        dist.all_gather(list(whole[:, start : start + step]), row[start : start + step], group=group)
    return whole.view(-1)[: spec.nbytes].view(spec.dtype).view(spec.shape)


@contextlib.contextmanager
def deadline(groups: list[dist.ProcessGroup], seconds: float) -> Iterator[None]:
    """Shorten the groups' own timeouts, in case a rank fails between a vote and its collective."""
    limit = timedelta(seconds=seconds)
    with contextlib.ExitStack() as restore:
        for group in groups:
            before = group._get_backend(group._device_types[0]).options._timeout
            if before > limit:
                group.set_timeout(limit)
                restore.callback(group.set_timeout, before)
        yield
