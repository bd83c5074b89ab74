"""`Generator`: generation and weight updates for an asyncio program."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from liveweights.adapters.completion import Completion, Prompt, completions, generate_request
from liveweights.adapters.sampler import Sampler, Servers
from liveweights.errors import Conflict, UpdateRefused
from liveweights.gather import Weights
from liveweights.protocol import InFlight, Receipt

T = TypeVar("T")


class Generator:
    """Generates on one event loop, and owns the thread that sends its updates.

    `sampling` holds the defaults of `generate`, under SGLang's names.
    """

    def __init__(self, servers: Servers, api_key: str | None = None, **sampling: Any) -> None:
        self._sampler = Sampler(servers, api_key)
        self.publisher = self._sampler.publisher
        self._sampling = sampling
        # One thread, so that updates keep their order even when the task that awaits one is cancelled.
        self._updates = ThreadPoolExecutor(1, "liveweights-update")
        self._calls: set[asyncio.Future[Any]] = set()
        self._is_stopped = False

    async def generate(self, prompt: Prompt, *, priority: int | None = None, **sampling: Any) -> list[Completion]:
        """`n` completions. On a server with --enable-priority-scheduling, a higher `priority` goes first."""
        body = generate_request([prompt], priority=priority, **self._sampling | sampling)
        return completions(await self._run(lambda: self._sampler.call_async("/generate", body)))

    async def update_weights(
        self,
        weights: Weights | int | None = None,
        version: str | int | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        in_flight: InFlight = "drain",
        **options: Any,
    ) -> Receipt:
        """Load while generation goes on. By default, running requests then finish on the old weights.

        Weights go to `Publisher.publish` with `options`, and must not change until this returns. A label alone
        names a version in `store`, by default the one that the servers follow, and nothing at all its newest.
        """
        if isinstance(weights, int) or (isinstance(weights, str) and version is None):
            if version is not None:
                raise UpdateRefused(f"Got two versions, {weights!r} and {version!r}, and no weights.")
            weights, version = None, weights
        if weights is None:
            label, url = None if version is None else str(version), None if store is None else os.fspath(store)
            update = functools.partial(self.publisher.pull, label, url, in_flight=in_flight, **options)
        elif store is None:
            update = functools.partial(self.publisher.publish, weights, version, in_flight=in_flight, **options)
        else:
            raise UpdateRefused("Got both weights and a store. Give a version's label to load from the store.")
        return await self._run(lambda: asyncio.wrap_future(self._updates.submit(update)))

    async def get_version(self) -> str:
        """The label that is being served. It does not wait for an update."""
        return str((await self._run(lambda: self._sampler.call_async("/model_info")))["weight_version"])

    async def stop(self, abort: bool = False) -> None:
        """Refuse new calls, and wait for those under way, or cancel them. The servers go on running.

        An update that has begun is always finished.
        """
        self._is_stopped = True
        if abort:
            for call in self._calls:
                call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)
        await asyncio.to_thread(self._updates.shutdown)
        await self._sampler.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self.stop(abort=kind is not None)

    async def _run(self, start: Callable[[], Awaitable[T]]) -> T:
        if self._is_stopped:
            raise Conflict("This generator has been stopped.")
        call = asyncio.ensure_future(start())
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return await call
