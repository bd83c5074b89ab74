"""The hooks that run in the process of the tokenizer manager and the HTTP server. hooks.py attaches them."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.utils import auth

from liveweights.control import engine, web
from liveweights.control.service import Service
from liveweights.server import support
from liveweights.server.link import LiveWeightsReqOutput, TokenizerLink, replica_count
from liveweights.settings import Settings


def build_service(_: None, tokenizer: Any) -> None:
    link = TokenizerLink(tokenizer)
    tokenizer.liveweights = Service(link, Settings.from_environment())
    tokenizer.model_update_lock = tokenizer.liveweights.replicas.gate
    tokenizer._result_dispatcher += type(tokenizer._result_dispatcher)([(LiveWeightsReqOutput, link.receive)])


async def pause(stock: Callable[..., Awaitable[None]], tokenizer: Any, obj: Any) -> None:
    await tokenizer.liveweights.pause(obj.mode, lambda: stock(tokenizer, obj))


async def continue_generation(stock: Callable[..., Awaitable[None]], tokenizer: Any, obj: Any) -> None:
    await tokenizer.liveweights.continue_generation(lambda: stock(tokenizer, obj))


def serialize(stock: Callable[..., list[bytes]], owner: Any, tensors: Any, load_format: Any) -> list[bytes]:
    """A handle to CPU memory opens only once, so each replica gets its own."""
    copies = 1 if load_format == "flattened_bucket" else replica_count()
    return [payload for _ in range(copies) for payload in stock(owner, tensors, load_format)]


def before_save(saving: Any, *args: Any, **kwargs: Any) -> None:
    engine.before_save(saving)


def launch_schedulers(
    stock: Callable[..., Any], cls: type, server_args: Any, port_args: Any, run_scheduler_process_func: Any, **more: Any
) -> Any:
    """A framework may bring its own main function for the schedulers, which loads no plugin."""
    run = run_scheduler_process_func
    if getattr(run, "__module__", None) != "sglang.srt.managers.scheduler":
        run = functools.partial(support.load_plugins_and_run, run)
    return stock(cls, server_args, port_args, run, **more)


def add_routes(_: None, state: Any, *args: Any, **kwargs: Any) -> None:
    if state.tokenizer_manager is None:  # Only the first node of a server has one.
        return
    # Being installed must not open what SGLang keeps shut: some releases take no update without an admin key.
    # `liveweights serve` asks for updates, so there our routes need a key only if the server has one.
    level = auth.AuthLevel.ADMIN_OPTIONAL
    if not support.is_our_launcher() and (stock_level := _level("/update_weights_from_disk")) != auth.AuthLevel.NORMAL:
        level = stock_level
    guarded = []

    def as_admin(endpoint: web.Endpoint) -> web.Endpoint:
        guarded.append(auth.auth_level(level)(endpoint))
        return guarded[-1]  # type: ignore[no-any-return]

    web.install(http_server.app, state.tokenizer_manager.liveweights, as_admin)
    # SGLang treats a route whose mark it does not understand as open, and says nothing.
    for route in http_server.app.routes:
        if getattr(route, "endpoint", None) in guarded and _level(route.path, min(route.methods)) != level:
            raise SystemExit(f"liveweights cannot load: this SGLang would not ask for the admin key on {route.path}.")


def _level(path: str, method: str = "POST") -> Any:
    """The key that SGLang's middleware would ask of this call."""
    scope = {"type": "http", "path": path, "method": method, "headers": []}
    return auth._get_auth_level_from_app_and_scope(http_server.app, scope)


def wait_for_the_store(*args: Any, **kwargs: Any) -> None:
    http_server.get_global_state().tokenizer_manager.liveweights.wait_until_ready()


def add_metrics(add_route: Callable[[Any], None], app: Any) -> None:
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
