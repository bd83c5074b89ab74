"""Bringing servers that are behind up to date. A publish, `Publisher.level` and a Ray fleet all do it here."""

import uuid
from dataclasses import dataclass

import msgspec

from liveweights import protocol
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors
from liveweights.protocol import PublishOptions, Receipt
from liveweights.trainer.channels import Channels, Delivery, whole
from liveweights.trainer.client import Quorum, Targets, off_version
from liveweights.trainer.decision import Decision


@dataclass(frozen=True, kw_only=True, eq=False)
class Goal:
    """A version that servers should reach, and where to get it: from a store, from tensors, or one after the other."""

    label: str | None = None
    digest: str | None = None
    stored: protocol.StoreSource | None = None
    tensors: NamedTensors | None = None
    partial: bool = False
    """The tensors are only a part of the model. The rest is the stored version, or else the server's checkpoint."""
    manifest: Manifest | None = None
    """Gives the served dtypes, for tensors that are not in them yet."""


def catch_up(channels: Channels, quorum: Quorum, behind: Targets, goal: Goal, options: PublishOptions) -> Delivery:
    """Bring each server to the goal. Those that do not reach it are added to `quorum.failed`.

    If `options` names a transaction, the servers join it with whole weights, and its `Decision` commits. Otherwise
    each server commits if what it staged has the goal's digest, whatever the others do.
    """
    for server in behind:
        quorum.failed.pop(server, None)
    if goal.stored:
        pull = protocol.Pull(version=goal.stored.version, store=goal.stored.url, in_flight=options.in_flight)
        pulled = quorum.ask(behind, "/pull_weight_version", pull, Receipt)
        if goal.tensors is None:
            for server, receipt in pulled.items():
                if goal.digest and receipt.digest not in (goal.digest, None):
                    quorum.failed[server] = off_version(receipt, f" {pull.store} has other weights under that label.")
            return Delivery({server: receipt for server, receipt in pulled.items() if server not in quorum.failed})
        behind = {server: behind[server] for server in pulled}
    if goal.tensors is None or not behind:
        return Delivery()
    items = whole(goal.tensors, goal.manifest)
    if options.transaction:
        return channels.send(quorum, behind, options, items, lambda: goal.digest)
    quorum.needed = 0
    options = msgspec.structs.replace(
        options, version=goal.label, partial=goal.partial, commit=False, transaction=uuid.uuid4().hex, canaries=0
    )
    with Decision(quorum, behind, options) as decision:
        delivery = channels.send(quorum, behind, options, items)
        delivery.receipts = decision.commit(decision.agreeing(delivery.receipts, goal.digest))
    return delivery
