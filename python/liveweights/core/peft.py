"""PEFT's LoRA config and tensor names, as a trainer and a server both read them."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from liveweights.errors import Kind, UpdateRefused

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""In the order in which PEFT looks for them."""
PREFIX = "base_model.model."
_NAMES = 1 << 16
"""How many parsed names are remembered. Every swap brings the same ones."""
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.[^.]+)?(?:\.weight)?")

# SGLang reads none of these, and would serve something else than what was trained.
_UNSERVED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that are trained whole",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "a bias on B",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing between adapters",
}


class AdapterConfig(msgspec.Struct, kw_only=True, frozen=True):
    """The fields of an adapter_config.json that decide what a plain LoRA adapter holds and computes."""

    r: Annotated[int, msgspec.Meta(gt=0)]
    lora_alpha: float
    use_rslora: bool | None = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "AdapterConfig":
        """Refuses, by the field's name, what a server would ignore."""
        kind = config.get("peft_type") or "LORA"
        if not isinstance(kind, str) or kind.upper() != "LORA":
            raise UpdateRefused(f"peft_type: expected LORA, got {kind!r:.80}.", Kind.ADAPTER)
        try:
            parsed = msgspec.convert(dict(config), cls)
        except msgspec.ValidationError as error:
            raise UpdateRefused(f"The adapter's config is malformed: {error}.", Kind.ADAPTER) from None
        if not math.isfinite(parsed.lora_alpha):
            raise UpdateRefused(f"lora_alpha: expected a finite number, got {parsed.lora_alpha}.", Kind.ADAPTER)
        unserved = {name: what for name, what in _UNSERVED.items() if config.get(name)}
        if config.get("bias") not in (None, "none"):
            unserved["bias"] = "trained biases"
        for name, common in (("rank_pattern", parsed.r), ("alpha_pattern", parsed.lora_alpha)):
            if isinstance(pattern := config.get(name), dict) and any(value != common for value in pattern.values()):
                unserved[name] = "a rank or an alpha for each module"
        for name, what in unserved.items():
            raise UpdateRefused(f"{name}: SGLang cannot serve an adapter with {what}.", Kind.ADAPTER)
        return parsed

    @property
    def scale(self) -> float:
        """What B @ A is multiplied by."""
        return self.lora_alpha / (math.sqrt(self.r) if self.use_rslora else self.r)

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt the linear or embedding module of this name."""
        wanted = self.target_modules
        if not wanted or _matches(self.exclude_modules, module):
            return False
        if isinstance(wanted, str):
            if wanted in ("all-linear", "all"):
                return layer_of(module) is not None
            return _matches(wanted, module)
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        return module in wanted or (_matches(wanted, module) and (not layers or layer_of(module) in layers))


def factor_names(module: str) -> tuple[str, str]:
    """The names of A and B in an adapter's folder, and so on the wire. `module` is the base checkpoint's name."""
    if module.endswith("embed_tokens"):
        return f"{PREFIX}{module}.lora_embedding_A", f"{PREFIX}{module}.lora_embedding_B"
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


@functools.lru_cache(_NAMES)
def parse_factor(name: str) -> tuple[str, str] | None:
    """The module, and "A" or "B". None for a tensor that is no LoRA factor."""
    found = _FACTOR.fullmatch(name.removeprefix(PREFIX))
    return (found[1], found[2]) if found and not name.endswith(".bias") else None


@functools.lru_cache(_NAMES)
def layer_of(module: str) -> int | None:
    found = re.search(r"(?:^|\.)layers\.(\d+)\.", module)
    return int(found[1]) if found else None


def _matches(pattern: list[str] | str | None, module: str) -> bool:
    if not isinstance(pattern, str):
        return any(module == end or module.endswith(f".{end}") for end in pattern or ())
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise UpdateRefused(f"{pattern!r:.200} is no pattern for module names: {error}.", Kind.ADAPTER) from None
