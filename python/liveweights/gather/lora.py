"""PEFT layers as the plain weights that compute the same, merged without touching the trainer's own."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from liveweights.errors import Kind, UpdateRefused
from liveweights.gather.shards import RankTensor

Read = Callable[[RankTensor], torch.Tensor]

_LAYERS = "peft.tuners.lora.layer"
_MERGEABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BLOCK_ELEMENTS = 1 << 20  # The sum is taken in fp32, so only a block at a time.
ADVICE = "Only plain LoRA and rsLoRA on unquantized linear, embedding and expert weights are merged exactly."


class _LowRank(NamedTuple):
    """`scale * left @ right` for each expert, where `arrange` makes those two batches from PEFT's factors."""

    factors: tuple[RankTensor, ...]
    scale: float
    arrange: Callable[..., tuple[torch.Tensor, torch.Tensor]]


class LoraWeight:
    """A weight that an adapter adds to or replaces. Each trainer rank merges it, a block at a time, when it is read.

    `origin` is the base model's weight. `base` is what the deltas are added to: that, or a `modules_to_save` copy.
    """

    def __init__(self, origin: RankTensor, base: RankTensor, deltas: tuple[_LowRank, ...] = ()) -> None:
        self.origin, self.base, self.deltas = origin, base, deltas
        self.spec = base.spec
        # Tied adapters hold the same factors, transposed and exchanged.
        added = tuple((delta.scale, frozenset(factor.memory() for factor in delta.factors)) for delta in deltas)
        self.identity: Hashable = (base.identity, added) if added else base.identity

    def merge(self, read: Read) -> torch.Tensor:
        base = read(self.base)
        if not self.deltas:
            return base
        exact = torch.promote_types(base.dtype, torch.float32)
        terms = [
            (delta.scale, *delta.arrange(*(read(factor).to(base.device, exact) for factor in delta.factors)))
            for delta in self.deltas
        ]
        merged = base if self.base.copies else torch.empty_like(base)
        source, target = (tensor[(None,) * (3 - tensor.dim())] for tensor in (base, merged))
        step = max(_BLOCK_ELEMENTS // source.shape[2], 1)
        with torch.autocast(base.device.type, enabled=False):
            for expert in range(len(source)):
                for start in range(0, source.shape[1], step):
                    rows = expert, slice(start, start + step)
                    block = source[rows].to(exact, copy=True)
                    for scale, left, right in terms:
                        block += (left[rows] @ right[expert]).mul_(scale)
                    target[rows] = block
        return merged


ModelTensor = RankTensor | LoraWeight
"""A tensor of the trainer's model, not yet read."""


def origin(tensor: ModelTensor) -> RankTensor:
    return tensor.origin if isinstance(tensor, LoraWeight) else tensor


def check_model(model: Any) -> None:
    """Refuse a `PeftModel` whose active adapter is not LoRA. Some kinds live outside the layers."""
    for adapter in model.active_adapters:
        kind = model.peft_config[adapter].peft_type
        if kind != "LORA":
            raise UpdateRefused(
                f"adapter {adapter!r} is of kind {getattr(kind, 'value', kind)}. {ADVICE}", Kind.ADAPTER
            )


def check_ties(tensors: dict[str, ModelTensor]) -> None:
    """A server that ties two weights keeps one of them, so an adapter must not have made them differ."""
    adapted = {tensor.origin.identity: name for name, tensor in tensors.items() if isinstance(tensor, LoraWeight)}
    for name, tensor in tensors.items() if adapted else ():
        if (other := adapted.get(origin(tensor).identity)) and tensors[other].identity != tensor.identity:
            raise UpdateRefused(
                f"{other} is tied to {name}, but the adapter changes them apart. Use ensure_weight_tying=True "
                "in the LoraConfig, or set tie_word_embeddings=False on the trainer's model and the server's.",
                Kind.ADAPTER,
            )


def saved_module(wrapper: Any, inside: dict[str, ModelTensor]) -> dict[str, ModelTensor]:
    """The tensors of the copy that a `modules_to_save` wrapper runs. `inside` holds all of the wrapper's."""
    if type(wrapper).__name__.removeprefix("FSDP") != "ModulesToSaveWrapper":
        raise UpdateRefused(f"{type(wrapper).__name__} cannot be merged. {ADVICE}", Kind.ADAPTER)
    original, active = _under("original_module.", inside), wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(name not in wrapper.modules_to_save for name in active):
        return original
    return {
        name: LoraWeight(origin(original.get(name, saved)), *_parts(saved))
        for name, saved in _under(f"modules_to_save.{active[0]}.", inside).items()
    }


def merged_layer(layer: Any, inside: dict[str, ModelTensor]) -> dict[str, ModelTensor]:
    """The tensors of a tuner layer's base layer, with what its forward pass adds to them."""
    weights = _under("base_layer.", inside)
    kind = next(cls for cls in type(layer).__mro__ if cls.__module__.startswith("peft."))
    if kind.__module__ != _LAYERS or kind.__name__ not in ("Linear", "Embedding", "ParamWrapper"):
        raise UpdateRefused(f"{kind.__module__}.{kind.__name__} cannot be merged. {ADVICE}", Kind.ADAPTER)
    if layer.merged and layer.disable_adapters:
        raise UpdateRefused("its adapter is disabled but still merged. Call unmerge_adapter() first.", Kind.ADAPTER)
    if layer.merged or layer.disable_adapters:
        return weights

    def add(name: str, adapter: str, arrange: Callable[..., Any], *factors: str) -> None:
        if name not in weights or weights[name].spec.dtype not in _MERGEABLE:
            raise UpdateRefused(f"adapter {adapter!r} needs an unquantized {name} to be merged into.", Kind.ADAPTER)
        base, deltas = _parts(weights[name])
        delta = _LowRank(tuple(origin(inside[factor]) for factor in factors), float(layer.scaling[adapter]), arrange)
        weights[name] = LoraWeight(origin(weights[name]), base, (*deltas, delta))

    for adapter in layer.active_adapters:
        if adapter in layer.lora_variant:
            variant = type(layer.lora_variant[adapter]).__name__
            raise UpdateRefused(f"adapter {adapter!r} is a {variant}. {ADVICE}", Kind.ADAPTER)
        if f"lora_embedding_A.{adapter}" in inside:
            add("weight", adapter, _transposed, f"lora_embedding_A.{adapter}", f"lora_embedding_B.{adapter}")
        elif f"lora_A.{adapter}.weight" in inside:
            name = layer.parameter_name if kind.__name__ == "ParamWrapper" else "weight"
            add(name, adapter, _arrangement(layer), f"lora_A.{adapter}.weight", f"lora_B.{adapter}.weight")
            if f"lora_B.{adapter}.bias" in inside:
                add("bias", adapter, lambda bias: (bias.new_ones(1, 1, 1), bias[None, None]), f"lora_B.{adapter}.bias")
    return weights


def _arrangement(layer: Any) -> Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    experts = vars(layer).get("num_experts", 1)
    if experts == 1:
        return _transposed if layer.fan_in_fan_out else lambda a, b: (b[None], a[None])

    def by_expert(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # The expert is the slow index of A's rank and the fast index of B's.
        a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).movedim(2, 0)
        return (b, a) if getattr(layer, "_did_swap_in_out_features", False) else (a.mT, b.mT)

    return by_expert


def _transposed(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.T[None], b.T[None]


def _parts(tensor: ModelTensor) -> tuple[RankTensor, tuple[_LowRank, ...]]:
    return (tensor.base, tensor.deltas) if isinstance(tensor, LoraWeight) else (tensor, ())


def _under(prefix: str, tensors: dict[str, ModelTensor]) -> dict[str, ModelTensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
