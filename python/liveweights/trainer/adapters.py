"""What a publisher knows of the LoRA adapters that it has sent, and the removal of one."""

from collections.abc import Iterable
from dataclasses import replace

import msgspec

from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest
from liveweights.core.peft import AdapterConfig
from liveweights.core.tensors import NamedTensors
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Done, OfRole, PublishOptions, Receipt, RemoveAdapter, Status, StoreSource
from liveweights.trainer.catchup import Goal
from liveweights.trainer.client import Quorum, Server
from liveweights.trainer.recovery import ServedVersion


class SentAdapters:
    """Owns a host copy of each adapter's served version and of the one before it, for servers that come late.

    It lives on the trainer rank that sends, and changes under the publisher's lock. A copy is never overwritten, so a
    refused update costs neither.
    """

    def __init__(self) -> None:
        self.current: dict[str, Goal] = {}
        self.receipts: dict[str, Receipt] = {}
        self.keeps_removals = False
        """A pool sets this, since a server that it starts later may load a removed adapter from --lora-paths."""
        self._previous: dict[str, Goal] = {}

    def version(self, name: str) -> ServedVersion | None:
        goal = self.current.get(name)
        return ServedVersion(goal.label, goal.digest) if goal else None

    def goal_of(self, options: PublishOptions, tensors: NamedTensors) -> Goal:
        """What the servers will serve after this update. `tensors` are copies, which nobody else writes to."""
        name = str(options.adapter)
        known = self.current.get(name, Goal())
        rest = known if options.partial and known.tensors else Goal(partial=options.partial)
        return Goal(
            adapter=name,
            adapter_config=options.adapter_config,
            pinned=known.pinned if options.pinned is None else options.pinned,
            tensors={**dict(rest.tensors or ()), **dict(tensors)}.items(),
            partial=rest.partial,
        )

    def record(self, receipt: Receipt, goal: Goal, before: Iterable[Status]) -> Goal:
        """After a commit. `before` has the statuses that its servers gave before it."""
        name = str(goal.adapter)
        served = next((status.adapters[name] for status in before if name in status.adapters), None)
        if name in self.current:
            self._previous[name] = self.current[name]
        elif served:  # From --lora-paths or another client, so there is no copy of it.
            self._previous[name] = Goal(adapter=name, label=served.version, digest=served.digest, partial=True)
        else:
            self._previous[name] = Goal(adapter=name, removed=True)
        pinned = served.pinned if served and goal.pinned is None else goal.pinned
        self.current[name] = replace(goal, label=receipt.version, digest=receipt.digest, pinned=pinned)
        self.receipts[name] = receipt
        return self.current[name]

    def record_pull(self, receipt: Receipt, store: str | None, before: Iterable[Status]) -> None:
        stored = StoreSource(url=store, version=str(receipt.version)) if store else None
        self.record(receipt, Goal(adapter=receipt.adapter, stored=stored), before)

    def record_rollback(self, name: str, receipt: Receipt) -> None:
        goal = self._previous.get(name)
        self._forget(name)
        if goal and goal.label == receipt.version and goal.digest in (receipt.digest, None):
            self.current[name] = goal
        if not receipt.failed:
            self.settle(name)

    def remove(self, quorum: Quorum, request: RemoveAdapter) -> str:
        """From the servers that have it. If none has, all are asked, so that their refusal says why."""
        name, statuses = request.adapter, quorum.statuses()
        quorum.require("Nothing was done.")
        holders = [server for server, status in statuses.items() if name in status.adapters]
        if not (answers := quorum.ask(holders or statuses, "/remove_adapter", request, Done)):
            raise quorum.error()
        self._forget(name)
        self.current[name] = Goal(adapter=name, removed=True)
        quorum.require("The rest have done it.")
        quorum.warn()
        if not quorum.failed:
            self.settle(name)
        return "\n".join(dict.fromkeys(answer.message for answer in answers.values()))

    def clear(self) -> None:
        for name in list(self.current):
            self._forget(name)

    def settle(self, name: str) -> None:
        """Every server has heard of the last change. A removal is then forgotten, and anyone may use the name again."""
        if name in self.current and self.current[name].removed and not self.keeps_removals:
            self._forget(name)

    def _forget(self, name: str) -> None:
        for known in (self.current, self.receipts, self._previous):
            known.pop(name, None)


def copied(manifest: Manifest, tensors: NamedTensors) -> NamedTensors:
    """In new host memory, and in the served dtype."""
    return HostCopy().put_all(tensors, manifest)


def manifest_key(server: Server, status: Status, model: OfRole) -> str:
    """Equal for the servers that have the same manifest for this model. Raises if the server cannot take it."""
    if model.role not in status.models:
        raise UpdateRefused(f"{server.url} has no model in the role {model.role!r}.", Kind.ROLE)
    if model.adapter is None:
        return status.models[model.role].manifest
    if not status.has_revision_3:
        raise UpdateRefused(
            f"The liveweights on {server.url} is too old for adapters. Upgrade it, or leave `adapter` out to merge.",
            Kind.MODE,
        )
    # Alpha changes no shape, and a schedule for it must not fill the cache.
    shapes = msgspec.structs.replace(AdapterConfig.parse(model.adapter_config or {}), lora_alpha=1.0)
    return msgspec.json.encode((model.role, status.models[model.role].manifest, status.lora, shapes)).decode()
