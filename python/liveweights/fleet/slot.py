"""One place in a fleet: a placement group, the actor in it, and the servers that it runs, one after another."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from liveweights.adapters.process import STOP_SECONDS
from liveweights.fleet.actor import Launch, Place, ServerActor
from liveweights.fleet.member import RUNNING, SERVING, Member, MemberState, MemberStatus
from liveweights.trainer.client import Server

logger = logging.getLogger(__name__)

RESTART_ATTEMPTS = 3
_RETRY_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class SlotConfig:
    """How each of a fleet's servers is started."""

    launch: Launch
    resources: Mapping[str, float]
    silence: float
    connect: Callable[[str], Server]
    """Called with the URL of a server that has just become ready."""


class Slot:
    """Owns a placement group and its actor, which Ray restarts, on another node if need be.

    A thread in the fleet's process asks the actor for a server, and for another whenever that one ends.
    """

    def __init__(self, config: SlotConfig, on_change: Callable[[], None]) -> None:
        self.member = Member(self._restart)
        self._error: str | None = None
        self._lock = threading.Lock()
        self._config, self._on_change = config, on_change
        self._restarts = 0
        self._stopping = threading.Event()
        custom = dict(config.resources)
        self._group = ray.util.placement_group([dict(custom)])
        self._actor = ray.remote(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group),
            max_restarts=-1,
            max_concurrency=2,
        )(ServerActor).remote(config.launch)
        self._thread = threading.Thread(target=self._run, name="liveweights-member", daemon=True)
        self._thread.start()

    def status(self, fleet_step: int) -> MemberStatus:
        member = self.member
        state: Any = "serving" if member.state in SERVING else member.state.name.lower()
        return MemberStatus(
            state=state,
            place=member.place,
            lag=member.lag(fleet_step),
            requests=member.requests,
            restarts=self._restarts,
            error=member.error or self._error,
        )

    @staticmethod
    def stop(slots: Sequence["Slot"]) -> None:
        """End their servers, all at once, and give their resources back to Ray."""
        for slot in slots:
            slot._stopping.set()
        # Killing an actor ends its server too, but perhaps only after Ray has given the GPU to another.
        if stops := [slot._actor.stop.remote() for slot in slots if slot.member.state in RUNNING]:
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        for slot in slots:
            slot._release()
        for slot in slots:
            slot._thread.join(STOP_SECONDS)

    def _restart(self, member: Member) -> None:
        if self._replace(member):
            self._actor.stop.remote()

    def _run(self) -> None:
        while (place := self._start()) is not None:
            member = self.member
            member.server, member.place = self._config.connect(place.url), place
            member.move(MemberState.JOINING)
            self._on_change()
            try:
                self._error = ray.get(self._actor.watch.remote(self._config.silence))
            except RayError as error:
                self._error = f"Ray lost its actor. {_reason(error)}"
            self._replace(member)
            if self._stopping.is_set():
                return
            self._restarts += 1
            logger.warning("Restarting the server that was at %s. %s", place.url, self._error)

    def _start(self) -> Place | None:
        """A first start is tried once, since a wrong flag stays wrong. A restart may only need memory to be freed."""
        for attempt in range(RESTART_ATTEMPTS if self._restarts else 1):
            if self._stopping.wait(attempt * _RETRY_SECONDS):
                return None
            try:
                # The call waits for as long as Ray needs to find the actor a place.
                place: Place = ray.get(self._actor.start.options(max_task_retries=-1).remote())
                return place
            except RayError as error:
                self._error = _reason(error)
        if not self._stopping.is_set():
            logger.warning("A server of the fleet cannot start. %s", self._error)
            self._release()
            self.member.move(MemberState.FAILED)
            self._on_change()
        return None

    def _replace(self, member: Member) -> bool:
        """Put a starting member in the place of one that has ended. False if another thread already has."""
        with self._lock:
            if self.member is not member:
                return False
            self.member = Member(self._restart)
        self._on_change()
        member.ended.set_result(None)
        return True

    def _release(self) -> None:
        ray.kill(self._actor)
        ray.util.remove_placement_group(self._group)


def _reason(error: RayError) -> str:
    return str(error.cause if isinstance(error, RayTaskError) else error).strip()
