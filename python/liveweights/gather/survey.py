"""Walk a module through its wrappers, to find what a checkpoint of it would hold. No tensor is read."""

import functools
from typing import Any, NamedTuple

import torch

from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import lora, shards
from liveweights.gather.lora import Source


class Replicated(torch.nn.Module):
    """Marks a plain module that every rank holds and publishes, so that only one sends it, as under DDP."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module


class _Role(NamedTuple):
    kind: str = "wrapper"
    inner: str | None = None  # The child that stands in for the module, without a name of its own.
    collective: bool = False


_INSIDE_FSDP1 = (
    "holds FSDP1 shards. Publish the FullyShardedDataParallel around it, or give PublishCallback its `trainer`."
)

# By package and class name, so that no framework is imported to find out that it is not in use.
_ROLES = {
    ("liveweights", "Replicated"): _Role(inner="module", collective=True),
    ("torch", "DistributedDataParallel"): _Role(inner="module", collective=True),
    ("torch", "DDP"): _Role(collective=True),  # What `replicate()` mixes in.
    ("torch", "DataParallel"): _Role(inner="module"),
    ("torch", "OptimizedModule"): _Role(inner="_orig_mod"),
    ("torch", "ActivationWrapper"): _Role(inner="_checkpoint_wrapped_module"),
    ("torch", "FullyShardedDataParallel"): _Role("fsdp1", "_fsdp_wrapped_module", collective=True),
    ("torch", "FSDPModule"): _Role("fsdp2", collective=True),
    ("deepspeed", "DeepSpeedEngine"): _Role(inner="module", collective=True),
    ("peft", "PeftModel"): _Role("peft", "base_model"),
    ("peft", "PeftMixedModel"): _Role(inner="base_model"),
    ("peft", "BaseTuner"): _Role(inner="model"),
    ("peft", "BaseTunerLayer"): _Role("tuned"),
    ("peft", "AuxiliaryTrainingWrapper"): _Role("saved"),
    ("transformers", "PreTrainedModel"): _Role("pretrained"),
}


@functools.lru_cache(maxsize=1024)
def _roles(cls: type) -> tuple[_Role, ...]:
    keys = dict.fromkeys((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    return tuple(_ROLES[key] for key in keys if key in _ROLES)


class Survey:
    """The parameters and persistent buffers of a module, under the names that they would have with no wrappers."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.sources: dict[str, Source] = {}
        self.pretrained: dict[str, Any] = {}  # transformers models by prefix, the outer before the inner
        self.collective = False
        # Kept for `check`, since the other ranks must hear of it and only the whole walk shows if there are any.
        self._refusal: UpdateRefused | None = None
        self._flattened: dict[torch.nn.Module, dict[str, shards.Held]] = {}
        self._visit(module, "", self.sources)

    def check(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def _refuse(self, prefix: str, reason: object, kind: str) -> None:
        self._refusal = self._refusal or UpdateRefused(f"{prefix[:-1] or 'The model'}: {reason}", kind)

    def _visit(self, module: Any, prefix: str, found: dict[str, Source]) -> None:
        for role in _roles(module.__class__):
            self.collective |= role.collective
            try:
                if self._enter(role, module, prefix, found):
                    return
            except UpdateRefused as refusal:
                self._refuse(prefix, refusal, refusal.kind)
        self._collect(module, prefix, found)

    def _enter(self, role: _Role, module: Any, prefix: str, found: dict[str, Source]) -> bool:
        """Do what the role asks, and say whether that covered everything inside the module."""
        match role.kind:
            case "fsdp1" if module._handle is not None:
                if any(module._handle.flat_param._param_extensions):
                    raise UpdateRefused(
                        "FSDP1 around tensor-parallel weights cannot be read. Use FSDP2.", Kind.SHARDING
                    )
                for owner, name, held in shards.flat_parameters(module._handle):
                    self._flattened.setdefault(owner, {})[name] = held
            case "fsdp2":
                module.reshard()  # As state_dict() does: a forward pass leaves whole, perhaps rounded, copies.
            case "pretrained":
                self.pretrained[prefix] = module
            case "peft":
                lora.check_model(module)
            case "tuned" | "saved":
                inside: dict[str, Source] = {}
                self._collect(module, prefix, inside)
                inside = {name.removeprefix(prefix): source for name, source in inside.items()}
                resolve = lora.merged_layer if role.kind == "tuned" else lora.saved_module
                found.update((prefix + name, source) for name, source in resolve(module, inside).items())
                return True
        if role.inner is not None:
            self._visit(getattr(module, role.inner), prefix, found)
        return role.inner is not None

    def _collect(self, module: Any, prefix: str, found: dict[str, Source]) -> None:
        flattened = self._flattened.get(module, {})
        for name in flattened:
            found[prefix + name] = flattened[name]
        for name, parameter in module._parameters.items():
            if parameter is None or name in flattened or (name == "_flat_param" and self._flattened):
                continue
            if name == "_flat_param" or "_fsdp_flattened" in parameter.__dict__:
                self._refuse(prefix, _INSIDE_FSDP1, Kind.SHARDING)
            found[prefix + name] = held = shards.hold(parameter)
            self.collective |= held.sharded
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                found[prefix + name] = held = shards.hold(buffer)
                self.collective |= held.sharded
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", found)
