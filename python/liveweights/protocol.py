"""What a client and a server say to each other over HTTP."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

from msgspec import Meta, Struct, ValidationError, convert, structs

from liveweights.errors import Kind, UpdateRefused, some

T = TypeVar("T")

REVISION = 3

MAX_LABEL = 256
MAX_NAME = 1024
MAX_PATH = 4096
MAX_TENSORS = 1_000_000
MAX_BUCKET_BYTES = 64 << 30
MAX_GROUPS = 256
MAX_SECONDS = 7 * 86400

SHOWN = 16
"""How many unwritten tensors a status names."""

WEIGHTS, KV_CACHE, CUDA_GRAPH = TAGS = ("weights", "kv_cache", "cuda_graph")

Role = Literal["target", "draft"]
InFlight = Literal["keep", "retract", "drain", "abort"]
Method = Literal["plan", "loader", "in_place"]
Engine = Literal["torch", "nixl"]
Condition = Literal["ready", "unwritten", "damaged", "released"]
"""Of the weights, from the best to the worst."""
Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Location = Annotated[str, Meta(min_length=1, max_length=MAX_PATH)]


def checked(kind: type[T], *, strict: bool = True, **fields: Any) -> T:
    """A struct's constructor checks no limit. A scheduler's decoder does, and would end the server."""
    try:
        return convert(fields, kind, strict=strict)
    except ValidationError as error:
        raise UpdateRefused(f"The request is malformed: {error}.") from None


def parse_tags(tags: Sequence[str] | None) -> list[str]:
    """No tags mean all."""
    if unknown := [repr(tag[:80]) for tag in tags or () if tag not in TAGS]:
        raise UpdateRefused(f"Unknown tag {some(unknown)}; expected any of {', '.join(TAGS)}.", Kind.TAG)
    return [tag for tag in TAGS if not tags or tag in tags]


def how_to_resume(tags: Sequence[str]) -> str:
    return f"Call Publisher.wake(), or /resume_memory_occupation with the tags {', '.join(tags)}."


def worst(conditions: Iterable[Condition]) -> Condition:
    return max(conditions, key=get_args(Condition).index)


class Message(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request. A misspelt field is refused, where stock would drop it."""


class DiskSource(Message, tag="disk"):
    """A checkpoint, at a path that the server reads, or under a name on the hub."""

    path: Location


class RingSource(Message, tag="shm"):
    """A publisher's shared memory on the server's host."""

    address: Annotated[str, Meta(pattern=r"^liveweights-[0-9a-f]{32}\Z")]


class DeviceRingSource(RingSource, tag="cuda_ipc"):
    """The same, with an offer of slots on the publisher's GPU. Revision 3."""


class StreamSource(Message, tag="broadcast"):
    """A publisher's broadcast, on a group that the server has joined."""

    group: Label


class DirectSource(Message, tag="direct"):
    """Pieces from the trainer's ranks, the first `senders` of a group that the server has joined. Revision 3."""

    group: Label
    senders: Annotated[int, Meta(gt=0, lt=2**20)]
    serial: Label
    """Tells this update's keys in the group's store from those of others."""
    engine: Engine
    timeout: Seconds


class StoreSource(Message, tag="store"):
    """A version in a store."""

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
    adapter: Label | None = None
    """The LoRA adapter to create or replace, in place of the base's weights. Revision 3, like the next two."""
    adapter_config: dict[str, Any] | None = None
    """PEFT's adapter_config.json. Without one: that of the folder on disk, or else the one that is being served."""
    pinned: bool | None = None
    """Whether the adapter keeps its slot in the device pool. Without a value it stays as it is, or is not pinned."""


class Publish(PublishOptions, kw_only=True):
    """The body of /publish_weights."""

    source: DiskSource | RingSource | DeviceRingSource | StreamSource | DirectSource | StoreSource


class CommitRequest(Message):
    """The body of /commit_weight_update and /extend_weight_update."""

    transaction: Label


class AbortRequest(Message):
    """The body of /abort_weight_update."""

    transaction: Label | None = None
    """Without one, whichever is open."""


class RollbackRequest(Message, omit_defaults=True):
    """The body of /rollback_weights."""

    in_flight: InFlight = "keep"
    adapter: Label | None = None
    """Each adapter has a rollback of its own. Revision 3."""


class RemoveAdapter(Message):
    """The body of /remove_adapter. Revision 3."""

    adapter: Label
    in_flight: Literal["drain", "abort"] = "drain"


# The names under which these three were released.
Commit, Abort, Rollback = CommitRequest, AbortRequest, RollbackRequest


class Pull(Message, omit_defaults=True):
    """The body of /pull_weight_version."""

    version: Label | None = None
    """Without one, the newest."""
    store: Location | None = None
    """Without one, the store that the server follows."""
    in_flight: InFlight = "keep"
    adapter: Label | None = None
    """Pull a version of this adapter, and not of the base. Revision 3."""


class Sleep(Struct):
    """The body of a stock route, so other fields are let through."""

    tags: list[Label] | None = None
    keep_weights: bool = False


class Wake(Struct):
    """The body of /resume_memory_occupation, another stock route."""

    tags: list[Label] | None = None


class Join(Message, kw_only=True, omit_defaults=True):
    """Form a group with a publisher, which is its rank 0."""

    group: Label
    address: Label
    port: Annotated[int, Meta(gt=0, lt=65536)]
    rank_offset: Annotated[int, Meta(gt=0, lt=2**20)]
    world_size: Annotated[int, Meta(gt=1, le=2**20)]
    backend: Literal["gloo", "nccl"]
    timeout: Seconds | None = None
    """For a gloo collective, where the server's own is too long to wait for a frozen member."""
    connect: bool = False
    """Forming ends with a broadcast of one byte, by which NCCL connects. Revision 3."""


class Relay(Message, kw_only=True):
    """Connect to a publisher, and pass its stream through a ring to the servers on this node."""

    address: Label
    port: Annotated[int, Meta(gt=0, lt=65536)]
    token: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    patience: Seconds
    """How long one reader may hold up the others."""


class SlimePull(Struct):
    """The body of slime's /pull_weights."""

    source_dir: Location
    local_checkpoint_dir: Location
    target_version: Annotated[int, Meta(ge=0, lt=10**9)]


class PostProcess(Struct):
    """The body of slime's /post_process_weights."""

    restore_weights_before_load: bool = False
    post_process_quantization: bool = False


class OfRole(Message, omit_defaults=True):
    """The body of a request about one model."""

    role: Role = "target"
    adapter: Label | None = None
    """Revision 3, like the next."""
    adapter_config: dict[str, Any] | None = None
    """For /weight_manifest: what an adapter with this config has to hold. Without one, what the served one holds."""


class JournalSize(Struct, kw_only=True):
    """What a journal holds, on the first rank."""

    words: int = 0
    """The 16-bit words that differ between the old weights and the new."""
    nbytes: int = 0
    spilled_bytes: int = 0
    """Of the storages that changed too densely, and lie in a shadow."""


class Receipt(Struct, kw_only=True):
    """What a vote, a commit or a rollback has done."""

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
    adapter: str | None = None
    """If set, `version` and `digest` are this adapter's."""
    journal: JournalSize | None = None
    sent_by_rank: list[int] = []
    """The bytes that each trainer rank sent to servers."""
    received_by_rank: list[int] = []
    """The bytes that each server rank got, server after server in the publisher's order."""


class ModelStatus(Struct, kw_only=True):
    """What the target or the draft serves, and how it takes an update."""

    version: str | None
    digest: str | None
    manifest: str
    staging: Method
    commit: Literal["swap", "copy"]
    dummy: bool
    not_rewritten: int
    """How many tensors are older than the rest, after stock buckets without a begin that left some out."""


class AdapterStatus(Struct, kw_only=True):
    """What a LoRA adapter serves."""

    version: str | None
    digest: str | None
    """Of its tensors, so it does not cover `scale`. None after a verify that found other values in the pool."""
    rank: int
    scale: float
    """What B @ A is multiplied by."""
    pinned: bool = False
    can_rollback: bool = False


class LoraLimits(Struct, kw_only=True):
    """Which adapters a server can take. /weight_manifest gives the shapes."""

    max_rank: int
    target_modules: list[str]
    """The last parts of the checkpoint's module names, such as q_proj."""
    dtype: str


class Gpu(Struct, kw_only=True):
    """One process on one GPU. A sender chooses its transport by these."""

    uuid: str
    node: str
    nccl_cumem: bool
    """NCCL_CUMEM_ENABLE, which must be the same for the members of a group on one node."""


class State(Struct, kw_only=True):
    """What the ranks know of their weights and memory."""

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
    custom_loaders: list[str] = []
    gpus: list[Gpu] = []
    """One for each rank that runs on a GPU. Revision 3."""
    lora: LoraLimits | None = None
    """None on a server that takes no adapters."""
    adapters: dict[str, AdapterStatus] = {}
    journal: JournalSize | None = None
    """What is kept for the rollback. None on a server that stages into a shadow."""
    rollback_lost: bool = False
    """Whether an update that then failed has taken the memory of the last commit's rollback."""

    @staticmethod
    def merge(states: Sequence["State"]) -> "State":
        """One state for several ranks or replicas, which has the worst of each field."""
        first = states[0]
        models = {
            role: structs.replace(
                model,
                digest=model.digest if all(state.models[role].digest == model.digest for state in states) else None,
                not_rewritten=max(state.models[role].not_rewritten for state in states),
            )
            for role, model in first.models.items()
        }
        adapters = {
            name: structs.replace(
                adapter,
                digest=adapter.digest if all(other.digest == adapter.digest for other in copies) else None,
                can_rollback=all(other.can_rollback for other in copies),
            )
            for name, adapter in first.adapters.items()
            if len(copies := [state.adapters[name] for state in states if name in state.adapters]) == len(states)
        }
        return structs.replace(
            first,
            models=models,
            adapters=adapters,
            can_rollback=all(state.can_rollback for state in states),
            rollback_lost=any(state.rollback_lost for state in states),
            memory={tag: min(state.memory[tag] for state in states) for tag in TAGS},
            away=[tag for tag in TAGS if any(tag in state.away for state in states)],
            weights=worst(state.weights for state in states),
            unwritten=sorted({name for state in states for name in state.unwritten})[:SHOWN],
            unwritten_count=max(state.unwritten_count for state in states),
            groups=[group for group in first.groups if all(group in state.groups for state in states)],
            gpus=[gpu for state in states for gpu in state.gpus],
        )

    def why_unavailable(self) -> str | None:
        """None when generation may run."""
        reasons = [f"Released: {', '.join(self.away)}. {how_to_resume(self.away)}"] if self.away else []
        if self.unwritten_count:
            cause = {
                "damaged": "damaged by a failed write in place",
                "unwritten": "resumed but not reloaded, or repacked and only partly rewritten",
            }
            more = self.unwritten_count - len(self.unwritten)
            reasons.append(
                f"The weights are {cause.get(self.weights, 'gone')}. Unwritten: {', '.join(self.unwritten)}"
                f"{f' and {more} more' if more > 0 else ''}. Send them with Publisher.publish() or any update route."
            )
        return " ".join(reasons) or None


class OpenTransaction(Struct, kw_only=True):
    """A transaction, as a status shows it."""

    id: str
    owner: str
    phase: str
    version: str | None
    seconds: float
    canaries: int = 0
    adapter: str | None = None


class Following(Struct, kw_only=True):
    """How far a server is behind the store that it follows."""

    store: str
    newest: str | None = None
    behind: int | None = None
    error: str | None = None
    adapters: "dict[str, Following]" = {}
    """The same for each LoRA adapter in the store."""


class Status(State, kw_only=True):
    """The reply of /weight_status: the ranks' state, and what the front end knows."""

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
    dropped_vote: OpenTransaction | None = None
    """The last transaction that had voted here and then expired or was aborted, until the next commit or rollback."""
    revision: int = 1
    """Of the protocol. A server refuses a request's fields that are newer than this."""

    @property
    def ranks(self) -> int:
        return self.tp_size * self.dp_size


class ManifestInfo(Struct, kw_only=True):
    """A `core.manifest.Manifest`, as it travels."""

    tensors: dict[str, tuple[tuple[int, ...], str]]
    """The shape and the served dtype of each tensor."""
    optional: list[str] = []
    ignored: list[str] = []
    aliases: dict[str, str] = {}
    strict: bool = True
    config: dict[str, Any] = {}
    """The config.json that the server started with, and what its --json-model-override-args changed in that."""
    overrides: dict[str, Any] = {}


class Digests(Struct, kw_only=True):
    """Read from serving memory."""

    tensors: dict[str, int | None]
    """None where the copies on two ranks differ. A tensor that cannot be read back is absent."""


class Done(Struct):
    """The reply to a call that has only a message to give."""

    message: str
    success: bool = True


class Failure(Struct, kw_only=True):
    """An error, as it travels."""

    message: str
    kind: str
    status_code: int
    success: bool = False
