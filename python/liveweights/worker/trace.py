"""Find out where a model's own loader puts each checkpoint tensor, by giving it tensors without values.

A tensor subclass sees its operations on whichever thread they run, which a dispatch mode does not: DeepSeek's loader
copies on a thread pool.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from liveweights.core.digest import Region
from liveweights.core.tensors import Spec
from liveweights.worker.model import Model, all_tensors
from liveweights.worker.plan import Block

logger = logging.getLogger(__name__)

aten = torch.ops.aten
_CPU = torch.device("cpu")
Part = tuple[str, torch.Tensor]
"""A checkpoint name, and a meta view whose offset and strides select from that tensor."""


@dataclass
class Trace:
    """Where the loader has put each tensor so far. It is filled at start-up, on whichever threads the loader uses."""

    blocks: dict[str, list[Block]] = field(default_factory=lambda: defaultdict(list))
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    """Tensors that reach the model through anything but a plain copy."""
    reached: dict[str, set[UntypedStorage]] = field(default_factory=lambda: defaultdict(set))
    """The memory that each tensor, or anything computed from it, was written to."""
    has_failed: bool = False

    def record(self, target: torch.Tensor, parts: Sequence[Part]) -> None:
        memory = _region(target, target.element_size())
        if memory is None or target.numel() != sum(view.numel() for _, view in parts):
            self.computed.update(name for name, _ in parts)
            return
        at, pad = memory.offset, memory.stride - memory.run if memory.rows > 1 else 0
        for name, view in parts:
            region = _region(view, target.element_size())
            if region and pad:
                region = _in_rows_of(region, memory.run)
            if region is None or self.dtypes.setdefault(name, target.dtype) != target.dtype:
                self.computed.add(name)
            elif region.nbytes:
                self.blocks[name].append(Block(region, target.untyped_storage(), at, pad=pad))
                at += region.nbytes + region.rows * pad


def trace(model: Model, specs: Mapping[str, Spec], likely_unused: Set[str] = frozenset()) -> Trace:
    """Whatever the loader does besides moving these tensors, such as zeroing padding, really happens."""
    result, given = Trace(), set()

    def probes() -> Iterator[tuple[str, torch.Tensor]]:
        for name, spec in specs.items():
            given.add(name)
            view = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
            yield name, _Probe(result, view, [(name, view)], frozenset([name]))

    # A loader that cannot do without a tensor's values is given the rest again.
    remaining = probes()
    while True:
        count = len(given)
        try:
            model.load(remaining)
            break
        except Exception:  # A loader may do anything with its tensors. The proof checks what was recorded until then.
            logger.info("The loader cannot be traced to its end.", exc_info=not result.has_failed)
            result.has_failed = True
            if len(given) in (count, len(specs)):
                break
    if result.has_failed:
        result.computed.update(specs.keys() - result.reached.keys() - likely_unused)
    # A tensor that the loader keeps, and never copies, would otherwise pass for one that it ignores.
    kept = (tensor for tensor in all_tensors(model.modules) if isinstance(tensor, _Probe))
    result.computed.update(name for probe in kept for name in probe.sources)
    return result


class _Probe(torch.Tensor):
    """Stands for its `parts` stacked along the first axis, or with none for a value computed from `sources`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    findings: Trace
    like: torch.Tensor
    parts: list[Part]
    sources: frozenset[str]

    def __new__(cls, trace: Trace, like: torch.Tensor, parts: list[Part], sources: frozenset[str]) -> "_Probe":
        probe = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), storage_offset=like.storage_offset(), dtype=like.dtype, device=_CPU
        )
        probe.findings, probe.like, probe.parts, probe.sources = trace, like, parts, sources
        return probe

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        probes = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Probe)]
        trace, parts = probes[0].findings, [part for probe in probes for part in probe.parts]
        sources = frozenset().union(*(probe.sources for probe in probes))
        target = kwargs.get("out", first)
        if func._schema.is_mutable and isinstance(target, torch.Tensor) and not isinstance(target, _Probe):
            for name in sources if target.numel() else ():
                trace.reached[name].add(target.untyped_storage())
        if func is aten.copy_.default and not isinstance(first, _Probe):
            trace.record(first, parts)
            return first
        if func in (aten.clone.default, aten._to_copy.default):
            return _Probe(trace, first.like, parts, sources)
        if func.is_view and len(parts) == 1:
            views = func(first.like, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: _Probe(trace, view, [(parts[0][0], view)], sources), views)
        if not (func is aten.cat.default and args[1:] in ((), (0,)) and len(parts) == len(first) == len(probes)):
            trace.computed.update(sources)
            parts = []
        if func is aten._local_scalar_dense.default:
            return 1
        if func._schema.is_mutable:
            return target
        args, kwargs = tree_map_only(torch.Tensor, _without_values, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda like: _Probe(trace, like, parts, sources), func(*args, **kwargs))


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.like if isinstance(tensor, _Probe) else torch.empty_like(tensor, device="meta")


def _in_rows_of(region: Region, run: int) -> Region | None:
    """The same bytes in rows of that length, if they can be cut so."""
    if region.rows == 1 and region.run % run == 0:
        return Region(region.offset, run, region.run // run, run)
    return region if region.run == run else None


def _region(view: torch.Tensor, size: int) -> Region | None:
    """The view as rows of consecutive elements, `size` bytes each, if it is that simple."""
    offset = int(view.storage_offset()) * size
    if view.is_contiguous():
        return Region.dense(offset, view.numel() * size)
    axes: list[tuple[int, int]] = []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = axes[-1][0] * length, stride
        elif length != 1:
            axes.append((length, stride))
    match axes:
        case [(rows, stride), (run, 1)] if stride > run:
            return Region(offset, stride * size, rows, run * size)
    return None
