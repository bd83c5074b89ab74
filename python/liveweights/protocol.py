"""What a client and a server say to each other over HTTP."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from liveweights.errors import UpdateRefused

T = TypeVar("T")

REVISION = 2

MAX_LABEL = 256
MAX_NAME = 1024
MAX_PATH = 4096
MAX_TENSORS = 1_000_000
MAX_BUCKET_BYTES = 64 << 30
MAX_GROUPS = 256
MAX_SECONDS = 7 * 86400

Role = Literal["target", "draft"]
InFlight = Literal["keep", "retract", "drain", "abort"]
Method = Literal["plan", "loader", "in_place"]
Condition = Literal["ready", "unwritten", "damaged", "released"]
Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Location = Annotated[str, Meta(min_length=1, max_length=MAX_PATH)]


def checked(kind: type[T], *, strict: bool = True, **fields: Any) -> T:
    """A struct's constructor checks no limit. A scheduler's decoder does, and would end the server."""
    try:
        return convert(fields, kind, strict=strict)
    except ValidationError as error:
        raise UpdateRefused(f"The request is malformed: {error}.") from None


class Message(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request. A misspelt field is refused, where stock would drop it."""


class DiskSource(Message, tag="disk"):
    path: Location


class RingSource(Message, tag="shm"):
    address: Annotated[str, Meta(pattern=r"^liveweights-[0-9a-f]{32}\Z")]


class StreamSource(Message, tag="broadcast"):
    group: Label


class StoreSource(Message, tag="store"):
    url: Location
    version: Label


class PublishOptions(Message, kw_only=True, omit_defaults=True):
    """An update, apart from where its tensors come from. Defaults are not sent, so that older servers take it."""

    version: Label | None = None
    role: Role = "target"
    partial: bool = False
    in_flight: InFlight = "keep"
    base: Label | None = None
    """The digest that the deltas in this update were made against."""
    aliases: bool = True
    """False refuses the second names of tied tensors, which spares hashing the first for a comparison."""
    commit: bool = True
    """False stops after the vote, and leaves the decision to a commit or an abort."""
    transaction: Label | None = None
    owner: Label = "a publisher"
    canaries: Annotated[int, Meta(ge=0)] = 0
    """In a rolling commit with a check, how many servers commit before it. The status repeats this. Revision 2."""


class Publish(PublishOptions, kw_only=True):
    source: DiskSource | RingSource | StreamSource | StoreSource


class Commit(Message):
    transaction: Label


class Abort(Message):
    transaction: Label | None = None
    """Without one, whichever is open."""


class Rollback(Message):
    in_flight: InFlight = "keep"


class Pull(Message):
    version: Label | None = None
    """Without one, the newest."""
    store: Location | None = None
    """Without one, the store that the server follows."""
    in_flight: InFlight = "keep"


class Sleep(Struct):
    """The body of a stock route, so other fields are let through."""

    tags: list[Label] | None = None
    keep_weights: bool = False


class Wake(Struct):
    tags: list[Label] | None = None


class Join(Message, kw_only=True):
    """Form a group with a publisher, which is its rank 0."""

    group: Label
    address: Label
    port: Annotated[int, Meta(gt=0, lt=65536)]
    rank_offset: Annotated[int, Meta(gt=0, lt=2**20)]
    world_size: Annotated[int, Meta(gt=1, le=2**20)]
    backend: Literal["gloo", "nccl"]
    timeout: Seconds | None = None
    """For a gloo collective, where the server's own is too long to wait for a frozen member."""


class Relay(Message, kw_only=True):
    """Connect to a publisher, and pass its stream through a ring to the servers on this node."""

    address: Label
    port: Annotated[int, Meta(gt=0, lt=65536)]
    token: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    patience: Seconds
    """How long one reader may hold up the others."""


class SlimePull(Struct):
    source_dir: Location
    local_checkpoint_dir: Location
    target_version: Annotated[int, Meta(ge=0, lt=10**9)]


class PostProcess(Struct):
    restore_weights_before_load: bool = False
    post_process_quantization: bool = False


class OfRole(Message):
    role: Role = "target"


class Receipt(Struct, kw_only=True):
    version: str | None
    digest: str | None
    """None where the served values cannot be read back, as with quantized weights."""
    transaction: str
    role: Role = "target"
    staging: Method = "plan"
    tensors: int = 0
    ignored: list[str] = []
    delta: bool = False
    bytes_sent: int = 0
    seconds: float = 0.0
    staging_seconds: float = 0.0
    pause_seconds: float = 0.0
    failed: dict[str, str] = {}
    """By URL, why a server of a fleet was left out."""
    caught_up: list[str] = []
    """The servers that were sent whole weights after all: they were on another base, or missed the commit."""


class ModelStatus(Struct, kw_only=True):
    version: str | None
    digest: str | None
    manifest: str
    staging: Method
    commit: Literal["swap", "copy"]
    dummy: bool
    not_rewritten: int
    """How many tensors are older than the rest, after buckets that came outside a transaction."""


class State(Struct, kw_only=True):
    """What the ranks know."""

    models: dict[Role, ModelStatus]
    can_rollback: bool
    memory: dict[str, Literal["resident", "released"]]
    away: list[str]
    """The released tags that generation needs."""
    frees_memory: bool
    weights: Condition
    unwritten: list[str]
    """The first few."""
    unwritten_count: int
    groups: list[str]


class OpenTransaction(Struct, kw_only=True):
    id: str
    owner: str
    phase: str
    version: str | None
    seconds: float
    canaries: int = 0


class Following(Struct, kw_only=True):
    store: str
    newest: str | None = None
    behind: int | None = None
    error: str | None = None


class Status(State, kw_only=True):
    version: str | None
    digest: str | None
    unavailable: str | None
    """Why generation gets a 503, if it does."""
    transaction: OpenTransaction | None
    last: Receipt | None
    following: Following | None
    device: str
    tp_size: int
    dp_size: int
    host: str | None
    """Equal for the processes that can share a ring."""
    revision: int = 1
    """Of the protocol. A server refuses a request's fields that are newer than this."""

    @property
    def ranks(self) -> int:
        return self.tp_size * self.dp_size


class ManifestInfo(Struct, kw_only=True):
    tensors: dict[str, tuple[tuple[int, ...], str]]
    """The shape and the served dtype of each tensor."""
    optional: list[str] = []
    ignored: list[str] = []
    aliases: dict[str, str] = {}
    strict: bool = True


class Digests(Struct, kw_only=True):
    """Read from serving memory."""

    tensors: dict[str, int | None]
    """None where the copies on two ranks differ. A tensor that cannot be read back is absent."""


class Done(Struct):
    message: str
    success: bool = True


class Failure(Struct, kw_only=True):
    message: str
    kind: str
    status_code: int
    success: bool = False
