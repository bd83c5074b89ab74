"""What the servers take, and the check of a trainer's tensors against it."""

from collections.abc import Callable, Iterator, Mapping

import torch

from liveweights.core import digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.gather import TensorStream
from liveweights.protocol import Digests, ManifestInfo, OfRole, Role
from liveweights.trainer.client import Server
from liveweights.trainer.roster import Roster, Targets, commonest
from liveweights.transport.threads import spawn

Progress = Callable[[int], None]


class Manifests:
    """Each is fetched once."""

    def __init__(self) -> None:
        self._known: dict[str, Manifest] = {}

    def shared_by(self, roster: Roster, targets: Targets, role: Role) -> tuple[Manifest, Targets]:
        """That of most servers, and the servers that take the same tensors. The rest are noted in the roster."""
        prints: dict[Server, str] = {}
        for server, status in targets.items():
            if role not in status.models:
                roster.failed[server] = UpdateRefused(f"{server.url} has no model in the role {role!r}.", Kind.ROLE)
                continue
            if (fingerprint := status.models[role].manifest) not in self._known:
                for info in roster.ask([server], "/weight_manifest", OfRole(role), ManifestInfo).values():
                    self._known[fingerprint] = Manifest.from_wire(info)
            if server not in roster.failed:
                prints[server] = fingerprint
        roster.require()
        manifest = self._known[str(commonest(prints.values()))]
        for server, fingerprint in prints.items():
            if (specs := self._known[fingerprint].specs) is not manifest.specs and specs != manifest.specs:
                odd = sorted({name for name, _ in specs.items() ^ manifest.specs.items()})
                message = f"{server.url} serves another model or dtype than the rest. It differs in {some(odd, 3)}."
                roster.failed[server] = UpdateRefused(message, Kind.MODEL)
        roster.require()
        return manifest, {server: targets[server] for server in prints if server not in roster.failed}


def admit(
    manifest: Manifest, specs: Mapping[str, Spec] | None, stream: TensorStream, *, partial: bool, note: str = ""
) -> NamedTensors:
    """The tensors to send. They are checked now, or one by one if they are not known in advance."""
    if specs is None:
        return _checked(manifest, stream)
    specs, tensors = _as_sent(manifest, specs, stream)
    try:
        manifest.check(specs)
        if not partial:
            manifest.check_complete(specs)
    except UpdateRefused as error:
        raise UpdateRefused(f"{error} {note}".strip(), error.kind) from None
    return tensors


def may_use_aliases(manifest: Manifest, specs: Mapping[str, Spec] | None, stream: TensorStream) -> bool:
    if not manifest.aliases or specs is None:
        return bool(manifest.aliases)
    return not manifest.aliases.keys().isdisjoint(_as_sent(manifest, specs, stream)[0])


def reported(tensors: NamedTensors, progress: Progress) -> NamedTensors:
    for name, tensor in tensors:
        yield name, tensor
        progress(tensor.nbytes)


def differing(roster: Roster, targets: Targets, role: Role, manifest: Manifest, tensors: NamedTensors) -> list[str]:
    """The names whose values differ on any server. The servers read their memory while these are read here."""
    reading = spawn(roster.ask, targets, "/weight_digests", OfRole(role), Digests)
    ours = [
        (name, part, digest.tensor_digest(part, values.to(manifest.specs[part].dtype)))
        for name, tensor in tensors
        for part, values in manifest.split(name, tensor)
    ]
    served = {server: answer.tensors for server, answer in reading.result().items()}
    roster.require()
    for server, theirs in served.items():
        if unreadable := [name for name, part, _ in ours if part not in theirs]:
            raise UpdateRefused(f"{server.url} cannot read back {some(unreadable)}.", Kind.UNREADABLE)
    wrong = (name for name, part, value in ours if any(theirs[part] != value for theirs in served.values()))
    return list(dict.fromkeys(wrong))


def _as_sent(
    manifest: Manifest, specs: Mapping[str, Spec], stream: TensorStream
) -> tuple[dict[str, Spec], NamedTensors]:
    """Memory under two names is sent once only if the server holds it once too."""
    return stream.with_tied_names(specs, lambda first, other: manifest.parts(other) not in ([], manifest.parts(first)))


def _checked(manifest: Manifest, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        manifest.check({name: Spec.of(tensor)})
        yield name, tensor
