"""Comparing servers with what they should serve: `Publisher.verify` by tensor, and `Publisher.level` by version."""

import math
from dataclasses import replace

import msgspec

from liveweights.core.digest import tensor_digest
from liveweights.core.manifest import Manifest
from liveweights.core.peft import AdapterConfig
from liveweights.core.resident import Resident
from liveweights.core.tensors import NamedTensors
from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.gather import TensorStream
from liveweights.protocol import Digests, OfRole, PublishOptions, Receipt, StoreSource
from liveweights.trainer.catchup import Goal, catch_up
from liveweights.trainer.client import Quorum, Server, Targets, commonest, off_version
from liveweights.trainer.publication import Specs, checked
from liveweights.trainer.recovery import Recovered, as_adapter, fleet_version
from liveweights.trainer.sender import Sender
from liveweights.transport.threads import spawn

Source = tuple[Specs, TensorStream] | str | None
"""Gathered weights, a store, or None for the publisher's own copy."""


class Leveling(msgspec.Struct, kw_only=True):
    """What `Publisher.level` found and did. Servers are named by URL."""

    version: str | None
    digest: str | None
    committed: list[str]
    aborted: list[str]
    caught_up: list[str]
    behind: dict[str, str]
    """Why each of the other servers is not known to serve the version."""


def verify(
    sender: Sender, quorum: Quorum, model: OfRole, specs: Specs, stream: TensorStream, prefixes: tuple[str, ...]
) -> list[str]:
    """The names whose values differ on any server. The servers hash their memory while the trainer hashes its own."""
    manifest, targets = sender.manifest(quorum, quorum.statuses(), model)
    _, tensors = checked(manifest, specs, stream, partial=True, prefixes=prefixes)
    reading = spawn(quorum.ask, targets, "/weight_digests", OfRole(role=model.role, adapter=model.adapter), Digests)
    names, parts, ours = _digests(manifest, tensors)
    served = {server: answer.tensors for server, answer in reading.result().items()}
    if not ours:
        raise UpdateRefused(
            "Nothing was compared: none of the tensors given is one that the model serves. "
            "A generator is empty once `publish` has read it.",
            Kind.INCOMPLETE,
        )
    quorum.require()
    wrong: list[str] = []
    for server, theirs in served.items():
        if list(map(theirs.get, parts)) == ours:
            continue
        differing = [
            (name, part) for name, part, own in zip(names, parts, ours, strict=True) if theirs.get(part) != own
        ]
        if not model.adapter and (unreadable := [name for name, part in differing if part not in theirs]):
            raise UpdateRefused(f"{server.url} cannot read back {some(unreadable)}.", Kind.UNREADABLE)
        wrong += (name for name, _ in differing)
    quorum.warn()
    if len(served) > 1 and wrong:
        wrong = list(filter(set(wrong).__contains__, names))  # In the trainer's order.
    if model.adapter:
        # A served adapter may have more modules than this one, or the same values at another scale.
        wrong += (name for theirs in served.values() for name in theirs if name not in manifest.specs)
        scale = AdapterConfig.parse(model.adapter_config or {}).scale
        adapters = (targets[server].adapters.get(model.adapter) for server in served)
        wrong += ("lora_alpha" for each in adapters if each and not math.isclose(each.scale, scale))
    return list(dict.fromkeys(wrong))


def _digests(manifest: Manifest, tensors: NamedTensors) -> tuple[list[str], list[str], list[int]]:
    """For each of the manifest's tensors among these: the trainer's name for it, the manifest's, and its digest."""
    if isinstance(tensors, Resident) and tensors.matches(manifest.specs):
        return tensors.names, tensors.names, tensors.digests()
    found = [
        (name, part, tensor_digest(part, values.to(manifest.specs[part].dtype)))
        for name, tensor in tensors
        for part, values in manifest.split(name, tensor)
    ]
    return [row[0] for row in found], [row[1] for row in found], [row[2] for row in found]


def level(
    sender: Sender,
    quorum: Quorum,
    found: Recovered,
    options: PublishOptions,
    last: Receipt | None,
    source: Source,
    prefixes: tuple[str, ...],
) -> Leveling:
    """Bring every server to the fleet's version: of `options.adapter`, or else of the base and of all adapters."""
    name, targets, known = options.adapter, found.targets, sender.adapters
    others = [] if name else sorted({*known.current, *(each for s in targets.values() for each in s.adapters)})
    # Each has a quorum of its own, since a catch-up clears a server's earlier failure.
    quorums = {other: replace(quorum, failed=dict(quorum.failed)) for other in others}
    goal, caught_up = _level_one(sender, quorum, found, options, last, source, prefixes)
    for other, own in quorums.items():
        of_other = msgspec.structs.replace(options, adapter=other)
        caught_up += _level_one(sender, own, found, of_other, None, source if isinstance(source, str) else None, ())[1]
        quorum.failed = own.failed | quorum.failed
    return Leveling(
        version=goal.label,
        digest=goal.digest,
        committed=[server.url for server in found.committed],
        aborted=[server.url for server in found.aborted],
        caught_up=[server.url for server in dict.fromkeys(caught_up) if server not in quorum.failed],
        behind=quorum.reasons,
    )


def _level_one(
    sender: Sender,
    quorum: Quorum,
    found: Recovered,
    options: PublishOptions,
    last: Receipt | None,
    source: Source,
    prefixes: tuple[str, ...],
) -> tuple[Goal, list[Server]]:
    """For the base or one adapter. Returns the fleet's version, and the servers that were brought to it."""
    name, targets = options.adapter, found.targets
    finished = next((r for r in found.committed.values() if (r.role, r.adapter) == ("target", name)), None)
    if name:
        goal = _adapter_goal(sender, targets, name, finished)
        behind = {server: status for server, status in targets.items() if not goal.has_adapter(status)}
    else:
        label, digest = version = fleet_version(targets.values(), finished or last)
        behind = {server: status for server, status in targets.items() if not version.is_on(status)}
        goal = (behind and not source and sender.goal_from_copy("target", label, digest)) or Goal(
            label=label, digest=digest
        )
    if behind and isinstance(source, tuple) and not goal.removed:
        quorum.needed = 1
        model = OfRole(adapter=name, adapter_config=options.adapter_config)
        manifest, alike = sender.manifest(quorum, targets, model)
        behind = {server: status for server, status in behind.items() if server in alike}
        _, tensors = checked(manifest, *source, partial=False, prefixes=prefixes)
        given = replace(
            goal,
            tensors=tensors,
            manifest=manifest,
            partial=bool(prefixes),
            stored=None,
            adapter_config=model.adapter_config,
        )
        if name and any(goal.has_adapter(status) and not given.has_adapter(status) for status in targets.values()):
            raise Conflict(f'These weights have another lora_alpha than version "{goal.label}".', Kind.ADAPTER)
        goal = given
    elif source and isinstance(source, str) and goal.tensors is None:
        goal = replace(goal, stored=StoreSource(url=source, version=str(goal.label)))
    receipts = catch_up(sender.channels, quorum, behind, goal, options).receipts
    for server, status in behind.items():
        if server not in receipts and not goal.removed:
            note = f" That is its adapter {name!r}." if name else ""
            lacks = name and name not in status.adapters and Conflict(f"It lacks the adapter {name!r}.")
            quorum.failed.setdefault(server, lacks or off_version(as_adapter(status, name), note))
    if name and goal.removed and not quorum.failed:
        sender.adapters.settle(name)
    return goal, [server for server in behind if server not in quorum.failed]


def _adapter_goal(sender: Sender, targets: Targets, name: str, finished: Receipt | None) -> Goal:
    """The fleet's version of an adapter, with this publisher's copy if it is of that version."""
    known = sender.adapters
    label, digest = version = fleet_version(targets.values(), finished or known.version(name), name)
    if version == known.version(name):
        return known.current[name]
    holders = [s.adapters[name] for s in targets.values() if name in s.adapters and version.is_on(as_adapter(s, name))]
    if not holders:
        raise UpdateRefused(f"No server has an adapter {name!r}. Publish it.", Kind.ADAPTER)
    return Goal(adapter=name, label=label, digest=digest, pinned=commonest(each.pinned for each in holders))
