"""A LoRA adapter's own tensors and config, unmerged: from a PEFT model, an adapter's folder or a state dict."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from liveweights.core.peft import CONFIG_FILE, PREFIX, WEIGHT_FILES, AdapterConfig, factor_names, parse_factor
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.gather import shards
from liveweights.gather.lora import ModelTensor
from liveweights.gather.module import CheckpointTensor, ModuleTensors
from liveweights.transport import adapter_folder
from liveweights.transport.mapped import MappedFile

logger = logging.getLogger(__name__)

_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Layer(NamedTuple):
    """A PEFT layer, and its tensors by their names inside it."""

    module: Any
    tensors: dict[str, ModelTensor]


class AdapterTensors(ModuleTensors):
    """An adapter's factors, under the names that adapter_model.safetensors has. `gather` takes it in a model's place.

    Each trainer rank makes one for each call. Of a model's adapters it takes the one called `name`, or else the active
    one. `rename` is the one that `gather` gets, since the config names the modules too.
    """

    def __init__(
        self, weights: object, name: str, config: Any = None, rename: Callable[[str], str] | None = None
    ) -> None:
        self.adapter_config: dict[str, Any] = {}
        """As adapter_config.json holds it. It is known once `gather` has chosen the tensors."""
        self._weights, self._name, self._given, self._rename = weights, name, config, rename or str
        self._layers: dict[str, _Layer] = {}
        super().__init__(weights if isinstance(weights, torch.nn.Module) else torch.nn.Module())
        if isinstance(weights, Iterable) and not isinstance(weights, str | bytes | torch.Tensor | torch.nn.Module):
            try:
                self._weights = dict(weights)
            except (TypeError, ValueError):
                raise UpdateRefused("Expected an adapter's (name, tensor) pairs.", Kind.TYPE) from None
            self.collective = any(map(shards.is_sharded, self._weights.values()))

    def as_saved(self, keep: Callable[[str], bool] | None) -> dict[str, CheckpointTensor]:
        weights = self._weights
        if isinstance(weights, torch.nn.Module):
            if self._given is not None:
                raise UpdateRefused("A PEFT model has its adapter's config, so leave `config` out.", Kind.ADAPTER)
            tensors, config = self.of_model(weights)
        elif isinstance(weights, str | os.PathLike):
            saved, config = read_folder(Path(weights).expanduser(), self._given)
            tensors = _of_state_dict(saved)
        elif not isinstance(weights, dict):
            expected = "a PEFT model, an adapter's folder or its state dict"
            raise UpdateRefused(f"Expected {expected}, got {type(weights).__name__}.", Kind.TYPE)
        elif self._given is None:
            raise UpdateRefused("Tensors do not say an adapter's scale. Give its LoraConfig as `config`.", Kind.ADAPTER)
        else:
            tensors, config = _of_state_dict(weights), _as_json(self._given)
        AdapterConfig.parse(config)
        if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            logger.warning("init_lora_weights=%r changes the base model, so the servers need that base too.", start)
        self.adapter_config = config
        return {name: tensor for name, tensor in tensors.items() if keep is None or keep(name)}

    def _enter(self, role: Any, module: Any, prefix: str, found: dict[str, ModelTensor]) -> bool:
        """Where a merge would begin, keep the layer. What can be served is for the adapter's config to say."""
        if role.kind not in ("tuned", "saved"):
            return super()._enter(role._replace(kind="wrapper") if role.kind == "peft" else role, module, prefix, found)
        inside: dict[str, ModelTensor] = {}
        self._collect(module, prefix, inside)
        if role.kind == "tuned":
            self._layers[prefix[:-1]] = _Layer(module, {name.removeprefix(prefix): t for name, t in inside.items()})
        return True

    def of_model(self, model: torch.nn.Module) -> tuple[dict[str, ModelTensor], dict[str, Any]]:
        """The factors, not yet gathered, and the config."""
        self.check()
        name, config = self._choose(model)
        parsed = AdapterConfig.parse(config)
        factors = {path: pair for path, layer in self._layers.items() if (pair := _factors(path, layer, name))}
        if not factors:
            raise UpdateRefused(f"Adapter {name!r} has no LoRA layer in this model.", Kind.ADAPTER)
        # The forward pass reads each layer's own scale, which `set_scale` and the like change behind the config.
        scales = {float(self._layers[path].module.scaling[name]): path for path in factors}
        if len(scales) > 1:
            message = f"{some(scales.values(), 2)} differ in their scale, and SGLang has one for a whole adapter."
            raise UpdateRefused(message, Kind.ADAPTER)
        if not math.isclose(scale := next(iter(scales)), parsed.scale):
            config["lora_alpha"] = scale / msgspec.structs.replace(parsed, lora_alpha=1.0).scale

        # A module's name in the checkpoint may not be its name in memory. It is renamed as its weight would be.
        self.tensors = {f"{path}.weight": a for path, (a, _) in factors.items()}
        saved = {id(a): weight.removesuffix(".weight") for weight, a in super().as_saved(None).items()}
        tensors, targets = dict[str, ModelTensor](), list[str]()
        for path, pair in factors.items():
            if id(pair[0]) not in saved:
                raise UpdateRefused(f"{path} is split or fused in the checkpoint. Publish it merged.", Kind.ADAPTER)
            names = factor_names(saved[id(pair[0])])
            tensors.update(zip(names, pair, strict=True))
            targets.append((parse_factor(str(self._rename(names[0]))) or (path,))[0])
        # The trainer's patterns were matched against names in memory. The list says what came of that.
        patterns = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
        return tensors, config | patterns | {"target_modules": targets}

    def _choose(self, model: torch.nn.Module) -> tuple[str, dict[str, Any]]:
        """PEFT's name for the adapter, and its config."""
        owners = (vars(module) for module in model.modules())  # Wrappers forward attributes, so only own ones count.
        configs = next(filter(None, (own.get("peft_config") or own.get("_peft_config") for own in owners)), None)
        if not configs:
            message = f"This {type(model).__name__} has no PEFT adapter. Leave `adapter` out to publish the model."
            raise UpdateRefused(message, Kind.ADAPTER)
        active = {name for layer in self._layers.values() for name in layer.module.active_adapters} or set(configs)
        if self._name not in configs and len(active) != 1:
            raise UpdateRefused(
                f"Several adapters are active: {some(sorted(active))}. Publish one under its own name, or all merged.",
                Kind.ADAPTER,
            )
        name = self._name if self._name in configs else active.pop()
        return name, _as_json(configs[name])


def read_folder(folder: Path, config: Any = None) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """What PEFT's `save_pretrained` wrote, and its config unless one is given. `folder` may be a file in it."""
    try:
        if not folder.exists():
            folder = Path(adapter_folder.describe(str(folder)).weights)  # It may be a name on the hub.
        named = folder.is_file() and folder.name != CONFIG_FILE
        files = [folder] if named else []
        folder = folder.parent if folder.is_file() else folder
        # Saving in the other format leaves the earlier file, and PEFT reads the first of the two.
        files = files or [folder / name for name in WEIGHT_FILES if os.path.lexists(folder / name)]
        if not files:
            inner = sorted({file.parent.name for name in WEIGHT_FILES for file in folder.glob(f"*/{name}")})
            hint = f" These folders in it do: {some(inner)}." if inner else ""
            raise UpdateRefused(f"{folder} holds no {WEIGHT_FILES[0]} and no {WEIGHT_FILES[1]}.{hint}", Kind.FILE)
        tensors = _read(files[0])
        if len(files) > 1 and files[1].stat().st_mtime_ns > files[0].stat().st_mtime_ns:
            other = _read(files[1])
            if other.keys() != tensors.keys() or not all(torch.equal(other[n], t) for n, t in tensors.items()):
                message = (
                    f"{files[1]} is newer than {files[0].name}, and differs. Remove one, or give the other's path."
                )
                raise UpdateRefused(message, Kind.FILE)
        return tensors, _as_json(json.loads((folder / CONFIG_FILE).read_bytes()) if config is None else config)
    except OSError as error:
        raise UpdateRefused(f"{error.filename}: {error.strerror}.", Kind.FILE) from error
    except (ValueError, RecursionError) as error:
        raise UpdateRefused(f"{folder / CONFIG_FILE} is not JSON: {error!s:.200}.", Kind.FILE) from error


def _read(path: Path) -> dict[str, torch.Tensor]:
    """Into memory, so that the trainer may save over the file at once."""
    file = MappedFile(path)
    tensors = {name: tensor.clone() for name, tensor in file.tensors.items() if not _is_base_weight(name)}
    file.confirm()
    return tensors


def _is_base_weight(name: str) -> bool:
    """PEFT saves the frozen embedding and head beside their factors."""
    return ".base_layer." in name


def _of_state_dict(state: Mapping[Any, Any]) -> dict[str, ModelTensor]:
    tensors: dict[str, ModelTensor] = {}
    for key, tensor in state.items():
        if not (isinstance(key, str) and isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided):
            raise UpdateRefused(f"{key!r:.200}: expected a dense tensor under a name.", Kind.TYPE)
        if _is_base_weight(key):
            continue
        # Before PEFT's prefix come those of DDP and torch.compile, and inside it those of FSDP and checkpointing.
        name = key[max(key.find(PREFIX), 0) :]
        name = ".".join(part for part in name.split(".") if part != "_orig_mod" and "_wrapped_module" not in part)
        if factor := parse_factor(name):
            name = factor_names(factor[0])[factor[1] == "B"]
        if name in tensors:
            raise UpdateRefused(f"{name} is given twice, the second time as {key}. Give one adapter.", Kind.ADAPTER)
        tensors[name] = shards.wrap(tensor)
    return tensors


def _factors(path: str, layer: _Layer, adapter: str) -> tuple[ModelTensor, ModelTensor] | None:
    """A and B, unless the adapter leaves this layer alone."""
    if adapter not in getattr(layer.module, "scaling", ()):
        return None
    if variant := getattr(layer.module, "lora_variant", {}).get(adapter):
        raise UpdateRefused(f"{path}: SGLang cannot serve a {type(variant).__name__}.", Kind.ADAPTER)
    if parameter := vars(layer.module).get("parameter_name"):
        message = f"{path}.{parameter}: an adapter with target_parameters can only be published merged."
        raise UpdateRefused(message, Kind.ADAPTER)
    for pattern in ("lora_{}.{}.weight", "lora_embedding_{}.{}"):
        a, b = (layer.tensors.get(pattern.format(factor, adapter)) for factor in "AB")
        if a and b:
            return a, b
    raise UpdateRefused(f"{path}: a {type(layer.module).__name__} has no plain A and B.", Kind.ADAPTER)


def _as_json(config: Any) -> dict[str, Any]:
    """A LoraConfig or its dict, with lists for sets and text for enums."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise UpdateRefused(f"Expected a LoraConfig or its dict, got {type(config).__name__}.", Kind.ADAPTER)
    fields = {key: sorted(value) if isinstance(value, set) else value for key, value in fields.items()}
    return dict(msgspec.to_builtins(fields, enc_hook=str))
