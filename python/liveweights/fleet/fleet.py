"""`Fleet`: a `Publisher` whose servers Ray places and restarts."""

import atexit
import contextlib
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from liveweights.adapters.completion import Completion, Prompt
from liveweights.adapters.process import ServerProcess
from liveweights.errors import Conflict, Kind, ServerUnavailable, UpdateRefused
from liveweights.fleet.actor import Launch
from liveweights.fleet.history import FleetVersions
from liveweights.fleet.local import connected
from liveweights.fleet.member import RUNNING, SERVING, MemberState, MemberStatus
from liveweights.fleet.members import Members
from liveweights.fleet.resources import default_resources
from liveweights.fleet.router import Router
from liveweights.fleet.slot import Slot, SlotConfig
from liveweights.fleet.supervisor import Supervisor
from liveweights.protocol import KV_CACHE, WEIGHTS, Done, InFlight, Receipt, parse_tags
from liveweights.trainer.client import Quorum, Server
from liveweights.trainer.publisher import Publisher, Transport

MAX_SIZE = 4096
_JOIN_ATTEMPTS = 3


class Fleet(Publisher):
    """Starts `size` servers of a model, each in a placement group with `resources`, and returns once all serve.

    By default a server gets one CPU and, where Ray has GPUs, one of those for each of its ranks.
    `flags` and `env` are those of `ServerProcess`, which `launch` may stand in for. A server that starts later gets
    the current version from `store`, or without one from a copy that this process keeps. One that has not answered
    for `silence` seconds is restarted. `servers` lists those in service, and is the fleet's to change.

    It owns the servers, from the trainer's process. Updates run in `Publisher`, with a `Supervisor` as its `pool`.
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
        _check_size(size)
        _check_amounts({"silence": silence} | {f"resources[{name!r}]": n for name, n in (resources or {}).items()})
        if resources is not None and not resources:
            raise UpdateRefused('resources: expected what one server needs, such as {"GPU": 1}.')
        self.store = None if store is None else os.fspath(store)
        self._history = FleetVersions(self.store, self._sender.adapters)

        def connect(url: str) -> Server:
            self._supervisor.prefetch(server := Server(url, api_key, timeout))
            return server

        keyed = (*flags, f"--api-key={api_key}") if api_key else flags
        start = functools.partial(launch, model_path, *keyed, env=env, timeout=timeout)
        with contextlib.ExitStack() as parts:
            self._is_local = parts.enter_context(connected(address))
            parts.callback(super().close)
            self._resources = dict(resources or default_resources(flags, ray.cluster_resources()))
            config = SlotConfig(launch=start, resources=self._resources, silence=silence, connect=connect)
            self._members = Members(config, lambda servers: setattr(self, "servers", servers))
            self._router = parts.enter_context(contextlib.closing(Router(self._members, timeout)))
            self.pool = self._supervisor = Supervisor(self, self._members, self._history, transport)
            parts.callback(self._supervisor.join)
            parts.callback(self._members.close)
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
        members = self._members
        with self.exclusive():
            leaving = members.resize(size)
        # Releasing the KV cache waits for the running requests of every client, and turns new ones away.
        servers = [member.server for slot in leaving if (member := slot.member).state in RUNNING]
        quorum = Quorum(servers=servers + self.servers, needed=0, timeout=self.timeout, patience=self.patience)
        try:
            quorum.ask(servers, "/release_memory_occupation", {"tags": [KV_CACHE]}, Done)
        finally:
            Slot.stop(leaving)

        def all_serve() -> bool:
            return len(members.that_are(*SERVING)) == len(members.slots)

        def is_stuck() -> bool:
            tries = (member.failed_catch_ups for member in members.that_are(MemberState.JOINING))
            return bool(members.that_are(MemberState.FAILED)) or max(tries, default=0) >= _JOIN_ATTEMPTS

        with members.changed:
            if wait and not (members.changed.wait_for(lambda: all_serve() or is_stuck(), self.timeout) and all_serve()):
                raise ServerUnavailable(f"{len(self.servers)} of {size} servers are in service. {members.describe()}")

    def members(self) -> list[MemberStatus]:
        """Every server, in service or not. It asks nobody, so it answers at once."""
        return self._members.statuses()

    def generate(self, prompts: Sequence[Prompt], *, max_lag: int | None = None, **sampling: Any) -> list[Completion]:
        """`n` completions of each prompt, in order. `sampling` holds SGLang's parameters. Any thread may call it.

        With `max_lag`, only servers at most that many versions behind the fleet's are asked, or waited for.
        """
        return self._router.generate(prompts, max_lag, sampling)

    def pull(
        self,
        version: str | None = None,
        store: str | None = None,
        in_flight: InFlight = "keep",
        *,
        adapter: str | None = None,
    ) -> Receipt:
        """Have the servers load a version from a store: by default the newest of the fleet's."""
        if (location := store or self.store) is None:
            raise UpdateRefused("store is needed, since this fleet was started without one.", Kind.STORE)
        with self.exclusive():
            receipt = super().pull(version, location, in_flight, adapter=adapter)
            if adapter is None:
                self._history.record_stored(receipt, location)
            self._members.advance(receipt)
            return receipt

    def rollback(self, in_flight: InFlight = "keep", *, adapter: str | None = None) -> Receipt:
        """Undo the last update. A server that did not take it with the rest leaves service until it has caught up."""
        members = self._members
        with self.exclusive():
            serving, took_it = members.that_are(*SERVING), members.took_last_update.get(adapter, set())
            if took_it.isdisjoint(serving):
                raise Conflict("There is nothing to roll back: no running server took the last update.", Kind.ROLLBACK)
            if adapter is None and not self._history.previous:
                raise Conflict("There is nothing to roll back: a later update took the fleet's copy.", Kind.ROLLBACK)
            members.take_out_of_service(member for member in serving if member not in took_it)
            members.expect_change()
            receipt = super().rollback(in_flight, adapter=adapter)
            if adapter is None:
                self._history.record_rollback(receipt)
            members.advance(receipt)
            return receipt

    def sleep(self, tags: Sequence[str] | None = None, keep_weights: bool = False) -> str:
        """Give memory back. A server that starts meanwhile does the same, once it has the current version."""
        with self.exclusive():
            self._members.expect_change()
            message = super().sleep(tags, keep_weights)
            if WEIGHTS in set(parse_tags(tags)) - self._supervisor.released:
                self._supervisor.keeps_weights = keep_weights
            self._supervisor.released.update(parse_tags(tags))
            return message

    def wake(self, tags: Sequence[str] | None = None) -> str:
        with self.exclusive():
            self._supervisor.released.difference_update(parse_tags(tags))
            self._supervisor.wait_for_enough(SERVING)
            self._members.expect_change()
            return super().wake(tags)

    def close(self) -> None:
        """Wait for an update that is under way, then end the servers, and Ray too if a fleet started it."""
        atexit.unregister(self.close)
        with self.exclusive():
            self._members.close()
        self._parts.close()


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
