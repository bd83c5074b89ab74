"""What each trainer rank does while rank 0 delivers: it takes part in gathering, or sends its own shards."""

import functools
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from liveweights.core.tensors import Spec, dtype_name, parse_dtype
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import shards
from liveweights.gather.boxes import Box, Shards
from liveweights.gather.holdings import Holdings
from liveweights.gather.lora import LoraWeight
from liveweights.gather.module import CheckpointTensor, Converted
from liveweights.gather.ranks import JointCall
from liveweights.gather.selection import Selection
from liveweights.gather.shards import InBoxes, RankTensor

Assist = Callable[["Joint", Any], None]
"""Carries out, on a rank other than 0, an order that rank 0 gave with `Joint.instruct`."""

_OTHER_TENSORS = (
    "the names, shapes or dtypes that they publish. "
    "Each needs the same model, `keep` and `rename`; pipeline stages are not gathered."
)
_OTHER_SHARDS = "which tensors they hold as shards. Each needs the same wrappers and the same active adapters."
_known_specs: dict[object, dict[str, Spec]] = {}


class Joint:
    """One trainer rank's part in one `gather`, on the thread that called that. Making it is collective."""

    def __init__(self, call: JointCall, selection: Selection, assist: Assist | None) -> None:
        self.call, self.selection, self._assist = call, selection, assist
        if call.size > 1:
            self._agree(selection.specs, _OTHER_TENSORS)
        # A vote is needed here in any case: with three ranks or more, one may have matched the sum by chance.
        self.takes_orders = call.vote(assist is not None) == call.size
        """Whether every rank can assist, and none has begun to gather."""

    @property
    def is_sharded(self) -> bool:
        tensors = self.selection.tensors.values()
        return self.call.size > 1 and any(source.sharded for tensor in tensors for source in sources_of(tensor))

    def follow(self) -> None:
        """All that a rank other than 0 does."""
        while self._assist and self.takes_orders and (order := self.call.share(None)) is not None:
            self._assist(self, order)
        self.takes_orders = False
        deque(self.tensors(), maxlen=0)

    def instruct(self, order: object) -> None:
        """On rank 0: have each other rank call its `assist` with this."""
        assert self.takes_orders
        self.call.share(order)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole tensors. Only rank 0 is sure to get their values."""
        if self.takes_orders:
            self.instruct(None)
            self.takes_orders = False
        if any(isinstance(tensor, InBoxes) for tensor in self.selection.tensors.values()):
            self.holdings.compare_replicas()
        yield from self.selection.read(self.read)
        self._agree(None, _OTHER_SHARDS)  # The stream ends cleanly only if every rank got this far.

    def read(self, tensor: RankTensor) -> torch.Tensor:
        if not tensor.sharded:
            return tensor.read()
        if isinstance(tensor, InBoxes):
            wholes = self.holdings.collect([[tensor], *[[]] * (self.call.size - 1)])
            return wholes[0] if wholes else torch.empty(tensor.spec.shape, dtype=tensor.spec.dtype, device="meta")
        self._agree((tensor.spec, tensor.copies), _OTHER_SHARDS)  # These two decide which collectives follow.
        with shards.deadline(tensor.groups(), self.call.timeout):
            return tensor.read()

    @functools.cached_property
    def holdings(self) -> Holdings:
        names: dict[RankTensor, str] = {}
        seen = set()
        for name, tensor in self.selection.tensors.items():
            if (key := tensor.conversion if isinstance(tensor, Converted) else tensor) not in seen:
                seen.add(key)
                names |= {source: names.get(source, name) for source in sources_of(tensor)}
        self._agree([tensor.spec for tensor in names], _OTHER_SHARDS)
        return Holdings(self.call, names)

    def _agree(self, on: object, otherwise: str) -> None:
        checksum = zlib.crc32(repr(on).encode()) >> 8
        if self.call.vote(checksum) != checksum * self.call.size:
            raise UpdateRefused(f"The trainer ranks differ in {otherwise}", Kind.SHARDING)


def sources_of(tensor: CheckpointTensor) -> list[RankTensor]:
    """The tensors in the trainer's memory that it is made from, in the order in which they are read."""
    if isinstance(tensor, Converted):
        return [source for each in tensor.conversion.inputs.values() for source in sources_of(each)]
    if isinstance(tensor, LoraWeight):
        return [tensor.base, *(factor for delta in tensor.deltas for factor in delta.factors)]
    return [tensor]


def tensors_of(weights: Shards, call: JointCall, needs_values: bool) -> dict[str, RankTensor]:
    """Every tensor of which any rank holds a box, in the order of the layers. Collective."""
    boxes: dict[str, list[Box]] = {}
    specs = set()
    for name, shape, start, data in weights.shards:
        fits = len(start) == len(shape) == data.dim()
        if not (fits and all(0 <= at <= end - n for at, n, end in zip(start, data.shape, shape, strict=True))):
            raise UpdateRefused(
                f"{name}: a piece of shape {tuple(data.shape)} at {tuple(start)} is misplaced in {tuple(shape)}.",
                Kind.SHARDING,
            )
        if data.is_meta and needs_values:
            raise UpdateRefused(f"{name} is on the meta device, so it has no values.", Kind.TYPE)
        boxes.setdefault(name, []).append(Box(tuple(start), data.detach()))
        specs.add((name, tuple(shape), dtype_name(data.dtype)))
    everyones = call.derive(msgspec.msgpack.encode(sorted(specs)), b"", _known_specs, _merge_specs)
    return {name: InBoxes(spec, boxes.get(name, [])) for name, spec in everyones.items()}


def _merge_specs(encoded: list[bytes]) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for theirs in dict.fromkeys(encoded):
        for name, shape, dtype in msgspec.msgpack.decode(theirs):
            if (first := specs.setdefault(name, spec := Spec(tuple(shape), parse_dtype(dtype)))) != spec:
                raise UpdateRefused(f"{name}: one piece is of {first}, and another of {spec}.", Kind.SHARDING)
    return {name: specs[name] for name in sorted(specs, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))}
