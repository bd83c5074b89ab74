"""SGLang's steps of building and loading a model, for the live one and for its twin."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import nn

from liveweights.core.tensors import NamedTensors
from liveweights.server import probe
from liveweights.server.startup import checkpoint_folder
from liveweights.transport.disk import Checkpoint
from liveweights.worker.twin import hollowed

# SGLang builds and loads a draft within these. Older releases have only some.
_DRAFT_SCOPES = [
    f"layers.moe.utils:{name}()"
    for name in ("speculative_moe_backend_context", "speculative_moe_a2a_backend_context", "draft_model_build_scope")
]


class RunnerModel:
    """The models of one or more runners that load from the same checkpoint, or their twins.

    It lives in a scheduler process, and is called on the scheduler's thread.
    """

    def __init__(self, runners: Sequence[Any], modules: Sequence[Any] | None = None) -> None:
        self.runners = runners
        self.modules = modules or [runner.model for runner in runners]
        self._device = torch.device(runners[0].device)

    def load(self, tensors: NamedTensors) -> None:
        if len(self.runners) > 1:
            tensors = list(tensors)
        self._on_each_model(lambda model: model.load_weights(tensors))

    def unpack(self) -> None:
        self._on_each_model(lambda model: loader.DefaultModelLoader.restore_weights_before_loading(model, self._device))

    def pack(self) -> None:
        self._on_each_model(lambda model: loader.DefaultModelLoader.postprocess_weights(model, self._device))

    def pack_only(self, modules: Sequence[nn.Module]) -> None:
        def pack(model: nn.Module) -> None:
            for module in modules:
                if self._roots[module] is model and (method := getattr(module, "quant_method", None)) is not None:
                    method.process_weights_after_loading(module)

        self._on_each_model(pack)

    def methods(self, module: nn.Module) -> Sequence[object]:
        method = vars(module).get("quant_method")
        found = [method, vars(module).get("scheme"), getattr(method, "kernel", None)]
        return [each for each in found if hasattr(each, "__dict__") and not isinstance(each, nn.Module | type)]

    def blank(self) -> "RunnerModel":
        def build(runner: Any) -> nn.Module:
            config = runner.model_config, runner.load_config
            with _as_at_start_up(runner):
                quantization = loader._get_quantization_config(*config)
                with self._device:
                    return loader._initialize_model(*config, quantization).eval()  # type: ignore[no-any-return]

        twins = [hollowed(functools.partial(build, runner), runner.model) for runner in self.runners]
        return RunnerModel(self.runners, twins)

    def checkpoint(self, names: Sequence[str]) -> NamedTensors:
        if folder := checkpoint_folder(self.runners[0]):
            files = Checkpoint(folder)
            yield from ((name, files.tensors[name]) for name in names if name in files.tensors)
            files.confirm()

    def derive(self) -> None:
        self._on_each_model(loader.post_load_weights)

    @functools.cached_property
    def _roots(self) -> dict[nn.Module, nn.Module]:
        return {module: root for root in self.modules for module in root.modules()}

    def _on_each_model(self, step: Callable[[Any], object]) -> None:
        for runner, model in zip(self.runners, self.modules, strict=True):
            with _as_at_start_up(runner), runner.weight_update_scope():
                step(model)


@contextlib.contextmanager
def _as_at_start_up(runner: Any) -> Iterator[None]:
    """The process's default dtype and settings, as they were while this runner's model was loaded."""
    with contextlib.ExitStack() as stack:
        # SGLang's helper does not put the default dtype back after an exception.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(torch.no_grad())
        stack.enter_context(set_default_torch_dtype(runner.model_config.dtype))
        for scope in filter(probe.has, _DRAFT_SCOPES if runner.is_draft_worker else ()):
            stack.enter_context(probe.find(scope)())
        yield
