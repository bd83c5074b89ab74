"""Torch in place of the GPU kernels of FP8 and of compressed-tensors' INT4: dequantize, then multiply.

SGLang's own code still creates, loads and post-processes the weights. Activations are not quantized.
The platform imports this module only for a quantized model.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import fp8, marlin_utils
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16 as int4_linear
from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16_moe as int4_experts
from torch.nn import functional

_FP8_MAX = 448.0
_ROWS = 256
"""Quantized at a time, since the GPU's kernel needs no float32 copy of the whole weight."""
_NO_ZERO_POINTS = "The CPU platform serves INT4 only with no zero points."
_HOPPER = 90
"""compressed-tensors picks its schemes by the GPU's generation. These are the ones that it picks on an H100."""


@functools.cache
def replace_kernels() -> None:
    fp8.Fp8LinearMethod.apply = schemes.CompressedTensorsW8A8Fp8.apply_weights = _fp8_linear
    fp8.Fp8MoEMethod.apply = schemes.CompressedTensorsW8A8Fp8MoE.apply_weights = _fp8_experts
    # The module that defines this function differs between releases.
    fp8.scaled_fp8_quant.__globals__["sgl_per_tensor_quant_fp8"] = _fp8_quantize

    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda _, needed, error=True: needed <= _HOPPER
    schemes.CompressedTensorsWNA16.apply_weights = _int4_linear
    schemes.CompressedTensorsWNA16MoE.apply_weights = _int4_experts
    int4_linear.gptq_marlin_repack = int4_experts.gptq_marlin_moe_repack = _int4_repack
    int4_linear.marlin_make_workspace = int4_experts.marlin_make_workspace = _workspace
    # The real types come with the GPU kernels.
    int4_linear.WNA16_SUPPORTED_TYPES_MAP.update({bits: SimpleNamespace(size_bits=bits) for bits in (4, 8)})


def _fp8_quantize(weight: torch.Tensor, out: torch.Tensor, scale: torch.Tensor, is_static: bool) -> None:
    if not is_static:
        scale.copy_(torch.stack(weight.aminmax()).abs().amax().float().clamp(min=1e-12) / _FP8_MAX)
    for rows, target in zip(weight.split(_ROWS), out.split(_ROWS), strict=True):
        target.copy_((rows.float() / scale).clamp_(-_FP8_MAX, _FP8_MAX))


def _fp8_linear(method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if block := _block_size(method):
        weight = _times_blocks(layer.weight, _scale(layer, "weight"), block)
    else:  # Post-processing has transposed it.
        weight = layer.weight.t().float() * layer.weight_scale.reshape(-1, 1)
    return functional.linear(x, weight.to(x.dtype), bias)


def _fp8_experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
    def dequantized(name: str) -> torch.Tensor:
        weight, scale = getattr(layer, name), _scale(layer, name)
        if block := _block_size(method):
            return _times_blocks(weight, scale, block)
        return weight.float() * scale.reshape(len(weight), -1, 1)  # type: ignore[no-any-return]

    return _run_experts(layer, dispatch_output, dequantized("w13_weight"), dequantized("w2_weight"))


def _block_size(method: Any) -> Sequence[int] | None:
    block: Sequence[int] | None = getattr(method, "quant_config", method).weight_block_size
    return block


def _scale(layer: Any, name: str) -> torch.Tensor:
    scale: torch.Tensor = getattr(
        layer, f"{name}_scale_inv" if hasattr(layer, f"{name}_scale_inv") else f"{name}_scale"
    )
    return scale


def _times_blocks(weight: torch.Tensor, scale: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return weight.float() * scale[..., : weight.shape[-2], : weight.shape[-1]]


def _workspace(device: torch.device, max_blocks_per_sm: int = 1) -> torch.Tensor:
    return torch.zeros(max_blocks_per_sm, dtype=torch.int32, device=device)


def _int4_repack(packed: torch.Tensor, perm: torch.Tensor, size_k: int, size_n: int, num_bits: int) -> torch.Tensor:
    """Marlin's shape, with 16 inputs to a row. Within a row, the order is a simpler one than Marlin's."""
    if num_bits != 4 or perm.numel():
        raise ValueError("The CPU platform serves packed integers only with 4 bits and no activation order.")
    return torch.unflatten(packed, -2, (size_k // 16, 2)).transpose(-1, -2).flatten(-2).contiguous()


def _int4_weight(repacked: torch.Tensor, scale: torch.Tensor, size_k: int, group_size: int) -> torch.Tensor:
    """Outputs by inputs. `size_k` and `group_size` are what SGLang permuted the scales by."""
    words = repacked.unflatten(-1, (-1, 2)).movedim(-3, -2).flatten(-2)
    values = ((words.unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15).flatten(-2) - 8
    groups, outputs = scale.shape[-2:]
    places = torch.arange(groups * outputs).view(groups, outputs)
    order = marlin_utils.marlin_permute_scales(places, size_k, outputs, group_size).flatten().argsort()
    scale = scale.flatten(-2)[..., order].unflatten(-1, (groups, outputs)).transpose(-1, -2)
    return _times_blocks(values, scale.float(), (1, values.shape[-1] // groups))


def _int4_linear(scheme: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not scheme.symmetric:
        raise ValueError(_NO_ZERO_POINTS)
    weight = _int4_weight(layer.weight_packed, layer.weight_scale, x.shape[-1], scheme.group_size)
    outputs = scheme.kernel_config.partition_weight_shape[1]  # Some releases pad them.
    return functional.linear(x, weight[:outputs].to(x.dtype), bias)


def _int4_experts(scheme: Any, layer: Any, dispatch_output: Any) -> Any:
    if not scheme.sym:
        raise ValueError(_NO_ZERO_POINTS)
    w13, w2, group_size = layer.w13_weight_packed, layer.w2_weight_packed, scheme.group_size
    return _run_experts(
        layer,
        dispatch_output,
        _int4_weight(w13, layer.w13_weight_scale, w13.shape[2], group_size),
        _int4_weight(w2, layer.w2_weight_scale, w2.shape[1] * 16, group_size),
    )


def _run_experts(layer: Any, dispatch_output: Any, w13: torch.Tensor, w2: torch.Tensor) -> Any:
    """SGLang's torch form of the experts, on a look-alike of the layer that has plain weights."""
    x = dispatch_output.hidden_states
    weights = {"w13_weight": w13.to(x.dtype), "w2_weight": w2.to(x.dtype)}
    plain = SimpleNamespace(**vars(layer) | layer._parameters | weights)
    output = fused_moe_native.moe_forward_native(plain, x, dispatch_output.topk_output, layer.moe_runner_config)
    return StandardCombineInput(hidden_states=output)
