"""Megatron-Core's model chunks as boxes of a Hugging Face checkpoint. Megatron itself is never imported.

`sharded_state_dict()` says where each of a rank's pieces lies in Megatron's global tensors, whatever the TP, PP, EP
and expert TP sizes are. What is left to do here is to rename them, take fused rows apart and drop the padding.
"""

import itertools
import re
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from liveweights.core.config import differences
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather.boxes import Shard, Shards
from liveweights.gather.export import Export

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# From Megatron's global keys to checkpoint names. `#` is a layer or an expert, and `*` is `weight` or `bias`.
# Three names are Q, K and V, interleaved by KV head. Two are all of the gate, then all of the up projection.
_LLAMA = {
    "embedding.word_embeddings.weight": [_EMBEDDING],
    "output_layer.weight": [_HEAD],
    "decoder.final_layernorm.weight": ["model.norm.weight"],
    "decoder.layers.#.self_attention.linear_qkv.*": [f"model.layers.#.self_attn.{part}_proj.*" for part in "qkv"],
    "decoder.layers.#.self_attention.linear_proj.*": ["model.layers.#.self_attn.o_proj.*"],
    "decoder.layers.#.mlp.linear_fc1.*": ["model.layers.#.mlp.gate_proj.*", "model.layers.#.mlp.up_proj.*"],
    "decoder.layers.#.mlp.linear_fc2.*": ["model.layers.#.mlp.down_proj.*"],
    "decoder.layers.#.input_layernorm.weight": ["model.layers.#.input_layernorm.weight"],
    "decoder.layers.#.pre_mlp_layernorm.weight": ["model.layers.#.post_attention_layernorm.weight"],
    # Transformer Engine fuses each of those two norms into the linear layer after it.
    "decoder.layers.#.self_attention.linear_qkv.layer_norm_weight": ["model.layers.#.input_layernorm.weight"],
    "decoder.layers.#.mlp.linear_fc1.layer_norm_weight": ["model.layers.#.post_attention_layernorm.weight"],
}
_QWEN3 = _LLAMA | {
    "decoder.layers.#.self_attention.q_layernorm.weight": ["model.layers.#.self_attn.q_norm.weight"],
    "decoder.layers.#.self_attention.k_layernorm.weight": ["model.layers.#.self_attn.k_norm.weight"],
}
_QWEN3_MOE = _QWEN3 | {
    "decoder.layers.#.mlp.router.weight": ["model.layers.#.mlp.gate.weight"],
    "decoder.layers.#.mlp.experts.experts.linear_fc1.weight": [
        "model.layers.#.mlp.experts.#.gate_proj.weight",
        "model.layers.#.mlp.experts.#.up_proj.weight",
    ],
    "decoder.layers.#.mlp.experts.experts.linear_fc2.weight": ["model.layers.#.mlp.experts.#.down_proj.weight"],
}
NAMES = {"llama": _LLAMA, "qwen3": _QWEN3, "qwen3_moe": _QWEN3_MOE}
"""By the config's `model_type`."""

# With any other value, the same names and shapes would hold values that mean something else in a checkpoint.
_SETTINGS = {
    "gated_linear_unit": True,
    "layernorm_zero_centered_gamma": False,
    "rotary_interleaved": False,
    "attention_output_gate": False,
}
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_USE_A_BRIDGE = "Publish a bridge's export iterator instead, with the same `config`."


def with_config(weights: Any, config: Any) -> Any:
    """The weights that `publish(weights, config=config)` stands for: Megatron's chunks, or a bridge's export."""
    chunks = list(weights) if isinstance(weights, list | tuple | torch.nn.ModuleList) else [weights]
    if config is None:
        if chunks and _is_chunk(chunks[0]):
            message = "Megatron's chunks do not know the checkpoint's names. Pass `config=`, the Hugging Face config."
            raise UpdateRefused(message, Kind.TYPE)
        return weights
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        message = f"config: expected a Hugging Face config or its dict, got {type(config).__name__}."
        raise UpdateRefused(message, Kind.TYPE)
    if isinstance(weights, Iterator):
        return Export(weights, fields)
    if not (chunks and all(map(_is_chunk, chunks))):
        expected = "Megatron-Core's model chunks or a bridge's export iterator"
        raise UpdateRefused(f"`config=` goes with {expected}, got {type(weights).__name__}.", Kind.TYPE)
    return Shards(_Boxes([_unwrapped(chunk) for chunk in chunks], fields), fields)


class _Boxes(UserList[Shard]):
    """One rank's boxes, as views of its parameters, for one call on the thread that makes it.

    They are worked out when first read. That is inside the ranks' joint call, so one stage's refusal reaches them all.
    """

    def __init__(self, chunks: Sequence[Any], config: Mapping[str, Any]) -> None:
        self._chunks, self._config = chunks, config

    @cached_property
    def data(self) -> list[Shard]:  # type: ignore[override]
        return [box for chunk in self._chunks for box in _boxes(chunk, self._config)]


def _unwrapped(chunk: Any) -> Any:
    while isinstance(getattr(chunk, "module", None), torch.nn.Module):  # DistributedDataParallel, Float16Module.
        chunk = chunk.module
    return chunk


def _is_chunk(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and hasattr(_unwrapped(value), "sharded_state_dict")


def _boxes(chunk: Any, config: Mapping[str, Any]) -> Iterator[Shard]:
    _check(chunk, config)
    table = NAMES[config["model_type"]]
    # The server has a head of its own then, which gets the same values.
    is_repeated = chunk.share_embeddings_and_output_weights and not config.get("tie_word_embeddings")
    for piece in _pieces(chunk):
        key = piece.name
        pattern, kind = _LAYER.sub("#", key), key.rpartition(".")[2]
        names = table.get(pattern) or (kind in ("weight", "bias") and table.get(pattern.removesuffix(kind) + "*"))
        if not names:
            yield piece  # Under Megatron's name, which `keep` can drop and the server otherwise refuses.
            continue
        for expert, each in _by_expert(piece) if ".experts." in key else [([], piece)]:
            numbers = [*_LAYER.findall(key), *expert]
            final = [name.replace("*", kind).replace("#", "{}").format(*numbers) for name in names]
            if final[0] in (_EMBEDDING, _HEAD):
                final += [_HEAD] if is_repeated else []
                yield from (box for name in final for box in _unpadded(each, name, config["vocab_size"]))
            elif len(final) == 3:
                heads, groups, size = (getattr(chunk.config, field) for field in _heads(config))
                yield from _unfused(each, final, [heads // groups * size, size, size], groups)
            elif len(final) == 2:
                yield from _unfused(each, final, [each.shape[0] // 2] * 2, 1)
            else:
                yield each._replace(name=final[0])


def _heads(config: Mapping[str, Any]) -> dict[str, int]:
    """The checkpoint's query heads, KV heads and head size, by Megatron's names for them."""
    heads = config["num_attention_heads"]
    return {
        "num_attention_heads": heads,
        "num_query_groups": config.get("num_key_value_heads") or heads,
        "kv_channels": config.get("head_dim") or config["hidden_size"] // heads,
    }


def _computes(chunk: Any) -> dict[str, Any]:
    """Megatron's settings that no name or shape shows, under a checkpoint's names for them."""
    own = chunk.config
    fields = {"rms_norm_eps": own.layernorm_epsilon, "hidden_act": getattr(own.activation_func, "__name__", None)}
    if own.num_moe_experts:
        fields |= {"num_experts_per_tok": own.moe_router_topk, "norm_topk_prob": not own.moe_router_pre_softmax}
    return fields | {"rope_theta": getattr(chunk, "rotary_base", None)}


def _check(chunk: Any, config: Mapping[str, Any]) -> None:
    if (family := config.get("model_type")) not in NAMES:
        message = f"Megatron's names are known for the model types {', '.join(NAMES)}, and the config's is {family!r}."
        raise UpdateRefused(f"{message} {_USE_A_BRIDGE}", Kind.CONFIG)
    for field in ("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size"):
        if not isinstance(config.get(field), int):
            raise UpdateRefused(f"config: expected a number for {field}, got {config.get(field)!r}.", Kind.CONFIG)
    for field, expected in (_heads(config) | _SETTINGS | {"num_layers": config["num_hidden_layers"]}).items():
        if (found := getattr(chunk.config, field, expected)) != expected:
            message = f"The Megatron model has {field}={found}, but a checkpoint with this config needs {expected}."
            raise UpdateRefused(message, Kind.CONFIG)
    # Megatron keeps no full record of RoPE's scaling, so that is let through like a server's override.
    for field, (expected, found) in differences(config, _computes(chunk), {"rope_scaling": {"type": "any"}}).items():
        message = f"The Megatron model computes with {field}={found}, and the config has {expected}."
        raise UpdateRefused(message, Kind.CONFIG)
    for name, parameter in chunk.named_parameters():
        if type(parameter) not in (torch.nn.Parameter, torch.Tensor):
            message = f"{name} is a {type(parameter).__name__}, as under FSDP or with FP8 parameters."
            raise UpdateRefused(f"{message} {_USE_A_BRIDGE}", Kind.SHARDING)


def _pieces(chunk: Any) -> Iterator[Shard]:
    """This rank's pieces of Megatron's global tensors, under their keys."""
    # Without the first, keys name their layer only in a model whose layers differ.
    metadata: dict[str, Any] = {"non_homogeneous_layers": True}
    if (group := getattr(getattr(chunk, "pg_collection", None), "dp_cp", None)) is not None:
        metadata["dp_cp_group"] = group  # A model that was given its groups may have no global ones.
    for entry in chunk.sharded_state_dict(metadata=metadata).values():
        built = entry.build() if hasattr(entry, "build_fn") else entry  # A factory parts the gate from the up.
        for piece in built if isinstance(built, list) else [built]:
            if hasattr(piece, "axis_fragmentations"):  # Any other is `_extra_state`, and holds no weights.
                data = piece.data.detach()[(None,) * piece.prepend_axis_num]
                yield Shard(piece.key, tuple(piece.global_shape), tuple(piece.global_offset), data)


def _by_expert(piece: Shard) -> list[tuple[list[int], Shard]]:
    """Megatron has the experts as a first axis, and a checkpoint has them in the name."""
    name, shape, start, data = piece
    return [([expert], Shard(name, shape[1:], start[1:], each)) for expert, each in enumerate(data, start[0])]


def _unpadded(piece: Shard, name: str, rows: int) -> Iterator[Shard]:
    if piece.shape[0] < rows:
        message = f"{name}: the config has a vocabulary of {rows}, and the Megatron model only {piece.shape[0]}."
        raise UpdateRefused(message, Kind.SHAPE)
    if piece.start[0] < rows:
        yield Shard(name, (rows, *piece.shape[1:]), piece.start, piece.data[: rows - piece.start[0]])


def _unfused(piece: Shard, names: Sequence[str], sizes: Sequence[int], groups: int) -> Iterator[Shard]:
    """Take apart rows that come in `groups`, each with `sizes` rows of the tensors `names` in turn.

    With more TP ranks than KV heads, a piece begins or ends inside a group.
    """
    first, last, period = piece.start[0], piece.start[0] + len(piece.data), sum(sizes)
    if piece.shape[0] != groups * period:
        raise UpdateRefused(f"{piece.name}: expected {groups * period} rows, got {piece.shape[0]}.", Kind.SHAPE)
    for group in range(first // period, -(-last // period)):
        for name, size, at in zip(names, sizes, itertools.accumulate(sizes, initial=group * period), strict=False):
            if (low := max(at, first)) < (high := min(at + size, last)):
                shape, start = (groups * size, *piece.shape[1:]), (group * size + low - at, *piece.start[1:])
                yield Shard(name, shape, start, piece.data[low - first : high - first])
