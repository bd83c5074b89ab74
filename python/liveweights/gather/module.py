"""What a checkpoint of a module would hold, found through its wrappers and without reading a tensor."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import lora, shards
from liveweights.gather.lora import ModelTensor


class Replicated(torch.nn.Module):
    """Marks a plain module that every rank holds and publishes, so that only one sends it, as under DDP."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module


class _Role(NamedTuple):
    """How the walk treats the modules of one class. With `collective`, every trainer rank must publish."""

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


class ModuleTensors:
    """The parameters and persistent buffers of a module, under the names that they would have with no wrappers.

    Each trainer rank makes one for each publish. It holds references to the trainer's memory, and no copy.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.tensors: dict[str, ModelTensor] = {}
        self.pretrained: dict[str, Any] = {}  # transformers models by prefix, the outer before the inner
        self.collective = False
        # Not raised at once: other ranks must get the error too, and only the whole walk shows whether any take part.
        self._refusal: UpdateRefused | None = None
        self._flattened: dict[torch.nn.Module, dict[str, shards.RankTensor]] = {}
        self._visit(module, "", self.tensors)

    def check(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def config(self) -> dict[str, Any]:
        """That of the transformers model inside. Empty if there are several, such as a policy and its critic."""
        outermost = _outermost(self.pretrained)
        return dict(self.pretrained[outermost[0]].config.to_dict()) if len(outermost) == 1 else {}

    def as_saved(self, keep: Callable[[str], bool] | None) -> dict[str, "CheckpointTensor"]:
        """The tensors that `keep` wants, with the names and shapes that `save_pretrained` would give them."""
        self.check()
        saved = _as_saved(self.tensors, self.pretrained)
        kept = {name: tensor for name, tensor in saved.items() if keep is None or keep(name)}
        if any(getattr(model.config, "tie_word_embeddings", False) for model in self.pretrained.values()):
            lora.check_ties({name: tensor for name, tensor in kept.items() if not isinstance(tensor, Converted)})
        return kept

    def _refuse(self, prefix: str, reason: object, kind: str) -> None:
        self._refusal = self._refusal or UpdateRefused(f"{prefix[:-1] or 'The model'}: {reason}", kind)

    def _visit(self, module: Any, prefix: str, found: dict[str, ModelTensor]) -> None:
        for role in _roles(module.__class__):
            self.collective |= role.collective
            try:
                if self._enter(role, module, prefix, found):
                    return
            except UpdateRefused as refusal:
                self._refuse(prefix, refusal, refusal.kind)
        self._collect(module, prefix, found)

    def _enter(self, role: _Role, module: Any, prefix: str, found: dict[str, ModelTensor]) -> bool:
        """Do what the role asks, and say whether that covered everything inside the module."""
        match role.kind:
            case "fsdp1" if module._handle is not None:
                if any(module._handle.flat_param._param_extensions):
                    raise UpdateRefused(
                        "FSDP1 around tensor-parallel weights cannot be read. Use FSDP2.", Kind.SHARDING
                    )
                for owner, name, tensor in shards.flat_parameters(module._handle):
                    self._flattened.setdefault(owner, {})[name] = tensor
            case "fsdp2":
                module.reshard()  # As state_dict() does: a forward pass leaves whole, perhaps rounded, copies.
            case "pretrained":
                self.pretrained[prefix] = module
            case "peft":
                lora.check_model(module)
            case "tuned" | "saved":
                inside: dict[str, ModelTensor] = {}
                self._collect(module, prefix, inside)
                inside = {name.removeprefix(prefix): tensor for name, tensor in inside.items()}
                resolve = lora.merged_layer if role.kind == "tuned" else lora.saved_module
                found.update((prefix + name, tensor) for name, tensor in resolve(module, inside).items())
                return True
        if role.inner is not None:
            self._visit(getattr(module, role.inner), prefix, found)
        return role.inner is not None

    def _collect(self, module: Any, prefix: str, found: dict[str, ModelTensor]) -> None:
        flattened = self._flattened.get(module, {})
        for name in flattened:
            found[prefix + name] = flattened[name]
        for name, parameter in module._parameters.items():
            if parameter is None or name in flattened or (name == "_flat_param" and self._flattened):
                continue
            if name == "_flat_param" or "_fsdp_flattened" in parameter.__dict__:
                self._refuse(prefix, _INSIDE_FSDP1, Kind.SHARDING)
            found[prefix + name] = tensor = shards.wrap(parameter)
            self.collective |= tensor.sharded
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                found[prefix + name] = tensor = shards.wrap(buffer)
                self.collective |= tensor.sharded
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", found)


class _Views(torch.overrides.TorchFunctionMode):
    """Makes transformers' conversions return views. Their `contiguous()` copies would double a layer's experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        if func is torch.Tensor.view and not args[0].is_contiguous():  # It relied on a skipped copy.
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        return func(*args, **(kwargs or {}))


class Conversion:
    """Tensors that transformers turns into others when it saves, such as the fused experts of one layer."""

    def __init__(self, model: Any, prefix: str) -> None:
        self.inputs: dict[str, ModelTensor] = {}
        self._model, self._prefix = model, prefix

    def run(self, read: Callable[[ModelTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        inputs = {name: read(tensor) for name, tensor in self.inputs.items()}
        with _Views():
            outputs = revert_weight_conversion(self._model, inputs)
        return {self._prefix + name: tensor for name, tensor in outputs.items()}

    def specs(self) -> dict[str, Spec]:
        outputs = self.run(lambda each: torch.empty(each.spec.shape, dtype=each.spec.dtype, device="meta"))
        return {name: Spec.of(tensor) for name, tensor in outputs.items()}


def hand_out(outputs: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Empties a conversion's outputs. The last is copied: its reader holds it while the next tensor is gathered, and
    as a view it would keep all of a layer's experts alive."""
    *most, last = outputs
    for name in most:
        yield name, outputs.pop(name)
    yield last, outputs.pop(last).clone() if most else outputs.pop(last)


class Converted(NamedTuple):
    """One result of a conversion."""

    conversion: Conversion
    name: str
    spec: Spec


CheckpointTensor = ModelTensor | Converted
"""A tensor as a checkpoint holds it, not yet read."""


def _as_saved(tensors: dict[str, ModelTensor], models: dict[str, Any]) -> Mapping[str, CheckpointTensor]:
    """What `save_pretrained` would write for each of `models`, by prefix. Other tensors keep their names."""
    replaced: dict[str, ModelTensor | Conversion] = {}
    renamed: dict[str, str] = {}
    if "transformers.core_model_loading" in sys.modules:  # Before transformers 5, memory has the checkpoint's layout.
        for prefix in _outermost(models):
            for name, new_name, tensor in saving_steps(prefix, tensors, models):
                renamed[name], replaced[name] = new_name, tensor
    if not replaced:
        return tensors
    named: dict[str, CheckpointTensor] = {}
    for name in tensors:
        tensor = replaced.get(name, tensors[name])
        if isinstance(tensor, Conversion):
            named |= {output: Converted(tensor, output, spec) for output, spec in tensor.specs().items()}
        else:
            named[renamed.get(name, name)] = tensor
    return named


def _outermost(models: dict[str, Any]) -> list[str]:
    return [prefix for prefix in models if not any(prefix.startswith(outer) for outer in models if outer != prefix)]


def saving_steps(
    prefix: str, tensors: dict[str, ModelTensor], models: dict[str, Any]
) -> Iterator[tuple[str, str, ModelTensor | Conversion]]:
    """For each tensor of the model at `prefix`: its name, its saved name, and itself or the conversion it goes into."""
    from transformers import core_model_loading as loading

    model = _saveable(prefix, models)
    transforms = [transform.reverse_transform() for transform in reversed(model._weight_conversions)]
    if not transforms:
        return
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    conversions: dict[str, Conversion] = {}
    # In the order of saving, on which some renamings depend. Tensors with one target are converted together.
    for name in sorted((name for name in tensors if name.startswith(prefix)), key=loading.dot_natural_key):
        target, converts = loading.rename_source_key(name.removeprefix(prefix), renamings, converters, reverse=True)
        if converts:
            conversion = conversions.setdefault(target, Conversion(model, prefix))
            conversion.inputs[name.removeprefix(prefix)] = tensors[name]
        yield name, prefix + target, conversion if converts else tensors[name]


def _saveable(prefix: str, models: dict[str, Any]) -> Any:
    """A stand-in for the model at `prefix` that knows its conversions, however it was made or wrapped."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    model = _bare(models[prefix])
    if vars(model).get("_weight_conversions") is None:  # Not from from_pretrained(), so it has its family's.
        inner = [(name[len(prefix) : -1], _bare(each)) for name, each in models.items() if name.startswith(prefix)]
        model.named_modules = lambda: inner
        defaults = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [transform for transform in defaults if not isinstance(transform, PrefixChange)]
    return model


def _bare(model: Any) -> Any:
    """A shallow copy without the class that FSDP2 mixes in, which transformers takes for custom code."""
    cls = next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
    bare: Any = object.__new__(cls)
    vars(bare).update(vars(model))
    return bare
