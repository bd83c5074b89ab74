"""Admission of generation requests. It stands in for the tokenizer manager's `model_update_lock`."""

import asyncio
import contextlib
import contextvars
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from liveweights.control import arrivals
from liveweights.errors import Conflict, Kind, ServerUnavailable

_POLL_SECONDS = 0.02

refusals: contextvars.ContextVar[list[str]] = contextvars.ContextVar("refusals")
"""Where an HTTP request learns that the gate turned it away, whatever SGLang's route made of the exception."""


class NotServing(ServerUnavailable, ValueError):
    """SGLang's routes report a ValueError to the client, where anything else is a traceback in the log."""


class Gate:
    """Counts the running requests, makes new ones wait during a drain, and refuses them while the weights are away.

    It runs on the front end's event loop. SGLang holds `reader_lock` for the length of each request.
    """

    def __init__(self, unavailable: Callable[[], str | None]) -> None:
        self.running = 0
        self.running_on: Counter[str] = Counter()
        """Those of them that name each LoRA adapter."""
        self.before_admission: Callable[[Collection[str]], Awaitable[bool]] | None = None
        """Gets a request's adapters, and returns whether it had to wait."""
        self._draining: str | None = None
        self._unavailable = unavailable
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()

    @property
    def reader_lock(self) -> contextlib.AbstractAsyncContextManager[None]:
        # A request that was aborted while it waited only has to end, even if the weights are away.
        return contextlib.nullcontext() if arrivals.is_aborted() else self._admitted(arrivals.adapters())

    async def is_locked(self) -> bool:
        return self.running > 0

    def count(self, adapter: str | None) -> int:
        """The running requests of an adapter, or with None all."""
        return self.running if adapter is None else self.running_on[adapter]

    @contextlib.asynccontextmanager
    async def drained(
        self, timeout: float, stuck: Callable[[], bool], adapter: str | None = None
    ) -> AsyncIterator[None]:
        """Admit nothing, and wait for the running requests. `stuck` says when they cannot end, as under a pause.

        With an `adapter`, this holds for its requests only.
        """
        self._open.clear()
        self._draining = adapter
        try:
            deadline = time.monotonic() + timeout
            while (running := self.count(adapter)) and not stuck():
                if time.monotonic() > deadline:
                    raise Conflict(f"{running} requests are still running after {timeout:g} seconds.", Kind.BUSY)
                self._empty.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._empty.wait(), _POLL_SECONDS)
            yield
        finally:
            self._open.set()

    @contextlib.asynccontextmanager
    async def _admitted(self, adapters: Collection[str]) -> AsyncIterator[None]:
        while not (reason := self._unavailable()):
            if not self._open.is_set() and (self._draining is None or self._draining in adapters):
                await self._open.wait()
            elif not (adapters and self.before_admission and await self.before_admission(adapters)):
                break
        if reason:
            refusals.get([]).append(reason)
            raise NotServing(reason)
        self.running += 1
        self.running_on.update(adapters)
        try:
            yield
        finally:
            self.running -= 1
            self.running_on -= Counter(adapters)
            if not self.count(self._draining):
                self._empty.set()
