"""A deadline for calls that talk to a peer, and have none of their own when it is frozen."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind on its thread until the peer answers or ends."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:  # It belongs to the caller.
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], seconds).done:
        raise TimeoutError(f"the peer was silent for {seconds:g} seconds")
    return result.result()
