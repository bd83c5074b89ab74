"""Adapters for 0.5.15.post1, which bring it up to what 0.5.20 has.

When its support ends, delete this file and spans_0_5_15.py, and their mentions in __init__.py and cpu.py.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from liveweights.control import stock
from liveweights.server import probe
from liveweights.server.hooks import LABEL_CHUNKS, SEND_BATCH, SEND_ONE
from liveweights.server.needs import (
    ACCUMULATOR,
    ENGINE,
    EXPORTER,
    HTTP,
    LOADER,
    MESSAGES,
    PARALLEL,
    PREFIX_CACHE,
    REQUEST,
    RETRACT,
    RUNNER,
    SCHEDULER,
    TOKENIZER,
    UPDATER,
    each,
)
from liveweights.server.releases import spans_0_5_15
from liveweights.server.releases.adapter import ReleaseAdapters, around, define, post_route, put
from liveweights.server.releases.until_0_5_20 import for_each_quant_method

# Later releases have no `cur_batch`. Where one of them lacks a name, it has moved, and these would be wrong.
ADAPTERS = ReleaseAdapters(f"{SCHEDULER}.cur_batch")


def _arguments() -> Any:
    return probe.find("runtime_context:get_server_args")()


@ADAPTERS.add(
    *each("runtime_context", "get_serving", "get_device", "get_exec", "get_model"),
    *each(PARALLEL, "dp_size", "nnodes"),
    f"{TOKENIZER}.config_value",
    uses=[f"{TOKENIZER}.server_args", f"{TOKENIZER}.init_model_config(self)", f"{PARALLEL}._overrides"],
)
def configuration() -> None:
    """All of it is in `ServerArgs`, which is changed in place."""
    put("runtime_context:get_serving", _arguments)
    put("runtime_context:get_device", _arguments)
    put("runtime_context:get_exec", lambda: SimpleNamespace(features=_arguments()))
    put("runtime_context:get_model", lambda: SimpleNamespace(weight_cache_mode="off"))
    put("runtime_context:ParallelContext.dp_size", property(lambda _: _arguments().dp_size))
    put("runtime_context:ParallelContext.nnodes", property(lambda _: _arguments().nnodes))
    put(f"{TOKENIZER}.config_value", lambda tokenizer, name: getattr(tokenizer.server_args, name))

    @around(f"{TOKENIZER}.init_model_config")
    def publish_sizes(init: Callable[[Any], None], tokenizer: Any) -> None:
        # SGLang reads these from process groups, which the tokenizer manager does not have.
        arguments = tokenizer.server_args
        attention_groups = arguments.dp_size if arguments.enable_dp_attention else 1
        overrides = probe.find("runtime_context:get_parallel")()._overrides
        overrides.update(tp_size=arguments.tp_size, attn_dp_size=attention_groups)
        init(tokenizer)


@ADAPTERS.add(
    *each(SCHEDULER, "ingest_requests", "cur_batch_for_debug"),
    uses=each(
        SCHEDULER,
        "process_input_requests(self, recv_reqs)",
        "request_receiver",
        "last_batch",
        "abort_request(self, recv_req)",
    ),
)
def a_place_to_hold_generation() -> None:
    """Each loop receives requests itself and hands them to `process_input_requests`, which now leads to our hook."""
    process = probe.find(f"{SCHEDULER}.process_input_requests")

    @define(f"{SCHEDULER}.process_input_requests")
    def process_input_requests(scheduler: Any, recv_reqs: list[Any]) -> None:
        scheduler.received_by_the_loop = recv_reqs
        scheduler.ingest_requests()

    @define(f"{SCHEDULER}.ingest_requests")
    def ingest_requests(scheduler: Any) -> None:
        # While generation is held, this is called again and again without going back to the loop.
        requests = vars(scheduler).pop("received_by_the_loop", None)
        process(scheduler, scheduler.request_receiver.recv_requests() if requests is None else requests)

    put(f"{SCHEDULER}.cur_batch_for_debug", property(fset=lambda owner, batch: setattr(owner, "cur_batch", batch)))

    @around(f"{SCHEDULER}.abort_request")
    def abort_request(abort: Callable[[Any, Any], None], scheduler: Any, recv_req: Any) -> None:
        # A request that has just been prefilled is looked for in `cur_batch`, which a hold clears.
        scheduler.cur_batch = scheduler.cur_batch or scheduler.last_batch
        # The reply for a queued request leaves out the reason, and with it the 503.
        sender = scheduler.ipc_channels.send_to_tokenizer

        def send_with_reason(output: Any, request: Any = None) -> None:
            output.finished_reason = output.finished_reason or recv_req.finished_reason
            type(sender).send_output(sender, output, request)

        sender.send_output = send_with_reason
        try:
            abort(scheduler, recv_req)
        finally:
            del sender.send_output


@ADAPTERS.add(
    *each(REQUEST, "kv", "detach_kv", "cache_request_handle"),
    RETRACT,
    f"{PREFIX_CACHE}.release_aborted_request",
    uses=[*each(REQUEST, "req_pool_idx", "kv_committed_len", "kv_allocated_len"), f"{RETRACT}(server_args=, ...)"],
)
def kv_is_on_the_request() -> None:
    def kv(request: Any) -> Any:
        return SimpleNamespace(holds_kv=request.req_pool_idx is not None, req_pool_idx=request.req_pool_idx)

    put(f"{REQUEST}.kv", property(kv))
    put(f"{REQUEST}.cache_request_handle", property(lambda request: request.rid))
    # Only the caches that prefetch have this method, and theirs hides this one.
    put(f"{PREFIX_CACHE}.release_aborted_request", lambda cache, rid: None)
    around(RETRACT)(lambda retract, **more: retract(**{"server_args": _arguments()} | more))

    @define(f"{REQUEST}.detach_kv")
    def detach_kv(request: Any) -> None:
        request.kv_committed_len = request.kv_allocated_len = request.swa_evicted_seqlen = 0
        request.req_pool_idx = request.swa_uuid_for_lock = request.mamba_pool_idx = None
        request.mamba_ping_pong_track_buffer = request.mamba_next_track_idx = None
        request.mamba_last_track_seqlen = request.mamba_branching_seqlen = None


ADAPTERS.add(
    f"{SCHEDULER}.record_weight_version_change",
    f"{REQUEST}.weight_version_events",
    *each(ACCUMULATOR, "weight_versions", "current_weight_version"),
    "utils.weight_versions:compute_weight_version_spans",
    f"{MESSAGES}:AbortReq.weight_versions",
    uses=spans_0_5_15.USES,
    replaces=[LABEL_CHUNKS],
)(spans_0_5_15.version_spans)


@ADAPTERS.add(
    SEND_ONE.target,
    uses=each(TOKENIZER, "_send_one_request(self, tokenized_obj)", "_send_batch_request(self, tokenized_objs)"),
    replaces=[SEND_ONE, SEND_BATCH],
)
def requests_are_sent_without_waiting() -> None:
    from liveweights.server import requests

    def run_at_once(hook: Callable[..., Any], send: Callable[..., None], *args: Any) -> None:
        async def send_async(*args: Any) -> None:
            send(*args)

        # The hook waits for nothing but the send, so its first step is its last.
        with contextlib.suppress(StopIteration):
            hook(send_async, *args).send(None)

    around(SEND_ONE.target)(functools.partial(run_at_once, requests.send_one))
    around(SEND_BATCH.target)(functools.partial(run_at_once, requests.send_batch))


@ADAPTERS.add(
    *each(RUNNER, "weight_updater", "weight_exporter", "update_model_fields"),
    *each(UPDATER, "WeightUpdater", "_unsupported_derived_weight_cache_error"),
    EXPORTER,
    f"{LOADER}.postprocess_weights",
    uses=[
        *each(RUNNER, "get_weights_by_name(self, name, truncate_size)", "init_decode_cuda_graph(self)", "server_args"),
        f"{RUNNER}.save_sharded_model(self, path, pattern, max_size)",
        "server_args:ServerArgs.custom_weight_loader",
    ],
)
def the_runner_does_it_all() -> None:
    """Later releases have moved these methods into parts of the runner."""

    def updater(runner: Any) -> Any:
        loaders = runner.server_args.custom_weight_loader
        return SimpleNamespace(custom_weight_loaders=loaders, recapture_cuda_graph=runner.init_decode_cuda_graph)

    put(f"{RUNNER}.weight_updater", property(updater))
    put(f"{RUNNER}.weight_exporter", property(lambda runner: runner))
    put(f"{RUNNER}._check_weight_export_supported", lambda runner: None)
    put(f"{LOADER}.postprocess_weights", for_each_quant_method("process_weights_after_loading"))
    # This release keeps no cache that is derived from the weights, and has no such module.
    module: Any = SimpleNamespace(_unsupported_derived_weight_cache_error=lambda model: None)
    sys.modules[f"sglang.srt.{UPDATER}"] = module

    @define(f"{RUNNER}.update_model_fields")
    def update_model_fields(runner: Any, model: Any, *, model_path: str, load_format: str, load_config: Any) -> None:
        runner.server_args.model_path, runner.server_args.load_format = model_path, load_format


_PROCESSOR = "multimodal.processors.base_processor:BaseMultimodalProcessor"


@ADAPTERS.add(
    f"{_PROCESSOR}.clear_preprocess_cache",
    "managers.mm_schedule:embedding_cache",
    "managers.schedule_batch:MultimodalDataItem.release_transport_proxies",
    uses=[_PROCESSOR, "managers.mm_utils:embedding_cache", "managers.schedule_batch:MultimodalDataItem"],
)
def multimodal_caches() -> None:
    put("managers:mm_schedule", sys.modules["sglang.srt.managers.mm_utils"])
    put("managers.schedule_batch:MultimodalDataItem.release_transport_proxies", lambda item: None)
    put(f"{_PROCESSOR}.clear_preprocess_cache", lambda processor: None)


@ADAPTERS.add(
    f"{ENGINE}._serialize_tensors_per_rank",
    uses=[
        f"{ENGINE}.update_weights_from_tensor(self, named_tensors, load_format, flush_cache)",
        f"{ENGINE}.server_args",
    ],
)
def engine_serializer() -> None:
    from sglang.srt.utils import MultiprocessingSerializer, normalize_serialized_named_tensor_payloads

    @define(f"{ENGINE}._serialize_tensors_per_rank")
    def serialize(engine: Any, tensors: Any, load_format: str | None) -> Any:
        if load_format == "flattened_bucket":  # The caller has serialized it.
            return normalize_serialized_named_tensor_payloads(tensors)
        return list(map(MultiprocessingSerializer.serialize, [tensors] * engine.server_args.tp_size))

    @define(f"{ENGINE}.update_weights_from_tensor")
    def update(engine: Any, named_tensors: Any, load_format: str | None = None, flush_cache: bool = True) -> Any:
        request = probe.find(f"{MESSAGES}:UpdateWeightsFromTensorReqInput")(
            serialized_named_tensors=engine._serialize_tensors_per_rank(named_tensors, load_format),
            load_format=load_format,
            flush_cache=flush_cache,
        )
        return engine.loop.run_until_complete(engine.tokenizer_manager.update_weights_from_tensor(request))


@ADAPTERS.add(f"{TOKENIZER}.update_weight_version", uses=[f"{HTTP}:update_weight_version(obj, request)"])
def relabel_in_the_schedulers() -> None:
    """Stock's route changes the label in the tokenizer manager alone."""
    from fastapi.responses import JSONResponse

    from liveweights.errors import LiveWeightsError

    put(f"{TOKENIZER}.update_weight_version", stock.METHODS["update_weight_version"])

    async def handle(obj: Any, request: Any) -> Any:
        tokenizer = probe.find(f"{HTTP}:get_global_state")().tokenizer_manager
        if obj.abort_all_requests:
            tokenizer.abort_request(abort_all=True)
        try:
            await tokenizer.update_weight_version(obj)
        except LiveWeightsError as error:
            return JSONResponse({"success": False, "message": str(error)}, 400)
        message = f"Weight version updated to {obj.new_version}"
        return {"success": True, "message": message, "new_version": obj.new_version}

    post_route("/update_weight_version", probe.find(f"{MESSAGES}:UpdateWeightVersionReqInput"), handle)


@ADAPTERS.add(f"{HTTP}:ready", uses=[f"{TOKENIZER}.server_status", "utils.auth:decide_request_auth(path=, ...)"])
def ready_route() -> None:
    """`ServerProcess` waits on /ready, which needs no key and generates nothing."""
    from fastapi import Response
    from sglang.srt.entrypoints import http_server

    @http_server.app.get("/ready")
    async def ready() -> Response:
        tokenizer = http_server.get_global_state().tokenizer_manager
        is_ready = tokenizer.server_status.name == "Up" and not (tokenizer.is_pause or tokenizer.gracefully_exit)
        return Response(status_code=200 if is_ready else 503)

    @around("utils.auth:decide_request_auth")
    def decide(stock_decide: Callable[..., Any], *, path: str, **more: Any) -> Any:
        return stock_decide(path="/health" if path == "/ready" else path, **more)


_CONFIGURE = "managers.scheduler:configure_scheduler_process"


@ADAPTERS.add(
    when=f"{SCHEDULER}.cur_batch",
    uses=[f"{_CONFIGURE}(server_args, gpu_id, ...)", f"{SCHEDULER}.ps", f"{SCHEDULER}.init_model_config(self)"],
)
def names_that_areal_uses() -> None:
    """AReaL's main function for a scheduler was written for 0.5.10, and this is the nearest release to that."""

    @define("managers.scheduler:configure_scheduler")
    def configure_scheduler(server_args: Any, tp_rank: int, *other_ranks: int | None) -> Any:
        # The GPU decides only the CPU affinity, which AReaL sets again itself.
        return probe.find(_CONFIGURE)(server_args, server_args.base_gpu_id, tp_rank, *other_ranks)

    @around(f"{SCHEDULER}.init_model_config")
    def name_ranks(init: Callable[[Any], None], scheduler: Any) -> None:
        vars(scheduler).update({name: getattr(scheduler.ps, name) for name in ("tp_rank", "dp_rank", "tp_size")})
        init(scheduler)
