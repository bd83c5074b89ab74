"""Adapters for 0.5.20 and the releases before it, which have no begin and end, and address no draft by its role."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal
from unittest import mock

import msgspec

from liveweights.control import stock
from liveweights.server import probe
from liveweights.server.needs import ENGINE, HTTP, LOADER, MESSAGES, PARALLEL, RUNNER, SCHEDULER, TOKENIZER, UPDATER
from liveweights.server.releases.adapter import ReleaseAdapters, around, define, post_route, put, remove_route

ADAPTERS = ReleaseAdapters(f"{SCHEDULER}.ps")  # Later releases keep their ranks elsewhere.

Selector = Literal["target", "draft", "all"]
_CHECK = f"{MESSAGES}:CheckWeightsReqInput"


def _request_type(name: str, base: str, *fields: tuple[str, Any, Any]) -> type:
    return msgspec.defstruct(name, fields, bases=(probe.find(base),), kw_only=True)


def _reply(success: bool, message: str) -> Any:
    from fastapi.responses import JSONResponse

    return JSONResponse({"success": success, "message": message}, 200 if success else 400)


@ADAPTERS.add(
    f"{MESSAGES}:BeginWeightUpdateReqInput",
    f"{TOKENIZER}.begin_weight_update",
    f"{TOKENIZER}.end_weight_update",
    f"{ENGINE}.begin_weight_update",
    f"{HTTP}:begin_weight_update",
    uses=[f"{SCHEDULER}.init_request_dispatcher"],
)
def begin_and_end() -> None:
    def add(method: str, type_name: str, *fields: tuple[str, Any, Any]) -> None:
        request_type = _request_type(type_name, f"{MESSAGES}:BaseReq", *fields)
        put(f"{MESSAGES}:{type_name}", request_type)
        put(f"{TOKENIZER}.{method}", stock.METHODS[method])

        @define(f"{ENGINE}.{method}")
        def call(engine: Any, *args: Any, **kwargs: Any) -> Any:
            obj = request_type(**{field[0]: value for field, value in zip(fields, args, strict=False)}, **kwargs)
            return engine.loop.run_until_complete(getattr(engine.tokenizer_manager, method)(obj))

        async def handle(obj: Any, request: Any) -> Any:
            tokenizer = probe.find(f"{HTTP}:get_global_state")().tokenizer_manager
            return _reply(*await getattr(tokenizer, method)(obj, request))

        post_route(f"/{method}", request_type, handle)

    add("begin_weight_update", "BeginWeightUpdateReqInput", ("selector", Selector, "all"))
    add("end_weight_update", "EndWeightUpdateReqInput")


@ADAPTERS.add(
    f"{_CHECK}.selector",
    f"{_CHECK}.skip_tensor_list",
    f"{RUNNER}.check_weights(self, action, allow_quant_error, skip_tensor_list=, role=)",
    uses=[
        f"{RUNNER}.check_weights(self, action, allow_quant_error)",
        f"{HTTP}:check_weights(obj, request)",
        "utils.weight_checker:_is_non_persistent_buffer_name(name)",
    ],
)
def checker() -> None:
    from fastapi import Body, Request
    from sglang.srt.entrypoints import http_server
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.utils import auth, weight_checker

    fields = ("skip_tensor_list", list[str] | None, None), ("selector", Selector, "all")
    request_type = _request_type("CheckWeightsReqInput", _CHECK, *fields)
    for name, _, default in fields:
        put(f"{_CHECK}.{name}", default)
    put(_CHECK, request_type)

    async def check_weights(request: Request, obj: Annotated[request_type | None, Body()] = None) -> Any:  # type: ignore[valid-type]
        return await http_server.check_weights(obj, request)

    remove_route("/weights_checker")
    as_admin = auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)
    http_server.app.add_api_route("/weights_checker", as_admin(check_weights), methods=["GET", "POST"])

    @around(f"{RUNNER}.check_weights")
    def check(
        stock_check: Callable[..., Any],
        runner: Any,
        action: str,
        allow_quant_error: bool = False,
        skip_tensor_list: list[str] | None = None,
        role: str = "target",
    ) -> Any:
        is_skipped_anyway = weight_checker._is_non_persistent_buffer_name

        def is_skipped(name: str) -> bool:
            return is_skipped_anyway(name) or any(part in name for part in skip_tensor_list or ())

        with mock.patch.object(weight_checker, "_is_non_persistent_buffer_name", is_skipped):
            result = stock_check(runner, action, allow_quant_error)
        if action == "snapshot" and runner.device == "cpu":  # There `.cpu()` has made no copy.
            snapshot = runner._weight_checker._snapshot_tensors
            snapshot.update({name: tensor.clone() for name, tensor in snapshot.items()})
        return result

    async def one_placement_a_rank(method: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        """This release's clients expect the target's `parallelism_info`, where later ones get a list by role."""
        success, message, ranks, checksum = await method(*args, **kwargs)
        ranks = ranks and [rank | {"parallelism_info": rank["parallelism_info"][0]} for rank in ranks]
        return success, message, ranks, checksum

    # Through the registry, which puts it around the plugin's replacement of this method.
    HookRegistry.register(probe.dotted(f"{TOKENIZER}.check_weights"), one_placement_a_rank, HookType.AROUND)


@ADAPTERS.add(f"{SCHEDULER}.is_fully_idle", uses=[f"{SCHEDULER}.is_fully_idle(self)"])
def waiting_requests_count() -> None:
    """This release flushes nothing while requests wait, so they are never ignored."""

    @around(f"{SCHEDULER}.is_fully_idle")
    def is_fully_idle(
        stock_is_idle: Callable[..., bool], *args: Any, ignore_waiting: bool = False, **more: Any
    ) -> bool:
        return stock_is_idle(*args, **more)


@ADAPTERS.add(f"{PARALLEL}.dp_rank", uses=[f"{SCHEDULER}.init_model_config(self)"])
def dp_rank() -> None:
    @around(f"{SCHEDULER}.init_model_config")
    def publish_rank(init: Callable[[Any], None], scheduler: Any) -> None:
        put("runtime_context:ParallelContext.dp_rank", scheduler.ps.dp_rank)
        init(scheduler)


@ADAPTERS.add(
    "speculative.base_spec_worker:BaseSpecWorker.weight_update_runners",
    uses=["managers.scheduler_components.weight_updater:_get_draft_model_runner(draft_worker)"],
)
def draft_runners() -> None:
    only_runner = probe.find("managers.scheduler_components.weight_updater:_get_draft_model_runner")

    @define("speculative.base_spec_worker:BaseSpecWorker.weight_update_runners")
    def weight_update_runners(worker: Any) -> list[tuple[str, Any]]:
        # Only a multi-layer draft has the list. An n-gram draft has no runner at all.
        if steps := getattr(worker.draft_worker, "draft_runner_list", None):
            return [(f"draft_step_{index}", runner) for index, runner in enumerate(steps)]
        runner = only_runner(worker)
        return [] if runner is None else [("draft", runner)]


@ADAPTERS.add(
    f"{LOADER}.restore_weights_before_loading",
    "model_loader.loader:post_load_weights",
    uses=["model_loader.loader:_post_load_weights(model)", "model_loader.loader:device_loading_context(module, ...)"],
)
def loader_steps() -> None:
    put("model_loader.loader:post_load_weights", probe.find("model_loader.loader:_post_load_weights"))
    put(f"{LOADER}.restore_weights_before_loading", for_each_quant_method("restore_weights_before_loading"))


def for_each_quant_method(step: str) -> Any:
    """A static method of the loader that runs this step in each layer whose quantization method has it."""
    on_device = probe.find("model_loader.loader:device_loading_context")

    def run(model: Any, target_device: Any) -> None:
        for layer in model.modules():
            if method := getattr(getattr(layer, "quant_method", None), step, None):
                with on_device(layer, target_device):
                    method(layer)

    return staticmethod(run)


_CACHE_ERROR = f"{UPDATER}:_unsupported_derived_weight_cache_error"


@ADAPTERS.add(_CACHE_ERROR, uses=[f"{_CACHE_ERROR}()"])
def cache_error_takes_no_model() -> None:
    around(_CACHE_ERROR)(lambda error, model=None: error())
