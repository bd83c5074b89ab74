"""The twin: a second model that serves nothing, and has memory only for the modules that are being loaded.

Each use starts from the state that the model's constructor left, so its loader and its post-processing see just what
they see at a cold start, and run once.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage, nn

from liveweights.core.tensors import as_bytes
from liveweights.worker.model import Model, all_storages, layout_of

# Smaller parameters, and all vectors, keep the values that their constructor gave them, such as a scale's default.
_HOLLOW_BYTES = 8 << 10
_HOLLOW_BUFFER_BYTES = 1 << 20
# Torch's registration hooks are the whole process's.
_BUILDING = threading.Lock()


class ModelSlot(NamedTuple):
    """Where a model holds a tensor or a number. A path such as "0:model.norm" starts with an index of `modules`."""

    path: str
    key: str


Value = torch.Tensor | float


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorGroup:
    """Checkpoint tensors that the twin loads together, and what it makes of them on this rank."""

    names: tuple[str, ...]
    paths: tuple[str, ...]
    outputs: tuple[ModelSlot, ...]
    derives: bool
    """The copy plan stages the tensors themselves, and the outputs are only computed from them, as `w_kc` is."""
    nbytes: int
    """Of the whole checkpoint tensors."""


def hollowed(build: Callable[[], nn.Module], live: nn.Module) -> nn.Module:
    """Construct a model like `live`, and drop each large parameter's memory as soon as it is registered.

    Constructing on the meta device instead would lose the values of small tensors, and fail where one is read.
    """
    held, thread = set(all_storages([live])), threading.current_thread()

    def is_own(tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() not in held

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> torch.Tensor | None:
        is_large = parameter.dim() > 1 and parameter.nbytes >= _HOLLOW_BYTES
        if not (is_large and is_own(parameter) and threading.current_thread() is thread):
            return None
        empty = _on(_without_memory(parameter.untyped_storage()), parameter)
        empty.__dict__ = parameter.__dict__  # Constructors go on setting attributes of the one that they made.
        return empty

    with _BUILDING, nn.modules.module.register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        model = build()
    emptied: dict[UntypedStorage, UntypedStorage] = {}
    for module in set(model.modules()) - set(live.modules()):
        for holder in (module._buffers, vars(module)):
            for key, value in holder.items():
                if isinstance(value, torch.Tensor) and is_own(value):
                    storage = value.untyped_storage()
                    if storage.nbytes() >= _HOLLOW_BUFFER_BYTES:
                        holder[key] = _on(emptied.setdefault(storage, _without_memory(storage)), value)
    return model


class Twin:
    """Owns a model's blank double, and knows which live tensor each of its tensors stands for.

    It is made and opened on the scheduler's thread, since loaders depend on the process's state, such as the default
    dtype. What it has made may then be used on any thread.
    """

    def __init__(self, live: Model, shared: Set[UntypedStorage] = frozenset()) -> None:
        """`shared` storages belong to another role, which alone updates them."""
        self.model = live.blank()
        self.device = next(live.modules[0].parameters()).device
        self._live_modules = _by_path(live.modules, every_name=True)
        # Some modules come from a cache, as rotary embeddings do, and are the live model's own.
        serving = {module for root in live.modules for module in root.modules()}
        self.modules = {path: each for path, each in _by_path(self.model.modules).items() if each not in serving}
        self.live = {
            ModelSlot(path, key): value
            for path in self.modules.keys() & self._live_modules.keys()
            for key, value in _values(live, self._live_modules[path])
        }
        self._live_slots: dict[str, list[ModelSlot]] = defaultdict(list)
        for slot in self.live:
            self._live_slots[slot.path].append(slot)
        self._live_storages = set(all_storages(live.modules))
        of_first = set(all_storages(live.modules[:1]))
        self.foreign = {
            slot
            for slot, value in self.live.items()
            if isinstance(value, torch.Tensor)
            and ((storage := value.untyped_storage()) in shared or (storage in of_first and slot.path[:2] != "0:"))
        }
        """The slots of a draft that hold the target's tensors."""
        self._remember_blank_state(serving)

    @contextlib.contextmanager
    def opened(self, paths: Iterable[str], *, hollow: bool = False) -> Iterator[None]:
        """Give these modules new memory, and make the whole twin blank again afterwards.

        With `hollow`, large tensors stay without memory.
        """
        try:
            for storage in {storage for path in paths for storage in self._storages_of[path]}:
                memory, made = self._memory_for(storage, hollow), dict[int, torch.Tensor]()
                for _, holder, key, blank in self._bindings[storage]:
                    holder[key] = made.setdefault(id(blank), _on(memory, blank))
            yield
        finally:
            for holder, blank_state in self._state:
                holder.clear()
                holder.extend(blank_state) if isinstance(holder, list) else holder.update(blank_state)

    def pack(self, paths: Collection[str]) -> None:
        """Post-process these modules, in the order of a cold start."""
        self.model.pack_only([module for path, module in self.modules.items() if path in paths])

    def values(self, paths: Iterable[str]) -> dict[ModelSlot, Value]:
        """What these modules hold now, apart from what belongs to the live model."""
        return {
            slot: value
            for path in paths
            for key, value in _values(self.model, self.modules[path])
            if (slot := ModelSlot(path, key)) not in self.foreign
            and (isinstance(value, float) or value.untyped_storage() not in self._live_storages)
        }

    def make(self, groups: Sequence[TensorGroup], tensors: list[tuple[str, torch.Tensor]]) -> dict[ModelSlot, Value]:
        """Load and post-process. The loader may change the tensors, and the outputs may be views of them."""
        paths = {path for group in groups for path in group.paths}
        with self.opened(paths):
            self.model.load(tensors)
            self.pack(paths)
            values = self.values(paths)
        outputs = {slot: values[slot] for group in groups for slot in group.outputs}
        for slot, value in outputs.items():
            if not self.fits(slot, value):
                raise RuntimeError(f"Loading gave {slot.path}.{slot.key} another layout than the one that is served.")
        return outputs

    def fits(self, slot: ModelSlot, value: Value | None) -> bool:
        """Whether the live model can take this value without a change of layout."""
        live = self.live.get(slot)
        if isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor):
            return layout_of(value) == layout_of(live)
        return isinstance(value, float) and isinstance(live, float)

    def live_tensors(self, slots: Iterable[ModelSlot]) -> dict[ModelSlot, torch.Tensor]:
        return {slot: value for slot in slots if isinstance(value := self.live.get(slot), torch.Tensor)}

    def served_in(self, paths: Iterable[str]) -> dict[ModelSlot, torch.Tensor]:
        """The live tensors of these modules."""
        return self.live_tensors(slot for path in paths for slot in self._live_slots[path])

    def foreign_storages(self) -> set[UntypedStorage]:
        """Where the loader now writes what the live model takes from another."""
        held = (getattr(self.modules[path], key, None) for path, key in self.foreign)
        return {each.untyped_storage() for each in held if isinstance(each, torch.Tensor)}

    def exchange_live_number(self, slot: ModelSlot, number: float) -> float:
        attributes = vars(self._live_modules[slot.path])
        old, attributes[slot.key] = float(attributes[slot.key]), number
        return old

    def _remember_blank_state(self, serving: set[nn.Module]) -> None:
        """Post-processing changes attributes of the layer and of its quantization method, besides the tensors."""
        of_live = {id(value) for module in serving for value in vars(module).values()}
        holders: dict[int, Any] = {}
        self._bindings: dict[UntypedStorage, list[tuple[ModelSlot, dict[str, Any], str, torch.Tensor]]] = defaultdict(
            list
        )
        self._storages_of: dict[str, set[UntypedStorage]] = {path: set() for path in self.modules}
        for path, module in self.modules.items():
            for owner in (module, *self.model.methods(module)):
                inner = [each for each in vars(owner).values() if type(each) in (dict, list, set)]
                holders |= {id(each): each for each in (vars(owner), *inner) if not {id(each), id(owner)} & of_live}
            for holder in (module._parameters, module._buffers, vars(module)):
                for key, value in holder.items():
                    if isinstance(value, torch.Tensor) and value.untyped_storage() not in self._live_storages:
                        storage = value.untyped_storage()
                        self._bindings[storage].append((ModelSlot(path, key), holder, key, _on(storage, value)))
                        self._storages_of[path].add(storage)
        self._state = [(holder, holder.copy()) for holder in holders.values()]
        self._initial = {each: as_bytes(each).clone() for each in self._bindings if each.device.type != "meta"}

    def _memory_for(self, storage: UntypedStorage, hollow: bool) -> UntypedStorage:
        if storage in self._initial:
            return self._initial[storage].clone().untyped_storage()
        bindings = self._bindings[storage]
        if hollow or all(slot in self.foreign for slot, *_ in bindings):
            return storage
        slot, _, _, blank = bindings[0]
        live = self.live.get(slot)
        is_table = isinstance(live, torch.Tensor) and not isinstance(blank, nn.Parameter)
        if is_table and (table := as_bytes(live.untyped_storage())).nbytes == storage.nbytes():  # type: ignore[union-attr]
            return table.clone().untyped_storage()
        return torch.zeros(storage.nbytes(), dtype=torch.uint8, device=self.device).untyped_storage()


def _by_path(roots: Sequence[nn.Module], every_name: bool = False) -> dict[str, nn.Module]:
    """A layer that LoRA has wrapped takes its wrapper's path."""
    return {
        f"{index}:{path.replace('.base_layer', '')}": module
        for index, root in enumerate(roots)
        for path, module in root.named_modules(remove_duplicate=not every_name)
    }


def _values(model: Model, module: nn.Module) -> Iterator[tuple[str, Value]]:
    """A module's numbers and tensors: its own, its methods', those in its lists and those that hang on a tensor."""
    held = module._parameters | module._buffers | vars(module)
    yield from ((key, value) for key, value in held.items() if isinstance(value, float))
    for index, method in enumerate(model.methods(module)):
        held |= {f"method {index}.{key}": value for key, value in vars(method).items()}
    for key, value in held.items():
        inner: Iterable[tuple[object, object]] = ()
        if isinstance(value, torch.Tensor):
            inner = vars(value).items()
            if value.numel():
                yield key, value
        elif isinstance(value, list | tuple):
            inner = enumerate(value)
        yield from ((f"{key}.{at}", each) for at, each in inner if isinstance(each, torch.Tensor) and each.numel())


def _without_memory(storage: UntypedStorage) -> UntypedStorage:
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta").untyped_storage()


def _on(storage: UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A tensor of the same class, layout and attributes, such as its `weight_loader`, on other memory."""
    data = torch.empty(0, dtype=like.dtype, device=storage.device)
    data.set_(storage, like.storage_offset(), like.shape, like.stride())
    tensor = torch.Tensor._make_subclass(type(like), data)
    vars(tensor).update(vars(like))
    return tensor
