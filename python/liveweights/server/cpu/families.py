"""Torch forms of the GPU kernels that some model families, expert parallelism and DP attention need.

They replace only arithmetic, in a scheduler process. Models are still built and loaded by SGLang's own code.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional


def apply_defaults(server_args: Any) -> None:
    """SGLang refuses `torch_native` for gpt-oss, since it has no attention sinks. `adapt_to` adds them."""
    config = Path(server_args.model_path, "config.json")
    is_gpt_oss = config.is_file() and json.loads(config.read_bytes()).get("model_type") == "gpt_oss"
    if is_gpt_oss and server_args.attention_backend == "torch_native":
        server_args.attention_backend = "intel_amx"  # a name that SGLang accepts, and that needs no Triton
        server_args.disable_hybrid_swa_memory = True  # the backend reads every layer's cache at the same places
        if server_args.moe_runner_backend == "auto":
            server_args.moe_runner_backend = "triton"  # the layout of experts that SGLang's torch form reads


def adapt_to(model: torch.nn.Module) -> None:
    """Replace the kernels of the layers that this model has. Other models pay for no import."""
    from sglang.srt.layers import dp_attention

    if dp_attention.is_dp_attention_enabled():
        _allow_dp_attention()
    layers = {type(module).__name__ for module in model.modules()}
    if "FusedMoE" in layers:
        _skip_remote_experts()
    if "GptOssAttention" in layers:
        _add_attention_sinks()
    if "Qwen3_5GatedDeltaNet" in layers:
        _replace_gated_delta_net()


def _allow_dp_attention() -> None:
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.model_executor import forward_batch_info

    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    # The ranks pad their batches to one size: without pinned memory, and with requests of this length.
    forward_batch_info._is_cpu = True
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    # The public methods go through operators that are registered only for a GPU.
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    GroupCoordinator.reduce_scatterv = _reduce_scatter_unevenly


def _reduce_scatter_unevenly(group: Any, tensor: torch.Tensor, output: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """SGLang has this only over NCCL."""
    return output.copy_(group.all_reduce(tensor.clone()).split(sizes)[group.rank_in_group])


@functools.cache
def _skip_remote_experts() -> None:
    """Under expert parallelism, an expert of another rank has the id -1."""
    from sglang.srt.layers.moe import fused_moe_native

    forward = fused_moe_native.moe_forward_native

    def local_forward(layer: Any, x: torch.Tensor, routing: Any, config: Any) -> Any:
        is_local = routing.topk_ids >= 0
        if len(x) and is_local.all():
            return forward(layer, x, routing, config)
        tokens, total = is_local.nonzero()[:, 0], torch.zeros_like(x, dtype=torch.float32)
        if len(tokens):
            # Each pair of a token and a local expert goes in as a token that chose one expert.
            ids, weights = routing.topk_ids[is_local][:, None], routing.topk_weights[is_local][:, None]
            outputs = forward(layer, x[tokens], routing._replace(topk_ids=ids, topk_weights=weights), config)
            total.index_add_(0, tokens, outputs.float())
        return total.to(x.dtype)

    fused_moe_native.moe_forward_native = local_forward


@functools.cache
def _add_attention_sinks() -> None:
    from sglang.srt.layers.attention import torch_native_backend as native
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    class WithSinks(native.TorchNativeAttnBackend):
        """Attention with a learnt logit for each head. It runs on the scheduler's thread, and owns nothing more."""

        def forward(self, *args: Any, sinks: torch.Tensor, **kwargs: Any) -> Any:
            native.scaled_dot_product_attention = functools.partial(_attend_with_sinks, sinks)
            try:
                return super().forward(*args, **kwargs)
            finally:
                native.scaled_dot_product_attention = functional.scaled_dot_product_attention

    for name in ("intel_amx", "torch_native"):  # On a CPU without AMX, SGLang has turned the one into the other.
        register_attention_backend(name)(WithSinks)


def _attend_with_sinks(
    sinks: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    **options: Any,
) -> torch.Tensor:
    """A sink is one more key, whose logit is the head's own and whose value is zero."""
    bias = torch.zeros(len(sinks), query.shape[-2], key.shape[-2] + 1)
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if attn_mask is not None:
        bias[..., :-1].masked_fill_(~attn_mask, -math.inf)
    bias[..., -1] = sinks[:, None]
    key, value = (functional.pad(each.float(), (0, 0, 0, 1)) for each in (key, value))
    return functional.scaled_dot_product_attention(query.float(), key, value, bias[None], **options).to(query.dtype)


@functools.cache
def _replace_gated_delta_net() -> None:
    from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
    from sglang.srt.models import qwen2_moe, qwen3_5

    GDNAttnBackend.forward_extend = GDNAttnBackend.forward_decode = _linear_attention
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()  # It then splits its projections with torch.
    qwen3_5.fused_sigmoid_mul = lambda output, gate, **_: output * gate.reshape(output.shape).sigmoid()
    qwen3_5.RMSNormGated.forward = _gated_norm
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, total: total.add_(
        (x @ gate).sigmoid()[:, None] * shared
    )


def _gated_norm(norm: Any, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    gate: Callable[..., torch.Tensor] = torch.sigmoid if norm.activation == "sigmoid" else functional.silu
    return (functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * gate(z.float())).to(x.dtype)


def _linear_attention(
    backend: Any, layer: Any, forward_batch: Any, mixed_qkv: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **_: Any
) -> torch.Tensor:
    """The gated delta rule, a token at a time. Each request goes on from its own slot of SGLang's state cache."""
    if forward_batch.forward_mode.is_target_verify():
        raise NotImplementedError("The CPU platform cannot verify a draft for a model with linear attention.")
    cache, metadata = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id), backend.forward_metadata
    decays = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    rates = b.float().sigmoid()
    output = torch.zeros(len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
    spans = itertools.pairwise(metadata.query_start_loc.tolist())
    for request, (slot, (start, end)) in enumerate(zip(metadata.mamba_cache_indices.tolist(), spans, strict=True)):
        window, state = cache.conv[0][slot], cache.temporal[slot].float()  # the state is heads x values x keys
        if forward_batch.forward_mode.is_extend() and forward_batch.extend_prefix_lens[request] == 0:
            window.zero_()
            state.zero_()
        queries, keys, values = _convolve(layer, window, mixed_qkv[start:end])
        for token, query, key, value in zip(range(start, end), queries, keys, values, strict=True):
            state *= decays[token, :, None, None]
            error = value - torch.einsum("hvk,hk->hv", state, key)
            state += torch.einsum("h,hv,hk->hvk", rates[token], error, key)
            output[token] = torch.einsum("hvk,hk->hv", state, query) / math.sqrt(layer.head_k_dim)
        cache.temporal[slot] = state
    return output[None].to(mixed_qkv.dtype)


def _convolve(layer: Any, window: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Queries, keys and values, for each token and value head. `window` holds the last few inputs, and moves on."""
    inputs = torch.cat([window.float(), tokens.T.float()], dim=1)
    window.copy_(inputs[:, -window.shape[1] :])
    mixed = functional.silu(functional.conv1d(inputs, layer.conv_weights.float()[:, None], groups=len(inputs))).T
    *pair, values = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=1)
    heads = (functional.normalize(each.unflatten(1, (layer.num_k_heads, -1)), dim=2, eps=1e-3) for each in pair)
    repeated = (each.repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=1) for each in heads)
    return *repeated, values.unflatten(1, (layer.num_v_heads, -1))
