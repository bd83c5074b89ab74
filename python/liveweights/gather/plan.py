"""Which tensors are sent under which names, settled before any is read, and the reading of them."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import lora, names, shards
from liveweights.gather.lora import Adapted, Read, Source
from liveweights.gather.names import Converted
from liveweights.gather.survey import Survey

Plan = dict[str, Source | Converted]

_ADAPTER_MARKS = (".lora_A.", ".lora_B.", ".lora_embedding_A", ".lora_embedding_B")


@dataclass(frozen=True)
class Naming:
    """The caller's say: `keep` picks among checkpoint names, and `rename` then changes those."""

    rename: Callable[[str], str] | None
    keep: Callable[[str], bool] | None
    twins: dict[str, list[str]] = field(default_factory=dict)
    """For a name in the plan, the other names of the same memory, which the plan leaves out."""

    def of_module(self, survey: Survey) -> Plan:
        survey.check()
        named = names.checkpoint_names(survey.sources, survey.pretrained)
        kept = {name: source for name, source in named.items() if self.keep is None or self.keep(name)}
        if any(getattr(model.config, "tie_word_embeddings", False) for model in survey.pretrained.values()):
            _check_ties(kept)
        return self._once(kept.items())

    def of_state_dict(self, pairs: Iterable[object]) -> Plan:
        return self._once(self._held(pairs))

    def of_pairs(self, pairs: Iterable[object]) -> Iterator[tuple[str, Source | Converted]]:
        """Ties are not looked for: a generator may reuse one buffer for every tensor."""
        return self._renamed(self._held(pairs))

    def _once(self, sources: Iterable[tuple[str, Source | Converted]]) -> Plan:
        alike: dict[Hashable, list[tuple[str, Source | Converted]]] = {}
        for name, source in sources:
            alike.setdefault(name if isinstance(source, Converted) else source.identity, []).append((name, source))
        plan = dict(self._renamed(pairs[0] for pairs in alike.values()))
        for first, (_, *others) in zip(plan, alike.values(), strict=True):
            twins = dict.fromkeys(final for pair in others for final, _ in self._renamed([pair]))
            self.twins[first] = [twin for twin in twins if twin not in plan]
        return plan

    def _held(self, pairs: Iterable[object]) -> Iterator[tuple[str, Source]]:
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise UpdateRefused(f"Expected (name, tensor) pairs with str names, got {_outline(pair)}.", Kind.TYPE)
            name, tensor = names.unwrapped(pair[0]), pair[1]
            if self.keep is not None and not self.keep(name):
                continue
            if not isinstance(tensor, torch.Tensor):
                raise UpdateRefused(f"{name}: expected a tensor, got {type(tensor).__name__}.", Kind.TYPE)
            if tensor.layout is not torch.strided:
                raise UpdateRefused(f"{name}: expected a dense tensor, got {tensor.layout}.", Kind.TYPE)
            if ".lora_" in name and any(mark in name for mark in _ADAPTER_MARKS):
                raise UpdateRefused(
                    f"{name} is a LoRA factor, and its scale is not among the tensors. "
                    "Publish the PEFT model itself, which is sent merged.",
                    Kind.ADAPTER,
                )
            held = shards.hold(tensor)
            if held.spec.shape == (0,) and name.endswith(".weight") and "deepspeed" in sys.modules:
                raise UpdateRefused(
                    f"{name} is empty, as in a state dict under ZeRO-3. Publish the model.", Kind.SHARDING
                )
            yield name, held

    def _renamed(self, sources: Iterable[tuple[str, Source | Converted]]) -> Iterator[tuple[str, Source | Converted]]:
        seen: dict[str, str] = {}
        for name, source in sources:
            final = name if self.rename is None else self.rename(name)
            if not isinstance(final, str) or not final:
                raise UpdateRefused(f"{name!r} would be sent as {final!r}; expected a name.", Kind.NAME)
            if final in seen:
                raise UpdateRefused(f"{seen[final]} and {name} would both be sent as {final}.", Kind.NAME)
            if isinstance(source, shards.Held) and not source.sharded and source.local.is_meta:
                raise UpdateRefused(f"{name} is on the meta device, so it has no values.", Kind.TYPE)
            seen[final] = name
            yield final, source


def _outline(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value[:4])})"
    return type(value).__name__


def _check_ties(sources: Plan) -> None:
    """A server that ties two weights keeps one of them, so an adapter must not have made them differ."""
    adapted = {source.origin.identity: name for name, source in sources.items() if isinstance(source, Adapted)}
    for name, source in sources.items() if adapted else ():
        if not isinstance(source, Converted) and (other := adapted.get(lora.origin(source).identity)):
            twin = sources[other]
            if isinstance(twin, Adapted) and twin.identity != source.identity:
                raise UpdateRefused(
                    f"{other} is tied to {name}, but the adapter changes them apart. Use ensure_weight_tying=True "
                    "in the LoraConfig, or set tie_word_embeddings=False on the trainer's model and the server's.",
                    Kind.ADAPTER,
                )


def tensors(plan: Plan, read: Read) -> Iterator[tuple[str, torch.Tensor]]:
    """Read the plan in order. Nothing here holds on to a tensor while the next is read."""

    def whole(source: Source) -> torch.Tensor:
        return source.merge(read) if isinstance(source, Adapted) else read(source)

    for conversion, run in itertools.groupby(plan.items(), lambda pair: getattr(pair[1], "conversion", None)):
        if conversion is None:
            for name, source in run:
                assert not isinstance(source, Converted)
                yield name, whole(source)
            continue
        *most, last = [(name, source.name) for name, source in run if isinstance(source, Converted)]
        outputs = conversion.run(whole)
        for name, output in most:
            yield name, outputs[output]
        # The consumer still holds this one when it asks for the next, and a view would keep all the experts alive.
        tensor = outputs[last[1]].clone() if most else outputs[last[1]]
        del outputs
        yield last[0], tensor
        del tensor
