"""What the tokenizer manager asks of the schedulers. Tensors never travel here, only where to find them."""

import uuid
from typing import Any

from msgspec import Struct, field

from liveweights import protocol
from liveweights.protocol import Digests, Failure, InFlight, ManifestInfo, Receipt, Role, State


class BucketSource(Struct, tag="distributed"):
    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    load_format: str | None


class TensorSource(Struct, tag="tensor"):
    payloads: list[bytes]
    load_format: str | None

    @property
    def is_custom(self) -> bool:
        return self.load_format not in (None, "direct", "flattened_bucket")


class IpcSource(Struct, tag="ipc"):
    addresses: dict[str, str]


Source = (
    protocol.DiskSource
    | protocol.RingSource
    | protocol.StreamSource
    | protocol.StoreSource
    | BucketSource
    | TensorSource
    | IpcSource
)


class Op(Struct, tag=True, kw_only=True):
    pass


class Begin(Op, kw_only=True):
    id: str
    role: Role
    partial: bool
    in_place: bool = False
    deferred: bool = False
    loose: bool = False
    base: str | None = None
    aliases: bool = True


class Unpack(Op):
    """Make repacked weights writable now, for a sender that may write to them directly."""


class Stage(Op):
    source: Source


class Discard(Op):
    """Take what a refused sender is sending, so that it is not left waiting."""

    source: Source


class Vote(Op):
    adopts: bool = True
    """Whether a transaction without buckets means that its sender has written the whole model by its own means."""


class Commit(Op, kw_only=True):
    version: str | None = None
    in_flight: InFlight = "keep"
    flush: bool = False
    empty_cache: bool = False
    recapture: bool = False
    origin: tuple[str, str] | None = None
    """The path and load format that a stock disk update reports from then on."""
    epoch: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Keys the prefixes that are computed from then on."""


class Cancel(Op):
    """Make the staging that is under way fail soon. Unlike `Abort`, it may be sent meanwhile."""


class Abort(Op):
    pass


class Rollback(Op):
    commit: Commit


class Relabel(Op):
    version: str


class Evict(Op):
    """If generation is stopped, end the requests that would otherwise wait for it."""

    unavailable: str | None = None


class Load(Op):
    pass


class Describe(Op):
    role: Role


class ReadDigests(Op):
    role: Role


class ReadTensor(Op):
    name: str
    rows: int


class Check(Op):
    action: str
    allow_quant_error: bool
    skip: list[str] | None
    selector: str


class Release(Op):
    epoch: str
    tags: list[str]
    keep_weights: bool


class Resume(Op):
    tags: list[str]


class JoinGroup(Op):
    join: protocol.Join
    stock: bool


class LeaveGroup(Op):
    name: str


AnyOp = (
    Begin | Unpack | Stage | Discard | Vote | Commit | Cancel | Abort | Rollback | Relabel | Evict
    | Load | Describe | ReadDigests | ReadTensor | Check | Release | Resume | JoinGroup | LeaveGroup
)  # fmt: skip


class Outcome(Struct, kw_only=True):
    """One replica's answer to a list of operations, which stops at the first that fails."""

    state: State | None = None
    failure: Failure | None = None
    receipt: Receipt | None = None
    manifest: ManifestInfo | None = None
    digests: Digests | None = None
    values: list[Any] | None = None
