"""`Publisher.check`: what a publish would be refused for, and how it would travel and be staged."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from liveweights.core.config import differences
from liveweights.core.manifest import Manifest
from liveweights.core.peft import AdapterConfig
from liveweights.core.tensors import Spec
from liveweights.errors import Kind, LiveWeightsError, printable
from liveweights.gather import TensorStream, in_checkpoint_layout
from liveweights.gather.quantize import Quantizers
from liveweights.protocol import OfRole, PublishOptions, Status
from liveweights.trainer import problems
from liveweights.trainer.channels import slot_bytes
from liveweights.trainer.client import Quorum, Server, Targets
from liveweights.trainer.decision import staging_of
from liveweights.trainer.direct import Offer
from liveweights.trainer.frozen import with_frozen
from liveweights.trainer.problems import Problem
from liveweights.trainer.publication import Specs
from liveweights.trainer.remote import uses_nccl
from liveweights.trainer.sender import Sender
from liveweights.transport import broadcast, device_ring, direct, ring

MAX_PROBLEMS = 10_000
"""A report has to reach every trainer rank through a key-value store. Its lines count the rest too."""
_STAGING = {"plan": "by the copy plan", "loader": "through the twin", "in_place": "with generation held"}


@dataclass(frozen=True, kw_only=True)
class ServerPlan:
    """How the update would reach one server, and where it would wait there."""

    server: str
    transport: str
    """shm, cuda_ipc, broadcast, relay, direct or nixl."""
    staging: str
    """As in a `Receipt`."""
    waits_in: str
    """shadow, journal, host memory (for an adapter) or live memory."""
    memory_bytes: int
    """What that takes on each rank. For a journal, the most that it may, before dense changes spill to a shadow."""

    def __str__(self) -> str:
        memory = f"{'up to ' * (self.waits_in == 'journal')}{_size(self.memory_bytes)} on each rank"
        how = f"staged {_STAGING[self.staging]} into {'a ' * ('memory' not in self.waits_in)}{self.waits_in}"
        return printable(f"{self.server}: by {self.transport}, {how}, {memory if self.memory_bytes else 'no memory'}.")


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of a dry run. Print it for a summary."""

    problems: list[Problem]
    lines: list[str]
    """The problems, with like ones in one line."""
    routes: list[ServerPlan] = field(default_factory=list)
    nbytes: int = 0
    """Of the whole model or adapter, as it travels."""
    trainer_bytes: int = 0
    """The memory that sending takes on a trainer rank: buckets, the largest gathered tensor, and a copy for deltas."""
    left_out: list[Problem] = field(default_factory=list)
    """Servers that would not take the update, where `min_servers` lets it go on without them."""

    @classmethod
    def of(cls, found: list[Problem]) -> "Report":
        return cls(problems=found[:MAX_PROBLEMS], lines=problems.lines_of(found))

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        sizes = f"A whole update is {_size(self.nbytes)}, and takes {_size(self.trainer_bytes)} on a trainer rank."
        verdict = "Names, shapes, dtypes and config fit." if self.ok else "A publish would be refused:"
        left_out = (f"It would go on without: {line}" for line in problems.lines_of(self.left_out))
        return "\n".join([verdict, *self.lines, *left_out, *map(str, self.routes), *[sizes] * bool(self.routes)])


def run(
    sender: Sender,
    quorum: Quorum,
    options: PublishOptions,
    specs: Specs,
    stream: TensorStream,
    prefixes: tuple[str, ...],
) -> Report:
    """On the rank that would send."""
    model = OfRole(role=options.role, adapter=options.adapter, adapter_config=options.adapter_config)
    try:
        manifest, targets = sender.manifest(lenient := replace(quorum, needed=1), lenient.statuses(), model)
    except LiveWeightsError as error:
        return Report.of(list(_of_servers(quorum, {}, options)) or [Problem(error.kind, "", str(error))])
    unfit = list(_of_servers(quorum, targets, options))
    configs = {
        server.url: _of_config(sender.manifest_of(server, status, model), stream) for server, status in targets.items()
    }
    found = _of_config(manifest, stream)
    unfit += (
        Problem(Kind.CONFIG, url, f"{each.name}: {each.message}")
        for url, own in configs.items()
        for each in own
        if each not in found
    )
    if len(quorum.servers) - len({problem.name for problem in unfit}) < quorum.needed:
        found, unfit = unfit + found, []
    partial = options.partial
    if options.adapter and not all(_has_a_like_adapter(status, options) for status in targets.values()):
        partial, prefixes = False, ()  # There is nothing to take the rest from.
    quantizers = Quantizers.of(manifest)
    specs = {name: Spec.of(tensor) for name, tensor in stream} if specs is None else specs
    specs, laid_out = in_checkpoint_layout(quantizers.plain, specs, stream)
    given, _ = laid_out.as_tied_on(quantizers.plain, specs or {})
    found += problems.find(with_frozen(manifest, prefixes), given, partial=partial)

    offer = None
    if stream.joint and not (found or options.adapter):
        offer = Offer(joint=stream.joint, manifest=manifest, specs=quantizers.specs(given), clock=stream.clock)
    nbytes = sum(manifest.specs[name].nbytes for name in manifest.required)
    is_remote, device = not sender.channels.is_local(targets), "cuda" if uses_nccl(targets) else "cpu"
    if offer and sender.direct.choose(offer, targets, options.role, is_remote):
        ways = dict.fromkeys(targets, sender.direct.name)
        memory = direct.BUCKET_BYTES[device] + nbytes // offer.joint.call.size * sender.direct.wants_delta(targets)
    else:
        ways, memory = _as_a_stream(sender, quorum, targets, device)
        memory += nbytes * (2 if options.adapter else sender.keeps_copy(quorum, targets, manifest, options.role))
        if stream.joint and stream.joint.is_sharded:
            memory += max(spec.nbytes for spec in stream.joint.selection.specs.values())
    routes = [_route(server.url, ways[server], status, options, nbytes) for server, status in targets.items()]
    return replace(Report.of(found), routes=routes, nbytes=nbytes, trainer_bytes=memory, left_out=unfit)


def _as_a_stream(sender: Sender, quorum: Quorum, targets: Targets, device: str) -> tuple[dict[Server, str], int]:
    """Each server's transport, and the bytes of the sender's buckets."""
    if sender.channels.may_share_a_gpu(targets) and torch.cuda.is_initialized():
        return dict.fromkeys(targets, "cuda_ipc"), ring.SLOTS * (device_ring.SLOT_BYTES + ring.SLOT_BYTES)
    ways: dict[Server, str] = {**sender.channels.ways(targets, len(quorum.servers))}
    if "broadcast" in ways.values():
        return ways, broadcast.SLOTS * broadcast.SLOT_BYTES[device]
    return ways, ring.SLOTS * slot_bytes(targets, {s: targets[s] for s in targets if ways[s] == "relay"})


def _of_servers(quorum: Quorum, targets: Targets, options: PublishOptions) -> Iterator[Problem]:
    yield from (Problem(error.kind, server.url, str(error)) for server, error in quorum.failed.items())
    for server, status in targets.items():
        if status.weights == "released" and not options.adapter:
            yield Problem(Kind.ASLEEP, server.url, "its weights are released. Call wake() first")
        if status.transaction and status.transaction.owner != options.owner:
            yield Problem(Kind.BUSY, server.url, f"a transaction is open, held by {status.transaction.owner}")


def _of_config(manifest: Manifest, stream: TensorStream) -> list[Problem]:
    fields = differences(manifest.config, stream.config, manifest.overrides) if manifest.strict else {}
    return [Problem(Kind.CONFIG, name, f"expected {a!r:.80}, got {b!r:.80}") for name, (a, b) in fields.items()]


def _has_a_like_adapter(status: Status, options: PublishOptions) -> bool:
    served = status.adapters.get(str(options.adapter))
    return served is not None and served.rank == AdapterConfig.parse(options.adapter_config or {}).r


def _route(url: str, transport: str, status: Status, options: PublishOptions, nbytes: int) -> ServerPlan:
    staging = "plan" if options.adapter else staging_of(status, options.role)
    if options.adapter:
        waits_in = "host memory"
    elif staging == "in_place":
        waits_in, nbytes = "live memory", 0
    elif status.journal is not None:
        waits_in, nbytes = "journal", status.journal_room
    else:  # An older server does not say how much of the model a rank holds.
        waits_in, nbytes = "shadow", status.models[options.role].nbytes or nbytes // status.tp_size
    return ServerPlan(server=url, transport=transport, staging=staging, waits_in=waits_in, memory_bytes=nbytes)


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
