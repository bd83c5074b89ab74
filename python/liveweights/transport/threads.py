"""Calls that talk to a peer, and may never return when it is frozen."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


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


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind on its thread until the peer answers or ends."""
    result = spawn(call)
    if not wait([result], seconds).done:
        raise TimeoutError(f"the peer was silent for {seconds:g} seconds")
    return result.result()
