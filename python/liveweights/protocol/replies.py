"""The bodies of replies. A client ignores the fields that it does not know."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from liveweights.errors import printable
from liveweights.protocol.terms import SHOWN, TAGS, Condition, Method, Role, how_to_resume, worst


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
    """None after a write that was not hashed, such as a custom loader's."""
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
    changed: float | None = None
    """The share of the first rank's 16-bit words that differ from the old ones. None if it was not compared."""
    phases: dict[str, float] = {}
    """Seconds, by `Step`. A publisher's add up to `seconds`, and a server's own receipt has the last three."""
    slowest: str | None = None
    """The URL of the server that took longest to stage, vote and commit. `phases` has its times."""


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
    nbytes: int = 0
    """What an update can change on the first rank, and so the size of its shadow."""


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
    journal_room: int = 0
    """The most bytes that one update's journal may take on the first rank."""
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
    quantization: str | None = None
    """SGLang's name for it, such as fp8."""
    revision: int = 1
    """Of the protocol. A server refuses a request's fields that are newer than this."""

    @property
    def has_revision_3(self) -> bool:
        """It brought adapters, the direct transport, notes for the history, and the ring's larger and GPU slots."""
        return self.revision >= 3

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


class Event(Struct, kw_only=True):
    """One entry of a server's history."""

    kind: str
    """An `EventKind`, or one that a newer server has added."""
    time: float
    """In seconds since 1970, by the server's clock."""
    owner: str
    """Who asked for it."""
    version: str | None = None
    """What a commit or a rollback made the server serve, or what a failed update would have."""
    digest: str | None = None
    role: Role = "target"
    adapter: str | None = None
    transaction: str | None = None
    nbytes: int = 0
    changed: float | None = None
    """As in a `Receipt`."""
    pause_seconds: float = 0.0
    error: str | None = None
    """A refusal's `Kind`."""
    reason: str = ""
    unchanged: bool = False
    """The commit brought the very weights that were served before it."""
    label_reused: bool = False
    """The commit's label has named other weights before."""
    server: str | None = None
    """`Publisher.history` fills in the URL."""

    def __str__(self) -> str:
        """One line, whatever a label holds."""
        model = f"the adapter {self.adapter!r}" if self.adapter else "the draft" if self.role == "draft" else None
        facts = [
            model,
            self.version is not None and f"version {self.version!r}",
            self.digest and f"digest {self.digest}",
            self.nbytes and f"{self.nbytes / 1e6:.1f} MB",
            self.changed and f"{100 * self.changed:.3g}% changed",
            self.unchanged and "NOTHING CHANGED",
            self.label_reused and "LABEL REUSED for other weights",
            self.pause_seconds and f"paused {self.pause_seconds * 1000:.1f} ms",
            f"by {self.owner}",
        ]
        line = f"{self.kind}{f' ({self.error})' if self.error else ''}: {', '.join(map(str, filter(None, facts)))}."
        return printable(f"{line} {self.reason}".strip())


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
