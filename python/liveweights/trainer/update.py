"""One update of one server or of many, from its first byte to its receipt."""

import logging
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors
from liveweights.errors import Conflict, Kind
from liveweights.protocol import Publish, Receipt
from liveweights.trainer.client import Server
from liveweights.trainer.decision import Decision, Rolling
from liveweights.trainer.roster import Roster, Targets, commonest, poll
from liveweights.trainer.sender import Sender, Staged
from liveweights.transport.frames import Outgoing

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Update:
    sender: Sender
    roster: Roster
    targets: Targets
    request: Publish
    manifest: Manifest
    rolling: Rolling | None = None
    started: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        in_place = [
            server
            for server, status in self.targets.items()
            if status.weights != "ready" or status.models[self.request.role].staging == "in_place"
        ]
        if in_place and self.rolling and self.rolling.check:
            message = f"{in_place[0].url} would be written in place, so a failed check could not be rolled back."
            raise Conflict(message, Kind.ROLLBACK)
        if in_place and self.request.in_flight == "drain":
            self.roster.patience = self.roster.timeout  # It drains before it reads the first frame.

    def run(self, tensors: NamedTensors) -> Receipt:
        roster = self.roster
        if len(roster.servers) == 1 and not self.rolling:
            # With nobody to agree with, the server commits in the step in which it votes.
            staged = self._stage(tensors, commit=True)
            receipts = staged.votes
        else:
            with Decision(roster, self.targets, self.request) as decision:
                staged = self._stage(tensors, commit=False)
                voters = decision.agree(staged.votes)
                roster.require("None has committed.")
                receipts = decision.commit(voters, self.rolling)
            if receipts and (missed := [server for server in voters if server not in receipts]):
                staged = self._mend(missed, receipts, staged)
        return msgspec.structs.replace(
            summary(roster, receipts),
            delta=any(receipt.delta for receipt in receipts.values()),
            caught_up=[server.url for server in staged.caught_up if server in receipts],
            bytes_sent=staged.bytes_sent,
            seconds=time.perf_counter() - self.started,
        )

    def _stage(self, tensors: NamedTensors, *, commit: bool) -> Staged:
        request = msgspec.structs.replace(self.request, commit=commit)
        return self.sender.stage(self.roster, self.targets, request, self.manifest, tensors)

    def _mend(self, missed: list[Server], receipts: dict[Server, Receipt], staged: Staged) -> Staged:
        """Add to `receipts` the servers that missed the commit, and can be brought level from the kept copy."""
        digest, failed = next(iter(receipts.values())).digest, self.roster.failed
        if not (items := self.sender.copy_of(self.request.role, digest)):
            return staged
        statuses = self.roster.sift(poll((s for s in missed if failed[s].kind != Kind.TIMEOUT), self.roster.patience))
        if not statuses:
            return staged
        for server in statuses:
            del failed[server]
        again = catch_up(self.sender, self.roster, statuses, self.request, items, digest)
        receipts |= again.votes
        caught_up = list(dict.fromkeys([*staged.caught_up, *again.votes]))
        return Staged(staged.votes, staged.bytes_sent + again.bytes_sent, caught_up)


def catch_up(
    sender: Sender, roster: Roster, targets: Targets, request: Publish, items: Iterable[Outgoing], digest: str | None
) -> Staged:
    """Send whole weights, and commit on each server where they come to this digest, whatever the others do."""
    request = msgspec.structs.replace(request, commit=False, partial=False, transaction=uuid.uuid4().hex)
    roster.needed = 0
    with Decision(roster, targets, request) as decision:
        staged = sender.stage_whole(roster, targets, request, items)
        return staged._replace(votes=decision.commit(decision.agree(staged.votes, digest)))


def summary(roster: Roster, receipts: Mapping[Server, Receipt]) -> Receipt:
    """One receipt for what most servers now serve, which lists the others."""
    if not receipts:
        raise roster.blame()
    version, digest = commonest((receipt.version, receipt.digest) for receipt in receipts.values()) or (None, None)
    for server, receipt in receipts.items():
        if receipt.version != version or (digest and receipt.digest not in (digest, None)):
            message = f'It serves version "{receipt.version}" with the digest {receipt.digest}, unlike the rest.'
            roster.failed[server] = Conflict(message)
    warn_of_failures(roster)
    return msgspec.structs.replace(
        next(receipt for server, receipt in receipts.items() if server not in roster.failed),
        staging_seconds=max(receipt.staging_seconds for receipt in receipts.values()),
        pause_seconds=max(receipt.pause_seconds for receipt in receipts.values()),
        failed=roster.reasons,
    )


def warn_of_failures(roster: Roster) -> None:
    if roster.failed:
        logger.warning("%s", roster.blame("The rest went on."))
