"""Turn whatever a trainer holds into a stream of whole tensors under checkpoint names, on one rank."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch

from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import ranks, shards
from liveweights.gather.boxes import Shards
from liveweights.gather.export import Export
from liveweights.gather.joint import Assist, Joint, tensors_of
from liveweights.gather.module import ModuleTensors
from liveweights.gather.selection import Selection, TensorStream, plain_stream
from liveweights.gather.shards import RankTensor
from liveweights.transport.disk import Checkpoint

T = TypeVar("T")
Weights = (
    torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str] | Shards
)
Deliver = Callable[[dict[str, Spec] | None, TensorStream], T]


def gather(
    weights: Weights | ModuleTensors,
    deliver: Deliver[T],
    *,
    rename: Callable[[str], str] | None = None,
    keep: Callable[[str], bool] | None = None,
    timeout: float = 600.0,
    assist: Assist | None = None,
    as_shards: bool = False,
    needs_values: bool = True,
) -> T:
    """Call `deliver(specs, tensors)` on one rank, and give every rank its result or the first error of any.

    For DDP, DeepSpeed and sharded weights, every rank of the default process group must call this; rank 0
    delivers, and `timeout` bounds each wait for another rank. Anything else is delivered by whoever calls, and
    involves no other rank even when torch.distributed is initialised.

    `specs` is None only for a one-shot iterator. Each tensor is valid until the next is asked for, and may be
    the trainer's own memory, so it must not be written to. `keep` sees checkpoint names, before `rename` does.
    With `assist`, `deliver` may have the other ranks call that, and leave the tensors unread. `as_shards` says
    that it will do so even for a state dict that has no shards. Without `needs_values`, tensors may be on the meta
    device.
    """
    return gather_jointly(
        weights,
        deliver,
        rename=rename,
        keep=keep,
        timeout=timeout,
        assist=assist,
        as_shards=as_shards,
        needs_values=needs_values,
    )[0]


def gather_jointly(
    weights: Weights | ModuleTensors,
    deliver: Deliver[T],
    *,
    rename: Callable[[str], str] | None,
    keep: Callable[[str], bool] | None,
    timeout: float,
    assist: Assist | None = None,
    as_shards: bool = False,
    needs_values: bool = True,
) -> tuple[T, bool]:
    """Like `gather`, and says whether every rank took part."""
    if not 0 < timeout < 1e9:
        raise UpdateRefused(f"timeout: expected a positive, finite number of seconds, got {timeout}.")
    selection = Selection(rename, keep, needs_values)
    if isinstance(weights, str | os.PathLike):
        weights = Checkpoint(weights)
    if isinstance(weights, Checkpoint):
        return _deliver_files(weights, selection, deliver), False
    if isinstance(weights, Export):
        return weights.run(selection, lambda stream: _deliver(deliver, None, stream), timeout)
    if isinstance(weights, torch.nn.Module | ModuleTensors):
        module = weights if isinstance(weights, ModuleTensors) else ModuleTensors(weights)
        collective, select = module.collective, lambda: selection.add_module(module)
    elif isinstance(weights, Shards):
        boxed = weights
        collective, select = True, lambda: selection.add_shards(tensors_of(boxed, call, needs_values), boxed.config)
    elif isinstance(weights, Mapping):
        if not (rename or keep or as_shards) and (stream := plain_stream(weights)) and (resident := stream.resident):
            return _deliver(deliver, dict(zip(resident.names, resident.specs, strict=True)), stream), False
        items = weights.items()
        collective, select = any(map(shards.is_sharded, weights.values())), lambda: selection.add_state_dict(items)
    elif isinstance(weights, Iterable) and not isinstance(weights, torch.Tensor | bytes):
        if isinstance(weights, Iterator):
            first = list(itertools.islice(weights, 1))
            weights = itertools.chain(first, weights)
            if not any(map(_is_sharded_pair, first)):
                return _deliver(deliver, None, TensorStream(selection.read_lazily(weights), {})), False
        pairs = list(weights)  # Shards are only references to the trainer's memory.
        collective, select = any(map(_is_sharded_pair, pairs)), lambda: selection.add_pairs(pairs)
    else:
        expected = "a module, a state dict, (name, tensor) pairs or a folder"
        raise UpdateRefused(f"Expected {expected}, got {type(weights).__name__}.", Kind.TYPE)
    is_joint = collective and ranks.initialized()
    call = ranks.JointCall(timeout, alone=not is_joint)
    return call.run(lambda: _on_each_rank(Joint(call, select(), assist), deliver)), is_joint


def _on_each_rank(joint: Joint, deliver: Deliver[T]) -> T:
    if joint.call.rank:
        joint.follow()
        return cast(T, None)  # Only rank 0's result counts.
    stream = joint.selection.stream(joint.tensors())
    stream.resident = joint.selection.resident() if joint.call.size == 1 else None
    stream.joint = joint
    return _deliver(deliver, joint.selection.specs, stream)


def _deliver_files(checkpoint: Checkpoint, selection: Selection, deliver: Deliver[T]) -> T:
    is_read = False

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal is_read
        yield from selection.read(RankTensor.read)
        checkpoint.confirm()  # Before the stream ends, since `deliver` commits after that.
        is_read = True

    try:
        return _deliver(deliver, selection.add_pairs(checkpoint).specs, TensorStream(tensors(), {}, checkpoint.config))
    except Exception:
        if not is_read:
            checkpoint.confirm()  # A changed file is the cause of whatever was then found wrong with its bytes.
        raise


def _deliver(deliver: Deliver[T], specs: dict[str, Spec] | None, stream: TensorStream) -> T:
    try:
        result = deliver(specs, stream)
        if stream.error is not None:
            raise stream.error
        return result
    finally:
        # The other ranks have moved on, so a late reader must not start a collective.
        stream.error = UpdateRefused("These tensors could be read only until `deliver` returned.")


def _is_sharded_pair(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and shards.is_sharded(pair[1])
