"""Calls that talk to a peer, and may never return when it is frozen."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from liveweights.errors import Conflict, Kind

T = TypeVar("T")
_POLL_SECONDS = 0.1


def spawn(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """On a thread of its own, which holds up neither a pool nor the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:  # It belongs to the caller.
            future.set_exception(error)

    threading.Thread(target=run, name="liveweights", daemon=True).start()
    return future


def never() -> bool:
    """The `cancelled` of a wait that nobody can abort."""
    return False


def within(seconds: float, call: Callable[[], T], cancelled: Callable[[], bool] = never) -> T:
    """Raises TimeoutError or, once `cancelled`, Conflict. The call stays on its thread until the peer answers."""
    result, deadline = spawn(call), time.monotonic() + seconds
    while not wait([result], min(deadline - time.monotonic(), _POLL_SECONDS)).done:
        if cancelled():
            raise Conflict("The transaction was aborted.", Kind.ABORTED)
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the peer was silent for {seconds:g} seconds")
    return result.result()
