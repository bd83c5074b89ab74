"""Adapters for 1.0.1 and later."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from liveweights.errors import Kind, UpdateRefused
from liveweights.server import hooks, probe
from liveweights.server.needs import (
    CHANNELS,
    ENGINE,
    HTTP,
    MESSAGES,
    PREFIX_CACHE,
    RETRACT,
    RUNNER,
    SCHEDULER,
    TOKENIZER,
    UPDATER,
)
from liveweights.server.releases.adapter import ReleaseAdapters, around, define, put
from liveweights.worker.manager import WeightManager

ADAPTERS = ReleaseAdapters()


@ADAPTERS.add(f"{SCHEDULER}._engine_paused", uses=[f"{SCHEDULER}.pause_state", "managers.scheduler:PauseState.paused"])
def pause_state() -> None:
    put(f"{SCHEDULER}._engine_paused", property(lambda scheduler: scheduler.pause_state.paused))


@ADAPTERS.add(f"{SCHEDULER}.result_queue", uses=[f"{SCHEDULER}.inflight_steps"])
def steps_in_flight() -> None:
    @property  # type: ignore[misc]
    def result_queue(scheduler: Any) -> list[tuple[Any, Any]]:
        return [(step.batch, step.result) for step in scheduler.inflight_steps]

    put(f"{SCHEDULER}.result_queue", result_queue)


_LISTS = "managers.scheduler_components.request_list"


@ADAPTERS.add(
    f"{SCHEDULER}.chunked_req settable",
    when=f"{SCHEDULER}.chunked_reqs",
    uses=[f"{_LISTS}:move(items, dst, at=)", f"{_LISTS}:IndexedReqList._leave(self, reqs)", f"{SCHEDULER}.chunked_req"],
)
def lists_own_their_requests() -> None:
    """A commit takes a half-prefilled request out of the schedule, and puts it at the front of the queue."""
    move = probe.find(f"{_LISTS}:move")

    def set_chunked(scheduler: Any, request: Any) -> None:
        scheduler.chunked_reqs._leave(list(scheduler.chunked_reqs))
        move([] if request is None else [request], scheduler.chunked_reqs)

    put(f"{SCHEDULER}.chunked_req", probe.find(f"{SCHEDULER}.chunked_req").setter(set_chunked))
    put(f"{_LISTS}:IndexedReqList.insert", lambda queue, index, request: move([request], queue, at=index))


_RETIRER = "managers.scheduler_components.request_retirer:RequestRetirer"


@ADAPTERS.add(
    RETRACT,
    uses=[f"{RETRACT}(reqs=, request_retirer=)", f"{_RETIRER}.retract(self, req, ...)", f"{_RETIRER}.tree_cache"],
    replaces=[hooks.SAVE_RECORDS],
)
def one_object_retracts() -> None:
    from liveweights.server.tokens import save_records

    retirers: list[Any] = []  # A scheduler process has one.

    @around(f"{_RETIRER}.__init__")
    def remember(init: Callable[..., None], retirer: Any, *args: Any, **kwargs: Any) -> None:
        init(retirer, *args, **kwargs)
        retirers[:] = [retirer]

    @around(RETRACT)
    def retract_all(stock: Callable[..., Any], *, reqs: list[Any], request_retirer: Any = None, **pools: Any) -> Any:
        return stock(reqs=reqs, request_retirer=request_retirer or retirers[0])

    @around(f"{_RETIRER}.retract")
    def retract(stock: Callable[..., Any], retirer: Any, req: Any, **kwargs: Any) -> Any:
        if req.kv.holds_kv:
            save_records(req=req, req_to_token_pool=retirer.tree_cache.req_to_token_pool)
        return stock(retirer, req, **kwargs)


@ADAPTERS.add(f"{PREFIX_CACHE}.release_aborted_request", uses=[f"{PREFIX_CACHE}._abandon_attempt(self, handle)"])
def abandoned_prefetch() -> None:
    put(f"{PREFIX_CACHE}.release_aborted_request", lambda cache, handle: cache._abandon_attempt(handle))


@ADAPTERS.add(
    "managers.schedule_batch:MultimodalDataItem",
    uses=["managers.req_types:MultimodalDataItem.release_transport_proxies(self)"],
)
def moved_multimodal_item() -> None:
    """Nothing to do: the plugin calls the method, and never names its class."""


@ADAPTERS.add(f"{CHANNELS}.recv_from_rpc", uses=[CHANNELS])
def one_socket() -> None:
    put(f"{CHANNELS}.recv_from_rpc", None)


@ADAPTERS.add(
    f"{ENGINE}._serialize_tensors_per_rank", uses=[f"{ENGINE}.serialize_tensors_per_rank(self, tensors, load_format)"]
)
def public_serializer() -> None:
    put(f"{ENGINE}._serialize_tensors_per_rank", probe.find(f"{ENGINE}.serialize_tensors_per_rank"))

    @define(f"{ENGINE}.serialize_tensors_per_rank")
    def through_the_hook(engine: Any, tensors: Any, load_format: str | None) -> Any:
        return engine._serialize_tensors_per_rank(tensors, load_format)


@ADAPTERS.add("utils.auth:auth_level", uses=["utils.auth:AUTH_LEVELS"])
def table_of_auth_levels() -> None:
    """A route's level is looked up by its path, and one that is not in the table is open."""
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.utils.auth import AUTH_LEVELS

    marked: dict[Any, Any] = {}
    add_route = app.add_api_route

    @define("utils.auth:auth_level")
    def auth_level(level: Any) -> Callable[[Any], Any]:
        return lambda endpoint: marked.update({endpoint: level}) or endpoint

    def add_api_route(path: str, endpoint: Any, **options: Any) -> None:
        if endpoint in marked:
            AUTH_LEVELS[path] = marked[endpoint]
            if path == "/join_weight_group":  # A publisher leaves its group by stock's route.
                AUTH_LEVELS["/destroy_weights_update_group"] = marked[endpoint]
        add_route(path, endpoint, **options)

    app.add_api_route = add_api_route


_RENDERER = "observability.prometheus_exposition:PrometheusExpositionProcess"


@ADAPTERS.add(
    when=_RENDERER, uses=[f"{_RENDERER}.render(self, accept, accept_encoding, params)"], replaces=[hooks.METRICS]
)
def metrics_from_another_process() -> None:
    """That process cannot see our collector, so ours are appended to what it renders."""

    @around(f"{_RENDERER}.render")
    async def render(stock: Callable[..., Any], renderer: Any, accept: str, _: str, params: dict[str, Any]) -> Any:
        from prometheus_client import CollectorRegistry
        from prometheus_client.exposition import choose_encoder

        status, headers, body = await stock(renderer, accept, "identity", params)
        state = probe.find(f"{HTTP}:get_global_state")()
        if state is None or not status.startswith("200"):
            return status, headers, body
        registry: Any = CollectorRegistry()
        registry.register(state.tokenizer_manager.liveweights.collector())
        if "name[]" in params:
            registry = registry.restricted_registry(params["name[]"])
        # OpenMetrics ends with this line, and ours bring their own.
        return status, headers, body.removesuffix(b"# EOF\n") + choose_encoder(accept)[0](registry)


@ADAPTERS.add(
    when=f"{TOKENIZER}.plugin_weight_update", uses=[f"{MESSAGES}:PluginWeightUpdateReqOutput(success=, message=)"]
)
def refuse_platform_transports() -> None:
    """A platform's transport writes to the model by itself, with no check and no transaction."""
    # The scheduler binds a handler at start-up. Like stock's other requests, this one never reaches it.
    WeightManager.plugin_weight_update = WeightManager.update_weights_from_disk  # type: ignore[attr-defined]

    @define(f"{TOKENIZER}.plugin_weight_update")
    async def refuse(*args: Any, **kwargs: Any) -> Any:
        message = "liveweights does not support /plugin_weight_update. Use /update_weights_from_distributed."
        return probe.find(f"{MESSAGES}:PluginWeightUpdateReqOutput")(success=False, message=message)


@ADAPTERS.add(
    when=f"{TOKENIZER}.checkpoint_prepare",
    uses=[f"{MESSAGES}:CheckpointReqOutput(success=, message=, state=)", f"{MESSAGES}:CheckpointState.RUNNING"],
)
def refuse_process_checkpoints() -> None:
    """They release the KV cache from inside the scheduler, where the front end would not hear of it."""

    @define(f"{TOKENIZER}.checkpoint_prepare")
    async def refuse(*args: Any, **kwargs: Any) -> Any:
        message = "liveweights does not support /checkpoint/prepare. Use /release_memory_occupation."
        state = probe.find(f"{MESSAGES}:CheckpointState.RUNNING")
        return probe.find(f"{MESSAGES}:CheckpointReqOutput")(success=False, message=message, state=state)


@ADAPTERS.add(when=f"{SCHEDULER}.maybe_init_kv_release_gate", uses=[f"{SCHEDULER}.kv_release_gate"])
def no_second_gate() -> None:
    """While memory is released, SGLang's gate would keep a request waiting that must get a 503."""
    put(f"{SCHEDULER}.maybe_init_kv_release_gate", lambda scheduler: setattr(scheduler, "kv_release_gate", None))


@ADAPTERS.add(when=f"{UPDATER}:_discard_pending_weight_halves", uses=[f"{RUNNER}.weight_update_scope(self)"])
def forget_unpaired_halves() -> None:
    """A loader keeps half of a fused weight for its next call, which may belong to another update."""
    has_started = []  # Until then, the plugin loads parts of the model to see where they go.

    @around(f"{SCHEDULER}.init_request_dispatcher")
    def note_start(init: Callable[[Any], None], scheduler: Any) -> None:
        init(scheduler)
        has_started.append(True)

    @around(f"{RUNNER}.weight_update_scope")
    @contextlib.contextmanager
    def scope(stock: Callable[[Any], Any], runner: Any) -> Iterator[None]:
        # Start-up loads one tensor at a time, so the model is searched only once.
        if "layers_with_halves" not in vars(runner):
            layers = runner.model.modules()
            runner.layers_with_halves = [each for each in layers if hasattr(each, "discard_pending_weight_halves")]
        try:
            with stock(runner):
                yield
        finally:
            halves = [name for layer in runner.layers_with_halves for name in layer.discard_pending_weight_halves()]
        if halves and has_started:
            raise UpdateRefused(
                f"{halves[0]}: only half of this fused weight came. Send both together.", Kind.INCOMPLETE
            )
