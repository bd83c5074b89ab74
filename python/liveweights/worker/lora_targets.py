"""Which modules of the base a LoRA adapter may adapt, and so the manifest of an adapter."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from liveweights.core.manifest import FUSED, Manifest
from liveweights.core.peft import PREFIX, AdapterConfig, factor_names, layer_of, parse_factor
from liveweights.core.tensors import Spec, dtype_name
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.protocol import LoraLimits
from liveweights.worker.collaborators import AdapterPool

_EMBEDDING, _HEAD = "embed_tokens", "lm_head"
# SGLang loads each of these groups as one, and drops or mishandles a group that lacks a member.
_GROUPS = (*FUSED.values(), ("w1", "w3"), (_EMBEDDING, _HEAD))

Place = tuple[int | None, str]


@dataclass(frozen=True, kw_only=True)
class AdapterManifest(Manifest):
    """What one version of an adapter holds. It words the refusal of any other tensor for someone who trains LoRA."""

    def check(self, specs: Mapping[str, Spec]) -> None:
        if unknown := [name[:300] for name in specs if name not in self.specs and name not in self.ignored]:
            raise UpdateRefused(
                f"This server would not use {some(unknown)}. An adapter holds only A and B of the modules that its "
                "config and the server's --lora-target-modules both name.",
                Kind.NAME,
            )
        super().check(specs)


class LoraTargets:
    """Knows the modules that SGLang has wrapped, by the base checkpoint's names. It never changes, on any thread."""

    def __init__(self, base: Manifest, pool: AdapterPool) -> None:
        self._base, self._pool = base, pool
        modules = dict.fromkeys(name.rpartition(".")[0] for name in (*base.specs, *base.aliases))
        # A vision tower numbers its layers too. The language model's lie beside the embedding.
        embedding = min((module for module in modules if module.endswith(_EMBEDDING)), key=len, default="")
        layers = f"{embedding.removesuffix(_EMBEDDING)}layers." if embedding else ""
        self._language = dict.fromkeys(m for m in modules if m.startswith(layers) or m.endswith((embedding, _HEAD)))
        shapes = {module: self._shape(module) for module in self._language if pool.adapts(module)}
        self._shapes = {module: shape for module, shape in shapes.items() if shape}
        self._others = modules.keys() - shapes.keys()
        self._by_place = {_place(module): shape for module, shape in self._shapes.items()}
        self._last: tuple[AdapterConfig, Manifest] | None = None
        self.limits = LoraLimits(
            max_rank=pool.max_rank,
            target_modules=sorted({module.rpartition(".")[2] for module in self._shapes}),
            dtype=dtype_name(pool.dtype),
        )

    def of_config(self, config: AdapterConfig) -> Manifest:
        """All that an adapter with this config has to hold."""
        if (last := self._last) and last[0] == config:
            return last[1]
        self._check_rank(config)
        # PEFT's "all-linear" leaves out routers and norms, which the checkpoint's names do not tell apart.
        is_listed = config.target_modules not in ("all", "all-linear")
        modules = [module for module in (self._language if is_listed else self._shapes) if config.targets(module)]
        self._require_adapted([m for m in modules if m not in self._shapes and self._is_served(m)])
        specs = {
            name: self._spec(module, factor, self._shapes[module], config.r)
            for module in modules
            if module in self._shapes
            for name, factor in zip(factor_names(module), "AB", strict=True)
        }
        if not specs:
            message = f"target_modules: {config.target_modules!r:.300} names none of {some(self._shapes, 4)}."
            raise UpdateRefused(message, Kind.ADAPTER)
        copies = (f"{PREFIX}{m}{inner}.weight" for m in self._language for inner in ("", ".base_layer"))
        self._last = config, self._manifest(specs, filter(_is_base_copy, copies))
        return self._last[1]

    def of_tensors(self, config: AdapterConfig, sent: Mapping[str, Spec]) -> Manifest:
        """For stock's routes, where an adapter is whatever comes, under any prefix that SGLang can place."""
        self._check_rank(config)
        factors = {name: parsed for name in sent if (parsed := parse_factor(name))}
        modules = dict.fromkeys(module for module, _ in factors.values())
        self._require_adapted([module for module in modules if module in self._others])
        specs = {}
        for name, (module, factor) in factors.items():
            # The shapes of a module that the checkpoint does not have, such as a fused one, are SGLang's to check.
            shape = self._by_place.get(_place(module))
            own = Spec(sent[name].shape, self._pool.dtype)
            specs[name] = self._spec(module, factor, shape, config.r) if shape else own
        manifest = self._manifest(specs, filter(_is_base_copy, sent))
        manifest.check(sent)
        if not specs:
            raise UpdateRefused("The adapter holds no LoRA tensors.", Kind.INCOMPLETE)
        return manifest

    def _check_rank(self, config: AdapterConfig) -> None:
        if config.r > self._pool.max_rank:
            message = f"r: the adapter's rank is {config.r}, above the server's --max-lora-rank {self._pool.max_rank}."
            raise UpdateRefused(message, Kind.ADAPTER)

    def zeros(self, names: Collection[str], rank: int) -> dict[str, torch.Tensor]:
        """Factors that change nothing, for the modules that SGLang loads together with the adapter's own."""
        modules = {parsed[0] for name in names if (parsed := parse_factor(name))}
        places, spellings = set(map(_place, modules)), {}
        for name in names:
            module, factor = parse_factor(name) or ("", "")
            last = module.rpartition(".")[2]
            for other in (other for group in _GROUPS if last in group for other in group if other != last):
                sibling = module.removesuffix(last) + other
                if _place(sibling) not in places and (shape := self._by_place.get(_place(sibling))):
                    spelling = other.join(name.rsplit(last, 1))
                    if last in (_EMBEDDING, _HEAD):
                        spelling = factor_names(other)[factor == "B"]
                    spellings[spelling] = self._spec(sibling, factor, shape, rank)
        return {name: torch.zeros(spec.shape, dtype=spec.dtype) for name, spec in spellings.items()}

    def _manifest(self, specs: dict[str, Spec], ignored: Iterator[str]) -> Manifest:
        base = self._base
        return AdapterManifest(specs=specs, ignored=frozenset(ignored), config=base.config, overrides=base.overrides)

    def _spec(self, module: str, factor: str, shape: tuple[int, int], rank: int) -> Spec:
        outputs, inputs = shape[::-1] if module.endswith(_EMBEDDING) else shape
        return Spec((rank, inputs) if factor == "A" else (outputs, rank), self._pool.dtype)

    def _shape(self, module: str) -> tuple[int, int] | None:
        """Of the module's weight. Where that is packed, as in INT4, only SGLang's layer knows it."""
        weight = self._base.spec(f"{module}.weight")
        if weight and weight.dtype.is_floating_point:
            return (weight.shape[0], weight.shape[1]) if len(weight.shape) == 2 else None
        return self._pool.shape(module)

    def _is_served(self, module: str) -> bool:
        """A checkpoint may have layers beyond the model's, such as those of an MTP draft."""
        return (layer_of(module) or 0) < self._pool.layers

    def _require_adapted(self, others: list[str]) -> None:
        if others:
            raise UpdateRefused(
                f"The adapter adapts {some(others, 4)}, and this server adapts only the language model's "
                f"{', '.join(self.limits.target_modules)}. See its --lora-target-modules.",
                Kind.ADAPTER,
            )


def check_pairs(names: Collection[str]) -> None:
    factors = {parsed: name for name in names if (parsed := parse_factor(name))}
    for (module, factor), name in factors.items():
        if (module, other := "B" if factor == "A" else "A") not in factors:
            raise UpdateRefused(f"{name} came without its lora_{other}.", Kind.INCOMPLETE)


def _place(module: str) -> Place:
    """What SGLang goes by: the layer, and the name within it."""
    layer = layer_of(module)
    return layer, module.rpartition("." if layer is None else f"layers.{layer}.")[2]


def _is_base_copy(name: str) -> bool:
    """PEFT saves the base's own embedding and head beside an adapter that adapts them."""
    return name.replace(".base_layer.", ".").endswith((f"{_EMBEDDING}.weight", f"{_HEAD}.weight"))
