"""The hooks by which the tokenizer manager's LoRA calls reach `control`. Without --enable-lora they do nothing."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.runtime_context import get_lora

from liveweights import ops
from liveweights.control import stock_fields
from liveweights.control.service import Service
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused
from liveweights.server.lora import adapter_id, startup_refs
from liveweights.server.releases.lora import max_loaded

Stock = Callable[..., Awaitable[Any]]


class Registry:
    """Takes the place of SGLang's `LoRARegistry`, on the front end's event loop.

    It counts no requests, since the gate does, and it finds its names in the schedulers' state.
    """

    def __init__(self, service: Service) -> None:
        self._service = service

    def get_all_adapters(self) -> dict[str, Any]:
        paths = self._service.adapters.paths
        return {name: LoRARef(lora_id=adapter_id(name), lora_name=name, lora_path=path) for name, path in paths.items()}

    async def get_unregistered_loras(self, names: Collection[str | None]) -> list[str]:
        """What could be loaded again has been, before the request was admitted."""
        return []

    async def acquire(self, names: str | list[str | None]) -> Any:
        known = self._service.adapters.paths
        if unknown := [name for name in ([names] if isinstance(names, str) else names) if name and name not in known]:
            raise ValueError(f"The LoRA adapter {unknown[0]!r:.300} is not loaded. Loaded adapters: {list(known)}.")
        return adapter_id(names) if isinstance(names, str) else [adapter_id(name) if name else None for name in names]

    async def release(self, ids: object) -> None:
        """Nothing was counted."""


def take_registry(_: None, tokenizer: Any) -> None:
    if get_lora().enable_lora:
        loaded = {ref.lora_name: (ref.lora_path, bool(ref.pinned)) for ref in startup_refs()}
        tokenizer.liveweights.adapters.start(loaded, max_loaded())
        tokenizer.lora_registry = Registry(tokenizer.liveweights)


async def load(stock: Stock, tokenizer: Any, obj: Any, _: Any = None) -> Any:
    async def call(service: Service) -> None:
        await service.adapters.load_folder(obj.lora_name, obj.lora_path, bool(obj.pinned), stock_fields.client())

    return await _answer(stock, tokenizer, obj, call)


async def load_from_tensors(stock: Stock, tokenizer: Any, obj: Any, _: Any = None) -> Any:
    async def call(service: Service) -> None:
        try:
            payloads = service.replicas.link.payloads(obj.serialized_named_tensors)
            config = msgspec.to_builtins(obj.config_dict)  # In process, it may hold PEFT's sets and enums.
        except (ValueError, TypeError) as error:
            raise UpdateRefused(f"The request is malformed: {error}.", Kind.PAYLOAD) from error
        adapter = ops.AdapterUpdate(
            name=obj.lora_name,
            config=config,
            pinned=bool(obj.pinned),
            added_tokens=obj.added_tokens_config or {},
            checksums=obj.expected_checksums,
        )
        is_flat = obj.load_format == "flattened_bucket"
        source = ops.TensorSource(payloads, obj.load_format if is_flat else None, is_mapping=not is_flat)
        await service.adapters.load_tensors(adapter, source, stock_fields.client())

    return await _answer(stock, tokenizer, obj, call)


async def unload(stock: Stock, tokenizer: Any, obj: Any, _: Any = None) -> Any:
    return await _answer(stock, tokenizer, obj, lambda service: service.adapters.unload(obj.lora_name))


async def _answer(stock: Stock, tokenizer: Any, obj: Any, call: Callable[[Service], Awaitable[None]]) -> Any:
    if not get_lora().enable_lora:
        return await stock(tokenizer, obj)
    service, message = tokenizer.liveweights, ""
    try:
        await service.run(call(service), obj.lora_name)
    except LiveWeightsError as error:
        message = str(error)
    return LoRAUpdateOutput(success=not message, error_message=message, loaded_adapters=service.adapters.paths)


def adapter_as_model(stock: Callable[..., Any], serving: Any, request_model: str, explicit_lora_path: Any) -> Any:
    """/v1/models lists an adapter under its bare name, for which SGLang would answer with the base in silence."""
    tokenizer = serving.tokenizer_manager
    is_adapter = request_model != tokenizer.served_model_name and request_model in tokenizer.liveweights.adapters.paths
    if is_adapter and not explicit_lora_path:
        return request_model
    return stock(serving, request_model, explicit_lora_path)
