"""From one float weight, or a shard of it, to the FP8 or INT4 tensors of a checkpoint, on the weight's own device.

The arithmetic is that of compressed-tensors: each block's scale is its largest magnitude over the format's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from liveweights.core.tensors import Spec, dtype_name
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import quantizer_loops

FP8 = torch.float8_e4m3fn
INT4_PER_WORD = 8
_FP8_MAX = 448.0
_INT4_MAX = 7.5  # Half of the range from -8 to 7.
_BAND_VALUES = 8 << 20
"""A weight is quantized in bands of rows of about this size, which bounds the float32 memory on the way."""

Region = tuple[tuple[int, ...], tuple[int, ...]]
"""A part of a tensor: the index of its first element, and its shape."""


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """How one weight is quantized. It holds no values, and any trainer rank and thread may use it."""

    name: str
    plain: Spec
    """The weight's shape, and the dtype that the model computes in. Other floats are rounded to that first."""
    outputs: Mapping[str, Spec]
    """By the server's names: the values, the scales, and for INT4 the record of the weight's shape."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    power_of_two: bool = False
    """Scales are rounded up to one, as `scale_fmt: ue8m0` asks."""

    def regions(self, origin: Sequence[int], shape: Sequence[int]) -> dict[str, Region] | None:
        """Where in each output a shard of the weight lands. None if it cuts a block, so that it has to be gathered."""
        for start, size, step, whole in zip(origin, shape, self.block, self.plain.shape, strict=True):
            if start % step or (size % step and start + size != whole):
                return None
        if 0 in shape:
            return {}
        (values, _), (scales, scale_spec), *records = self.outputs.items()
        per_word, (height, width) = INT4_PER_WORD if self._is_int4 else 1, self.block
        grid = (origin[0] // height, origin[1] // width), (-(-shape[0] // height), -(-shape[1] // width))
        axes = len(scale_spec.shape)  # One scale for a row or for the tensor may be stored with fewer axes.
        found: dict[str, Region] = {
            values: ((origin[0], origin[1] // per_word), (shape[0], shape[1] // per_word)),
            scales: (grid[0][:axes], grid[1][:axes]),
        }
        return found | {name: ((0,), spec.shape) for name, spec in records if not any(origin)}

    @torch.no_grad()
    def quantize(self, shard: torch.Tensor, origin: Sequence[int] = (0, 0)) -> dict[str, torch.Tensor]:
        """New tensors for the `regions` of this shard, which by default is the whole weight."""
        if (regions := self.regions(origin, shard.shape)) is None:
            raise UpdateRefused(f"{self.name}: a shard must hold whole blocks of {self.block}.", Kind.SHARDING)
        if not regions:
            return {}
        (values_name, values_spec), (scales_name, scales_spec), *records = self.outputs.items()
        values = shard.new_empty(regions[values_name][1], dtype=values_spec.dtype)
        (height, width), scale = self.block, None
        if height > 1 and self.block == self.plain.shape:  # One scale for it all, which each band of rows needs.
            peak = torch.stack(shard.aminmax()).to(self.plain.dtype).abs().amax()
            height, scale = 1, self._scales(peak, scales_spec.dtype)
        rows, scales = max(1, _BAND_VALUES // (height * shard.shape[1])) * height, []
        for start in range(0, len(shard), rows):
            band = shard[start : start + rows].detach().to(self.plain.dtype).contiguous()
            if scale is None:
                scales.append(self._scales(_peaks(band, height, width), scales_spec.dtype))
            divisors = scales[-1] if scale is None else scale.expand(len(band), 1)
            (_to_int4 if self._is_int4 else _to_fp8)(band, height, width, divisors, values[start : start + rows])
        scale = torch.cat(scales) if scale is None else scale
        found = {values_name: values, scales_name: scale.to(scales_spec.dtype).reshape(regions[scales_name][1])}
        shape = self.plain.shape
        return found | {name: shard.new_tensor(shape, dtype=spec.dtype) for name, spec in records if name in regions}

    @property
    def _is_int4(self) -> bool:
        return next(iter(self.outputs.values())).dtype != FP8

    def _scales(self, peaks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """In float32, with values that `dtype` holds exactly."""
        peaks = peaks.float()
        # Rounding would turn these into ordinary numbers, which the server could no longer refuse.
        if not peaks.amax().item() < float("inf"):
            raise UpdateRefused(f"{self.name} holds NaN or infinity as {dtype_name(self.plain.dtype)}.", Kind.FINITE)
        # CUDA divides by a Python number through its reciprocal, which would give other bits than a CPU does.
        scales = peaks / torch.full_like(peaks, _INT4_MAX if self._is_int4 else _FP8_MAX)
        if self.power_of_two:
            dtype = torch.float32
            scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(dtype)
        scales = scales.to(dtype).float()
        return scales.masked_fill_(scales == 0, torch.finfo(dtype).eps)


def _is_compiled(band: torch.Tensor) -> bool:
    return band.is_cpu and band.dtype == torch.bfloat16


def _blocks(band: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Axes 1 and 3 run within a block. Ragged edges are filled with zeros."""
    rows, columns = band.shape
    if rows % height or columns % width:
        band = functional.pad(band, (0, -columns % width, 0, -rows % height))
    return band.view(len(band) // height, height, -1, width)


def _peaks(band: torch.Tensor, height: int, width: int) -> torch.Tensor:
    if not _is_compiled(band):
        return _blocks(band, height, width).abs().amax((1, 3))
    bits = band.new_empty((-(-len(band) // height), -(-band.shape[1] // width)), dtype=torch.int16)
    quantizer_loops.peaks(band.view(torch.int16).numpy(), height, width, bits.numpy())
    return bits.view(torch.bfloat16)


def _divided(band: torch.Tensor, height: int, width: int, scales: torch.Tensor) -> torch.Tensor:
    quotients = _blocks(band, height, width) / scales[:, None, :, None]
    return quotients.flatten(2).flatten(0, 1)[: len(band), : band.shape[1]]


def _to_fp8(band: torch.Tensor, height: int, width: int, scales: torch.Tensor, out: torch.Tensor) -> None:
    if _is_compiled(band):
        bits, target = band.view(torch.int16).numpy(), out.view(torch.uint8).numpy()
        quantizer_loops.to_fp8(bits, height, width, scales.contiguous().numpy(), target)
    else:
        out.copy_(_divided(band, height, width, scales).clamp_(-_FP8_MAX, _FP8_MAX))


def _to_int4(band: torch.Tensor, height: int, width: int, scales: torch.Tensor, out: torch.Tensor) -> None:
    if _is_compiled(band):
        bits, target = band.view(torch.int16).numpy(), out.view(torch.uint8).numpy()
        quantizer_loops.to_int4(bits, width, scales.contiguous().numpy(), target)
    else:
        # compressed-tensors divides in the model's dtype, and that rounding decides some of the values.
        quotients = _divided(band, height, width, scales).to(band.dtype)
        nibbles = quotients.round_().clamp_(-8, 7).add_(8).to(torch.uint8)
        torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16, out=out.view(torch.uint8))
