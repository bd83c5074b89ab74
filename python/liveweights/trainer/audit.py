"""Comparing servers with what they should serve: `Publisher.verify` by tensor, and `Publisher.level` by version."""

import msgspec

from liveweights.core.digest import tensor_digest
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.gather import TensorStream
from liveweights.protocol import Digests, OfRole, PublishOptions, Receipt, Role, StoreSource
from liveweights.trainer.catchup import Goal, catch_up
from liveweights.trainer.client import Quorum, off_version
from liveweights.trainer.recovery import Recovered, fleet_version
from liveweights.trainer.sender import Sender, Specs, checked
from liveweights.transport.threads import spawn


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
    sender: Sender, quorum: Quorum, role: Role, specs: Specs, stream: TensorStream, prefixes: tuple[str, ...]
) -> list[str]:
    """The names whose values differ on any server. The servers hash their memory while the trainer hashes its own."""
    manifest, targets = sender.manifest(quorum, quorum.statuses(), role)
    _, tensors = checked(manifest, specs, stream, partial=True, prefixes=prefixes)
    reading = spawn(quorum.ask, targets, "/weight_digests", OfRole(role), Digests)
    ours = [
        (name, part, tensor_digest(part, values.to(manifest.specs[part].dtype)))
        for name, tensor in tensors
        for part, values in manifest.split(name, tensor)
    ]
    served = {server: answer.tensors for server, answer in reading.result().items()}
    if not ours:
        raise UpdateRefused(
            "Nothing was compared: none of the tensors given is one that the model serves. "
            "A generator is empty once `publish` has read it.",
            Kind.INCOMPLETE,
        )
    quorum.require()
    for server, theirs in served.items():
        if unreadable := [name for name, part, _ in ours if part not in theirs]:
            raise UpdateRefused(f"{server.url} cannot read back {some(unreadable)}.", Kind.UNREADABLE)
    quorum.warn()
    wrong = (name for name, part, value in ours if any(theirs[part] != value for theirs in served.values()))
    return list(dict.fromkeys(wrong))


def level(
    sender: Sender,
    quorum: Quorum,
    found: Recovered,
    options: PublishOptions,
    last: Receipt | None,
    source: tuple[Specs, TensorStream] | str | None,
    prefixes: tuple[str, ...],
) -> Leveling:
    """Bring every server to the fleet's version. `source` is gathered weights, a store, or None for the copy."""
    finished = (receipt for receipt in found.committed.values() if receipt.role == "target")
    label, digest = version = fleet_version(found.targets.values(), next(finished, last))
    behind = {server: status for server, status in found.targets.items() if not version.is_on(status)}
    if behind and isinstance(source, tuple):
        quorum.needed = 1
        manifest, alike = sender.manifest(quorum, found.targets, "target")
        behind = {server: status for server, status in behind.items() if server in alike}
        _, tensors = checked(manifest, *source, partial=False, prefixes=prefixes)
        goal = Goal(label=label, digest=digest, tensors=tensors, manifest=manifest, partial=bool(prefixes))
    elif source and isinstance(source, str):
        goal = Goal(label=label, digest=digest, stored=StoreSource(url=source, version=str(label)))
    else:
        goal = sender.goal_from_copy("target", label, digest) or Goal()
    receipts = catch_up(sender.channels, quorum, behind, goal, options).receipts
    for server in behind:
        if server not in receipts:
            quorum.failed.setdefault(server, off_version(behind[server]))
    return Leveling(
        version=label,
        digest=digest,
        committed=[server.url for server in found.committed],
        aborted=[server.url for server in found.aborted],
        caught_up=[server.url for server in receipts],
        behind=quorum.reasons,
    )
