"""Turn whatever a trainer holds into whole tensors under checkpoint names, on one rank."""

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
from liveweights.gather.plan import Naming, Plan, tensors
from liveweights.gather.survey import Survey
from liveweights.transport.disk import Checkpoint

T = TypeVar("T")
Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]
Deliver = Callable[[dict[str, Spec] | None, "Stream"], T]


def gather(
    weights: Weights,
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
    weights: Weights,
    deliver: Deliver[T],
    *,
    rename: Callable[[str], str] | None,
    keep: Callable[[str], bool] | None,
    timeout: float,
) -> tuple[T, bool]:
    """Like `gather`, and says whether every rank took part."""
    if not 0 < timeout < 1e9:
        raise UpdateRefused(f"timeout: expected a positive, finite number of seconds, got {timeout}.")
    naming = Naming(rename, keep)
    if isinstance(weights, torch.nn.Module):
        survey = Survey(weights)
        return _gather(lambda: naming.of_module(survey), naming, survey.collective, deliver, timeout)
    if isinstance(weights, Mapping):
        items, collective = weights.items(), any(map(shards.is_sharded, weights.values()))
        return _gather(lambda: naming.of_state_dict(items), naming, collective, deliver, timeout)
    if isinstance(weights, str | os.PathLike):
        weights = list(Checkpoint(weights))
    if not isinstance(weights, Iterable) or isinstance(weights, torch.Tensor | bytes):
        raise UpdateRefused(
            f"Expected a module, a state dict, (name, tensor) pairs or a folder, got {type(weights).__name__}.",
            Kind.TYPE,
        )
    if isinstance(weights, Iterator):
        first = list(itertools.islice(weights, 1))
        weights = itertools.chain(first, weights)
        if not any(map(_is_sharded_pair, first)):
            return _deliver(deliver, None, Stream(_unsharded(naming, weights), {})), False
    pairs = list(weights)  # Shards are only references to the trainer's memory.
    return _gather(lambda: dict(naming.of_pairs(pairs)), naming, any(map(_is_sharded_pair, pairs)), deliver, timeout)


def with_twins(
    specs: Mapping[str, Spec], stream: "Stream", wanted: Callable[[str, str], bool]
) -> tuple[dict[str, Spec], Iterator[tuple[str, torch.Tensor]]]:
    """Put back the other names of a tensor, where `wanted(first, other)` says so. It is still gathered once."""
    names = {name: [name, *(twin for twin in stream.twins.get(name, ()) if wanted(name, twin))] for name in specs}
    tensors = ((name, tensor) for first, tensor in stream for name in names[first])
    return {name: spec for first, spec in specs.items() for name in names[first]}, tensors


def _gather(
    make_plan: Callable[[], Plan], naming: Naming, collective: bool, deliver: Deliver[T], timeout: float
) -> tuple[T, bool]:
    if not (collective and ranks.initialized()):
        plan = make_plan()
        return _deliver(deliver, _specs(plan), Stream(tensors(plan, shards.Held.read), naming.twins)), False
    group = ranks.Ranks(timeout)

    def read(held: shards.Held) -> torch.Tensor:
        if not held.sharded:
            return held.read()
        group.vote()
        with shards.deadline(held.groups(), timeout):
            return held.read()

    def stream(plan: Plan) -> Iterator[tuple[str, torch.Tensor]]:
        yield from tensors(plan, read)
        group.vote()  # The stream ends cleanly only if every rank got this far.

    def work() -> T:
        plan = make_plan()
        specs = _specs(plan)
        checksum = zlib.crc32(repr(specs).encode()) >> 8
        if group.vote(checksum) != checksum * group.size:
            raise UpdateRefused(
                "The trainer ranks differ in the names, shapes or dtypes that they publish. "
                "Each needs the same model, `keep` and `rename`; pipeline stages are not gathered.",
                Kind.SHARDING,
            )
        group.vote()  # With three ranks or more, one may match the sum by chance.
        if group.rank == 0:
            return _deliver(deliver, specs, Stream(stream(plan), naming.twins))
        deque(stream(plan), maxlen=0)
        return cast(T, None)  # Only rank 0's result counts.

    return group.run(work), True


def _specs(plan: Plan) -> dict[str, Spec]:
    return {name: source.spec for name, source in plan.items()}


def _is_sharded_pair(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and shards.is_sharded(pair[1])


def _unsharded(naming: Naming, pairs: Iterable[object]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, source in naming.of_pairs(pairs):
        if not isinstance(source, shards.Held) or source.sharded:
            raise UpdateRefused(
                f"{name} is sharded, but the iterator began with a whole tensor. Publish the model or a list.",
                Kind.SHARDING,
            )
        yield name, source.read()


def _deliver(deliver: Deliver[T], specs: dict[str, Spec] | None, stream: "Stream") -> T:
    try:
        result = deliver(specs, stream)
        if stream.error is not None:
            raise stream.error
        return result
    finally:
        # The other ranks have moved on, so a late reader must not start a collective.
        stream.error = UpdateRefused("These tensors could be read only until `deliver` returned.")


class Stream(Iterator[tuple[str, torch.Tensor]]):
    """Raises its error again each time, where a generator would go on to look cleanly finished."""

    def __init__(self, source: Iterator[tuple[str, torch.Tensor]], twins: Mapping[str, list[str]]) -> None:
        self._source = source
        self.twins = twins
        """Memory that has several names comes once, under the first. These are the others."""
        self.error: BaseException | None = None

    def __next__(self) -> tuple[str, torch.Tensor]:
        if self.error is not None:
            raise self.error
        try:
            return next(self._source)
        except StopIteration:
            raise
        except BaseException as error:
            self.error = error
            raise
