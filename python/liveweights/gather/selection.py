"""Which of a trainer's tensors are sent, under which names, and the stream that reads them."""

import itertools
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from liveweights.core.manifest import Manifest
from liveweights.core.resident import Resident
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import shards
from liveweights.gather.lora import LoraWeight, ModelTensor, Read
from liveweights.gather.module import CheckpointTensor, Converted, ModuleTensors, hand_out
from liveweights.gather.shards import RankTensor

if TYPE_CHECKING:
    from liveweights.gather.joint import Joint

_Named = Iterable[tuple[str, CheckpointTensor]]

# What FSDP1, `torch.compile` and activation checkpointing add to a state dict's keys.
_WRAPPER_NAMES = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_LORA_FACTORS = (".lora_A.", ".lora_B.", ".lora_embedding_A", ".lora_embedding_B")


@dataclass
class Clock:
    """The seconds that the sending rank has spent on one stream so far."""

    reading: float = 0.0
    """In gathering its tensors."""
    working: float = 0.0
    """In that, and in turning them into frames. Whoever sends the stream adds to this."""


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
        self.clock = Clock()
        self.joint: Joint | None = None
        """Lets every rank send its own shards in place of this stream. Folders and iterators have none."""
        self.resident: Resident | None = None
        """The same tensors, if all lie in this process's memory. A reader may take these in place of iterating."""

    def __next__(self) -> tuple[str, torch.Tensor]:
        if self.error is not None:
            raise self.error
        started = time.perf_counter()
        try:
            return next(self._tensors)
        except StopIteration:
            raise
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.clock.reading += time.perf_counter() - started

    def as_tied_on(self, manifest: Manifest, specs: Mapping[str, Spec]) -> tuple[Mapping[str, Spec], NamedTensors]:
        """The trainer may tie two names to one tensor. Unless the server ties them too, it is sent under each name."""
        return self.with_tied_names(specs, lambda a, b: manifest.parts(b) not in ([], manifest.parts(a)))

    def with_tied_names(
        self, specs: Mapping[str, Spec], wanted: Callable[[str, str], bool]
    ) -> tuple[Mapping[str, Spec], NamedTensors]:
        """Repeat a tied tensor under each other name for which `wanted(first, other)`. It is still gathered once."""
        if not any(wanted(first, other) for first, others in self.tied_names.items() for other in others):
            return specs, self.resident or self
        names = {name: [name, *(n for n in self.tied_names.get(name, ()) if wanted(name, n))] for name in specs}
        tensors = ((name, tensor) for first, tensor in self for name in names[first])
        return {name: spec for first, spec in specs.items() for name in names[first]}, tensors


class Selection:
    """Which tensors one `gather` sends, and under which names. Each trainer rank settles this before it reads any."""

    def __init__(
        self, rename: Callable[[str], str] | None, keep: Callable[[str], bool] | None, needs_values: bool = True
    ) -> None:
        self._rename, self._keep, self._needs_values = rename, keep, needs_values
        self.tensors: dict[str, CheckpointTensor] = {}
        self.tied_names: dict[str, list[str]] = {}
        self._config: dict[str, Any] = {}

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: tensor.spec for name, tensor in self.tensors.items()}

    def stream(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> TensorStream:
        return TensorStream(tensors, self.tied_names, self._config)

    def resident(self) -> Resident | None:
        """The tensors, if all lie whole in this process's memory."""
        plain = {name: tensor.local for name, tensor in self.tensors.items() if type(tensor) is RankTensor}
        return Resident.of(plain) if len(plain) == len(self.tensors) else None

    def add_module(self, module: ModuleTensors) -> "Selection":
        self._config = module.config()
        return self._add_each_once(module.as_saved(self._keep).items())

    def add_state_dict(self, pairs: Iterable[object]) -> "Selection":
        return self._add_each_once(self._checked(pairs))

    def add_shards(self, tensors: Mapping[str, RankTensor], config: Mapping[str, Any]) -> "Selection":
        self._config = dict(config)
        self.tensors = dict(self._renamed(pair for pair in tensors.items() if not self._keep or self._keep(pair[0])))
        return self

    def add_pairs(self, pairs: Iterable[object]) -> "Selection":
        """Ties are not looked for: a generator may reuse one buffer for every tensor."""
        self.tensors = dict(self._renamed(self._checked(pairs)))
        return self

    def read(self, read: Read) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole tensors, in order. Nothing here holds on to one while the next is read."""

        def whole(tensor: ModelTensor) -> torch.Tensor:
            return tensor.merge(read) if isinstance(tensor, LoraWeight) else read(tensor)

        for conversion, run in itertools.groupby(self.tensors.items(), lambda p: getattr(p[1], "conversion", None)):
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

    def _add_each_once(self, tensors: _Named) -> "Selection":
        tied: dict[Hashable, list[tuple[str, CheckpointTensor]]] = {}
        for name, tensor in tensors:
            tied.setdefault(name if isinstance(tensor, Converted) else tensor.identity, []).append((name, tensor))
        self.tensors = dict(self._renamed(pairs[0] for pairs in tied.values()))
        for first, (_, *others) in zip(self.tensors, tied.values(), strict=True):
            names = dict.fromkeys(final for pair in others for final, _ in self._renamed([pair]))
            self.tied_names[first] = [name for name in names if name not in self.tensors]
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
                    "Publish the PEFT model itself, which is sent merged, or give `adapter` and `config`.",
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
            if self._needs_values and isinstance(tensor, RankTensor) and not tensor.sharded and tensor.local.is_meta:
                raise UpdateRefused(f"{name} is on the meta device, so it has no values.", Kind.TYPE)
            seen[final] = name
            yield final, tensor


def plain_stream(weights: Mapping[str, torch.Tensor]) -> TensorStream | None:
    """For a state dict that `Selection` would pass on as it is, but for ties. This takes far less for each tensor."""
    if set(map(type, weights)) != {str} or "" in weights or not (resident := Resident.of(weights)):
        return None
    names = "\n" + "\n".join(weights)
    if any(mark in names for mark in ("\nmodule.", "_orig_mod.", "_wrapped_module.", ".lora_")):
        return None
    if "deepspeed" in sys.modules and any(map(shards.is_sharded, weights.values())):
        return None
    tied: dict[str, list[str]] = {}
    if not np.diff(np.sort(resident.addresses)).all():
        places = zip(resident.addresses.tolist(), resident.specs, strict=True)
        firsts = list(map(dict[Hashable, str]().setdefault, places, resident.names))
        for first, name in zip(firsts, resident.names, strict=True):
            if first != name:
                tied.setdefault(first, []).append(name)
        resident = resident.where(list(map(str.__eq__, firsts, resident.names)))
    stream = TensorStream(iter(resident), tied)
    stream.resident = resident
    return stream


def _outline(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value[:4])})"
    return type(value).__name__
