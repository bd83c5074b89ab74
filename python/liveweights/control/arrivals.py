"""Aborts for the requests that no scheduler has seen yet: those behind a pause or a drain, or being tokenized.

SGLang sends an abort to the schedulers only, so such a request would run after all. Here it is marked instead. A marked
request stops waiting, and is answered as aborted at the point where it would have been sent.
"""

import asyncio
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(eq=False, kw_only=True)
class Arrival:
    """One call for generation, which may hold a batch of requests."""

    rids: frozenset[str]
    """The ids that its client chose, if any."""
    adapters: frozenset[str | None] = frozenset([None])
    """The LoRA adapters that its requests name. None stands for the base."""
    aborted_adapters: set[str] = field(default_factory=set)
    is_past_pause: bool = False
    is_aborted: bool = False
    aborted_rids: set[str] = field(default_factory=set)

    def ends(self, rid: str) -> bool:
        return self.is_aborted or rid in self.aborted_rids


current: ContextVar[Arrival] = ContextVar("arrival")
"""The call that this task is working on, until all of its requests are sent."""


def is_aborted() -> bool:
    arrival = current.get(None)
    return arrival is not None and arrival.is_aborted


def adapters() -> frozenset[str]:
    arrival = current.get(None)
    return frozenset(name for name in (arrival.adapters if arrival else ()) if name)


class Arrivals(asyncio.Condition):
    """Owns the calls that have requests left to send. It lives on the front end's event loop.

    It takes the place of the tokenizer manager's `is_pause_cond`, the condition on which a call waits out a pause.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unsent: set[Arrival] = set()
        self._holder: weakref.ref[Any] | None = None
        """The last task to take the lock. `Engine` ends a call by dropping its generator, which the task refers to."""
        self._event_loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> None:
        await self.acquire()
        self._holder, self._event_loop = weakref.ref(asyncio.current_task()), asyncio.get_running_loop()

    async def wait_for(self, predicate: Callable[[], T]) -> Any:
        result = await super().wait_for(lambda: predicate() or is_aborted())
        if arrival := current.get(None):
            arrival.is_past_pause = True
        return result

    def abort(self, rid: str | None) -> None:
        """Mark the request with this id, or all of them."""
        # A pause in mode "abort" holds this lock and repeats its abort. What arrives meanwhile waits for the continue.
        is_pausing = self.locked() and self._holder is not None and self._holder() is asyncio.current_task()
        marked = [
            arrival
            for arrival in self.unsent
            if (rid is None or rid in arrival.rids) and (arrival.is_past_pause or not is_pausing)
        ]
        for arrival in marked:
            arrival.aborted_rids |= arrival.rids if rid is None else {rid}
            arrival.is_aborted = arrival.aborted_rids == arrival.rids
        self._notify(marked)

    def abort_adapter(self, name: str) -> None:
        """Mark the requests that name this adapter."""
        marked = [arrival for arrival in self.unsent if name in arrival.adapters]
        for arrival in marked:
            arrival.aborted_adapters.add(name)
            arrival.is_aborted |= arrival.aborted_adapters == arrival.adapters
        self._notify(marked)

    def _notify(self, marked: list[Arrival]) -> None:
        if self._event_loop and any(not arrival.is_past_pause for arrival in marked):
            asyncio.run_coroutine_threadsafe(self._wake(), self._event_loop)

    async def _wake(self) -> None:
        async with self:
            self.notify_all()
