"""The tensors that a model takes, and the check of names, shapes and dtypes against them."""

import difflib
import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import torch
import xxhash

from liveweights.core.config import differences
from liveweights.core.tensors import Spec, dtype_name, parse_dtype
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.protocol import MAX_NAME, MAX_TENSORS, ManifestInfo

logger = logging.getLogger(__name__)

MAX_AXES = 64
# SGLang's fused modules, and the checkpoint's modules that each stacks along its first axis.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# transformers' fused experts, whose first axis is the expert, and the modules of one expert that each stacks.
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# What a quantized module's values are called, and the tensors beside them that say what they mean.
_VALUES = ("weight", "weight_packed", "qweight")
_SCALES = ("weight_scale_inv", "weight_scale", "scales", "scale")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What one model takes. The server makes it at start-up, and a trainer gets a copy. It never changes."""

    specs: Mapping[str, Spec]
    """Whole checkpoint shapes, with the dtype that is served."""
    optional: frozenset[str] = frozenset()
    """Taken, but not needed for a complete update, such as the layers of an MTP draft."""
    ignored: frozenset[str] = frozenset()
    """In the start-up checkpoint, and of no use to the loader."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """From a tied tensor's second name to its first."""
    strict: bool = True
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config.json that the server started with. Empty where it is not known."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """What the server was told to change in that."""

    @functools.cached_property
    def required(self) -> frozenset[str]:
        return frozenset(self.specs) - self.optional

    @functools.cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(self.to_wire()))

    @functools.cached_property
    def quantization(self) -> Mapping[str, Any]:
        """The `quantization_config` in effect. Empty for a server that quantizes bf16 weights itself."""
        for config in (self.overrides, self.config):
            for part in (config, config.get("text_config") or {}):
                if isinstance(found := part.get("quantization_config") or part.get("compression_config"), Mapping):
                    return found
        return {}

    @functools.cached_property
    def scales(self) -> dict[str, list[str]]:
        """For each quantized weight, the names of its scales."""
        found = {}
        for name, spec in self.specs.items():
            module, _, leaf = name.rpartition(".")
            if not is_plain_float(spec):
                beside = [f"{module}.{scale}" for scale in _SCALES] if leaf in _VALUES else []
                beside += [f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('_blocks')}_scales"]
                if scales := [each for each in dict.fromkeys(beside) if each in self.specs]:
                    found[name] = scales
        return found

    @functools.cached_property
    def with_its_scales(self) -> dict[str, list[str]]:
        """From the name of a quantized weight or of one of its scales, to all of those names."""
        return {name: [weight, *scales] for weight, scales in self.scales.items() for name in (weight, *scales)}

    def as_fp8(self) -> dict[str, Spec]:
        """Every matrix in FP8, if the server expects FP8 blocks and started on a bf16 folder, as under verl."""
        if not self.quantization.get("weight_block_size") or self.scales:
            return {}
        matrices = {
            name: spec for name, spec in self.specs.items() if len(spec.shape) == 2 and name.endswith(".weight")
        }
        return {name: Spec(spec.shape, torch.float8_e4m3fn) for name, spec in matrices.items()}

    def with_scales(self, served: Mapping[str, torch.dtype]) -> "Manifest":
        """What such a server takes. `served` has the dtype of the memory that each matrix is loaded into."""
        specs, block = dict(self.specs), self.quantization["weight_block_size"]
        for name, spec in self.as_fp8().items():
            if name in served and served[name].is_floating_point and served[name].itemsize == 1:
                blocks = tuple(-(-length // size) for length, size in zip(spec.shape, block, strict=True))
                specs |= {name: spec, f"{name}_scale_inv": Spec(blocks, torch.float32)}
        return replace(self, specs=specs)

    @functools.cached_property
    def without_aliases(self) -> "Manifest":
        return replace(self, aliases={})

    def parts(self, name: str) -> list[str]:
        """The manifest's names that `name` stands for, in the order of their elements. None for an unknown name."""
        name = self.aliases.get(name, name)
        if name in self.specs:
            return [name]
        for fused, modules in FUSED.items():
            parts = [name.replace(f".{fused}.", f".{module}.") for module in modules]
            if all(part in self.specs and self.specs[part].shape for part in parts):
                return parts
        return [part for expert in self.experts(name) for part in expert]

    def experts(self, name: str) -> list[list[str]]:
        """The parts of each expert, if `name` fuses experts that the checkpoint has one by one."""
        prefix, _, fused = name.rpartition(".experts.")
        if fused not in FUSED_EXPERTS or name in self.specs:
            return []
        each = ([f"{prefix}.experts.{i}.{module}.weight" for module in FUSED_EXPERTS[fused]] for i in itertools.count())
        experts = list(itertools.takewhile(lambda parts: all(part in self.specs for part in parts), each))
        return experts if len(experts) > 1 else []

    def spec(self, name: str) -> Spec | None:
        """What is expected under `name`, be it an alias or a fused name."""
        specs = [self.specs[part] for part in self.parts(name)]
        if len(specs) > 1:
            rows, experts = sum(spec.shape[0] for spec in specs), len(self.experts(name))
            return Spec((*((experts, rows // experts) if experts else (rows,)), *specs[0].shape[1:]), specs[0].dtype)
        return specs[0] if specs else None

    def split(self, name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        """A checked tensor under the manifest's own names."""
        parts = self.parts(name)
        if len(parts) < 2:
            return [(part, tensor) for part in parts]
        tensor = tensor.flatten(0, 1) if self.experts(name) else tensor
        return list(zip(parts, tensor.split([self.specs[part].shape[0] for part in parts]), strict=True))

    def check(self, specs: Mapping[str, Spec]) -> None:
        """Refuse unknown names, other shapes, and dtypes that cannot be cast without changing their meaning."""
        if len(specs) > MAX_TENSORS:
            raise UpdateRefused(f"{len(specs)} tensors are more than the limit of {MAX_TENSORS}.", Kind.LIMIT)
        unknown = []
        for name, got in specs.items():
            if self.specs.get(name) == got:
                continue
            if len(name) > MAX_NAME:
                raise UpdateRefused(f"{name[:80]}...: a name has at most {MAX_NAME} characters.", Kind.LIMIT)
            if len(got.shape) > MAX_AXES:
                raise UpdateRefused(f"{name}: a shape has at most {MAX_AXES} axes, got {len(got.shape)}.", Kind.LIMIT)
            if (expected := self.spec(name)) is None:
                if name not in self.ignored:
                    unknown.append(name)
            elif got.shape != expected.shape:
                raise UpdateRefused(f"{name}: expected shape {expected.shape}, got {got.shape}.", Kind.SHAPE)
            elif not can_cast(got, expected):
                wanted, sent = dtype_name(expected.dtype), dtype_name(got.dtype)
                raise UpdateRefused(f"{name}: expected dtype {wanted}, got {sent}.", Kind.DTYPE)
        if unknown:
            hints = [f"{name} (nearest: {self._nearest(name)})" for name in unknown[:3]]
            self._refuse_if_strict(f"Not in the model: {some([*hints, *unknown[3:]])}.", Kind.NAME)

    def check_complete(self, names: Collection[str], but: Set[str] = frozenset()) -> None:
        absent = self.required.difference(names, but)
        if missing := absent and absent.difference(part for name in names for part in self.parts(name)):
            self._refuse_if_strict(
                f"{len(missing)} of {len(self.required)} tensors are missing: {some(sorted(missing))}. "
                "Send them all, or say that the update is partial.",
                Kind.INCOMPLETE,
            )

    def check_scales(self, names: Collection[str]) -> None:
        """In a partial update, new quantized values must not meet the old scales."""
        for name in sorted(self.scales.keys() & names):
            if missing := [scale for scale in self.scales.get(name, ()) if scale not in names]:
                raise UpdateRefused(f"{name} came without its scale, {some(missing)}.", Kind.INCOMPLETE)

    def check_config(self, config: Mapping[str, Any]) -> None:
        """Refuse weights that were trained to compute something else than this server will. {} is never refused."""
        if found := differences(self.config, config, self.overrides):
            fields = (f"{name}: expected {ours!r:.80}, got {theirs!r:.80}" for name, (ours, theirs) in found.items())
            self._refuse_if_strict(
                f"The model's config differs from the server's in {some(fields)}. An update changes only weights, "
                "so restart the server on this config.",
                Kind.CONFIG,
            )

    def _refuse_if_strict(self, message: str, kind: str) -> None:
        if self.strict:
            raise UpdateRefused(message, kind)
        logger.warning(message)

    def _nearest(self, name: str) -> str:
        # difflib is quadratic, so it only sees the few names that share the most components.
        words = set(name.split("."))
        likely = sorted(self.specs, key=lambda known: len(words.symmetric_difference(known.split("."))))[:20]
        return next(iter(difflib.get_close_matches(name, likely, n=1, cutoff=0)), "none")

    def to_wire(self) -> ManifestInfo:
        return ManifestInfo(
            tensors={name: (spec.shape, dtype_name(spec.dtype)) for name, spec in self.specs.items()},
            optional=sorted(self.optional),
            ignored=sorted(self.ignored),
            aliases=dict(self.aliases),
            strict=self.strict,
            config=dict(self.config),
            overrides=dict(self.overrides),
        )

    @classmethod
    def from_wire(cls, info: ManifestInfo) -> "Manifest":
        return cls(
            specs={name: Spec(shape, parse_dtype(dtype)) for name, (shape, dtype) in info.tensors.items()},
            optional=frozenset(info.optional),
            ignored=frozenset(info.ignored),
            aliases=info.aliases,
            strict=info.strict,
            config=info.config,
            overrides=info.overrides,
        )


def is_static_scale(name: str) -> bool:
    """A scale of activations. It comes from calibration, so a trainer has none to send."""
    return name.endswith((".input_scale", ".k_scale", ".v_scale"))


def can_cast(got: Spec, expected: Spec) -> bool:
    """Without a change of meaning. slime sends `weight_shape` in int32, where checkpoints have int64."""
    is_widened = (got.dtype, expected.dtype) == (torch.int32, torch.int64)
    return got.dtype == expected.dtype or is_widened or (is_plain_float(got) and is_plain_float(expected))


def is_plain_float(spec: Spec) -> bool:
    """An 8-bit float means something only beside its scale, so it is never cast to or from."""
    return spec.dtype.is_floating_point and spec.dtype.itemsize > 1
