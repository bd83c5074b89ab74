"""One place in a fleet: a placement group, the actor in it, and the servers that it runs, one after another."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Literal

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from liveweights.adapters.process import STOP_SECONDS
from liveweights.fleet.actor import Launch, Place, ServerActor
from liveweights.trainer.client import Server

logger = logging.getLogger(__name__)

RESTART_ATTEMPTS = 3
_RETRY_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class MemberStatus:
    state: Literal["starting", "joining", "serving", "failed"]
    place: Place | None
    lag: int | None
    """How many versions it is behind the fleet, if it is serving."""
    requests: int
    """How many of `Fleet.generate`'s requests it has answered since it last started."""
    restarts: int
    error: str | None
    """Why it last ended, or what keeps it from the fleet's version."""


@dataclass(kw_only=True, eq=False)
class Instance:
    """One life of a server."""

    server: Server
    place: Place
    restart: Callable[[], None]
    step: int | None = None
    """The count of the version that it serves. None keeps it out of service."""
    level: bool = False
    """It is known to be as the fleet should be."""
    took_last: bool = False
    """It took the fleet's last update along with the rest, so its rollback leads where theirs does."""
    has_served: bool = False
    setbacks: int = 0
    """How many tries in a row have failed to bring it level."""
    running: int = 0
    asked: float = 0.0
    """When it last got a request."""
    answered: int = 0
    error: str | None = None
    gone: Future[None] = field(default_factory=Future)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    launch: Launch
    resources: Mapping[str, float]
    silence: float
    connect: Callable[[str], Server]
    """Given the URL of a server that has just become ready."""


class Member:
    """Ray places the actor, and restarts it, on another node if need be. A thread here asks it for a server."""

    def __init__(self, blueprint: Blueprint, on_change: Callable[[], None]) -> None:
        self.instance: Instance | None = None
        self.failed = False
        self.error: str | None = None
        self._blueprint, self._on_change = blueprint, on_change
        self._restarts = 0
        self._stopping = threading.Event()
        custom = dict(blueprint.resources)
        self._group = ray.util.placement_group([dict(custom)])
        self._actor = ray.remote(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group),
            max_restarts=-1,
            max_concurrency=2,
        )(ServerActor).remote(blueprint.launch)
        self._thread = threading.Thread(target=self._run, name="liveweights-member", daemon=True)
        self._thread.start()

    def status(self, step: int) -> MemberStatus:
        if (instance := self.instance) is None:
            state: Literal["failed", "starting"] = "failed" if self.failed else "starting"
            return MemberStatus(
                state=state, place=None, lag=None, requests=0, restarts=self._restarts, error=self.error
            )
        return MemberStatus(
            state="joining" if instance.step is None else "serving",
            place=instance.place,
            lag=None if instance.step is None else step - instance.step,
            requests=instance.answered,
            restarts=self._restarts,
            error=instance.error or self.error,
        )

    @staticmethod
    def stop(members: Sequence["Member"]) -> None:
        """End their servers, all at once, and give their resources back to Ray."""
        for member in members:
            member._stopping.set()
        # Killing an actor ends its server too, but may not have by the time that Ray gives the GPU to another.
        if stops := [member._actor.stop.remote() for member in members if member.instance]:
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        for member in members:
            member._release()
        for member in members:
            member._thread.join(STOP_SECONDS)

    def _restart(self) -> None:
        self._lose()
        self._actor.stop.remote()

    def _run(self) -> None:
        while (place := self._start()) is not None:
            self.instance = Instance(server=self._blueprint.connect(place.url), place=place, restart=self._restart)
            self._on_change()
            try:
                self.error = ray.get(self._actor.watch.remote(self._blueprint.silence))
            except RayError as error:
                self.error = f"Ray lost its actor. {_reason(error)}"
            self._lose()
            if self._stopping.is_set():
                return
            self._restarts += 1
            logger.warning("Restarting the server that was at %s. %s", place.url, self.error)

    def _start(self) -> Place | None:
        """A first start that fails is a wrong flag or path. A later one may have met what its forerunner left."""
        for attempt in range(RESTART_ATTEMPTS if self._restarts else 1):
            if self._stopping.wait(attempt * _RETRY_SECONDS):
                return None
            try:
                # The call waits for as long as Ray needs to find the actor a place.
                place: Place = ray.get(self._actor.start.options(max_task_retries=-1).remote())
                return place
            except RayError as error:
                self.error = _reason(error)
        if not self._stopping.is_set():
            logger.warning("A server of the fleet cannot start. %s", self.error)
            self._release()
            self.failed = True
            self._on_change()
        return None

    def _lose(self) -> None:
        instance, self.instance = self.instance, None
        self._on_change()
        if instance is not None:
            with contextlib.suppress(InvalidStateError):  # `_restart` and the thread can both get here.
                instance.gone.set_result(None)

    def _release(self) -> None:
        ray.kill(self._actor)
        ray.util.remove_placement_group(self._group)


def _reason(error: RayError) -> str:
    return str(error.cause if isinstance(error, RayTaskError) else error).strip()
