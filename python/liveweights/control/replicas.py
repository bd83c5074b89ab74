"""The front end's view of its schedulers: calls to them all, their merged state, and their running requests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Protocol

from liveweights import ops
from liveweights.control.gate import Gate
from liveweights.errors import Conflict, Kind, ServerUnavailable, UpdateRefused, from_status, root_cause
from liveweights.ops import Outcome
from liveweights.protocol import InFlight, ManifestInfo, Role, State
from liveweights.settings import Settings


class Link(Protocol):
    """What `control` needs of SGLang's tokenizer manager. `server.link` implements it."""

    count: int
    """How many schedulers answer a call: one for each replica."""
    device: str
    tp_size: int
    dp_size: int
    single_host: bool
    quantization: str | None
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

    def abort_unsent(self, adapter: str) -> None:
        """End the requests of an adapter that no scheduler has seen yet."""

    def switched(self, version: str | None, origin: tuple[str, str] | None) -> None: ...


class Replicas:
    """Owns what the front end knows of the schedulers' state, and the gate. It runs on the event loop."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self.link, self.settings = link, settings
        self.gate = Gate(lambda: self.unavailable)
        self.known: State | None = None
        self.releasing = False
        self._newest: dict[str, tuple[int, State]] = {}
        self._late: set[asyncio.Task[None]] = set()
        self._unavailable: str | None = None
        self._manifests: dict[Role, ManifestInfo] = {}

    @property
    def unavailable(self) -> str | None:
        return "Memory is being released." if self.releasing else self._unavailable

    async def state(self) -> State:
        """Every change comes with a reply, so only the first look needs a call."""
        if self.known is None:
            await self.call()
        assert self.known is not None
        return self.known

    async def call(self, *requested: ops.AnyOp, if_late: Callable[[list[Outcome]], object] = bool) -> list[Outcome]:
        """Raises the first failure of any replica. `if_late` gets the outcomes if they succeed after the timeout."""
        answers = asyncio.create_task(self.link.call(requested))
        try:
            outcomes = await asyncio.wait_for(asyncio.shield(answers), self.settings.operation_timeout)
        except TimeoutError:
            self._late.add(late := asyncio.create_task(self._await_late(answers, if_late)))
            late.add_done_callback(self._late.discard)
            raise ServerUnavailable(f"No scheduler answered in {self.settings.operation_timeout:g} seconds.") from None
        except (OverflowError, UnicodeError) as error:  # from the wire's encoder
            raise UpdateRefused(f"The request is malformed: {error}.") from error
        self._take_state(outcomes)
        if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
            raise root_cause(from_status(each.status_code, each.message, each.kind) for each in failures)
        return outcomes

    async def _await_late(self, answers: Awaitable[list[Outcome]], then: Callable[[list[Outcome]], object]) -> None:
        """The schedulers still carry out a call that has run out of time."""
        self._take_state(outcomes := await answers)
        if not any(outcome.failure for outcome in outcomes):
            then(outcomes)
        await self.evict_if_damaged()

    def _take_state(self, outcomes: list[Outcome]) -> None:
        """Keep each scheduler's newest state. A call ends with its slowest replica, so calls can end out of order."""
        for each in outcomes:
            if each.state and (each.scheduler not in self._newest or self._newest[each.scheduler][0] < each.serial):
                self._newest[each.scheduler] = each.serial, each.state
        self.known = State.merge([self._newest[each.scheduler][1] for each in outcomes])
        self._unavailable = self.known.why_unavailable()

    async def manifest(self, role: Role, adapter: ops.AdapterUpdate | None = None) -> ManifestInfo:
        """A model's manifest never changes, and takes a scheduler time by the tensor, so it is fetched once."""
        if adapter is None and role in self._manifests:
            await self.call()  # Publishers find a frozen scheduler by this route.
            return self._manifests[role]
        manifest = (await self.call(ops.Describe(role, adapter)))[0].manifest
        assert manifest is not None
        if adapter is None:
            self._manifests[role] = manifest
        return manifest

    async def evict_if_damaged(self) -> None:
        """End the running requests with a 503. Under a pause they wait, since an update may yet repair the model."""
        if (await self.state()).weights == "damaged" and not self.link.paused:
            await self.call(ops.Evict(self.unavailable))

    @contextlib.asynccontextmanager
    async def without_requests(
        self,
        in_flight: InFlight,
        *,
        even_paused: bool,
        cancelled: Callable[[], object] = bool,
        adapter: str | None = None,
    ) -> AsyncIterator[None]:
        """Enter the block once the running requests have ended, if `in_flight` asks for that, and admit none meanwhile.

        Under a pause they cannot drain. The block then runs if `even_paused`, and is refused otherwise. With an
        `adapter`, only its requests are meant.
        """
        if in_flight in ("keep", "retract"):
            yield
            return

        def stuck() -> bool:
            return self.link.paused or self._unavailable is not None or bool(cancelled())

        if in_flight == "abort" and adapter is not None:
            # The schedulers end these at once. The gate could not tell, since a batch may also name other adapters.
            async with self.gate.drained(0, lambda: True, adapter):
                self.link.abort_unsent(adapter)
                await self.call(ops.Evict(adapter=adapter))
                yield
            return
        if in_flight == "abort":
            self.link.abort_all()
        async with self.gate.drained(self.settings.drain_timeout, stuck, adapter):
            if self.gate.running and in_flight == "abort":
                await self.call(ops.Evict())
            elif self.gate.count(adapter) and self.link.paused and not even_paused:
                raise Conflict(
                    "Running requests cannot drain under a pause. Continue first, or use another in_flight.", Kind.BUSY
                )
            yield
