"""What the worker needs of a served model, and the walk over the tensors that it holds."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import UntypedStorage, nn

from liveweights.core.tensors import NamedTensors

logger = logging.getLogger(__name__)


class Model(Protocol):
    """A model and its loader. `server.runners` implements it, and it is called on the scheduler's thread."""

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
        """Refresh the tensors that `load` computes, after a write that bypassed it."""


def _holders(modules: Iterable[nn.Module]) -> Iterator[dict[str, Any]]:
    for root in modules:
        for module in root.modules():
            yield from (module._parameters, module._buffers, vars(module))


def _slots(modules: Iterable[nn.Module]) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    for holder in _holders(modules):
        yield from ((holder, key, value) for key, value in holder.items() if isinstance(value, torch.Tensor))


def storages_of(tensors: Iterable[torch.Tensor]) -> list[UntypedStorage]:
    return list(dict.fromkeys(t.untyped_storage() for t in tensors if t.numel() and not t.is_meta))


def all_tensors(modules: Sequence[nn.Module]) -> list[torch.Tensor]:
    """Parameters, buffers, plain tensor attributes and lists of tensors."""
    values = [value for holder in _holders(modules) for value in holder.values()]
    listed = [item for value in values if isinstance(value, list | tuple) for item in value]
    return [value for value in (*values, *listed) if isinstance(value, torch.Tensor)]


def all_storages(modules: Sequence[nn.Module]) -> list[UntypedStorage]:
    """Aliases count once."""
    return storages_of(all_tensors(modules))


@contextlib.contextmanager
def bindings_restored(modules: Sequence[nn.Module]) -> Iterator[Callable[[], bool]]:
    """Put every attribute back afterwards. Yields a test of whether one has changed in a way that no shadow hides."""
    holders = [(holder, dict(holder)) for holder in _holders(modules)]
    tensors = [(holder, key, tensor, tensor.data) for holder, key, tensor in _slots(modules)]

    def moved() -> bool:
        # A loader may keep a scale as a plain number.
        return any(_place(holder.get(key)) != _place(data) for holder, key, _, data in tensors) or any(
            isinstance(now, float) and repr(now) != repr(was.get(key))
            for holder, was in holders
            for key, now in holder.items()
        )

    try:
        yield moved
    finally:
        for holder, was in holders:
            holder.clear()
            holder.update(was)
        for _, _, tensor, data in tensors:
            if _place(tensor) != _place(data):
                tensor.data = data


class Addresses:
    """Where a model's tensors lie now. Post-processing often makes new ones, and CUDA graphs go on reading the old."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._homes = [(holder, key, tensor.data) for holder, key, tensor in _slots(modules) if tensor.numel()]

    def move_back(self) -> None:
        """Give each tensor that was replaced its old memory, with its new values."""
        for holder, key, home in self._homes:
            tensor = holder.get(key)
            if not isinstance(tensor, torch.Tensor) or tensor.untyped_storage() is home.untyped_storage():
                continue
            if _layout(tensor) == _layout(home):
                tensor.data = home.copy_(tensor.data)
            else:
                logger.warning("An update changed the layout of a tensor %r. CUDA graphs must be captured again.", key)


def _layout(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _place(tensor: object) -> object:
    return isinstance(tensor, torch.Tensor) and (tensor.untyped_storage(), tensor.storage_offset(), _layout(tensor))
