"""Bringing servers that are behind up to date. A publish, `Publisher.level` and a Ray fleet all do it here."""

import math
import uuid
from dataclasses import dataclass
from typing import Any

import msgspec

from liveweights import protocol
from liveweights.core.manifest import Manifest
from liveweights.core.peft import AdapterConfig
from liveweights.core.tensors import NamedTensors
from liveweights.protocol import Done, PublishOptions, Receipt, Status
from liveweights.trainer.channels import Channels, Delivery
from liveweights.trainer.client import Quorum, Targets, off_version
from liveweights.trainer.decision import Decision
from liveweights.transport.frames import whole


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
    adapter: str | None = None
    """It is a version of this LoRA adapter, and the fields below apply."""
    adapter_config: dict[str, Any] | None = None
    pinned: bool | None = None
    removed: bool = False
    """The servers should not have the adapter at all."""

    def has_adapter(self, status: Status) -> bool:
        """Whether a server's adapter is as this goal says. No digest covers the scale, so that is compared too."""
        served = status.adapters.get(str(self.adapter))
        if served is None or self.removed:
            return served is None and self.removed
        scale = AdapterConfig.parse(self.adapter_config).scale if self.adapter_config else served.scale
        same_values = None in (self.digest, served.digest) or self.digest == served.digest
        return served.version == self.label and same_values and math.isclose(scale, served.scale)


def catch_up(channels: Channels, quorum: Quorum, behind: Targets, goal: Goal, options: PublishOptions) -> Delivery:
    """Bring each server to the goal. Those that do not reach it are added to `quorum.failed`.

    If `options` names a transaction, the servers join it with whole weights, and its `Decision` commits. Otherwise
    each server commits if what it staged has the goal's digest, whatever the others do.
    """
    for server in behind:
        quorum.failed.pop(server, None)
    if goal.removed:
        quorum.ask(behind, "/remove_adapter", protocol.RemoveAdapter(str(goal.adapter)), Done)
        return Delivery()
    if goal.stored:
        pull = protocol.Pull(
            version=goal.stored.version, store=goal.stored.url, in_flight=options.in_flight, adapter=goal.adapter
        )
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
    options = msgspec.structs.replace(
        options, adapter=goal.adapter, adapter_config=goal.adapter_config, pinned=goal.pinned
    )
    with Decision(quorum, behind, options) as decision:
        delivery = channels.send(quorum, behind, options, items)
        delivery.receipts = decision.commit(decision.agreeing(delivery.receipts, goal.digest))
    return delivery
