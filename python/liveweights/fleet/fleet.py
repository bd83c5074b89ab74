"""`Fleet`: a `Publisher` whose servers Ray places and restarts."""

import atexit
import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
import torch

from liveweights.adapters.completion import Completion, Prompt
from liveweights.adapters.process import ServerProcess
from liveweights.core.memory import KV_CACHE, WEIGHTS, parse_tags
from liveweights.core.tensors import NamedTensors
from liveweights.errors import Conflict, Kind, ServerUnavailable, UpdateRefused
from liveweights.fleet.actor import Launch
from liveweights.fleet.crew import Crew
from liveweights.fleet.history import History, Recipe
from liveweights.fleet.keeper import Keeper
from liveweights.fleet.local import connected
from liveweights.fleet.member import Blueprint, Instance, Member, MemberStatus
from liveweights.fleet.router import Router
from liveweights.gather import TensorStream
from liveweights.protocol import Done, InFlight, Publish, Receipt
from liveweights.store import Store
from liveweights.trainer.client import Server
from liveweights.trainer.decision import Rolling
from liveweights.trainer.publisher import Publisher, Specs, Transport
from liveweights.trainer.roster import Roster, each
from liveweights.trainer.update import Update

MAX_SIZE = 4096
_JOIN_ATTEMPTS = 3


class Fleet(Publisher):
    """Starts `size` servers of a model, each in a placement group with `resources`, and returns once all serve.

    `flags` and `env` are those of `ServerProcess`, which `launch` may stand in for. A server that starts later gets
    the current version from `store`, or without one from a copy that this process keeps. One that has not answered
    for `silence` seconds is restarted. `servers` lists those in service, and is the fleet's to change.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *flags: str | int | float | os.PathLike[str],
        size: int = 1,
        resources: Mapping[str, float] | None = None,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        launch: Launch = ServerProcess,
        silence: float = 120.0,
        transport: Transport = "auto",
        delta: bool | None = None,
        api_key: str | None = None,
        timeout: float = 600.0,
        min_servers: int | None = 1,
        patience: float | None = None,
    ) -> None:
        super().__init__([], transport, delta, timeout=timeout, min_servers=min_servers, patience=patience)
        self._resources = dict({"CPU": 1} if resources is None else resources)
        _check_size(size)
        _check_amounts({"silence": silence} | {f"resources[{name!r}]": n for name, n in self._resources.items()})
        if not self._resources:
            raise UpdateRefused('resources: expected what one server needs, such as {"GPU": 1}.')
        self.store = None if store is None else os.fspath(store)
        self._history = History(_newest(self.store))
        self._record: Callable[[Receipt], None] = lambda receipt: None
        self._guests: list[Instance] = []

        def publisher_for(urls: list[str]) -> Publisher:
            return Publisher(urls, transport, False, api_key, timeout=timeout, min_servers=1, patience=patience)

        def connect(url: str) -> Server:
            self._keeper.prefetch(url)
            return Server(url, api_key, timeout)

        keyed = (*flags, f"--api-key={api_key}") if api_key else flags
        start = functools.partial(launch, model_path, *keyed, env=env, timeout=timeout)
        blueprint = Blueprint(launch=start, resources=self._resources, silence=silence, connect=connect)
        with contextlib.ExitStack() as parts:
            self._is_local = parts.enter_context(connected(address))
            parts.callback(super().close)
            self._crew = Crew(blueprint, lambda servers: setattr(self, "servers", servers))
            self._router = parts.enter_context(contextlib.closing(Router(self._crew, api_key, timeout)))
            self._keeper = Keeper(self._crew, self._history, self._turn, publisher_for)
            parts.callback(self._keeper.join)
            parts.callback(self._crew.close)
            self.scale(size)
            self._parts = parts.pop_all()
        atexit.register(self.close)  # Before Ray shuts down under the threads that wait on it.

    def scale(self, size: int, *, wait: bool = True) -> None:
        """Have this many servers. Those that leave finish their requests first. New ones join in the background.

        With `wait`, return once all are in service, and raise if one cannot start or get the current version.
        """
        _check_size(size)
        if self._is_local:
            _check_room(size, self._resources)
        crew = self._crew
        with self._turn():
            leaving = crew.resize(size)
        # A server that gives up its KV cache first lets every client's requests end, and turns new ones away.
        drain = {"tags": [KV_CACHE]}
        servers = [instance.server for member in leaving if (instance := member.instance)]
        try:
            each(servers, lambda server: server.call("/release_memory_occupation", drain, Done))
        finally:
            Member.stop(leaving)

        def all_serve() -> bool:
            return len(crew.serving()) == len(crew.members)

        def is_stuck() -> bool:
            cannot_join = (one.step is None and one.setbacks >= _JOIN_ATTEMPTS for one in crew.instances())
            return any(member.failed for member in crew.members) or any(cannot_join)

        with crew.changed:
            if wait and not (crew.changed.wait_for(lambda: all_serve() or is_stuck(), self._timeout) and all_serve()):
                raise ServerUnavailable(f"{len(crew.serving())} of {size} servers are in service. {crew.describe()}")

    def members(self) -> list[MemberStatus]:
        """Every server, in service or not. It asks nobody, so it answers at once."""
        return self._crew.statuses()

    def generate(self, prompts: Sequence[Prompt], *, max_lag: int | None = None, **sampling: Any) -> list[Completion]:
        """`n` completions of each prompt, in order. `sampling` holds SGLang's parameters. Any thread may call it.

        With `max_lag`, only servers at most that many versions behind the fleet's are asked, or waited for.
        """
        return self._router.generate(prompts, max_lag, sampling)

    def pull(self, version: str | None = None, store: str | None = None, in_flight: InFlight = "keep") -> Receipt:
        """Have the servers load a version from a store: by default the newest of the fleet's."""
        if (location := store or self.store) is None:
            raise UpdateRefused("store is needed, since this fleet was started without one.", Kind.STORE)
        with self._turn(), self._updating(whole=True):
            self._record = lambda receipt: self._history.stored(receipt, location)
            return super().pull(version, location, in_flight)

    def rollback(self, in_flight: InFlight = "keep") -> Receipt:
        """Undo the last update. A server that did not take it with the rest leaves service until it has caught up."""
        with self._turn():
            serving = self._crew.serving()
            if not any(instance.took_last for instance in serving):
                raise Conflict("There is nothing to roll back: no running server took the last update.", Kind.ROLLBACK)
            if not self._history.can_go_back:
                raise Conflict("There is nothing to roll back: a later update took the fleet's copy.", Kind.ROLLBACK)
            self._crew.bench([instance for instance in serving if not instance.took_last])
            self._record = self._history.rolled_back
            self._crew.doubt()
            return super().rollback(in_flight)

    def sleep(self, tags: Sequence[str] | None = None, keep_weights: bool = False) -> str:
        """Give memory back. A server that starts meanwhile does the same, once it has the current version."""
        with self._turn():
            self._crew.doubt()
            message = super().sleep(tags, keep_weights)
            if WEIGHTS in set(parse_tags(tags)) - self._keeper.released:
                self._keeper.keeps_weights = keep_weights
            self._keeper.released.update(parse_tags(tags))
            return message

    def wake(self, tags: Sequence[str] | None = None) -> str:
        with self._turn():
            self._keeper.released.difference_update(parse_tags(tags))
            self._await_servers(self._crew.serving)
            self._crew.doubt()
            return super().wake(tags)

    def close(self) -> None:
        """Wait for an update that is under way, then end the servers, and Ray too if a fleet started it."""
        atexit.unregister(self.close)
        with self._turn():
            self._crew.close()
        self._parts.close()

    def _prepare(
        self, request: Publish, rolling: Rolling | None, specs: Specs, stream: TensorStream
    ) -> tuple[Update, NamedTensors]:
        with self._updating(whole=request.role == "target" and not request.partial):
            update, tensors = super()._prepare(request, rolling, specs, stream)
        if (store := self.store) is not None and request.role == "target":
            self._record = lambda receipt: self._history.stored(receipt, store)
            return update, tensors
        copies: dict[str, torch.Tensor] = {}
        self._record = lambda receipt: self._history.published(receipt, copies, request.partial)
        return update, self._history.copying(request.role, update.manifest, tensors, copies)

    @contextlib.contextmanager
    def _updating(self, whole: bool) -> Iterator[None]:
        """A whole update also suits servers that are not in service yet. Any other suits only level ones."""
        crew = self._crew
        if whole:
            self._await_servers(crew.instances)
            self._guests = [instance for instance in crew.instances() if instance.step is None]
        else:
            self._keeper.admit()
            crew.bench([instance for instance in crew.serving() if not instance.level])
            self._await_servers(crew.serving)
        crew.doubt()
        try:
            yield
        finally:
            self._guests = []

    def _await_servers(self, usable: Callable[[], list[Instance]]) -> None:
        """For servers that are being restarted. This thread has the turn, so it does the keeper's work."""
        crew, needed, deadline = self._crew, self.min_servers or 1, time.monotonic() + self._timeout
        while len(usable()) < needed:
            if sum(not member.failed for member in crew.members) < needed or time.monotonic() > deadline:
                raise ServerUnavailable(f"This call needs {needed} or more servers. {crew.describe()}")
            with crew.changed:
                crew.changed.wait(1.0)
            if len(usable()) < needed:
                self._keeper.admit()

    def _roster(self) -> Roster:
        roster = super()._roster()
        roster.servers += [instance.server for instance in self._guests if instance.server not in roster.servers]
        if len(roster.servers) > 1:
            roster.patience = self._patience
        return roster

    def _note(self, receipt: Receipt) -> Receipt:
        self._record(receipt)
        self._crew.advance(receipt)
        return super()._note(receipt)


def _newest(store: str | None) -> Recipe:
    if store is None or not (versions := Store(store).versions()):
        return Recipe()
    return Recipe(label=versions[-1].label, stored=(versions[-1].label, store))


def _check_size(size: int) -> None:
    if not isinstance(size, int) or not 0 <= size <= MAX_SIZE:
        raise UpdateRefused(f"size: expected a whole number of servers from 0 to {MAX_SIZE}, got {size!r}.")


def _check_amounts(amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        if not isinstance(amount, int | float) or not 0 < amount < math.inf:
            raise UpdateRefused(f"{name}: expected a positive, finite number, got {amount!r}.")


def _check_room(size: int, resources: Mapping[str, float]) -> None:
    """A cluster may grow, so there Ray is left to wait."""
    total = ray.cluster_resources()
    for name, amount in resources.items():
        if round(size * amount, 4) > total.get(name, 0):
            raise UpdateRefused(
                f"{size} servers need {size * amount:g} {name}, and this machine has {total.get(name, 0):g}. "
                "Lower size or resources, or give the address of a cluster.",
                Kind.RESOURCES,
            )
