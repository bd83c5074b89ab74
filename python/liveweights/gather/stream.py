"""Turn whatever a trainer holds into a stream of whole tensors under checkpoint names, on one rank."""

import itertools
import os
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch

from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import ranks, shards
from liveweights.gather.lora import LoraWeight, ModelTensor, Read
from liveweights.gather.module import CheckpointTensor, Converted, ModuleTensors, hand_out
from liveweights.gather.shards import RankTensor
from liveweights.transport.disk import Checkpoint

T = TypeVar("T")
Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]
Deliver = Callable[[dict[str, Spec] | None, "TensorStream"], T]
_Named = Iterable[tuple[str, CheckpointTensor]]

# What FSDP1, `torch.compile` and activation checkpointing add to a state dict's keys.
_WRAPPER_NAMES = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_LORA_FACTORS = (".lora_A.", ".lora_B.", ".lora_embedding_A", ".lora_embedding_B")
_OTHER_TENSORS = (
    "the names, shapes or dtypes that they publish. "
    "Each needs the same model, `keep` and `rename`; pipeline stages are not gathered."
)
_OTHER_SHARDS = "which tensors they hold as shards. Each needs the same wrappers and the same active adapters."


class TensorStream(Iterator[tuple[str, torch.Tensor]]):
    """The whole tensors that `deliver` reads, on the delivering rank and the thread that called `gather`.

    After a failure it raises the same error again, where a generator would look cleanly finished.
    """

    def __init__(
        self,
        tensors: Iterator[tuple[str, torch.Tensor]],
        tied_names: Mapping[str, list[str]],
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = tensors
        self.tied_names = tied_names
        """A tensor with several names comes once, under the first. This maps that name to the others."""
        self.config = config or {}
        """A transformers module's config, or a folder's config.json. Empty for anything else."""
        self.error: BaseException | None = None

    def __next__(self) -> tuple[str, torch.Tensor]:
        if self.error is not None:
            raise self.error
        try:
            return next(self._tensors)
        except StopIteration:
            raise
        except BaseException as error:
            self.error = error
            raise

    def with_tied_names(
        self, specs: Mapping[str, Spec], wanted: Callable[[str, str], bool]
    ) -> tuple[dict[str, Spec], Iterator[tuple[str, torch.Tensor]]]:
        """Repeat a tied tensor under each other name for which `wanted(first, other)`. It is still gathered once."""
        names = {name: [name, *(n for n in self.tied_names.get(name, ()) if wanted(name, n))] for name in specs}
        tensors = ((name, tensor) for first, tensor in self for name in names[first])
        return {name: spec for first, spec in specs.items() for name in names[first]}, tensors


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
    selection = _Selection(rename, keep)
    if isinstance(weights, str | os.PathLike):
        weights = Checkpoint(weights)
    if isinstance(weights, Checkpoint):
        return _deliver_files(weights, selection, deliver), False
    if isinstance(weights, torch.nn.Module):
        module = ModuleTensors(weights)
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


def _gather_on_each_rank(call: ranks.JointCall, selection: "_Selection", deliver: Deliver[T]) -> T:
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


def _deliver_files(checkpoint: Checkpoint, selection: "_Selection", deliver: Deliver[T]) -> T:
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


class _Selection:
    """Which tensors one `gather` sends, and under which names. Each trainer rank settles this before it reads any."""

    def __init__(self, rename: Callable[[str], str] | None, keep: Callable[[str], bool] | None) -> None:
        self._rename, self._keep = rename, keep
        self._tensors: dict[str, CheckpointTensor] = {}
        self._tied_names: dict[str, list[str]] = {}
        self._config: dict[str, Any] = {}

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: tensor.spec for name, tensor in self._tensors.items()}

    def stream(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> TensorStream:
        return TensorStream(tensors, self._tied_names, self._config)

    def add_module(self, module: ModuleTensors) -> "_Selection":
        self._config = module.config()
        return self._add_each_once(module.as_saved(self._keep).items())

    def add_state_dict(self, pairs: Iterable[object]) -> "_Selection":
        return self._add_each_once(self._checked(pairs))

    def add_pairs(self, pairs: Iterable[object]) -> "_Selection":
        """Ties are not looked for: a generator may reuse one buffer for every tensor."""
        self._tensors = dict(self._renamed(self._checked(pairs)))
        return self

    def read(self, read: Read) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole tensors, in order. Nothing here holds on to one while the next is read."""

        def whole(tensor: ModelTensor) -> torch.Tensor:
            return tensor.merge(read) if isinstance(tensor, LoraWeight) else read(tensor)

        for conversion, run in itertools.groupby(self._tensors.items(), lambda p: getattr(p[1], "conversion", None)):
            if conversion is None:
                for name, tensor in run:
                    assert not isinstance(tensor, Converted)
                    yield name, whole(tensor)
                continue
            outputs = conversion.run(whole)
            outputs = {name: outputs[tensor.name] for name, tensor in run if isinstance(tensor, Converted)}
            yield from hand_out(outputs)

    def read_lazily(self, pairs: Iterable[object]) -> Iterator[tuple[str, torch.Tensor]]:
        """For a one-shot iterator, whose names are known only as they come."""
        for name, tensor in self._renamed(self._checked(pairs)):
            if not isinstance(tensor, RankTensor) or tensor.sharded:
                raise UpdateRefused(
                    f"{name} is sharded, but the iterator began with a whole tensor. Publish the model or a list.",
                    Kind.SHARDING,
                )
            yield name, tensor.read()

    def _add_each_once(self, tensors: _Named) -> "_Selection":
        tied: dict[Hashable, list[tuple[str, CheckpointTensor]]] = {}
        for name, tensor in tensors:
            tied.setdefault(name if isinstance(tensor, Converted) else tensor.identity, []).append((name, tensor))
        self._tensors = dict(self._renamed(pairs[0] for pairs in tied.values()))
        for first, (_, *others) in zip(self._tensors, tied.values(), strict=True):
            names = dict.fromkeys(final for pair in others for final, _ in self._renamed([pair]))
            self._tied_names[first] = [name for name in names if name not in self._tensors]
        return self

    def _checked(self, pairs: Iterable[object]) -> _Named:
        """The pairs that `keep` wants, without the wrappers' prefixes."""
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise UpdateRefused(f"Expected (name, tensor) pairs with str names, got {_outline(pair)}.", Kind.TYPE)
            name, value = pair
            name = (_WRAPPER_NAMES.sub("", name) if "_mod" in name else name).removeprefix("module.")
            if self._keep is not None and not self._keep(name):
                continue
            if not isinstance(value, torch.Tensor):
                raise UpdateRefused(f"{name}: expected a tensor, got {type(value).__name__}.", Kind.TYPE)
            if value.layout is not torch.strided:
                raise UpdateRefused(f"{name}: expected a dense tensor, got {value.layout}.", Kind.TYPE)
            if ".lora_" in name and any(factor in name for factor in _LORA_FACTORS):
                raise UpdateRefused(
                    f"{name} is a LoRA factor, and its scale is not among the tensors. "
                    "Publish the PEFT model itself, which is sent merged.",
                    Kind.ADAPTER,
                )
            tensor = shards.wrap(value)
            if tensor.spec.shape == (0,) and name.endswith(".weight") and "deepspeed" in sys.modules:
                raise UpdateRefused(
                    f"{name} is empty, as in a state dict under ZeRO-3. Publish the model.", Kind.SHARDING
                )
            yield name, tensor

    def _renamed(self, tensors: _Named) -> _Named:
        seen: dict[str, str] = {}
        for name, tensor in tensors:
            final = name if self._rename is None else self._rename(name)
            if not isinstance(final, str) or not final:
                raise UpdateRefused(f"{name!r} would be sent as {final!r}; expected a name.", Kind.NAME)
            if final in seen:
                raise UpdateRefused(f"{seen[final]} and {name} would both be sent as {final}.", Kind.NAME)
            if isinstance(tensor, RankTensor) and not tensor.sharded and tensor.local.is_meta:
                raise UpdateRefused(f"{name} is on the meta device, so it has no values.", Kind.TYPE)
            seen[final] = name
            yield final, tensor


def _is_sharded_pair(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and shards.is_sharded(pair[1])


def _outline(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value[:4])})"
    return type(value).__name__
