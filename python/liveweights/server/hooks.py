"""Every hook into SGLang that all releases get. Those that only some need are in releases/.

The table names its functions as text, so that it can be checked against an SGLang in which they would not import.
"""

import pkgutil
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from liveweights.control import engine, stock
from liveweights.errors import LiveWeightsError
from liveweights.server import probe
from liveweights.server.needs import ACCUMULATOR, ENGINE, HTTP, SCHEDULER, TOKENIZER


class Hook(NamedTuple):
    """`function` runs before, after, around or in place of `target`, which is written as probe.py describes."""

    kind: Literal["before", "after", "around", "replace"]
    target: str
    function: str | Callable[..., Any]
    """`module:name` in this package, or the function itself."""


_RESULTS = "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"

# These have names because an adapter takes their place in some release.
SAVE_RECORDS = Hook(
    "before", "managers.schedule_batch:release_req(req=, req_to_token_pool=, ...)", "tokens:save_records"
)
SEND_ONE = Hook("around", f"{TOKENIZER}._send_one_request(self, tokenized_obj) async", "requests:send_one")
SEND_BATCH = Hook("around", f"{TOKENIZER}._send_batch_request(self, tokenized_objs) async", "requests:send_batch")
LABEL_CHUNKS = Hook("after", f"{ACCUMULATOR}.accept(self, req=)", "scheduler:label_stream_chunks")
METRICS = Hook("around", "utils.common:add_prometheus_middleware(app)", "frontend:add_metrics")

HOOKS = [
    Hook("after", "server_args:ServerArgs.check_server_args(self)", "support:check_mode"),
    # Each scheduler.
    Hook("replace", f"{SCHEDULER}.init_weight_updater(self)", "scheduler:init_weight_updater"),
    Hook("after", f"{SCHEDULER}.init_request_dispatcher(self)", "scheduler:take_requests"),
    Hook("around", f"{SCHEDULER}.ingest_requests(self, ...)", "scheduler:between_steps"),
    Hook("around", f"{SCHEDULER}.maybe_sleep_on_idle(self)", "scheduler:stay_awake_for_helpers"),
    Hook("before", f"{SCHEDULER}._add_request_to_queue(self, req, ...)", "scheduler:fence_prefix"),
    Hook("after", f"{SCHEDULER}.process_batch_result(self, ...)", "scheduler:relabel_after_old_results"),
    Hook("before", f"{SCHEDULER}.get_next_batch_to_run(self, ...)", "scheduler:before_step"),
    LABEL_CHUNKS,
    SAVE_RECORDS,
    Hook("after", f"{_RESULTS}._maybe_collect_routed_experts(self, req)", "tokens:restore_routed_experts"),
    Hook("after", f"{_RESULTS}._maybe_collect_indexer_topk(self, req)", "tokens:restore_indexer_topk"),
    Hook("after", f"{_RESULTS}._append_prefill_hidden_states(self, req=, ...)", "tokens:drop_recomputed_hidden_states"),
    # The tokenizer manager, and the Engine around it.
    Hook("after", f"{TOKENIZER}.init_request_dispatcher(self)", "frontend:build_service"),
    Hook("after", f"{TOKENIZER}.init_request_dispatcher(self)", "requests:track_arrivals"),
    Hook("around", f"{TOKENIZER}.generate_request(self, obj, request)", "requests:generate"),
    Hook("before", f"{TOKENIZER}.abort_request(self, rid, abort_all)", "requests:abort_unsent"),
    SEND_ONE,
    SEND_BATCH,
    Hook("around", f"{TOKENIZER}.pause_generation(self, obj) async", "frontend:pause"),
    Hook("around", f"{TOKENIZER}.continue_generation(self, obj) async", "frontend:continue_generation"),
    *(Hook("replace", f"{TOKENIZER}.{name}(self, obj, ...) async", method) for name, method in stock.METHODS.items()),
    Hook("around", f"{ENGINE}._serialize_tensors_per_rank(self, tensors, load_format)", "frontend:serialize"),
    Hook("before", f"{ENGINE}.save_sharded_model(self, ...)", "frontend:before_save"),
    Hook("before", f"{ENGINE}.save_remote_model(self, ...)", "frontend:before_save"),
    Hook(
        "around",
        f"{ENGINE}._launch_scheduler_processes(server_args, port_args, run_scheduler_process_func, ...)",
        "frontend:launch_schedulers",
    ),
    # The HTTP server.
    # Every launcher makes this object before it serves the app. Not all of them go through SGLang's own set-up.
    Hook("after", f"{HTTP}:_GlobalState.__init__(self, tokenizer_manager, ...)", "frontend:add_routes"),
    Hook("after", f"{HTTP}:_GlobalState.__init__(...)", "requests:label_routes"),
    Hook("before", f"{HTTP}:_wait_and_warmup(...)", "frontend:wait_for_the_store"),
    METRICS,
]

# All or none of these are installed, as lora.py decides. The plugin runs without them.
LORA_HOOKS = [
    Hook("after", f"{TOKENIZER}.init_request_dispatcher(self)", "lora_routes:take_registry"),
    Hook("around", f"{TOKENIZER}.load_lora_adapter(self, obj, _) async", "lora_routes:load"),
    Hook("around", f"{TOKENIZER}.load_lora_adapter_from_tensors(self, obj, _) async", "lora_routes:load_from_tensors"),
    Hook("around", f"{TOKENIZER}.unload_lora_adapter(self, obj, _) async", "lora_routes:unload"),
    Hook(
        "around",
        "entrypoints.openai.serving_base:OpenAIServingBase._resolve_lora_path(self, request_model, explicit_lora_path)",
        "lora_routes:adapter_as_model",
    ),
]


def problem(hook: Hook) -> str | None:
    # SGLang may pass any parameter that it has, so a target that gains one no longer fits, unless it says `...`.
    return probe.problem(hook.target, exact="..." not in hook.target)


def install(hooks: Collection[Hook]) -> None:
    """Patch this process's SGLang, whose adapters have been applied."""
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers import io_struct
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from liveweights.server.link import LiveWeightsReqInput, LiveWeightsReqOutput

    io_struct.hook_custom_types(LiveWeightsReqInput, LiveWeightsReqOutput)
    engine.add_methods(Engine, io_struct.CheckWeightsReqInput)
    for kind, target, function in hooks:
        if isinstance(function, str):
            function = pkgutil.resolve_name(f"{__package__}.{function}")
        HookRegistry.register(probe.dotted(target), function, HookType(kind))
    HookRegistry.apply_hooks()
    # SGLang only logs a hook that it could not apply.
    if failed := {probe.dotted(hook.target) for hook in hooks} - HookRegistry._patched:
        raise LiveWeightsError(f"SGLang could not hook {', '.join(sorted(failed))}. Its log says why.")
