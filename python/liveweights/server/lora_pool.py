"""SGLang's LoRA manager and its pool of slots on the device, as `worker` sees them.

An adapter keeps one id for all its versions, so requests, batches and the pool's own bookkeeping never notice a swap.
SGLang's own code fuses, shards and lays out each version, but into a spare slot on the host, where it may fail freely.
"""

import copy
import functools
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.lora.mem_pool import get_normalized_target_modules  # Every release has it there, among others.
from sglang.srt.lora.utils import get_target_module_name

from liveweights.core.peft import AdapterConfig, layer_of, parse_factor
from liveweights.errors import Kind, UpdateRefused
from liveweights.server.lora import adapter_id

# The pool's dictionaries of buffers. The first two hold a list each, by layer.
_BUFFERS = ("A_buffer", "B_buffer", "embedding_A_buffer", "embedding_B_buffer", "lm_head_A_buffer", "lm_head_B_buffer")
_EXPERTS = "experts"
_EXPERT_KINDS = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}

Key = tuple[int | None, str, str]
"""A buffer's layer, its kind of module, and "A" or "B"."""


class _Slot:
    """A pool of one slot in host memory, which SGLang's code fills as it would one of its own. One thread at a time."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, copy.copy(manager.memory_pool)
        self._pool.pin_memory_available = False
        for attribute in _BUFFERS:
            buffers = getattr(self._pool, attribute).items()
            on_host = {kind: list(map(_one, held)) if isinstance(held, list) else _one(held) for kind, held in buffers}
            setattr(self._pool, attribute, on_host)
        self.tensors = {key: buffer[0] for key, buffer in _buffers(self._pool)}
        self.holds: Any = None

    def fill(self, adapter: Any) -> None:
        manager, self.holds = self._manager, None
        modules = manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module
        self._pool.load_lora_weight_to_buffer(adapter.uid, 0, adapter, *modules)
        self.holds = adapter


class _Copy(NamedTuple):
    """What SGLang served for an adapter at one moment."""

    slot: _Slot
    rank: int
    scale: float


class SchedulerPool:
    """Owns a scheduler's spare slot, and puts adapters into SGLang's LoRA manager.

    `serve`, `drop` and `copy_served` run on the scheduler's thread between steps, and the rest on any.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.max_rank: int = manager.max_lora_rank
        self.dtype: torch.dtype = manager.dtype
        self.vocabulary: int = manager.base_hf_config.vocab_size
        self.layers = len(manager.lora_modules)
        self._wrapped: dict[tuple[int | None, str], Any] = {
            (layer, _EXPERTS if _is_moe(module) else get_target_module_name(name, manager.target_modules)): module
            for layer, modules in enumerate(manager.lora_modules)
            for name, module in modules.items()
        }
        for kind, module in (("embed_tokens", manager.embed_tokens_module), ("lm_head", manager.lm_head_module)):
            if module is not None:
                self._wrapped[None, kind] = module
        self._spare: _Slot | None = None
        self._spare_lock = threading.Lock()

    def adapts(self, module: str) -> bool:
        return self._wrapper(module) is not None

    def shape(self, module: str) -> tuple[int, int] | None:
        wrapper, last = self._wrapper(module), module.rpartition(".")[2]
        if wrapper is None or not hasattr(layer := wrapper.base_layer, "input_size"):
            return None
        outputs = {}
        if hasattr(layer, "total_num_kv_heads"):
            keys, values = (layer.total_num_kv_heads * size for size in (layer.head_size, layer.v_head_size))
            outputs = {"q_proj": layer.total_num_heads * layer.head_size, "k_proj": keys, "v_proj": values}
        elif len(getattr(layer, "output_sizes", ())) == 2:
            outputs = dict(zip(("gate_proj", "up_proj"), layer.output_sizes, strict=True))
        elif _kind(module) != last:
            return None
        return outputs.get(last, layer.output_size), layer.input_size

    def pins(self, name: str, asked: bool) -> bool:
        manager = self._manager
        is_pinned = asked or getattr(manager, "attn_dp_enabled", False)  # DP attention serves no others.
        others = sum(bool(ref.pinned) for ref in manager.lora_refs.values() if ref.lora_name != name)
        if is_pinned and others >= (slots := len(manager.memory_pool.buffer_id_to_uid)) - 1:
            raise UpdateRefused(
                f"pinned: {others} adapters are pinned, and one of the pool's {slots} slots has to stay free.",
                Kind.LIMIT,
            )
        return bool(is_pinned)

    def prepare(self, name: str, tensors: Mapping[str, torch.Tensor], config: AdapterConfig) -> Any:
        """An adapter that SGLang could not load would otherwise end the scheduler, at its first request."""
        try:
            adapter = self._build(adapter_id(name), tensors, config)
            self._require_all_used(adapter)
            with self._spare_lock:
                self._spare = self._spare or _Slot(self._manager)
                self._spare.fill(adapter)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UpdateRefused(f"SGLang cannot load this adapter: {error!r:.500}.", Kind.SHAPE) from error
        return adapter

    def serve(self, name: str, prepared: Any, pinned: bool) -> None:
        manager, id = self._manager, prepared.uid
        # An adapter without a slot is loaded by SGLang when a batch needs it.
        if (slot := manager.memory_pool.uid_to_buffer_id.get(id)) is not None:
            with self._spare_lock:
                assert self._spare
                if self._spare.holds is not prepared:
                    self._spare.fill(prepared)
                live = [buffer[slot] for _, buffer in _buffers(manager.memory_pool)]
                torch._foreach_copy_(live, list(self._spare.tensors.values()))
            manager._notify_lora_slots_updated({slot})
        manager.configs[id], manager.loras[id] = prepared.config, prepared
        manager.lora_refs[id] = LoRARef(lora_id=id, lora_name=name, lora_path=name, pinned=pinned)
        manager.num_pinned_loras = sum(bool(ref.pinned) for ref in manager.lora_refs.values())

    def drop(self, name: str) -> None:
        if ref := self._manager.lora_refs.get(adapter_id(name)):
            result = self._manager._unload_lora_adapter(ref)
            if not result.success:
                raise UpdateRefused(f"SGLang cannot unload {name!r}: {result.error_message}", Kind.INTERNAL)

    def copy_served(self, name: str) -> _Copy:
        pool, adapter, copied = self._manager.memory_pool, self._manager.loras[adapter_id(name)], _Slot(self._manager)
        if (slot := pool.uid_to_buffer_id.get(adapter.uid)) is None:
            copied.fill(adapter)
        else:
            torch._foreach_copy_(list(copied.tensors.values()), [buffer[slot] for _, buffer in _buffers(pool)])
        return _Copy(copied, adapter.config.r, adapter.scaling)

    def differences(self, served: Any, tensors: Mapping[str, torch.Tensor], config: AdapterConfig) -> set[str]:
        """The tensors are laid out over the copy, since a slot's bytes beyond the adapter's rank can be anything."""
        before = {key: tensor.clone() for key, tensor in served.slot.tensors.items()}
        served.slot.fill(self._build("verify", tensors, config))
        wrong = {key for key, tensor in served.slot.tensors.items() if not torch.equal(tensor, before[key])}
        keys = {name: _key(name) for name in tensors}
        if (served.rank, served.scale) != (config.r, config.scale) or wrong - set(keys.values()):
            return set(tensors)
        return {name for name, key in keys.items() if key in wrong}

    def _build(self, id: str, tensors: Mapping[str, torch.Tensor], config: AdapterConfig) -> Any:
        manager = self._manager
        # With "all", SGLang leaves out no tensor.
        fields = {"peft_type": "LORA", "r": config.r, "lora_alpha": config.lora_alpha, "target_modules": "all"}
        parts = manager.base_hf_config, manager.load_config, manager.lora_backend
        adapter = LoRAAdapter(id, LoRAConfig.from_dict(fields), *parts, base_model=manager.base_model)
        adapter.scaling = config.scale  # SGLang knows no rsLoRA.
        for name in tensors:
            layer, kind, _ = _key(name)
            if (layer, kind) not in self._wrapped and (layer is None or layer >= self.layers):
                raise UpdateRefused(f"{name}: this server adapts no such module.", Kind.ADAPTER)
        adapter.initialize_weights_from_tensors(dict(tensors))
        return adapter

    def _require_all_used(self, adapter: Any) -> None:
        """SGLang goes by a tensor's layer and kind of module. It skips one that fits none, and the first of two."""
        for layer, weights in enumerate(each.weights for each in adapter.layers):
            taken: dict[object, str] = {}
            for name, weight in weights.items():
                kinds = [kind for kind in self._manager.target_modules if kind in name]
                expert = re.search(r"experts\.\d+\.", name)
                is_moe = expert is not None or weight.dim() == 3
                if not kinds or (layer, _EXPERTS if is_moe else max(kinds, key=len)) not in self._wrapped:
                    message = f"{name}: this server adapts no such module. See its --lora-target-modules."
                    raise UpdateRefused(message, Kind.ADAPTER)
                place = max(kinds, key=len), expert and expert[0], is_moe, "shared_" in name, "lora_A" in name
                if (first := taken.setdefault(place, name)) != name:
                    raise UpdateRefused(f"{first} and {name} are the same tensor to SGLang.", Kind.ADAPTER)

    def _wrapper(self, module: str) -> Any:
        layer, kind = layer_of(module), _kind(module)
        if f".{_EXPERTS}." in module:
            return self._wrapped.get((layer, _EXPERTS)) if kind in _EXPERT_KINDS.values() else None
        return self._wrapped.get((layer, kind), self._wrapped.get((layer, module.rpartition(".")[2])))


def _kind(module: str) -> str:
    """SGLang's name for the fused module that holds this one."""
    last = module.rpartition(".")[2]
    return _EXPERT_KINDS.get(last) or str(get_normalized_target_modules([last]).pop())


@functools.lru_cache(1 << 16)
def _key(name: str) -> Key:
    module, factor = parse_factor(name) or (name, "")
    return layer_of(module), _kind(module) + "_moe" * (f".{_EXPERTS}." in module), factor


def _is_moe(module: Any) -> bool:
    return isinstance(module, FusedMoEWithLoRA) or getattr(module, "is_shared_fused_moe", False)


def _one(buffer: torch.Tensor | None) -> torch.Tensor | None:
    """A layer without such a module may have no buffer."""
    return None if buffer is None else torch.zeros((1, *buffer.shape[1:]), dtype=buffer.dtype, device="cpu")


def _buffers(pool: Any) -> Iterator[tuple[Key, torch.Tensor]]:
    for attribute in _BUFFERS:
        factor = attribute.removesuffix("_buffer")[-1]
        for kind, held in getattr(pool, attribute).items():
            if not isinstance(held, list) and attribute.startswith("lm_head") != (kind == "lm_head"):
                continue  # SGLang allocates the embedding's and the head's buffers twice, and uses one of each.
            by_layer = enumerate(held) if isinstance(held, list) else [(None, held)]
            yield from (((layer, kind, factor), buffer) for layer, buffer in by_layer if buffer is not None)
