"""The weight manager in each scheduler process. Every TP rank runs each operation in the same loop iteration."""

import inspect
import itertools
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from liveweights import ops
from liveweights.core import cuda
from liveweights.errors import Conflict, Kind, LiveWeightsError, UpdateRefused
from liveweights.ops import Outcome
from liveweights.protocol import KV_CACHE, Failure, State
from liveweights.transport.groups import form_own
from liveweights.worker.collaborators import Generation, Runners
from liveweights.worker.rank import Rank
from liveweights.worker.sources import Sources
from liveweights.worker.stash import Stash
from liveweights.worker.tasks import Tasks
from liveweights.worker.updates import Updates

logger = logging.getLogger(__name__)


@dataclass(kw_only=True, slots=True)
class WeightManager:
    """Takes the place of SGLang's weight updater in a scheduler process, and runs the front end's `ops` on its `Rank`.

    Each operation is a coroutine on the scheduler's thread. It gives the rank's work to `tasks`, so that all ranks get
    all results or the same error, and take the same branch afterwards: `tasks.now` runs it on this thread,
    `tasks.later` on a helper thread, and `tasks.gather` only exchanges a value. The operations that change what is
    served are in `Updates`.
    """

    rank: Rank
    tasks: Tasks
    sources: Sources
    generation: Generation
    runners: Runners
    unavailable: bool = False
    """The weights or the KV cache are not there. It is the same on all ranks. While set, no forward pass runs."""
    _id: str = field(init=False, default_factory=lambda: uuid.uuid4().hex)
    _serials: Iterator[int] = field(init=False, default_factory=itertools.count)
    _updates: Updates = field(init=False)
    _handlers: dict[type, Callable[[Any, Outcome], Awaitable[None]]] = field(init=False)

    def __post_init__(self) -> None:
        self._updates = Updates(
            rank=self.rank, tasks=self.tasks, sources=self.sources, generation=self.generation, runners=self.runners
        )
        # Each operation is run by the method whose `op` parameter has its type.
        self._handlers = {
            method.__annotations__["op"]: method.__get__(owner)
            for owner in (self, self._updates)
            for method in vars(type(owner)).values()
            if inspect.iscoroutinefunction(method) and "op" in method.__annotations__
        }

    @property
    def writing(self) -> bool:
        return self._updates.writing

    @property
    def offload_tags(self) -> set[str]:
        return self.rank.released

    def submit(self, requested: Sequence[ops.AnyOp], reply: Callable[[Outcome], None]) -> None:
        """Start on the operations, and reply at this step or a later one. Nothing is raised."""
        self.tasks.start(self._run(requested, reply))

    async def _run(self, requested: Sequence[ops.AnyOp], reply: Callable[[Outcome], None]) -> None:
        outcome = Outcome()
        for op in requested:
            if outcome.failure:
                # The rest is skipped, but a sender must not be left waiting.
                if not isinstance(op, ops.Stage):
                    continue
                op = ops.Discard(op.source)
            try:
                self._updates.require_possible(op)
                await self._handlers[type(op)](op, outcome)
            except Exception as error:  # An exception that is not caught here would end the server.
                if not isinstance(error, LiveWeightsError):
                    logger.exception("A weight operation failed.")
                    error = UpdateRefused(repr(error), Kind.INTERNAL)
                outcome.failure = outcome.failure or Failure(
                    message=str(error), kind=error.kind, status_code=error.status_code
                )
        outcome.state, outcome.scheduler, outcome.serial = self._state(), self._id, next(self._serials)
        self.unavailable = outcome.state.why_unavailable() is not None
        reply(outcome)

    async def _relabel(self, op: ops.Relabel, outcome: Outcome) -> None:
        target = self.rank.record("target")
        target.contents = replace(target.contents, version=op.version)
        self.generation.relabel(op.version)

    async def _evict(self, op: ops.Evict, outcome: Outcome) -> None:
        if op.adapter is None:
            self.generation.evict(self.unavailable or self.writing, op.unavailable)
        elif op.adapter in self.rank.adapters.current:
            self.generation.evict_adapter(op.adapter)

    async def _report_load(self, op: ops.Load, outcome: Outcome) -> None:
        outcome.values = [self.generation.load()]

    async def _describe(self, op: ops.Describe, outcome: Outcome) -> None:
        if op.adapter:
            outcome.manifest = self.rank.adapters.manifest(op.adapter.name, op.adapter.config).to_wire()
        else:
            outcome.manifest = self.rank.record(op.role).survey.manifest.to_wire()

    async def _read_digests(self, op: ops.ReadDigests, outcome: Outcome) -> None:
        served, adapters = self.rank.resident(op.role), self.rank.adapters
        if name := op.adapter:
            ranks = await self.tasks.later(lambda: adapters.read(name, self.tasks.between_steps))
            outcome.digests = adapters.version(name).served.combine(ranks)
        else:
            outcome.digests = served.combine(await self.tasks.later(served.read_each))

    async def _read_tensor(self, op: ops.ReadTensor, outcome: Outcome) -> None:
        served = self.rank.resident("target")
        if served.can_fetch(op.name):
            outcome.values = served.to_rows(op.name, self.tasks.now(lambda: served.fetch(op.name, op.rows)))
        else:
            outcome.values = self.tasks.now(lambda: self.runners.read_tensor(op.name, op.rows))[0]

    async def _check(self, op: ops.Check, outcome: Outcome) -> None:
        self.rank.resident("target")
        self._updates.finish_step(retract=False)
        if op.action == "reset_tensors":
            if any(self.tasks.gather(self.rank.has_journal_staged)):
                message = "The open update holds only what differs from these weights. End or abort it before a reset."
                raise Conflict(message, Kind.BUSY)
            self.rank.forget_contents()
        ranks = self.tasks.now(lambda: self.runners.check(op))
        outcome.values = ranks if ranks[0] is not None else None

    async def _release(self, op: ops.Release, outcome: Outcome) -> None:
        self.runners.require_updatable()
        tags = [tag for tag in op.tags if tag not in self.rank.released]
        if not tags:
            return
        self._updates.finish_step(retract=True)
        stashes: list[Stash | None] = []
        self.tasks.now(lambda: stashes.append(self.rank.stash(tags, op.keep_weights)))
        if KV_CACHE in tags:  # Its prefixes must not be found again, just as after a commit.
            self._updates.switched("target", ops.Commit(flush=True, epoch=op.epoch))
        self.tasks.now(lambda: self.rank.release(tags, op.keep_weights, stashes[0]))

    async def _resume(self, op: ops.Resume, outcome: Outcome) -> None:
        tags = [tag for tag in op.tags if tag in self.rank.released]
        self.tasks.now(lambda: self.rank.map_again(tags))
        self.rank.resumed(tags)

    async def _join_group(self, op: ops.JoinGroup, outcome: Outcome) -> None:
        groups, form = self.sources.groups, self.runners.form_group if op.stock else form_own
        rank, formed = op.join.rank_offset + self.sources.rank, []
        try:
            await self.tasks.later(lambda: formed.append(groups.join(op.join, rank, form)))
        except LiveWeightsError:
            if any(formed):
                groups.leave(op.join.group)
            raise

    async def _leave_group(self, op: ops.LeaveGroup, outcome: Outcome) -> None:
        await self.tasks.later(lambda: self.sources.groups.leave(op.name))

    def _state(self) -> State:
        own = self.rank.state(self.sources.groups.names, [*self.sources.custom_loaders])
        return State.merge(self.tasks.gather(msgspec.structs.replace(own, gpus=cuda.describe(self.tasks.device))))

    # `Engine` sends these two over a socket of their own, and SGLang catches what they raise.

    def save_sharded_model(self, params: dict[str, Any]) -> None:
        self._save(lambda: self.runners.save_sharded(params))

    def save_remote_model(self, params: dict[str, Any]) -> None:
        self._save(lambda: self.runners.save_remote(params))

    def _save(self, save: Callable[[], None]) -> None:
        state = self._state()
        if state.weights != "ready" or self.writing:
            raise Conflict(f"The weights cannot be saved now. {state.why_unavailable() or 'They are being written.'}")
        self.tasks.now(save)

    def _bypassed(self, request: object) -> None:
        logger.error("%s went around the tokenizer manager, and is ignored.", type(request).__name__)

    # SGLang's scheduler expects these methods. None is called: the front end turns those requests into operations.
    update_weights_from_disk = update_weights_from_distributed = update_weights_from_tensor = _bypassed
    update_weights_from_ipc = init_weights_update_group = destroy_weights_update_group = _bypassed
    begin_weight_update = end_weight_update = get_weights_by_name = check_weights = _bypassed
    release_memory_occupation = resume_memory_occupation = _bypassed
