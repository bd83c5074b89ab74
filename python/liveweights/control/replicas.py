"""The tokenizer manager's view of its schedulers: calls to them all, their merged state, and their gate."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from liveweights import ops
from liveweights.control.gate import Gate
from liveweights.core.memory import merge, why_unavailable
from liveweights.errors import Conflict, Kind, ServerUnavailable, UpdateRefused, from_status, root_cause
from liveweights.ops import Outcome
from liveweights.protocol import InFlight, State
from liveweights.settings import Settings


class Link(Protocol):
    """SGLang's tokenizer manager."""

    count: int
    """How many answer a call."""
    device: str
    tp_size: int
    dp_size: int
    single_host: bool
    started_from: tuple[str, str | None]
    """The path and the revision of the start-up checkpoint."""

    @property
    def paused(self) -> bool: ...

    @property
    def origin(self) -> tuple[str, str]:
        """The model path and load format that the server reports."""

    async def call(self, requested: Sequence[ops.AnyOp]) -> list[Outcome]: ...

    def payloads(self, serialized: Any) -> list[bytes]:
        """The bytes of a stock call's `serialized_named_tensors`."""

    def abort_all(self) -> None: ...

    def switched(self, version: str | None, origin: tuple[str, str] | None) -> None: ...


class Replicas:
    def __init__(self, link: Link, settings: Settings) -> None:
        self.link, self.settings = link, settings
        self.gate = Gate(lambda: self.unavailable)
        self.turn = asyncio.Lock()
        """Whatever reads or writes weights takes its turn here."""
        self.known: State | None = None
        self.releasing = False
        self._unavailable: str | None = None

    @property
    def unavailable(self) -> str | None:
        return "Memory is being released." if self.releasing else self._unavailable

    async def state(self) -> State:
        """Every change comes with a reply, so only the first look needs a call."""
        if self.known is None:
            await self.call()
        assert self.known is not None
        return self.known

    async def call(self, *requested: ops.AnyOp) -> list[Outcome]:
        """Raises the first failure of any replica."""
        try:
            outcomes = await asyncio.wait_for(self.link.call(requested), self.settings.operation_timeout)
        except TimeoutError:
            raise ServerUnavailable(f"No scheduler answered in {self.settings.operation_timeout:g} seconds.") from None
        except (OverflowError, UnicodeError) as error:  # from the wire's encoder
            raise UpdateRefused(f"The request is malformed: {error}.") from error
        self.known = merge([outcome.state for outcome in outcomes if outcome.state])
        self._unavailable = why_unavailable(self.known)
        if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
            raise root_cause(from_status(each.status_code, each.message, each.kind) for each in failures)
        return outcomes

    async def evict_if_damaged(self) -> None:
        """The running requests get their 503. Paused ones may yet see the model mended."""
        if (await self.state()).weights == "damaged" and not self.link.paused:
            await self.call(ops.Evict(self.unavailable))

    @contextlib.asynccontextmanager
    async def quiet(
        self, in_flight: InFlight, *, even_paused: bool, cancelled: Callable[[], object] = bool
    ) -> AsyncIterator[None]:
        """Let the running requests end as the policy says. Under a pause they cannot, and stock goes ahead."""
        if in_flight in ("keep", "retract"):
            yield
            return

        def stuck() -> bool:
            # Again at each look, for the requests that were still being tokenized.
            if in_flight == "abort":
                self.link.abort_all()
            return self.link.paused or self._unavailable is not None or bool(cancelled())

        async with self.gate.drained(self.settings.drain_timeout, stuck):
            if self.gate.running and in_flight == "abort":
                await self.call(ops.Evict())
            elif self.gate.running and self.link.paused and not even_paused:
                raise Conflict(
                    "Running requests cannot drain under a pause. Continue first, or use another in_flight.", Kind.BUSY
                )
            yield
