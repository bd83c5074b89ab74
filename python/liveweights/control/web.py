"""The routes on a FastAPI app, and the 503 for generation while the weights or the KV cache are away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from liveweights.control import gate, stock, stock_fields
from liveweights.control.framework_routes import FRAMEWORK_ROUTES
from liveweights.control.routes import MAX_BODY_BYTES, ROUTES, Route, answer, failure_reply
from liveweights.control.service import Service
from liveweights.errors import LiveWeightsError

Endpoint = Callable[[Request], Awaitable[Response]]


def install(app: FastAPI, service: Service, as_admin: Callable[[Endpoint], Endpoint]) -> None:
    """Add all of ours to SGLang's app. `as_admin` marks an endpoint as one that needs the admin key."""
    add_routes(app, service, ROUTES | FRAMEWORK_ROUTES, as_admin)
    for route in app.router.routes:
        if isinstance(route, APIRoute) and route.path not in ROUTES:
            _wrap_stock_route(route, service)
    app.add_exception_handler(LiveWeightsError, _reply_with_failure)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))  # Nobody is there to read it.
    app.add_middleware(Availability, service=service)
    lifespan = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def with_service(app: Any) -> AsyncIterator[None]:
        await service.replicas.state()
        store = service.replicas.settings.follow
        following = asyncio.create_task(service.follower.follow(store)) if store else None
        async with lifespan(app):
            yield
        if following:
            following.cancel()

    app.router.lifespan_context = with_service


def add_routes(
    app: FastAPI, service: Service, routes: Mapping[str, Route], as_admin: Callable[[Endpoint], Endpoint]
) -> None:
    """Directly on the app: a route that is included through a router loses its auth level."""
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) not in routes]
    for path, route in routes.items():
        body = {"requestBody": {"content": {"application/json": {"schema": _schema(route.request)}}}}
        for method in route.methods:
            endpoint = _endpoint(service, route)
            app.add_api_route(
                path,
                as_admin(endpoint) if route.admin else endpoint,
                methods=[method],
                name=path.strip("/"),
                tags=["liveweights"],
                openapi_extra=body if method == "POST" else None,
            )


def _wrap_stock_route(route: APIRoute, service: Service) -> None:
    """The endpoint stays as it is, since SGLang finds a route's auth level there. FastAPI calls `dependant.call`."""
    endpoint: Any = route.dependant.call
    name = route.path.strip("/")

    async def with_fields(**values: Any) -> Any:
        await _note_call(values["request"], lambda field: hasattr(values["obj"], field))
        if not name.startswith("update_weights_from_"):  # A refused bucket still has to be received.
            stock_fields.check(("abort", "weight_version") if name == "end_weight_update" else ())
        return await endpoint(**values)

    async def with_version(**values: Any) -> Any:
        await service.read_version()
        return await endpoint(**values)

    if name in (*stock.METHODS, "weights_checker", "pause_generation", "continue_generation"):
        route.dependant.call = with_fields
    elif name in ("model_info", "get_model_info"):
        route.dependant.call = with_version


async def _note_call(request: Request, is_known: Callable[[str], bool]) -> None:
    """FastAPI has parsed the body by now, and keeps the result."""
    body = await request.json() if await request.body() else {}
    extra = {field: value for field, value in body.items() if not is_known(field)} if isinstance(body, dict) else {}
    stock_fields.http_call.set(stock_fields.HttpCall(_client(request), extra))


def _client(request: Request) -> str:
    return f"{request.headers.get('user-agent', '')!r:.80} at {request.client and request.client.host}"


def _reply_with_failure(request: Request, error: Exception) -> Response:
    assert isinstance(error, LiveWeightsError)
    return Response(failure_reply(error), error.status_code, media_type="application/json")


def _endpoint(service: Service, route: Route) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY_BYTES:
                break
        stock_fields.http_call.set(stock_fields.HttpCall(_client(request), {}))
        status_code, content = await answer(service, route, body or msgspec.json.encode(dict(request.query_params)))
        return Response(content, status_code, media_type="application/json")

    return endpoint


def _schema(request: type) -> Any:
    """With its references written out, since FastAPI's document has no place for their definitions."""
    (schema,), definitions = msgspec.json.schema_components([request], ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            node = definitions[node["$ref"]] if "$ref" in node else node
            return {key: inline(value) for key, value in node.items() if key != "discriminator"}
        return [inline(item) for item in node] if isinstance(node, list) else node

    return inline(schema)


class Availability:
    """Middleware that answers 503 for a request that the gate refused.

    SGLang's many generation routes each report an exception in their own way, and its streams only after a 200.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._replicas, self._coordinator = app, service.replicas, service.coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._replicas.unavailable
        # A request that has to wait, for a continue or a drain, may find the weights gone afterwards.
        if scope["type"] != "http" or not (reason or self._replicas.link.paused or self._coordinator.current):
            await self._app(scope, receive, send)
        elif reason and scope["path"] in ("/health", "/health_generate"):
            # A sleeping server is healthy. A damaged one is not, until an update or a restart repairs it.
            is_damaged = self._replicas.known is not None and self._replicas.known.weights == "damaged"
            await Response(status_code=503 if is_damaged else 200)(scope, receive, send)
        else:
            await self._answer_503_if_refused(scope, receive, send)

    async def _answer_503_if_refused(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusals: list[str] = []
        start: list[Message] = []
        started = False

        async def send_unless_refused(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                start.append(message)
            elif started or not refusals:
                started = True
                for each in (*start, message):
                    await send(each)
                start.clear()

        gate.refusals.set(refusals)
        await self._app(scope, receive, send_unless_refused)
        if refusals and not started:
            error = {"message": refusals[0], "type": "service_unavailable", "code": 503}
            await JSONResponse({"error": error, "object": "error", **error}, 503)(scope, receive, send)
