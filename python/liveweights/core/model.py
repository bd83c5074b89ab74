"""What `core` needs of a served model, and the walk over the tensors that it holds."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import UntypedStorage, nn

from liveweights.core.tensors import NamedTensors


class Model(Protocol):
    @property
    def modules(self) -> Sequence[nn.Module]:
        """The model itself first, then any drafts that load from the same checkpoint."""

    def load(self, tensors: NamedTensors) -> None:
        """The model's own `load_weights`."""

    def unpack(self) -> None:
        """Undo any repacking, so that `load` works."""

    def pack(self) -> None:
        """Post-process what was loaded. Not generally repeatable without `unpack`."""

    def derive(self) -> None:
        """Refresh the tensors that `load` computes, after a write that went around it."""


def _slots(modules: Iterable[nn.Module]) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    for root in modules:
        for module in root.modules():
            holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, vars(module))
            for holder in holders:
                yield from ((holder, key, value) for key, value in holder.items() if isinstance(value, torch.Tensor))


def storages_of(tensors: Iterable[torch.Tensor]) -> list[UntypedStorage]:
    return list(dict.fromkeys(t.untyped_storage() for t in tensors if t.numel() and not t.is_meta))


def all_storages(modules: Sequence[nn.Module]) -> list[UntypedStorage]:
    """Behind parameters, buffers, plain tensor attributes and lists of tensors. Aliases count once."""
    values = (value for root in modules for module in root.modules() for value in vars(module).values())
    listed = [item for value in values if isinstance(value, list | tuple) for item in value]
    return storages_of([*(t for _, _, t in _slots(modules)), *(t for t in listed if isinstance(t, torch.Tensor))])


@contextlib.contextmanager
def bindings_restored(modules: Sequence[nn.Module]) -> Iterator[Callable[[], bool]]:
    """Put every attribute back on its memory afterwards. Yields a test of whether any has moved."""
    saved = [(holder, key, tensor, tensor.data) for holder, key, tensor in _slots(modules)]

    def place(tensor: object) -> object:
        return isinstance(tensor, torch.Tensor) and (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)

    try:
        yield lambda: any(place(holder.get(key)) != place(data) for holder, key, _, data in saved)
    finally:
        for holder, key, tensor, data in saved:
            holder[key] = tensor
            if place(tensor) != place(data):
                tensor.data = data
