"""`meta_info["weight_versions"]` for 0.5.15.post1, whose scheduler records no versions.

At a change of label, the scheduler notes on each live request how many tokens it has. Each output then carries its
request's notes, in the field that SGLang keeps for custom data, and the tokenizer manager turns them into spans.
"""

import importlib
import sys
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any

from liveweights.server import probe
from liveweights.server.needs import ACCUMULATOR, MESSAGES, SCHEDULER, TOKENIZER, each
from liveweights.server.releases.adapter import around, define

Ends = list[tuple[str, int]]
"""Each label that a request has run under, with the number of tokens that it had when the label ended."""

_KEY = "liveweights_version_ends"

USES = [
    *each(SCHEDULER, "running_batch", "last_batch", "waiting_queue", "chunked_req"),
    *each(ACCUMULATOR, "accept(self, req=)", "customized_info"),
    *each(TOKENIZER, "_handle_batch_output(self, recv_obj)", "_wait_one_response(self, obj, request)", "rid_to_state"),
    *each(MESSAGES, "wrap_as_pickle(obj)", "unwrap_from_pickle(obj)"),
]


def spans(ends: Ends, tokens: int) -> list[dict[str, Any]]:
    """The spans of the first `tokens` tokens. The last label goes on to the end."""
    result: list[dict[str, Any]] = []
    for version, end in [*ends[:-1], (ends[-1][0], tokens)]:
        start, end = result[-1]["end"] if result else 0, min(end, tokens)
        if result and result[-1]["version"] == version:
            result[-1]["end"] = end
        elif end > start:
            result.append({"version": version, "start": start, "end": end})
    return result or [{"version": ends[-1][0], "start": 0, "end": 0}]


def version_spans() -> None:
    arguments = probe.find("runtime_context:get_server_args")
    wrap, unwrap = probe.find(f"{MESSAGES}:wrap_as_pickle"), probe.find(f"{MESSAGES}:unwrap_from_pickle")
    # `label` below gives an aborted request its spans too, so the abort need not carry them.
    module: Any = SimpleNamespace(compute_weight_version_spans=lambda *_: None)
    sys.modules["sglang.srt.utils.weight_versions"] = module
    abort_type, requests = probe.find(f"{MESSAGES}:AbortReq"), importlib.import_module("liveweights.server.requests")
    vars(requests)["AbortReq"] = lambda weight_versions=None, **fields: abort_type(**fields)

    def ends_now(request: Any) -> Ends:
        return [*vars(request).get(_KEY, ()), (arguments().weight_version, len(request.output_ids))]

    @define(f"{SCHEDULER}.record_weight_version_change")
    def record(scheduler: Any, new_version: str) -> None:
        batches = filter(None, (scheduler.running_batch, scheduler.last_batch, scheduler.cur_batch))
        live = {*scheduler.waiting_queue, scheduler.chunked_req, *(each for batch in batches for each in batch.reqs)}
        for request in live:
            if request is not None and request.output_ids:
                setattr(request, _KEY, ends_now(request))
        arguments().weight_version = new_version

    @around(f"{ACCUMULATOR}.accept")
    def attach(accept: Callable[..., None], accumulator: Any, *, req: Any) -> None:
        row = len(accumulator.rids)
        accept(accumulator, req=req)
        if len(accumulator.rids) > row:  # SGLang pads each custom column, so this row may exist already.
            accumulator.customized_info.setdefault(_KEY, [])[row:] = [ends_now(req)]

    @around(f"{TOKENIZER}._handle_batch_output")
    def detach(handle: Callable[..., Any], tokenizer: Any, recv_obj: Any) -> Any:
        if custom := unwrap(getattr(recv_obj, "customized_info", None)):
            for rid, ends in zip(recv_obj.rids, custom.pop(_KEY), strict=True):
                if state := tokenizer.rid_to_state.get(rid):
                    setattr(state, _KEY, ends)
            recv_obj.customized_info = wrap(custom or None)
        return handle(tokenizer, recv_obj)

    @around(f"{TOKENIZER}._wait_one_response")
    async def label(wait: Callable[..., Any], tokenizer: Any, obj: Any, request: Any = None) -> AsyncIterator[Any]:
        state = tokenizer.rid_to_state[obj.rid]
        async for chunk in wait(tokenizer, obj, request):
            meta = chunk["meta_info"]
            if "completion_tokens" in meta:  # An embedding has none.
                ends = vars(state).get(_KEY) or [(meta["weight_version"], 0)]
                meta["weight_versions"] = spans(ends, meta["completion_tokens"])
                meta["weight_version"] = meta["weight_versions"][-1]["version"]
            yield chunk
