"""Hooks on a generation request's way through the tokenizer manager: its aborts, and the version in its replies."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.utils import is_health_check_generate_req
from sglang.srt.utils.weight_versions import compute_weight_version_spans

from liveweights.control import arrivals, labels
from liveweights.control.arrivals import Arrival, Arrivals
from liveweights.server.lora import adapter_id


def track_arrivals(_: None, tokenizer: Any) -> None:
    tokenizer.is_pause_cond = Arrivals()


def label_routes(*args: Any, **kwargs: Any) -> None:
    labels.install(http_server.app)


async def generate(
    generate_request: Callable[..., AsyncGenerator[Any, None]], tokenizer: Any, obj: Any, request: Any = None
) -> AsyncGenerator[Any, None]:
    unsent, noted = tokenizer.is_pause_cond.unsent, labels.Labels.of(request)
    arrival = Arrival(rids=frozenset([obj.rid] if isinstance(obj.rid, str) else obj.rid or ()))
    if obj.lora_path:
        arrival.adapters = frozenset([obj.lora_path] if isinstance(obj.lora_path, str) else obj.lora_path)
    # SGLang never answers an aborted health check.
    if not (isinstance(obj.rid, str) and is_health_check_generate_req(obj)):
        unsent.add(arrival)
    arrivals.current.set(arrival)
    try:
        async with contextlib.aclosing(generate_request(tokenizer, obj, request)) as outputs:
            async for output in outputs:
                unsent.discard(arrival)
                if noted:
                    noted.note(output)
                yield output
    finally:
        unsent.discard(arrival)


def abort_unsent(tokenizer: Any, rid: str = "", abort_all: bool = False) -> None:
    tokenizer.is_pause_cond.abort(None if abort_all else rid)


async def send_one(send: Callable[..., Awaitable[None]], tokenizer: Any, tokenized: Any) -> None:
    await send_batch(lambda _, batch: send(tokenizer, *batch), tokenizer, [tokenized])


async def send_batch(send: Callable[..., Awaitable[None]], tokenizer: Any, batch: list[Any]) -> None:
    """Send the requests that were not aborted while they waited, and answer the others."""
    arrival = arrivals.current.get(Arrival(rids=frozenset()))

    def ends(request: Any) -> bool:
        return arrival.ends(request.rid) or request.lora_id in map(adapter_id, arrival.aborted_adapters)

    aborted = list(filter(ends, batch))
    if wanted := [each for each in batch if not ends(each)]:
        await send(tokenizer, wanted)
    for each in wanted:
        if ends(each):  # The abort overtook it while it was being sent.
            tokenizer._dispatch_to_scheduler(AbortReq(rid=each.rid))
    for each in aborted:
        for item in getattr(each.mm_inputs, "mm_items", None) or ():
            item.release_transport_proxies()
        spans = compute_weight_version_spans([], _label(tokenizer, each.lora_id), 0)
        # Not at once: this removes the request's state, which our caller has yet to look up.
        asyncio.get_running_loop().call_soon(tokenizer._handle_abort_req, AbortReq(rid=each.rid, weight_versions=spans))


def _label(tokenizer: Any, lora_id: str | None) -> str:
    """The adapter's, if it has one, and else the base's."""
    state = tokenizer.liveweights.replicas.known if lora_id else None
    own = (each.version for name, each in (state.adapters.items() if state else ()) if adapter_id(name) == lora_id)
    return str(next(own, None) or tokenizer.config_value("weight_version"))
