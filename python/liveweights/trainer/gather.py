"""Turn whatever a trainer holds into whole tensors under checkpoint names, on one rank."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch

from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused
from liveweights.transport.disk import Checkpoint

T = TypeVar("T")
Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]


def gather(
    weights: Weights,
    deliver: Callable[[dict[str, Spec] | None, Iterator[tuple[str, torch.Tensor]]], T],
    *,
    rename: Callable[[str], str] | None = None,
    keep: Callable[[str], bool] | None = None,
    timeout: float = 600.0,
) -> T:
    """Call `deliver(specs, tensors)` on one rank, and give every rank its result or its error."""

    def named(pairs: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in pairs:
            if not isinstance(tensor, torch.Tensor):
                raise UpdateRefused(f"{name}: expected a tensor, got {type(tensor).__name__}.", "type")
            if keep is None or keep(name):
                yield rename(name) if rename else name, tensor.detach()

    if isinstance(weights, str | os.PathLike):
        weights = Checkpoint(weights).tensors
    elif isinstance(weights, torch.nn.Module):
        weights = weights.state_dict()
    elif isinstance(weights, list | tuple):
        weights = dict(weights)
    if not isinstance(weights, Mapping):
        return deliver(None, named(weights))
    views: dict[object, tuple[str, torch.Tensor]] = {}
    for name, tensor in named(weights.items()):
        view = (tensor.data_ptr() or name, tensor.device, tensor.shape, tensor.stride(), tensor.dtype)
        views.setdefault(view, (name, tensor))
    return deliver({name: Spec.of(tensor) for name, tensor in views.values()}, iter(views.values()))
