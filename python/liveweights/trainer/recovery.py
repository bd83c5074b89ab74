"""Reading a fleet's state from its servers alone, and ending the transactions that a publisher left open."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from liveweights import protocol
from liveweights.errors import LiveWeightsError
from liveweights.protocol import Done, Receipt, Status
from liveweights.trainer.client import Server
from liveweights.trainer.roster import Roster, Targets, commonest, each

T = TypeVar("T")

OWNER = "the publisher"
"""How the owner of a publisher's transaction begins."""
TRIED_ON = "-tried-on-"
"""In the id of a rolling commit that has a check, before the size of its first batch."""


class Version(NamedTuple):
    label: str | None
    digest: str | None

    def is_on(self, status: Status) -> bool:
        """A digest is unknown where the values cannot be read back, or have not been yet."""
        same_values = None in (self.digest, status.digest) or self.digest == status.digest
        return status.version == self.label and same_values and not status.unwritten_count


def prevailing(statuses: Iterable[Status], preferred: Receipt | None = None) -> Version:
    """The fleet's version: `preferred`, unless other updates have replaced it everywhere. Else the commonest."""
    statuses = list(statuses)
    whole = [status for status in statuses if not status.unwritten_count]
    updated = [status for status in whole if status.last]
    if preferred:
        version = Version(preferred.version, preferred.digest)
        if not updated or any(map(version.is_on, whole)):
            return version
    electors = updated or whole or statuses
    return commonest(Version(status.version, status.digest) for status in electors) or Version(None, None)


class Settled(NamedTuple):
    targets: Targets
    committed: dict[Server, Receipt]
    aborted: list[Server]


def settle(roster: Roster, is_left: Callable[[str], bool], last: Receipt | None) -> Settled:
    """Poll the servers, and end the transactions whose owner `is_left` says has left them.

    One that any server has committed, or that `last` is the receipt of, was decided,
    and is committed on the rest. Any other is aborted.
    """
    targets, committed, aborted = roster.statuses(), dict[Server, Receipt](), list[Server]()
    # A server that looks busy may be in the middle of the commit. Its abort waits for that, so it goes first.
    for phases in (("staging",), ("staging", "voted")):
        left: dict[str, list[Server]] = {}
        for server, status in targets.items():
            if status.transaction and is_left(status.transaction.owner):
                left.setdefault(status.transaction.id, []).append(server)
        for transaction, holders in left.items():
            if (last and last.transaction == transaction) or _stands(roster, targets, transaction):
                request = protocol.Commit(transaction)
                committed |= _tell(holders, "/commit_weight_update", request, Receipt, roster.timeout)
            else:
                due = [s for s in holders if (update := targets[s].transaction) and update.phase in phases]
                aborted += _tell(due, "/abort_weight_update", protocol.Abort(transaction), Done, roster.patience)
        if left:
            targets = roster.statuses()
    return Settled(targets, committed, aborted)


def _stands(roster: Roster, targets: Targets, transaction: str) -> bool:
    """A rolling commit that has not got past its first batch may not have passed its check, so it is undone."""
    done = [server for server, status in targets.items() if status.last and status.last.transaction == transaction]
    batch = transaction.partition(TRIED_ON)[2]
    if batch.isdecimal() and len(done) <= int(batch) and all(targets[server].can_rollback for server in done):
        _tell(done, "/rollback_weights", protocol.Rollback(), Receipt, roster.patience)
        return False
    return bool(done)


def _tell(servers: list[Server], path: str, body: object, reply: type[T], timeout: float) -> dict[Server, T]:
    """What failed shows in the next poll."""
    answers = each(servers, lambda server: server.call(path, body, reply, timeout))
    return {server: answer for server, answer in answers.items() if not isinstance(answer, LiveWeightsError)}
