"""The bodies of requests."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from liveweights.protocol.terms import MAX_REASON, MAX_SECONDS, Engine, InFlight, Label, Location, Role, Seconds, Step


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


class RefusalNote(Message, kw_only=True, omit_defaults=True):
    """The body of /note_weight_refusal: an update that its publisher refused to send. Revision 3."""

    transaction: Label
    owner: Label
    kind: Label
    reason: Annotated[str, Meta(max_length=MAX_REASON)]
    version: Label | None = None
    role: Role = "target"
    adapter: Label | None = None


class PhasesNote(Message):
    """The body of /note_weight_phases: the seconds of a publish that only its trainer can know. Revision 3."""

    phases: dict[Step, Annotated[float, Meta(ge=0, le=MAX_SECONDS)]]
