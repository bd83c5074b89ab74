"""A client that times out sends its request again, and gets the answer that it missed.

The call cannot simply run twice: a broadcast is not sent again, a handle to memory may open only once, and a second
end finds no transaction.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

# Clients try again within seconds. Later, an equal request is the next update from the same buffer.
_KEPT_SECONDS = 60.0


class _Missed(NamedTuple):
    """An answer that its client did not get."""

    call: object
    situation: object
    answer: Any
    until: float


class Repeats:
    """Owns the last answer whose client had hung up. It runs on the front end's event loop, one call at a time."""

    def __init__(self, situation: Callable[[], object]) -> None:
        """An answer is given again only while `situation` returns the same."""
        self._situation = situation
        self._missed: _Missed | None = None

    async def answer(
        self, call: object, run: Callable[[], Awaitable[Any]], hung_up: Callable[[], Awaitable[bool]]
    ) -> Any:
        missed, self._missed = self._missed, None
        if missed and (missed.call, missed.situation) == (call, self._situation()) and time.monotonic() < missed.until:
            answer = missed.answer
        else:
            answer = await run()
        situation = self._situation()
        if await hung_up():
            self._missed = _Missed(call, situation, answer, time.monotonic() + _KEPT_SECONDS)
        return answer

    def forget(self) -> None:
        self._missed = None
