"""What the front end asks of the schedulers, and their answer. Tensors never travel here, only where to find them."""

import uuid
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field, msgpack

from liveweights import protocol
from liveweights.protocol import Failure, InFlight, ManifestInfo, Receipt, Role, State
from liveweights.states import Framing, Writing


class BucketSource(Struct, tag="distributed"):
    """A stock broadcast: the tensors that will come on a group."""

    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    load_format: str | None


class TensorSource(Struct, tag="tensor"):
    """Stock's serialized tensors, with a payload for each rank."""

    payloads: list[bytes]
    load_format: str | None
    is_mapping: bool = False
    """A LoRA adapter's tensors come as a dict, and weights as a list of pairs."""

    @property
    def is_custom(self) -> bool:
        return self.load_format not in (None, "direct", "flattened_bucket")


class IpcSource(Struct, tag="ipc"):
    """checkpoint-engine's sockets, by device."""

    addresses: dict[str, str]


class StoredSource(Struct, tag="store"):
    """A version of a store, whose label the front end has resolved. `records` is a `store.log.Snapshot`, as JSON."""

    url: str
    records: bytes


Source = (
    protocol.DiskSource
    | protocol.RingSource
    | protocol.DeviceRingSource
    | protocol.StreamSource
    | protocol.DirectSource
    | StoredSource
    | BucketSource
    | TensorSource
    | IpcSource
)


Part = BucketSource | TensorSource
"""Stock's buckets, which may hold any part of a model."""


class AdapterUpdate(Struct, kw_only=True):
    """What an update of a LoRA adapter brings beside its tensors. `config` and `pinned` are `protocol.Publish`'s."""

    name: str
    config: dict[str, Any] | None = None
    pinned: bool | None = None
    added_tokens: dict[str, int] = {}
    checksums: dict[str, str] | None = None
    """A stock client's SHA-256 of each tensor."""


class Op(Struct, tag=True, kw_only=True):
    """An operation. Every rank of every replica runs it."""


class Begin(Op, kw_only=True):
    """Open a transaction. `base` and `aliases` are those of `protocol.Publish`."""

    id: str
    role: Role = "target"
    framing: Framing = Framing.PUBLISH
    writing: Writing = Writing.SHADOW
    partial: bool = False
    base: str | None = None
    aliases: bool = True
    adapter: AdapterUpdate | None = None


class Stage(Op):
    """Read a source, check what it yields and write it, as the transaction's `Writing` says."""

    source: Source


class Discard(Op):
    """Take what a refused sender is sending, so that it is not left waiting or holding memory."""

    source: Source


class Refused(Op):
    """Under a pause, note that the last bucket was refused, though perhaps not on this replica."""

    names: list[str]
    """Its tensors, if its request listed them."""
    was_staged: bool


class Recount(Op):
    """Under a pause, forget which tensors have come: their sender may have been replaced by another."""


class Vote(Op):
    """Finish staging. It fails unless every rank can commit."""

    adopts: bool = True
    """Whether a transaction without buckets means that its sender has written the whole model by its own means."""


class Commit(Op, kw_only=True):
    """Apply `in_flight` to the running requests, and make the staged weights live between two forward steps."""

    version: str | None = None
    in_flight: InFlight = "keep"
    flush: bool = False
    empty_cache: bool = False
    recapture: bool = False
    origin: tuple[str, str] | None = None
    """The path and load format that a stock disk update reports from then on."""
    epoch: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Keys the prefixes that are computed from then on."""
    adapter: str | None = None
    """If set, the label, the policy and the epoch are this adapter's, and reach only its requests."""


class Cancel(Op):
    """Make the staging that is under way fail soon. Unlike `Abort`, it may be sent meanwhile."""


class Abort(Op):
    """Drop the open transaction, if there is one. With an `adapter`, only if it is that adapter's."""

    adapter: str | None = None


class Rollback(Op):
    """Make the previous weights live again."""

    commit: Commit


class RemoveAdapter(Op):
    """End an adapter's requests, and drop it."""

    name: str


class Relabel(Op):
    """Change the label and not the weights."""

    version: str


class Evict(Op):
    """If generation is stopped, end the requests that would otherwise wait for it."""

    unavailable: str | None = None
    adapter: str | None = None
    """End this adapter's requests instead, whether or not generation is stopped."""


class Load(Op):
    """Count the running and waiting requests."""


class Describe(Op):
    """Answer with a model's manifest."""

    role: Role
    adapter: AdapterUpdate | None = None


class ReadDigests(Op):
    """Hash each tensor in serving memory."""

    role: Role
    adapter: str | None = None


class ReadTensor(Op):
    """Answer with the first rows of a tensor."""

    name: str
    rows: int


class Check(Op):
    """Run SGLang's own weight checker."""

    action: str
    allow_quant_error: bool
    skip: list[str] | None
    selector: str
    names: list[str] | None = None


class Release(Op):
    """Give memory back. `epoch` is that of `Commit`."""

    epoch: str
    tags: list[str]
    keep_weights: bool


class Resume(Op):
    """Take released memory again."""

    tags: list[str]


class JoinGroup(Op):
    """Form a broadcast group: with a `stock` client, or with a `Publisher`."""

    join: protocol.Join
    stock: bool


class LeaveGroup(Op):
    """Close a broadcast group."""

    name: str


AnyOp = (
    Begin | Stage | Discard | Refused | Recount | Vote | Commit | Cancel | Abort | Rollback
    | Relabel | Evict | Load | Describe | ReadDigests | ReadTensor | Check | Release | Resume
    | JoinGroup | LeaveGroup | RemoveAdapter
)  # fmt: skip


class Gaps(Struct, kw_only=True):
    """What keeps a transaction from being a complete model."""

    missing: int
    owed: list[str] = []
    """Under a pause, the first few tensors that were refused and have not come again."""

    @staticmethod
    def worst(each: Sequence["Gaps"]) -> "Gaps":
        """Of several ranks or replicas."""
        return Gaps(missing=max(one.missing for one in each), owed=sorted({name for one in each for name in one.owed}))


class TensorDigests(Struct):
    """`protocol.Digests` in arrays, since the scheduler's thread makes and sends it."""

    names: bytes
    """A list, in MessagePack."""
    shares: bytes
    """For each name, the two 64-bit sums of a `worker.plan.Share`, over all ranks."""

    @property
    def tensors(self) -> dict[str, int | None]:
        sums = memoryview(self.shares).cast("Q").tolist()
        digests = [None if skew else digest for digest, skew in zip(sums[::2], sums[1::2], strict=True)]
        return dict(zip(msgpack.decode(self.names), digests, strict=True))


class Outcome(Struct, kw_only=True):
    """One replica's answer to a list of operations, which stops at the first that fails."""

    state: State | None = None
    scheduler: str = ""
    """The id of the scheduler process that answers."""
    serial: int = 0
    """Rises with each of its answers, so the highest has its newest state."""
    failure: Failure | None = None
    receipt: Receipt | None = None
    gaps: Gaps | None = None
    manifest: ManifestInfo | None = None
    digests: TensorDigests | None = None
    values: list[Any] | None = None
