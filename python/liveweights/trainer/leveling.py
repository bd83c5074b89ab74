"""Bringing a fleet to one version without a new one: forward for the stragglers, or back for all."""

from collections.abc import Iterable

import msgspec

from liveweights import protocol
from liveweights.core.tensors import Spec
from liveweights.errors import Conflict, Kind
from liveweights.gather import TensorStream
from liveweights.protocol import Publish, Receipt, Status
from liveweights.trainer import recovery
from liveweights.trainer.client import Server
from liveweights.trainer.manifests import Manifests, admit
from liveweights.trainer.recovery import Version, prevailing
from liveweights.trainer.roster import Roster, Targets, commonest
from liveweights.trainer.sender import Sender, outgoing
from liveweights.trainer.update import catch_up, summary
from liveweights.transport.frames import Outgoing


class Leveling(msgspec.Struct, kw_only=True):
    """What `level` found and did. Servers are named by URL."""

    version: str | None
    digest: str | None
    committed: list[str]
    aborted: list[str]
    caught_up: list[str]
    behind: dict[str, str]
    """Why each of the rest is not known to serve the version."""


class Leveler:
    """Ends what publishers left open as it is made. Each method then sends the stragglers the fleet's version."""

    def __init__(
        self, sender: Sender, manifests: Manifests, roster: Roster, request: Publish, last: Receipt | None
    ) -> None:
        self._sender, self._manifests, self._roster = sender, manifests, roster
        roster.needed = 0
        self._settled = recovery.settle(roster, lambda owner: owner.startswith(recovery.OWNER), last)
        finished = (receipt for receipt in self._settled.committed.values() if receipt.role == "target")
        self._version = prevailing(self._settled.targets.values(), next(finished, last))
        self._request = msgspec.structs.replace(request, version=self._version.label)
        self._stragglers = {s: status for s, status in self._settled.targets.items() if not self._version.is_on(status)}

    def from_weights(self, specs: dict[str, Spec] | None, stream: TensorStream) -> Leveling:
        if not self._stragglers:
            return self._report({})
        self._roster.needed = 1
        manifest, targets = self._manifests.shared_by(self._roster, self._settled.targets, "target")
        items = outgoing(manifest, admit(manifest, specs, stream, partial=False))
        return self._send({s: status for s, status in targets.items() if s in self._stragglers}, items)

    def from_copy(self) -> Leveling:
        items = self._sender.copy_of("target", self._version.digest)
        return self._send(self._stragglers, items) if items else self._report({})

    def from_store(self, url: str) -> Leveling:
        request = protocol.Pull(version=self._version.label, store=url, in_flight=self._request.in_flight)
        pulled = self._roster.ask(self._stragglers, "/pull_weight_version", request, Receipt)
        for server, receipt in pulled.items():
            if self._version.digest and receipt.digest not in (self._version.digest, None):
                self._roster.failed[server] = _unlike(receipt)
        return self._report(pulled)

    def _send(self, targets: Targets, items: Iterable[Outgoing]) -> Leveling:
        if not targets:
            return self._report({})
        return self._report(
            catch_up(self._sender, self._roster, targets, self._request, items, self._version.digest).votes
        )

    def _report(self, receipts: dict[Server, Receipt]) -> Leveling:
        for server, status in self._stragglers.items():
            if server not in receipts:
                self._roster.failed.setdefault(server, _unlike(status))
        return Leveling(
            version=self._version.label,
            digest=self._version.digest,
            committed=[server.url for server in self._settled.committed],
            aborted=[server.url for server in self._settled.aborted],
            caught_up=[server.url for server in receipts if server not in self._roster.failed],
            behind=self._roster.reasons,
        )


def roll_back(roster: Roster, targets: Targets, last: Receipt | None, request: protocol.Rollback) -> Receipt:
    """A server that missed the last update is left alone: it would go back by one more than the rest."""
    version = prevailing(targets.values(), last)
    took_it = [server for server, status in targets.items() if version.is_on(status)]
    roles = {receipt.role for server in took_it if (receipt := targets[server].last)}
    if len(roles) > 1 or (last is None and 0 < 2 * len(took_it) <= len(targets)):
        raise Conflict("The servers differ in their last update. Roll each back by itself.", Kind.ROLLBACK)
    for server in took_it:
        if not targets[server].can_rollback:
            roster.failed[server] = Conflict("There is nothing to roll back.", Kind.ROLLBACK)
    roster.require("None was rolled back.")
    able = [server for server in took_it if server not in roster.failed]
    receipts = roster.ask(able, "/rollback_weights", request, Receipt)
    back = Version(*(commonest((receipt.version, receipt.digest) for receipt in receipts.values()) or version))
    for server, status in targets.items():
        if server not in took_it and not back.is_on(status):
            roster.failed[server] = _unlike(status)
    return summary(roster, receipts)


def _unlike(served: Status | Receipt) -> Conflict:
    if isinstance(served, Status) and served.unwritten_count:
        return Conflict(str(served.unavailable))
    return Conflict(f'It serves version "{served.version}" with the digest {served.digest}, unlike the rest.')
