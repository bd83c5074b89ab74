"""What a fleet serves, judged from its servers' statuses alone, and ending what a publisher left open on them.

It imports no torch, since `liveweights status` uses it.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeVar

import msgspec

from liveweights import protocol
from liveweights.errors import Conflict, Kind, LiveWeightsError
from liveweights.protocol import Done, OpenTransaction, PublishOptions, Receipt, Status
from liveweights.trainer.client import Quorum, Server, Targets, commonest, off_version

T = TypeVar("T")


class ServedVersion(NamedTuple):
    """A label, and the digest of the weights under it. The digest is None where they cannot be read back."""

    label: str | None
    digest: str | None

    def is_on(self, status: Status) -> bool:
        same_values = None in (self.digest, status.digest) or self.digest == status.digest
        return status.version == self.label and same_values and not status.unwritten_count


def as_adapter(status: Status, adapter: str | None) -> Status:
    """The status with this adapter's version in the place of the base's, so that the same rules judge both."""
    if adapter is None:
        return status
    served = status.adapters.get(adapter)
    return msgspec.structs.replace(
        status,
        version=served.version if served else None,
        digest=served.digest if served else None,
        can_rollback=bool(served and served.can_rollback),
        unwritten_count=0,
    )


def fleet_version(
    statuses: Iterable[Status], last: Receipt | ServedVersion | None = None, adapter: str | None = None
) -> ServedVersion:
    """The version of `last`, unless other updates have replaced it everywhere. Otherwise what most servers serve.

    Either gives way to an update that some servers committed while those on that version lost their vote for it.
    """
    statuses = [as_adapter(status, adapter) for status in statuses]
    intact = [status for status in statuses if not status.unwritten_count]
    updated = [status for status in intact if (adapter in status.adapters if adapter else status.last)]
    version = ServedVersion(last.version, last.digest) if isinstance(last, Receipt) else last
    if version is None or (updated and not any(map(version.is_on, intact))):
        # A tie goes to a server that can roll back: one that staged a later update and lost it no longer can.
        electors = sorted(updated or intact or statuses, key=lambda status: not status.can_rollback)
        version = commonest(ServedVersion(s.version, s.digest) for s in electors) or ServedVersion(None, None)
    lost = {vote.id: vote for status in filter(version.is_on, statuses) if (vote := status.dropped_vote)}
    for vote in lost.values():
        committed = [status for status in updated if status.last and status.last.transaction == vote.id]
        if vote.adapter == adapter and len(committed) > _canaries(vote):
            return ServedVersion(committed[0].version, committed[0].digest)
    return version


class Recovered(NamedTuple):
    """The servers' statuses after `recover`, and what it did."""

    targets: Targets
    committed: dict[Server, Receipt]
    aborted: list[Server]


def recover(
    quorum: Quorum, targets: Targets, is_abandoned: Callable[[str], bool], known: Collection[Receipt]
) -> Recovered:
    """End the open transactions for whose owner `is_abandoned` is true.

    One that any server has committed, or whose receipt is `known`, is committed on the rest. Any other is aborted.
    """
    committed, aborted = dict[Server, Receipt](), list[Server]()
    # A server that says "staging" may be in the middle of its commit. An abort waits for that, so those go first.
    for phases in (("staging",), ("staging", "voted")):
        found = {s: opened for s, status in targets.items() if (opened := status.transaction)}
        abandoned = {opened.id: opened for opened in found.values() if is_abandoned(opened.owner)}
        for name, transaction in abandoned.items():
            holders = [server for server, opened in found.items() if opened.id == name]
            if _is_decided(quorum, targets, transaction, known):
                committed |= _tell(
                    quorum, holders, "/commit_weight_update", protocol.CommitRequest(name), Receipt, quorum.timeout
                )
            else:
                holders = [server for server in holders if found[server].phase in phases]
                aborted += _tell(
                    quorum, holders, "/abort_weight_update", protocol.AbortRequest(name), Done, quorum.patience
                )
        if abandoned:
            targets = quorum.statuses()
    return Recovered(targets, committed, aborted)


def roll_back(
    quorum: Quorum, targets: Targets, last: Receipt | ServedVersion | None, request: protocol.RollbackRequest
) -> Receipt:
    """Undo the last update where it was taken. A server that missed it would go back one version too far."""
    version = fleet_version(targets.values(), last, request.adapter)
    targets = {server: as_adapter(status, request.adapter) for server, status in targets.items()}
    took_it = [server for server, status in targets.items() if version.is_on(status)]
    roles = {receipt.role for server in took_it if (receipt := targets[server].last) and not receipt.adapter}
    if (len(roles) > 1 and not request.adapter) or (last is None and 0 < 2 * len(took_it) <= len(targets)):
        raise Conflict("The servers differ in their last update. Roll each back by itself.", Kind.ROLLBACK)
    of = f" for the adapter {request.adapter!r}" if request.adapter else ""
    for server in took_it:
        if not targets[server].can_rollback:
            quorum.failed[server] = Conflict(f"There is nothing to roll back{of}.", Kind.ROLLBACK)
    quorum.require("None was rolled back.")
    receipts = quorum.ask((s for s in took_it if s not in quorum.failed), "/rollback_weights", request, Receipt)
    before = commonest(ServedVersion(receipt.version, receipt.digest) for receipt in receipts.values()) or version
    for server, status in targets.items():
        if server not in took_it and not before.is_on(status):
            quorum.failed[server] = off_version(status)
    return quorum.receipt(receipts)


def _is_decided(quorum: Quorum, targets: Targets, transaction: OpenTransaction, known: Collection[Receipt]) -> bool:
    """Whether a server has committed it. If only its canaries have, its check may not have passed: they roll back."""
    if any(receipt.transaction == transaction.id for receipt in known):
        return True
    done = [server for server, status in targets.items() if status.last and status.last.transaction == transaction.id]
    adapter = transaction.adapter
    if len(done) <= _canaries(transaction) and all(as_adapter(targets[s], adapter).can_rollback for s in done):
        _tell(quorum, done, "/rollback_weights", protocol.RollbackRequest(adapter=adapter), Receipt, quorum.patience)
        return False
    return True


def _tell(
    quorum: Quorum, servers: list[Server], path: str, body: object, reply: type[T], timeout: float
) -> dict[Server, T]:
    """Only silence fails a server, so that it is not waited for again. Its next status shows any other outcome."""
    answers = quorum.run(servers, lambda server: server.call(path, body, reply, timeout)).items()
    return quorum.successes({s: a for s, a in answers if not isinstance(a, LiveWeightsError) or a.kind == Kind.TIMEOUT})


# Compatibility with revision 1 of the protocol, which has no `canaries`. Its servers refuse the field,
# and its publishers write the number at the end of the transaction's id.
_CANARIES_IN_ID = "-tried-on-"


def with_canaries(options: PublishOptions, canaries: int, targets: Targets) -> PublishOptions:
    if all(status.revision > 1 for status in targets.values()):
        return msgspec.structs.replace(options, canaries=canaries)
    return msgspec.structs.replace(options, transaction=f"{options.transaction}{_CANARIES_IN_ID}{canaries}")


def _canaries(transaction: OpenTransaction) -> int:
    in_id = transaction.id.partition(_CANARIES_IN_ID)[2]
    return int(in_id) if in_id.isdecimal() else transaction.canaries
