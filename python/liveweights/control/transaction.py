"""The front end's record of one transaction."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field

from liveweights import ops
from liveweights.errors import Conflict, Kind
from liveweights.protocol import OpenTransaction, Role, State
from liveweights.states import Framing, Phase, Writing, advance

_VOTED = (
    "It has voted. If its publisher has died, call Publisher.level(), which commits it if any server of the fleet "
    "has. /abort_weight_update drops it here alone."
)


@dataclass(kw_only=True)
class ServerTransaction:
    """The front end's record of a transaction. Each rank has a `worker.transaction.Transaction` of the same id."""

    owner: str
    framing: Framing
    commit: ops.Commit
    """What the commit will do: the version label that it sets, and its policy for running requests."""
    role: Role = "target"
    adapter: ops.AdapterUpdate | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    canaries: int = 0
    """How many servers of a rolling commit go first. Kept only for the status, where `Publisher.level` reads it."""
    writing: Writing = Writing.SHADOW
    phase: Phase = Phase.STAGING
    error: str = ""
    """Why it failed, or is about to: an abort sets this first, and then waits for the update lock."""
    opened: float = field(default_factory=time.monotonic)
    expiry: asyncio.Task[None] | None = None
    before: State | None = None
    """What was served when it opened."""

    @property
    def runs_beside(self) -> bool:
        """Stock loads an adapter whatever else is open. That takes the update lock once, so it need not be refused."""
        return self.adapter is not None and self.framing is Framing.CALL

    def enter(self, phase: Phase) -> None:
        """Any change of phase stops the expiry timer."""
        if self.expiry:
            self.expiry.cancel()
        self.phase, self.expiry = advance(self.phase, phase), None

    def require_alive(self) -> None:
        if self.error:
            raise Conflict(f"Transaction {self.id} is over. {self.error}", Kind.ABORTED)

    def busy(self) -> Conflict:
        """The error for another client's update."""
        advice = _VOTED if self.phase is Phase.VOTED else "Wait for it, or call /abort_weight_update."
        held = f"held by {self.owner}, for {time.monotonic() - self.opened:.1f} seconds so far"
        return Conflict(f"Transaction {self.id} is {held}. {advice}", Kind.BUSY)

    def describe(self) -> OpenTransaction:
        return OpenTransaction(
            id=self.id,
            owner=self.owner,
            phase=self.phase,
            version=self.commit.version,
            seconds=time.monotonic() - self.opened,
            canaries=self.canaries,
            adapter=self.commit.adapter,
        )
