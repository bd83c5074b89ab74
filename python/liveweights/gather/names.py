"""From the names that a trainer holds to the names in a checkpoint."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from liveweights.core.tensors import Spec
from liveweights.gather.lora import Source

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def unwrapped(name: str) -> str:
    """A state dict's key without what DDP, DeepSpeed, FSDP1, `torch.compile` and checkpointing add."""
    if "_mod" in name:
        name = _WRAPPERS.sub("", name)
    return name.removeprefix("module.")


class _Views(torch.overrides.TorchFunctionMode):
    """Skips the copies that make results fit for a file. They would double a layer's experts, and any strides do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        if func is torch.Tensor.view and not args[0].is_contiguous():  # This one may have counted on the copy.
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        return func(*args, **(kwargs or {}))


class Conversion:
    """Tensors that transformers turns into others when it saves, such as the fused experts of one layer."""

    def __init__(self, model: Any, prefix: str) -> None:
        self.inputs: dict[str, Source] = {}
        self._model, self._prefix = model, prefix

    def run(self, read: Callable[[Source], torch.Tensor]) -> dict[str, torch.Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        inputs = {name: read(source) for name, source in self.inputs.items()}
        with _Views():
            outputs = revert_weight_conversion(self._model, inputs)
        return {self._prefix + name: tensor for name, tensor in outputs.items()}


class Converted(NamedTuple):
    """One result of a conversion."""

    conversion: Conversion
    name: str
    spec: Spec


def checkpoint_names(sources: dict[str, Source], models: dict[str, Any]) -> Mapping[str, Source | Converted]:
    """What `save_pretrained` would write for each of `models`, by prefix. Other tensors keep their names."""
    replaced: dict[str, Source | Conversion] = {}
    renamed: dict[str, str] = {}
    if "transformers.core_model_loading" in sys.modules:  # Before transformers 5, memory has the checkpoint's layout.
        for prefix in models:
            if not any(prefix.startswith(outer) for outer in models if outer != prefix):
                for name, new_name, source in _reverted(prefix, sources, models):
                    renamed[name], replaced[name] = new_name, source
    if not replaced:
        return sources
    named: dict[str, Source | Converted] = {}
    for name in sources:
        source = replaced.get(name, sources[name])
        if isinstance(source, Conversion):
            outputs = source.run(lambda held: torch.empty(held.spec.shape, dtype=held.spec.dtype, device="meta"))
            named |= {output: Converted(source, output, Spec.of(tensor)) for output, tensor in outputs.items()}
        else:
            named[renamed.get(name, name)] = source
    return named


def _reverted(
    prefix: str, sources: dict[str, Source], models: dict[str, Any]
) -> Iterator[tuple[str, str, Source | Conversion]]:
    from transformers import core_model_loading as loading

    model = _saveable(prefix, models)
    transforms = [transform.reverse_transform() for transform in reversed(model._weight_conversions)]
    if not transforms:
        return
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    conversions: dict[str, Conversion] = {}
    # In the order of saving, on which some renamings depend. Tensors with one target are converted together.
    for name in sorted((name for name in sources if name.startswith(prefix)), key=loading.dot_natural_key):
        target, converts = loading.rename_source_key(name.removeprefix(prefix), renamings, converters, reverse=True)
        if converts:
            conversion = conversions.setdefault(target, Conversion(model, prefix))
            conversion.inputs[name.removeprefix(prefix)] = sources[name]
        yield name, prefix + target, conversion if converts else sources[name]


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
