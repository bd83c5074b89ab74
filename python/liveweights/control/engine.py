"""`Publisher`'s operations as methods of `sglang.Engine`, each with an `async_` form."""

import asyncio
from collections.abc import Callable
from typing import Any

import httpx

from liveweights import protocol
from liveweights.control.routes import ROUTES, answer
from liveweights.errors import Conflict
from liveweights.trainer.client import Server
from liveweights.trainer.publisher import Publisher

_PUBLISHER_METHODS: dict[str, Callable[..., Any]] = {
    "publish_weights": Publisher.publish,
    "verify_weights": Publisher.verify,
    "rollback_weights": Publisher.rollback,
    "remove_adapter": Publisher.remove_adapter,
    "weight_status": Publisher.status,
    "weight_history": Publisher.history,
    "pull_weight_version": Publisher.pull,
    "sleep": Publisher.sleep,
    "wake": Publisher.wake,
}


def add_methods(engine_class: type, check_request: Callable[..., Any]) -> None:
    """`check_request` is SGLang's type for the body of /weights_checker."""

    async def check(engine: Any, action: str = "checksum", **fields: Any) -> Any:
        return await engine.tokenizer_manager.check_weights(check_request(action=action, **fields))

    operations = {name: _through_publisher(method) for name, method in _PUBLISHER_METHODS.items()}
    for name, operation in {**operations, "abort_weight_update": _abort, "check_weights": check}.items():
        setattr(engine_class, f"async_{name}", operation)
        setattr(engine_class, name, _blocking(operation))


def before_save(engine: Any) -> None:
    """A save goes straight to the schedulers, so a transaction under a pause has to be decided first."""
    stock = engine.tokenizer_manager.liveweights.stock
    if stock.pause_session:
        if engine.loop.is_running():
            raise Conflict("An update is open under the pause. Continue generation before you save.")
        engine.loop.run_until_complete(stock.decide())


def _blocking(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda engine, *args, **kwargs: engine.loop.run_until_complete(operation(engine, *args, **kwargs))


def _through_publisher(method: Callable[..., Any]) -> Callable[..., Any]:
    async def operation(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if "_publisher" not in vars(engine):
            engine._publisher = _connect(engine.tokenizer_manager.liveweights, asyncio.get_running_loop())
        return await asyncio.to_thread(method, engine._publisher, *args, **kwargs)

    return operation


def _connect(service: Any, loop: asyncio.AbstractEventLoop) -> Publisher:
    """A publisher whose requests go straight to this process's service."""

    def handle(request: httpx.Request) -> httpx.Response:
        reply = asyncio.run_coroutine_threadsafe(answer(service, ROUTES[request.url.path], request.content), loop)
        status_code, content = reply.result()
        return httpx.Response(status_code, content=content)

    return Publisher(Server("http://engine", transport=httpx.MockTransport(handle)), transport="shm")


async def _abort(engine: Any) -> protocol.Done:
    service = engine.tokenizer_manager.liveweights
    return await service.run(service.abort(protocol.AbortRequest()))  # type: ignore[no-any-return]
