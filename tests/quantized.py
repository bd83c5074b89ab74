"""Tiny quantized checkpoints. compressed-tensors and transformers do the arithmetic, so they are an oracle for ours."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.models import make_checkpoint, make_model

# At TP 2, each rank's share of every weight is still whole blocks.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
ONLINE = "--quantization=fp8"
"""The flag with which the server quantizes a bf16 checkpoint itself."""

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
WEIGHTS = {
    "fp8-block": _FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "fp8-ue8m0": _FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "fp8-channel": _FP8 | {"strategy": "channel"},
    "fp8-tensor": _FP8 | {"strategy": "tensor"},
    "fp8-static": _FP8 | {"strategy": "tensor"},
    "int4": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32},
}
_LINEAR = re.compile(r"\.layers\..*_proj\w*\.weight$")


def quantization_config(form):
    """The `quantization_config` of a config.json."""
    fp8 = {"quant_method": "fp8", "activation_scheme": "static" if form == "fp8-static" else "dynamic"}
    if form in ("fp8-tensor", "fp8-static"):
        return fp8
    if form in ("fp8-block", "fp8-ue8m0"):
        return fp8 | {"weight_block_size": [128, 128]} | ({"scale_fmt": "ue8m0"} if form == "fp8-ue8m0" else {})
    inputs = None if form == "int4" else _FP8 | {"strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if form == "int4" else "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS[form], "input_activations": inputs}},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


def quantize_weight(weight, form):
    """By the last part of their names, the checkpoint's tensors for one weight. Also the values that they stand for."""
    args = QuantizationArgs(**WEIGHTS[form])
    # INT4's scales have the model's dtype, and compressed-tensors computes in it. FP8's are float32.
    weight = weight if form == "int4" else weight.float()
    rows, columns = weight.shape
    height, width = args.block_structure or ((rows, columns) if args.strategy == "tensor" else (1, args.group_size))
    width = width or columns
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    if form == "fp8-ue8m0":
        values, scale = quantize_as_transformers(padded, "ue8m0")
    else:
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        values = quantize(padded, scale, None, args, dtype=args.pytorch_dtype())
    restored = dequantize(values, scale, None, args)[:rows, :columns]
    values = values[:rows, :columns].contiguous()
    if form == "int4":
        packed = pack_to_int32(values, 4).contiguous()
        return {"weight_packed": packed, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}, restored
    if args.strategy == "block":
        return {"weight": values, "weight_scale_inv": scale}, restored
    tensors = {"weight": values, "weight_scale": scale.reshape(()) if args.strategy == "tensor" else scale}
    return tensors | ({"input_scale": torch.tensor(0.05)} if form == "fp8-static" else {}), restored


def quantize_as_transformers(weight, scale_fmt="float"):
    """Values and float32 scales of 128 x 128 blocks. transformers takes only whole ones."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt=scale_fmt)
    found = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": weight})
    return found["x.weight"], found["x.weight_scale_inv"].float()


def quantize_tensors(tensors, form):
    """A bf16 checkpoint's tensors in this form, and the same dequantized again."""
    quantized, restored = dict(tensors), dict(tensors)
    for name in filter(_LINEAR.search, tensors):
        parts, values = quantize_weight(quantized.pop(name), form)
        quantized |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts.items()}
        restored[name] = values.float().contiguous()
    return quantized, restored


class QuantizedVersion:
    """A checkpoint in one of the forms of `WEIGHTS`, for use in place of the harness's `Version`.

    `path` and `tensors` are quantized, and `model()` has their values in float32. `bf16_path`, `bf16_tensors` and
    `bf16_model()` are what a trainer has. With the form "online", the checkpoint is that too: serve it with `flags`.
    """

    def __init__(self, folder, family, seed, form, **config):
        config = SIZES | ({"moe_intermediate_size": 256} if family not in ("llama", "qwen3") else {}) | config
        self.label, self.form = Path(folder).name, form
        self.flags = [ONLINE] if form == "online" else []
        self.bf16_model = lambda: make_model(family, seed, **config)
        self.bf16_path = str(make_checkpoint(f"{folder}-bf16", family, seed, **config))
        self.path = str(make_checkpoint(folder, family, seed, **config))
        self._restored = str(make_checkpoint(f"{folder}-restored", family, seed, **config))
        quantized, restored = quantize_tensors(self.bf16_tensors, "fp8-tensor" if form == "online" else form)
        if form in ("online", "fp8-tensor", "fp8-static"):
            restored = _with_fused_scales(self.bf16_tensors if form == "online" else restored)
        save_file(restored, f"{self._restored}/model.safetensors", {"format": "pt"})
        if form != "online":
            save_file(quantized, f"{self.path}/model.safetensors", {"format": "pt"})
            file = Path(self.path, "config.json")
            file.write_text(
                json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization_config(form)})
            )

    def model(self):
        return AutoModelForCausalLM.from_pretrained(self._restored, dtype=torch.float32).eval()

    @property
    def tensors(self):
        return _copies(self.path)

    @property
    def bf16_tensors(self):
        return _copies(self.bf16_path)


def _with_fused_scales(tensors):
    """On a CPU, SGLang serves q, k and v with one scale between them, and likewise gate and up."""
    fused, restored = {}, dict(tensors)
    for name in filter(_LINEAR.search, tensors):
        fused.setdefault(re.sub(r"\.[qkv]_proj", ".qkv", re.sub(r"\.(gate|up)_proj", ".gate_up", name)), []).append(
            name
        )
    for names in fused.values():
        _, values = quantize_weight(torch.cat([tensors[name] for name in names]), "fp8-tensor")
        restored |= {
            n: part.clone() for n, part in zip(names, values.split([len(tensors[n]) for n in names]), strict=True)
        }
    return restored


def _copies(folder):
    return {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
