"""What the worker needs of a served model, and the walk over the tensors that it holds."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import UntypedStorage, nn

from liveweights.core.digest import scan
from liveweights.core.tensors import NamedTensors
from liveweights.worker.plan import Span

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

    def pack_only(self, modules: Sequence[nn.Module]) -> None:
        """The same for these modules, without their children."""

    def methods(self, module: nn.Module) -> Sequence[object]:
        """The objects besides the module whose attributes its post-processing may change."""

    def blank(self) -> "Model":
        """The same model as its constructor leaves it, made with `twin.hollowed`."""

    def checkpoint(self, names: Sequence[str]) -> NamedTensors:
        """These tensors of the checkpoint that it started on."""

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


def span_of(tensor: torch.Tensor) -> Span:
    """The bytes from a tensor's first element to its last, whatever its strides."""
    start, size = int(tensor.storage_offset()), tensor.element_size()
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Span(tensor.untyped_storage(), start * size, (start + last + 1) * size)


def layout_of(tensor: torch.Tensor) -> Hashable:
    strides = tuple(stride * (length > 1) for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.shape, strides, tensor.dtype, tensor.device


def fingerprints(spans: Sequence[Span]) -> list[int]:
    """A hash of the bytes of each."""
    return [result.digest for result in scan([span.reading() for span in spans])]


def fingerprint_of(parameters: Sequence[torch.Tensor]) -> object:
    """Stands for their layouts and their bytes."""
    return list(map(layout_of, parameters)), fingerprints(list(map(Span.whole, storages_of(parameters))))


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
            if layout_of(tensor) == layout_of(home):
                tensor.data = home.copy_(tensor.data)
            else:
                logger.warning("An update changed the layout of a tensor %r. CUDA graphs must be captured again.", key)
