"""One server of a fleet, and the states that it goes through."""

import enum
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from liveweights.fleet.actor import Place
from liveweights.trainer.client import Server


class MemberState(enum.Enum):
    """Where a server is between its start and its service. Only `CURRENT` and `UNCONFIRMED` ones get requests."""

    STARTING = enum.auto()
    """Ray is placing its actor, or the server is loading its checkpoint."""
    FAILED = enum.auto()
    """It could not start, and has given its resources back."""
    JOINING = enum.auto()
    """It runs, but is out of service until it has the fleet's version."""
    CURRENT = enum.auto()
    """It is known to have the fleet's version, and to sleep if the fleet does."""
    UNCONFIRMED = enum.auto()
    """It has a version that the fleet has served, but may have missed a change since."""


# No transition leads back to STARTING: a server that ends is replaced by a new `Member`.
_TRANSITIONS = {
    MemberState.STARTING: {MemberState.JOINING, MemberState.FAILED},
    MemberState.FAILED: set(),
    MemberState.JOINING: {MemberState.CURRENT},
    MemberState.CURRENT: {MemberState.UNCONFIRMED, MemberState.JOINING},
    MemberState.UNCONFIRMED: {MemberState.CURRENT, MemberState.JOINING},
}
SERVING = (MemberState.CURRENT, MemberState.UNCONFIRMED)
NOT_CURRENT = (MemberState.JOINING, MemberState.UNCONFIRMED)
RUNNING = (MemberState.JOINING, *SERVING)


@dataclass(frozen=True, kw_only=True)
class MemberStatus:
    """What `Fleet.members` says of one server."""

    state: Literal["starting", "joining", "serving", "failed"]
    place: Place | None
    lag: int | None
    """How many versions it is behind the fleet, if it is serving."""
    requests: int
    """How many of `Fleet.generate`'s requests it has answered since it last started."""
    restarts: int
    error: str | None
    """Why it last ended, or what keeps it from the fleet's version."""


class Member:
    """The fleet's record of one server process, from its start to its end.

    Its slot's thread moves it out of `STARTING`. Every later move is made under the fleet's update lock.
    """

    server: Server
    """Set, like `place`, before it leaves `STARTING`."""

    def __init__(self, restart: Callable[["Member"], None]) -> None:
        self.state = MemberState.STARTING
        self.place: Place | None = None
        self.step: int | None = None
        """The fleet's step at the version that it last served. None until it has been in service."""
        self.failed_catch_ups = self.requests = 0
        self.error: str | None = None
        self.ended: Future[None] = Future()
        self.restart = lambda: restart(self)

    def move(self, state: MemberState) -> None:
        if state is not self.state and state not in _TRANSITIONS[self.state]:
            raise RuntimeError(f"A fleet's server cannot go from {self.state.name} to {state.name}.")
        self.state = state

    def lag(self, fleet_step: int) -> int | None:
        """How many versions it is behind the fleet. None if it is out of service."""
        return fleet_step - self.step if self.state in SERVING and self.step is not None else None
