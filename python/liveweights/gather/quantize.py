"""Quantizing a trainer's float weights for a server that takes quantized ones. The manifest says which, and how."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from liveweights.core.manifest import Manifest, is_plain_float
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather.layout import in_checkpoint_layout
from liveweights.gather.quantizer import FP8, INT4_PER_WORD, Quantizer
from liveweights.gather.selection import TensorStream

# How checkpoints name a weight's quantized values: the ending of their name, and that of the float weight's.
_ENDINGS = {".weight": ".weight", ".weight_packed": ".weight", ".qweight": ".weight", "_proj_blocks": "_proj"}

_known: dict[str, "Quantizers"] = {}


def as_served(
    manifest: Manifest, specs: Mapping[str, Spec] | None, stream: TensorStream
) -> tuple[Mapping[str, Spec] | None, TensorStream]:
    """What `gather` delivered, in the checkpoint's layout and quantized as the manifest says, a tensor at a time.

    Tensors that are quantized already come back as they are.
    """
    quantizers = Quantizers.of(manifest)
    plain = quantizers.plain
    specs, stream = in_checkpoint_layout(plain, specs, stream)
    if not (quantizers.by_name or quantizers.only_as_sent):
        return specs, stream
    tensors: NamedTensors = stream
    if specs is not None:
        # A tied tensor may be quantized under one of its names and not under the other.
        specs, tensors = stream.as_tied_on(plain, specs)
        specs = quantizers.specs(specs)
    return specs, TensorStream(quantizers.tensors(tensors), {}, stream.config)


class Quantizers:
    """The quantized weights of one served model. A trainer rank makes it once; it holds no values and never changes."""

    def __init__(self, manifest: Manifest) -> None:
        self.by_name: dict[str, Quantizer] = {}
        """By the name of the float weight."""
        self.only_as_sent: dict[str, str] = {}
        """Weights in a format that we have no quantizer for, with the name of their values on the server."""
        config, specs = manifest.quantization, manifest.specs
        floats = [spec for spec in specs.values() if is_plain_float(spec)]
        dtype = max(floats, key=lambda spec: spec.numel).dtype if floats else torch.bfloat16  # The embedding's.
        plain = {}
        for values, spec in specs.items():
            ending = next((ending for ending in _ENDINGS if values.endswith(ending)), None)
            if ending is None or is_plain_float(spec) or not spec.shape:
                continue
            name = values.removesuffix(ending) + _ENDINGS[ending]
            if quantizer := _fp8(name, specs, config, dtype) or _int4(name, specs, config, dtype):
                self.by_name[name], plain[name] = quantizer, quantizer.plain
            elif config:
                self.only_as_sent[name] = values
                # The shape only lets fused experts be taken apart, so that the refusal can give the true cause.
                plain[name] = Spec((*spec.shape[:-1], spec.shape[-1] * (2 if spec.dtype == torch.uint8 else 1)), dtype)
        self.plain = replace(manifest, specs={**specs, **plain}) if plain else manifest
        """The manifest with each of these weights as a trainer has it."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Quantizers":
        if manifest.fingerprint not in _known:
            _known[manifest.fingerprint] = cls(manifest)
        return _known[manifest.fingerprint]

    def specs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        """What `tensors` will yield."""
        found: dict[str, Spec] = {}
        for name, spec in given.items():
            parts = self._parts(name, spec)
            for part in parts or [name]:
                if parts and part in self.by_name:
                    outputs = self.by_name[part].outputs
                else:
                    outputs = {part: Spec(self.plain.specs[part].shape, spec.dtype) if parts else spec}
                for output in outputs.keys() & found.keys():
                    raise _given_twice(output)
                found |= outputs
        return found

    def tensors(self, given: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        seen = set()
        for name, tensor in self._quantized(given):
            if name in seen:
                raise _given_twice(name)
            seen.add(name)
            yield name, tensor
            del tensor

    def _quantized(self, given: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in given:
            if not self._parts(name, Spec.of(tensor)):
                yield name, tensor
            else:
                for part, values in self.plain.split(name, tensor):
                    yield from (self.by_name[part].quantize(values) if part in self.by_name else {part: values}).items()
                del values
            del tensor  # A gathered tensor is freed before the next is gathered.

    def _parts(self, name: str, spec: Spec) -> list[str]:
        """The manifest's weights that a given tensor holds, if any of them has to be quantized."""
        if not is_plain_float(spec):
            return []
        parts = self.plain.parts(name)
        for part in filter(self.only_as_sent.__contains__, parts):
            raise UpdateRefused(
                f"{name} is not quantized, and the server takes {self.only_as_sent[part]} in a format that the sender "
                "cannot make. It makes FP8 by tensor, channel or block, and symmetric INT4 for compressed-tensors. "
                "For others, such as MXFP4, MXFP8 and NVFP4, send the quantized tensors with their scales.",
                Kind.DTYPE,
            )
        if not any(part in self.by_name for part in parts):
            return []
        self.plain.check({name: spec})
        return parts


def _given_twice(name: str) -> UpdateRefused:
    return UpdateRefused(
        f"{name} would be sent twice. Give each weight once: as floats alone, or quantized with its scales.", Kind.NAME
    )


def _groups(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How compressed-tensors describes the weights of each group of layers."""
    groups = (config.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, Mapping) and group.get("weights")]


def _fp8(name: str, specs: Mapping[str, Spec], config: Mapping[str, Any], dtype: torch.dtype) -> Quantizer | None:
    scales = next((each for each in (f"{name}_scale_inv", f"{name}_scale") if each in specs), None)
    if scales is None or name not in specs or specs[name].dtype != FP8 or len(specs[name].shape) != 2:
        return None
    if not is_plain_float(specs[scales]) or f"{name}_zero_point" in specs:  # MXFP8's scales are bytes.
        return None
    rows, columns = specs[name].shape
    fp8_config = config.get("linear_fp8_config") or config
    stated = [fp8_config.get("weight_block_size"), *(group.get("block_structure") for group in _groups(config))]
    grid = (*specs[scales].shape, 1, 1)[: max(2, len(specs[scales].shape))]
    for height, width in [*filter(None, stated), (1, columns), (rows, columns)]:
        if grid == (-(-rows // height), -(-columns // width)):
            return Quantizer(
                name=name,
                plain=Spec((rows, columns), dtype),
                outputs={name: specs[name], scales: specs[scales]},
                block=(height, width),
                power_of_two=fp8_config.get("scale_fmt") == "ue8m0",
            )
    return None


def _int4(name: str, specs: Mapping[str, Spec], config: Mapping[str, Any], dtype: torch.dtype) -> Quantizer | None:
    outputs = {each: specs[each] for each in (f"{name}_packed", f"{name}_scale", f"{name}_shape") if each in specs}
    packed, scales = outputs.get(f"{name}_packed"), outputs.get(f"{name}_scale")
    if not (packed and scales and packed.dtype == torch.int32 and len(packed.shape) == 2 and is_plain_float(scales)):
        return None
    # Groups of layers may differ, and name their layers by SGLang's rules. The shapes show which groups can be meant.
    (rows, words), widths = packed.shape, set()
    for group in _groups(config):
        columns = words * 32 // group.get("num_bits", 8)
        width = size if (size := group.get("group_size") or 0) > 0 else columns
        if group.get("type", "int") == "int" and scales.shape == (rows, -(-columns // width)):
            is_plain = group.get("symmetric", True) and group.get("actorder") not in (True, "group", "dynamic")
            widths.add(width if is_plain and group.get("num_bits") == 4 and width % INT4_PER_WORD == 0 else 0)
    if len(widths) != 1 or 0 in widths:
        return None
    plain = Spec((rows, words * INT4_PER_WORD), dtype)
    return Quantizer(name=name, plain=plain, outputs=outputs, block=(1, widths.pop()))
