"""Our routes, as a table, and the one place where their errors become replies."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from liveweights import protocol
from liveweights.control import stock_fields
from liveweights.control.relay import relay
from liveweights.control.service import Service
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused, encodable

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20


class Nothing(msgspec.Struct):
    """The body of a route that takes no fields."""


class Route(NamedTuple):
    """The type of a request's body, and the function that answers it."""

    request: type
    handle: Callable[[Service, Any], Awaitable[Any]]
    methods: tuple[str, ...] = ("POST",)
    admin: bool = True
    updates: bool = False
    """Whether it changes the weights, and so needs a transaction under a pause out of its way."""


ROUTES = {
    "/publish_weights": Route(protocol.Publish, Service.publish, updates=True),
    "/commit_weight_update": Route(protocol.CommitRequest, lambda service, body: service.coordinator.commit(body)),
    "/abort_weight_update": Route(protocol.AbortRequest, Service.abort),
    "/extend_weight_update": Route(protocol.CommitRequest, lambda service, body: service.coordinator.extend(body)),
    "/relay_weights": Route(protocol.Relay, relay),
    "/rollback_weights": Route(
        protocol.RollbackRequest, lambda service, body: service.coordinator.rollback(body), updates=True
    ),
    "/pull_weight_version": Route(protocol.Pull, lambda service, body: service.follower.pull(body), updates=True),
    "/remove_adapter": Route(protocol.RemoveAdapter, lambda service, body: service.adapters.remove(body)),
    "/join_weight_group": Route(protocol.Join, Service.join),
    "/weight_status": Route(Nothing, lambda service, _: service.status(), ("GET", "POST")),
    "/weight_manifest": Route(protocol.OfRole, Service.manifest, ("GET", "POST")),
    "/weight_digests": Route(protocol.OfRole, Service.digests, ("GET", "POST")),
    "/weight_history": Route(Nothing, lambda service, _: service.events(), ("GET", "POST")),
    "/note_weight_refusal": Route(protocol.RefusalNote, Service.note_refusal),
    "/note_weight_phases": Route(protocol.PhasesNote, Service.note_phases),
    # These two take the place of stock's, whose replies cannot say anything.
    "/release_memory_occupation": Route(protocol.Sleep, Service.sleep, ("GET", "POST")),
    "/resume_memory_occupation": Route(protocol.Wake, Service.wake, ("GET", "POST")),
}


async def answer(service: Service, route: Route, body: bytes) -> tuple[int, bytes]:
    """A status code and JSON."""

    async def handle(request: Any) -> Any:
        if route.updates:
            await service.stock.make_way()
        return await route.handle(service, request)

    try:
        request = _decode(body, route.request)
        return 200, msgspec.json.encode(await service.run(handle(request), getattr(request, "adapter", None), request))
    except Exception as error:  # Such as a store's own errors.
        if not isinstance(error, LiveWeightsError):
            logger.exception("A weight request failed.")
            error = UpdateRefused(repr(error), Kind.INTERNAL)
        return error.status_code, failure_reply(error)


def failure_reply(error: LiveWeightsError) -> bytes:
    message = encodable(str(error))
    failure = protocol.Failure(message=message, kind=error.kind, status_code=error.status_code)
    # Stock's clients look for the message under `error`.
    return msgspec.json.encode({**msgspec.structs.asdict(failure), "error": {"message": message}})


def _decode(body: bytes, request: type) -> Any:
    if len(body) > MAX_BODY_BYTES:
        raise UpdateRefused(f"A request has at most {MAX_BODY_BYTES} bytes. Tensors do not travel in it.", Kind.LIMIT)
    try:
        decoded: Any = msgspec.json.decode(body or b"{}", type=request)
        # Our own types refuse unknown fields. Those of stock's and the frameworks' routes would drop them.
        if request is not Nothing and not isinstance(decoded, protocol.Message):
            fields = msgspec.json.decode(body or b"{}").items()
            stock_fields.check_extra({name: value for name, value in fields if not hasattr(decoded, name)})
        return decoded
    except (ValueError, RecursionError) as error:
        raise UpdateRefused(f"The request is malformed: {error}.") from error
