"""Routes that RL frameworks call, and that SGLang has dropped or that only their own patches add."""

import asyncio

from liveweights import ops
from liveweights.control import stock_fields
from liveweights.control.routes import Nothing, Route
from liveweights.control.service import Service
from liveweights.protocol import Done, PostProcess, SlimePull
from liveweights.store import slime
from liveweights.transport.disk import locate


async def _get_load(service: Service, _: Nothing) -> list[dict[str, int]]:
    # A paused scheduler publishes no more snapshots of its load, so it is asked.
    loads = [outcome.values for outcome in await service.replicas.call(ops.Load())]
    return [load[0] for load in loads if load]


async def _get_weight_version(service: Service, _: Nothing) -> dict[str, str | None]:
    await service.read_version()
    return {"weight_version": (await service.status()).version}


async def _post_process(service: Service, request: PostProcess) -> Done:
    """slime's two calls stand around its buckets, where begin and end would."""
    stock, client = service.stock, stock_fields.client()
    async with stock.lock:
        # A second restore is a retry, unless buckets came between the two.
        is_retry = stock.session and not (stock.session.buckets or stock.session.error or stock.pause_session)
        if request.restore_weights_before_load and not is_retry:
            await stock.begin("target", client)
        # Weights that go through the shadow, as under a pause, need no post-processing.
        if request.post_process_quantization and not stock.pause_session:
            if stock.session is None:
                await stock.begin("target", client)
            await stock.end(adopts=False)
    return Done("Success")


async def _pull(service: Service, request: SlimePull) -> Done:
    base = await asyncio.to_thread(locate, *service.replicas.link.started_from)
    await asyncio.to_thread(slime.pull, request.source_dir, request.local_checkpoint_dir, request.target_version, base)
    return Done(f"{request.local_checkpoint_dir} is at version {request.target_version}.")


FRAMEWORK_ROUTES = {
    "/get_load": Route(Nothing, _get_load, ("GET",), admin=False),
    "/get_weight_version": Route(Nothing, _get_weight_version, ("GET",), admin=False),
    "/post_process_weights": Route(PostProcess, _post_process),
    "/pull_weights": Route(SlimePull, _pull),
}
