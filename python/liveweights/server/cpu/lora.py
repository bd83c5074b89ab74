"""LoRA on the CPU platform: SGLang's torch backend, without the pinned memory that it asks for."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def choose_backend(server_args: Any) -> None:
    """The other backends are GPU kernels. The field always has a value, so the default cannot be told from a wish."""
    if server_args.enable_lora or server_args.lora_paths:
        server_args.lora_backend = "torch_native"


def avoid_pinned_memory(*args: Any, **kwargs: Any) -> None:
    """Pinning needs a GPU driver. This runs in a scheduler, before SGLang builds its LoRA layers."""
    from sglang.srt.lora import layers
    from sglang.srt.lora.backend import torch_backend

    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    layers.torch = torch_backend.torch = _Unpinned()


class _Unpinned:
    """Stands for `torch` in two of SGLang's modules, in a scheduler. It drops `pin_memory` from what makes a tensor."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(torch, name)
        if name in ("tensor", "zeros", "empty", "ones", "full"):
            found = functools.partial(_without_pinning, found)
        setattr(self, name, found)
        return found


def _without_pinning(make: Callable[..., torch.Tensor], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    return make(*args, **kwargs)
