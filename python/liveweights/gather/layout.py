"""State dicts of transformers 5 models, whose memory is laid out unlike their checkpoints.

Experts are fused and prefixes are renamed when such a model loads. A module knows how to undo that and a state dict
does not, so the served model is built on the meta device from the server's config, to be asked in its place.
"""

import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import experts
from liveweights.gather.lora import ModelTensor
from liveweights.gather.module import CheckpointTensor, Conversion, Converted, hand_out, saving_steps
from liveweights.gather.selection import TensorStream
from liveweights.gather.shards import RankTensor

logger = logging.getLogger(__name__)

_layouts: dict[tuple[str, str], "_Layout"] = {}


def in_checkpoint_layout(
    manifest: Manifest, specs: Mapping[str, Spec] | None, stream: TensorStream
) -> tuple[Mapping[str, Spec] | None, TensorStream]:
    """What `gather` delivered, with the names and shapes of the server's checkpoint.

    Tensors that already fit the manifest come back as they are, and so do those that no conversion makes fit.
    """
    if not (manifest.config and manifest.specs):
        return specs, stream
    if experts.applies_to(manifest):
        specs, stream = _with_fused_experts(manifest, specs, stream)
    if specs is None:
        return None, TensorStream(_convert_lazily(manifest, stream), {}, stream.config)
    if not any(_needs_converting(manifest, name, spec.shape) for name, spec in specs.items()):
        return specs, stream
    layout = _layout_of(manifest)
    tied = {layout.renamed(first): list(map(layout.renamed, others)) for first, others in stream.tied_names.items()}
    return _specs_after(layout.convert, specs), TensorStream(layout.convert(stream), tied, stream.config)


def as_checkpoint_tensors(manifest: Manifest, tensors: Mapping[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """The same steps for tensors that are not read yet, so that each rank can take them with its own shards."""
    if not (manifest.config and any(_needs_converting(manifest, name, t.spec.shape) for name, t in tensors.items())):
        return dict(tensors)
    layout, found, done = _layout_of(manifest), dict[str, CheckpointTensor](), set[Conversion]()
    plain = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Converted)}
    for name, tensor in tensors.items():
        step = layout.step(name, tensor.spec.shape)
        if not isinstance(step, Conversion):
            found[step or name] = tensor
        elif not step.inputs.keys() <= plain.keys():
            found[name] = tensor
        elif step not in done:
            done.add(step)
            own = copy.copy(step)
            own.inputs = {each: plain[each] for each in step.inputs}
            found |= {output: Converted(own, output, spec) for output, spec in own.specs().items()}
    return found


def _with_fused_experts(
    manifest: Manifest, specs: Mapping[str, Spec] | None, stream: TensorStream
) -> tuple[Mapping[str, Spec] | None, TensorStream]:
    def fuse(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        return _once_each(experts.fuse(manifest, tensors))

    if specs is not None:
        if not any(experts.needs_fusing(manifest, name, spec.shape) for name, spec in specs.items()):
            return specs, stream
        specs = _specs_after(fuse, specs)
    return specs, TensorStream(fuse(stream), stream.tied_names, stream.config)


def _specs_after(convert: Callable[[NamedTensors], NamedTensors], specs: Mapping[str, Spec]) -> dict[str, Spec]:
    empty = ((name, torch.empty(spec.shape, dtype=spec.dtype, device="meta")) for name, spec in specs.items())
    return {name: Spec.of(tensor) for name, tensor in convert(empty)}


def _once_each(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for name, tensor in tensors:
        if name in seen:
            raise UpdateRefused(f"{name} is given twice: in memory's layout and in the checkpoint's.", Kind.NAME)
        seen.add(name)
        yield name, tensor


def _convert_lazily(manifest: Manifest, stream: TensorStream) -> Iterator[tuple[str, torch.Tensor]]:
    """For an iterator such as `named_parameters()`, whose layout shows only at the first tensor that does not fit."""
    sent: list[tuple[str, torch.Size]] = []
    for name, tensor in stream:
        if _needs_converting(manifest, name, tensor.shape):
            layout = _layout_of(manifest)
            if early := next((pair[0] for pair in sent if layout.step(*pair)), None):
                raise UpdateRefused(
                    f"{early} was sent as it is, but {name} shows that it had to be converted to the checkpoint's "
                    "layout. Publish the model, its state dict or a list.",
                    Kind.NAME,
                )
            yield from layout.convert(itertools.chain([(name, tensor)], stream))
            return
        sent.append((name, tensor.shape))
        yield name, tensor


def _fits(manifest: Manifest, name: str, shape: tuple[int, ...]) -> bool:
    if name.endswith(experts.FUSED) and name not in manifest.specs:
        return name in manifest.ignored  # Not every server splits them itself.
    spec = manifest.specs.get(name) or manifest.spec(name)
    return spec.shape == shape if spec else name in manifest.ignored


def _needs_converting(manifest: Manifest, name: str, shape: tuple[int, ...]) -> bool:
    return not _fits(manifest, name, shape) and _layout_of(manifest).step(name, shape) is not None


def _layout_of(manifest: Manifest) -> "_Layout":
    if (key := (manifest.fingerprint, repr(manifest.config))) not in _layouts:
        _layouts[key] = _Layout(manifest)
    return _layouts[key]


class _Layout:
    """For one served model, the step from each tensor in memory to the checkpoint's: a name or a conversion.

    The sending trainer rank makes it at the first need and keeps it. It holds no values, and any thread may use it.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._steps: dict[str, str | Conversion] = {}
        try:
            self._find_steps(manifest, _meta_model(manifest.config))
        except Exception as error:  # transformers may be absent or older, or not know the model.
            logger.info("No conversion to the checkpoint's layout is known for the served model: %r", error)
            self._steps.clear()

    def step(self, name: str, shape: tuple[int, ...]) -> str | Conversion | None:
        step = self._steps.get(name)
        # A renamed tensor of the wrong shape is refused later, for its shape. A conversion could fail on it.
        return step if isinstance(step, str) or self._shapes.get(name) == shape else None

    def renamed(self, name: str) -> str:
        return step if isinstance(step := self._steps.get(name), str) else name

    def convert(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        return _once_each(self._apply_steps(tensors))

    def _apply_steps(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        waiting: dict[ModelTensor, tuple[str, torch.Tensor]] = {}
        for name, tensor in tensors:
            step = self.step(name, tensor.shape)
            if not isinstance(step, Conversion):
                yield step or name, tensor
            elif all(each in waiting for other, each in step.inputs.items() if other != name):
                waiting[step.inputs[name]] = name, tensor
                yield from hand_out(step.run(lambda each: waiting.pop(each)[1]))
            else:
                waiting[step.inputs[name]] = name, tensor.clone()  # It is valid only until the next is asked for.
            del tensor
        yield from waiting.values()  # The rest of their conversion never came, so the check refuses them by name.

    def _find_steps(self, manifest: Manifest, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        # Pass the checkpoint's names through the loader's rules. As after from_pretrained(), only those that were
        # used are undone, since the checkpoints of one family differ.
        memory, rules = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        renamed: dict[str, str] = {}
        for name in sorted({*manifest.specs, *manifest.ignored}, key=loading.dot_natural_key):
            target, converts = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, memory)
            if not converts:
                renamed[target if target in memory else name] = name

        tensors: dict[str, ModelTensor] = {name: RankTensor(tensor) for name, tensor in memory.items()}
        submodels = {f"{name}.": each for name, each in model.named_modules() if name and hasattr(each, "post_init")}
        by_default = list(saving_steps("", tensors, {"": model, **submodels}))
        model._weight_conversions = [rule for rule in rules if rule.was_used()]
        self._shapes = {name: tensor.spec.shape for name, tensor in tensors.items()}
        self._steps = {name: saved for name, saved in renamed.items() if saved != name}
        for name, saved, step in list(saving_steps("", tensors, {"": model})):  # A conversion gains inputs as it goes.
            if name in renamed:
                continue
            if not isinstance(step, Conversion):
                if saved != name and _fits(manifest, saved, step.spec.shape):
                    self._steps[name] = saved
            elif all(_fits(manifest, output, spec.shape) for output, spec in step.specs().items()):
                self._steps[name] = step
        # A model that was made from its config saves under its family's names, which this checkpoint may not have.
        for name, saved, step in by_default:
            is_renamed = not isinstance(step, Conversion) and saved not in memory and saved not in manifest.specs
            if is_renamed and _fits(manifest, self.renamed(name), self._shapes[name]):
                self._steps[saved] = self.renamed(name)


def _meta_model(config: Mapping[str, Any]) -> Any:
    import transformers

    cls = getattr(transformers, config["architectures"][0])
    own = cls.config_class.from_dict(copy.deepcopy(dict(config)))
    # A config can name kernels on the hub, and building the model must fetch nothing.
    own._attn_implementation = own._experts_implementation = "eager"
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return cls(own)
