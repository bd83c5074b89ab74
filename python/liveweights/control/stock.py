"""Stock's methods of the tokenizer manager, with their fields and replies, over the one update path.

The HTTP routes and `Engine` call these, and so does verl, in process.
"""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from liveweights import ops, protocol
from liveweights.control import stock_fields
from liveweights.control.service import Service
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused
from liveweights.protocol import DiskSource, Done, Role
from liveweights.states import Framing

# These differ only in how they read the same files.
_DISK_FORMATS = ("auto", "safetensors", "pt", "fastsafetensors", "instanttensor", "runai_streamer", "npcache")
_ROLES: dict[str, Role | None] = {"all": None, "target": "target", "draft": "draft"}

Handler = Callable[[Service, Any], Awaitable[Any]]
METHODS: dict[str, Callable[..., Awaitable[Any]]] = {}
"""By name, what takes the place of each stock method."""


def _replaces(
    refused: Callable[[str], Any] | None = None, *, queued: bool = False, repeatable: bool = True, whole: bool = False
) -> Callable[[Handler], Handler]:
    """`refused` makes stock's reply out of an error's message. Without it, the error is raised.

    Calls that are `queued` run one at a time, under the lock of `StockCalls`. One that is not `repeatable` runs only
    once, though its client may time out and send it again. One that brings a `whole` model gets a
    409 over HTTP while another client holds the transaction, where stock's routes know only 400.
    """

    def register(handler: Handler) -> Handler:
        async def run(service: Service, obj: Any) -> Any:
            try:
                return await service.run(handler(service, obj), request=obj)
            except LiveWeightsError as error:
                if refused is None or (whole and error.kind == Kind.BUSY and stock_fields.http_call.get()):
                    raise
                return refused(str(error))

        async def run_in_order(service: Service, obj: Any, request: Any) -> Any:
            async with service.stock.lock:
                if repeatable or request is None:
                    return await run(service, obj)
                return await service.repeats.answer(obj, lambda: run(service, obj), request.is_disconnected)

        @functools.wraps(handler)
        async def method(tokenizer: Any, obj: Any, request: Any = None) -> Any:
            service: Service = tokenizer.liveweights
            return await (asyncio.shield(run_in_order(service, obj, request)) if queued else run(service, obj))

        METHODS[handler.__name__] = method
        return handler

    return register


def _failed(message: str) -> tuple[bool, str]:
    return False, message


def _role(selector: str) -> Role | None:
    if selector not in _ROLES:
        raise UpdateRefused(f"Unknown selector {selector!r:.80}; expected one of {', '.join(_ROLES)}.")
    return _ROLES[selector]


@contextlib.asynccontextmanager
async def _reading_bucket(service: Service, source: ops.Source | None = None) -> AsyncIterator[None]:
    """A bucket whose request cannot be read counts against its transaction, like any other that is refused."""
    try:
        yield
    except UpdateRefused as error:
        await service.stock.refuse(source, error, stock_fields.client())
        raise


async def _bucket(service: Service, obj: Any, source: ops.Source, **more: Any) -> tuple[bool, str]:
    async with _reading_bucket(service, source):
        # `disable_draft_model` asks for what every update but one of the draft does anyway.
        stock_fields.check(implemented=("selector", "abort_all_requests", "disable_draft_model"))
        role = _role(stock_fields.read(obj, "selector", "all", str))
        aborts = stock_fields.read(obj, "abort_all_requests", False, bool)
    asked = ops.Commit(
        version=obj.weight_version,
        in_flight="abort" if aborts else "drain",
        flush=obj.flush_cache,
        empty_cache=obj.torch_empty_cache,
        **more,
    )
    if session := await service.stock.bucket(source, role, asked, stock_fields.client()):
        return (
            True,
            f"Staged until /{'end_weight_update' if session.framing is Framing.BEGIN else 'continue_generation'}.",
        )
    labelled = "" if obj.weight_version is None else f" Weight version updated to {obj.weight_version}."
    return True, f"The weights are updated.{labelled}"


@_replaces(lambda message: (False, message, 0), queued=True, whole=True)
async def update_weights_from_disk(service: Service, obj: Any) -> tuple[bool, str, Any]:
    inherited = service.replicas.link.origin[1]
    load_format = obj.load_format or (inherited if inherited in _DISK_FORMATS else "auto")
    async with _reading_bucket(service, DiskSource(path=obj.model_path)):
        if load_format not in _DISK_FORMATS:
            raise UpdateRefused(
                f"Unknown load_format {load_format!r:.80}; expected one of {', '.join(_DISK_FORMATS)}.", Kind.FORMAT
            )
        source = protocol.checked(DiskSource, strict=False, type="disk", path=obj.model_path)
    reply = await _bucket(
        service, obj, source, origin=(obj.model_path, load_format), recapture=obj.recapture_cuda_graph
    )
    count = service.replicas.link.count
    return *reply, 0 if count == 1 else [0] * count


@_replaces(_failed, queued=True, repeatable=False)
async def update_weights_from_distributed(service: Service, obj: Any) -> tuple[bool, str]:
    dtypes, shapes = list(map(str, obj.dtypes)), list(map(list, obj.shapes))
    return await _bucket(
        service, obj, ops.BucketSource(obj.group_name, list(obj.names), dtypes, shapes, obj.load_format)
    )


@_replaces(_failed, queued=True, repeatable=False)
async def update_weights_from_tensor(service: Service, obj: Any) -> tuple[bool, str]:
    async with _reading_bucket(service):
        try:
            payloads = service.replicas.link.payloads(obj.serialized_named_tensors)
        except (ValueError, TypeError) as error:
            raise UpdateRefused(
                f"serialized_named_tensors: expected bytes or base64 ({error}).", Kind.PAYLOAD
            ) from error
    return await _bucket(service, obj, ops.TensorSource(payloads, obj.load_format))


@_replaces(_failed, queued=True, whole=True)
async def update_weights_from_ipc(service: Service, obj: Any) -> tuple[bool, str]:
    return await _bucket(service, obj, ops.IpcSource(obj.zmq_handles))


@_replaces(_failed, queued=True, repeatable=False)
async def begin_weight_update(service: Service, obj: Any) -> tuple[bool, str]:
    await service.stock.begin(_role(obj.selector), stock_fields.client())
    return True, "Success"


@_replaces(_failed, queued=True, repeatable=False)
async def end_weight_update(service: Service, obj: Any) -> tuple[bool, str]:
    if stock_fields.read(obj, "abort", False, bool):
        await service.stock.end_with_abort()
        return True, "The transaction was aborted."
    await service.stock.end(version=stock_fields.read(obj, "weight_version", None, str))
    return True, "Success"


@_replaces(queued=True)
async def update_weight_version(service: Service, obj: Any) -> None:
    await service.stock.relabel(obj.new_version)


@_replaces(_failed)
async def init_weights_update_group(service: Service, obj: Any) -> tuple[bool, str]:
    join = protocol.checked(
        protocol.Join,
        strict=False,
        group=obj.group_name,
        address=obj.master_address,
        port=obj.master_port,
        rank_offset=obj.rank_offset,
        world_size=obj.world_size,
        backend=obj.backend,
    )
    # Otherwise some ranks would wait out their deadline for a group that cannot form.
    link = service.replicas.link
    if (last := join.rank_offset + link.tp_size * link.dp_size - 1) >= join.world_size:
        raise UpdateRefused(f"rank_offset puts a rank at {last}, past world_size {join.world_size}.", Kind.GROUP)
    if join.backend == "nccl" and link.device == "cpu":
        raise UpdateRefused("backend is 'nccl', and this server runs on a CPU; expected 'gloo'.", Kind.GROUP)
    done = await service.join(join, stock=True)
    # A trainer that takes a dead one's place sends the same requests, and does broadcast.
    service.repeats.forget()
    return True, done.message


@_replaces(_failed)
async def destroy_weights_update_group(service: Service, obj: Any) -> tuple[bool, str]:
    return True, (await service.leave(obj.group_name)).message


@_replaces()
async def get_weights_by_name(service: Service, obj: Any) -> Any:
    values = [outcome.values for outcome in await service.read(ops.ReadTensor(obj.name, min(obj.truncate_size, 2**62)))]
    if values[0] is None:
        raise UpdateRefused(f"{obj.name!r:.300} is not a tensor that can be read from this model.", Kind.NAME)
    return values[0] if len(values) == 1 else values


@_replaces(lambda message: (False, message, None, None))
async def check_weights(service: Service, obj: Any) -> tuple[bool, str, list[Any] | None, str | None]:
    if _role(obj.selector) == "draft" and "draft" not in (await service.replicas.state()).models:
        raise UpdateRefused("This server has no draft model.", Kind.ROLE)
    check = ops.Check(
        obj.action, obj.allow_quant_error, obj.skip_tensor_list, obj.selector, getattr(obj, "names", None)
    )
    outcomes = await service.read(check)
    ranks = [rank for outcome in outcomes for rank in outcome.values or ()]
    if not ranks:
        return True, "Success.", None, None
    return (
        True,
        "Success.",
        ranks,
        hashlib.sha256("".join(rank["per_gpu_checksum"] for rank in ranks).encode()).hexdigest(),
    )


@_replaces()
async def release_memory_occupation(service: Service, obj: Any) -> Done:
    return await service.sleep(protocol.Sleep(obj.tags))


@_replaces()
async def resume_memory_occupation(service: Service, obj: Any) -> Done:
    return await service.wake(protocol.Wake(obj.tags))
