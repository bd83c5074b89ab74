"""Every hook into SGLang."""

from collections.abc import Awaitable, Callable
from typing import Any

import zmq
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.auth import AuthLevel, auth_level
from sglang.srt.utils.weight_versions import compute_weight_version_spans
from sglang.utils import TypeBasedDispatcher

from liveweights import ops
from liveweights.control import engine, stock, web
from liveweights.control.service import Service
from liveweights.errors import LiveWeightsError
from liveweights.server import caches
from liveweights.server.assembly import build_manager
from liveweights.server.link import LiveWeightsReqInput, LiveWeightsReqOutput, TokenizerLink
from liveweights.server.support import check_mode
from liveweights.settings import Settings
from liveweights.worker.tasks import Tasks

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_HTTP = "sglang.srt.entrypoints.http_server"
_ENGINE = "sglang.srt.entrypoints.engine.Engine"
# The longest that an idle scheduler waits for a helper thread. A lone rank also wakes for a request; others cannot.
_IDLE_SECONDS, _ALONE_MILLISECONDS = 0.005, 200

_hooks: list[tuple[str, Callable[..., Any], Any]] = []


def install() -> None:
    Settings.from_environment()
    io_struct.hook_custom_types(LiveWeightsReqInput, LiveWeightsReqOutput)
    engine.add_methods(Engine, io_struct.CheckWeightsReqInput)
    replacements = [(f"{_TOKENIZER}.{name}", method, HookType.REPLACE) for name, method in stock.METHODS.items()]
    for target, hook, kind in (*_hooks, *caches.HOOKS, *replacements):
        HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    # SGLang only logs a hook whose target is gone.
    if missing := [
        target for target, _, _ in (*_hooks, *caches.HOOKS, *replacements) if target not in HookRegistry._patched
    ]:
        raise LiveWeightsError(f"this SGLang has no {', '.join(missing)}.")


def _hook(target: str, kind: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda function: _hooks.append((target, function, kind))


@_hook("sglang.srt.server_args.ServerArgs.check_server_args", HookType.AFTER)
def _refuse_unsupported_modes(_: None, arguments: Any) -> None:
    check_mode(arguments)


# The scheduler.


@_hook(f"{_SCHEDULER}.init_weight_updater", HookType.REPLACE)
def _build_manager(scheduler: Any) -> None:
    scheduler.weight_updater = build_manager(scheduler)


@_hook(f"{_SCHEDULER}.init_request_dispatcher", HookType.AFTER)
def _take_requests(_: None, scheduler: Any) -> None:
    def handle(request: LiveWeightsReqInput) -> None:
        def reply(outcome: ops.Outcome) -> None:
            scheduler.send_control_output(LiveWeightsReqOutput(rid=request.rid, outcome=outcome), request)

        scheduler.weight_updater.submit(request.ops, reply)

    scheduler._request_dispatcher += TypeBasedDispatcher([(LiveWeightsReqInput, handle)])


@_hook(f"{_SCHEDULER}.ingest_requests", HookType.AROUND)
def _between_steps(ingest: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Every loop of the scheduler passes here once a step. While the weights must not be used, it stays here."""
    manager = scheduler.weight_updater
    while True:
        requests = ingest(scheduler, *args, **kwargs)
        if manager.tasks.pending:
            is_stopped = manager.writing or manager.unavailable or scheduler._engine_paused
            _tick(manager.tasks, scheduler.ipc_channels, is_idle=is_stopped or scheduler.is_fully_idle())
        is_held = manager.writing or manager.unavailable
        if is_held or scheduler._engine_paused:
            scheduler.maybe_sleep_on_idle()
        if not is_held or scheduler.gracefully_exit:
            return requests
        # The watchdog ends a scheduler that has a batch and runs no step.
        scheduler.cur_batch_for_debug = None


def _tick(tasks: Tasks, channels: Any, *, is_idle: bool) -> None:
    if is_idle and tasks.size == 1:
        wakers = (tasks.news, channels.recv_from_tokenizer, channels.recv_from_rpc)
        zmq.zmq_poll([(waker, zmq.POLLIN) for waker in wakers], _ALONE_MILLISECONDS)
    tasks.tick(_IDLE_SECONDS if is_idle and tasks.size > 1 else 0.0)


@_hook(f"{_SCHEDULER}.maybe_sleep_on_idle", HookType.AROUND)
def _stay_awake_for_helpers(sleep: Callable[[Any], None], scheduler: Any) -> None:
    if not scheduler.weight_updater.tasks.pending:
        sleep(scheduler)


@_hook(f"{_SCHEDULER}._add_request_to_queue", HookType.BEFORE)
def _fence_prefix(scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    scheduler.weight_updater.generation.fence(req)


@_hook(f"{_SCHEDULER}.process_batch_result", HookType.AFTER)
def _change_label_after_old_results(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    scheduler.weight_updater.generation.results_processed()


@_hook("sglang.srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator.accept", HookType.AFTER)
def _label_stream_chunks(_: None, accumulator: Any, *, req: Any) -> None:
    """Stock labels a chunk in the tokenizer manager, which hears of a commit before or after the tokens around it."""
    if req.stream and accumulator.rids[-1:] == [req.rid] and accumulator.weight_versions[-1] is None:
        accumulator.weight_versions[-1] = compute_weight_version_spans(
            req.weight_version_events, accumulator.current_weight_version, len(req.output_ids)
        )


# The tokenizer manager.


@_hook(f"{_TOKENIZER}.init_request_dispatcher", HookType.AFTER)
def _build_service(_: None, tokenizer: Any) -> None:
    link = TokenizerLink(tokenizer)
    tokenizer.liveweights = Service(link, Settings.from_environment())
    tokenizer.model_update_lock = tokenizer.liveweights.replicas.gate
    tokenizer._result_dispatcher += TypeBasedDispatcher([(LiveWeightsReqOutput, link.receive)])


@_hook(f"{_TOKENIZER}.pause_generation", HookType.AROUND)
async def _pause(pause: Callable[..., Awaitable[None]], tokenizer: Any, obj: Any) -> None:
    await tokenizer.liveweights.pause(obj.mode, lambda: pause(tokenizer, obj))


@_hook(f"{_TOKENIZER}.continue_generation", HookType.AROUND)
async def _continue(resume: Callable[..., Awaitable[None]], tokenizer: Any, obj: Any) -> None:
    await tokenizer.liveweights.continue_generation(lambda: resume(tokenizer, obj))


@_hook(f"{_ENGINE}._serialize_tensors_per_rank", HookType.AROUND)
def _serialize_for_every_replica(
    serialize: Callable[..., list[bytes]], engine: Any, tensors: Any, load_format: Any
) -> list[bytes]:
    """A handle to CPU memory opens only once."""
    copies = 1 if load_format == "flattened_bucket" else get_parallel().dp_size
    return [payload for _ in range(copies) for payload in serialize(engine, tensors, load_format)]


# The HTTP server.


@_hook(f"{_HTTP}._setup_and_run_http_server", HookType.BEFORE)
def _add_routes(server_args: Any, tokenizer_manager: Any, *args: Any, **kwargs: Any) -> None:
    if tokenizer_manager is not None:  # Only the first node of a server has one.
        web.install(http_server.app, tokenizer_manager.liveweights, auth_level(AuthLevel.ADMIN_OPTIONAL))


@_hook(f"{_HTTP}._wait_and_warmup", HookType.BEFORE)
def _wait_for_the_store(*args: Any, **kwargs: Any) -> None:
    http_server.get_global_state().tokenizer_manager.liveweights.wait_until_ready()


@_hook("sglang.srt.utils.common.add_prometheus_middleware", HookType.AROUND)
def _add_metrics(add_route: Callable[[Any], None], app: Any) -> None:
    """SGLang keeps its registry in a local variable, and shows it only to `make_asgi_app`."""
    import prometheus_client

    make_app = prometheus_client.make_asgi_app

    def make_app_with_ours(registry: Any) -> Any:
        if state := http_server.get_global_state():
            registry.register(state.tokenizer_manager.liveweights.collector())
        return make_app(registry)

    prometheus_client.make_asgi_app = make_app_with_ours  # type: ignore[assignment]
    try:
        add_route(app)
    finally:
        prometheus_client.make_asgi_app = make_app
