"""Turn whatever a trainer holds into a stream of whole tensors under checkpoint names, on one rank."""

import itertools
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch

from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import ranks, shards
from liveweights.gather.export import Export
from liveweights.gather.module import ModuleTensors
from liveweights.gather.selection import Selection, TensorStream
from liveweights.gather.shards import RankTensor
from liveweights.transport.disk import Checkpoint

T = TypeVar("T")
Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]
Deliver = Callable[[dict[str, Spec] | None, TensorStream], T]

_OTHER_TENSORS = (
    "the names, shapes or dtypes that they publish. "
    "Each needs the same model, `keep` and `rename`; pipeline stages are not gathered."
)
_OTHER_SHARDS = "which tensors they hold as shards. Each needs the same wrappers and the same active adapters."


def gather(
    weights: Weights | ModuleTensors,
    deliver: Deliver[T],
    *,
    rename: Callable[[str], str] | None = None,
    keep: Callable[[str], bool] | None = None,
    timeout: float = 600.0,
) -> T:
    """Call `deliver(specs, tensors)` on one rank, and give every rank its result or the first error of any.

    For DDP, DeepSpeed and sharded weights, every rank of the default process group must call this; rank 0
    delivers, and `timeout` bounds each wait for another rank. Anything else is delivered by whoever calls, and
    involves no other rank even when torch.distributed is initialised.

    `specs` is None only for a one-shot iterator. Each tensor is valid until the next is asked for, and may be
    the trainer's own memory, so it must not be written to. `keep` sees checkpoint names, before `rename` does.
    """
    return gather_jointly(weights, deliver, rename=rename, keep=keep, timeout=timeout)[0]


def gather_jointly(
    weights: Weights | ModuleTensors,
    deliver: Deliver[T],
    *,
    rename: Callable[[str], str] | None,
    keep: Callable[[str], bool] | None,
    timeout: float,
) -> tuple[T, bool]:
    """Like `gather`, and says whether every rank took part."""
    if not 0 < timeout < 1e9:
        raise UpdateRefused(f"timeout: expected a positive, finite number of seconds, got {timeout}.")
    selection = Selection(rename, keep)
    if isinstance(weights, str | os.PathLike):
        weights = Checkpoint(weights)
    if isinstance(weights, Checkpoint):
        return _deliver_files(weights, selection, deliver), False
    if isinstance(weights, Export):
        return weights.run(selection, lambda stream: _deliver(deliver, None, stream), timeout)
    if isinstance(weights, torch.nn.Module | ModuleTensors):
        module = weights if isinstance(weights, ModuleTensors) else ModuleTensors(weights)
        collective, select = module.collective, lambda: selection.add_module(module)
    elif isinstance(weights, Mapping):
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
    if collective and ranks.initialized():
        call = ranks.JointCall(timeout)
        return call.run(lambda: _gather_on_each_rank(call, select(), deliver)), True
    specs = select().specs
    return _deliver(deliver, specs, selection.stream(selection.read(RankTensor.read))), False


def _gather_on_each_rank(call: ranks.JointCall, selection: Selection, deliver: Deliver[T]) -> T:
    def agree(on: object, otherwise: str) -> None:
        checksum = zlib.crc32(repr(on).encode()) >> 8
        if call.vote(checksum) != checksum * call.size:
            raise UpdateRefused(f"The trainer ranks differ in {otherwise}", Kind.SHARDING)

    def read(tensor: RankTensor) -> torch.Tensor:
        if not tensor.sharded:
            return tensor.read()
        agree((tensor.spec, tensor.copies), _OTHER_SHARDS)  # These two decide which collectives follow.
        with shards.deadline(tensor.groups(), call.timeout):
            return tensor.read()

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        yield from selection.read(read)
        agree(None, _OTHER_SHARDS)  # The stream ends cleanly only if every rank got this far.

    specs = selection.specs
    agree(specs, _OTHER_TENSORS)
    call.vote()  # With three ranks or more, one may match the sum by chance.
    if call.rank == 0:
        return _deliver(deliver, specs, selection.stream(tensors()))
    deque(tensors(), maxlen=0)
    return cast(T, None)  # Only rank 0's result counts.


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
