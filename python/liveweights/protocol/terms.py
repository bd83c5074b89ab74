"""The limits and the small types that requests and replies share."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

from msgspec import Meta, ValidationError, convert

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
MAX_EVENTS = 1000
MAX_REASON = 2000

SHOWN = 16
"""How many unwritten tensors a status names."""

WEIGHTS, KV_CACHE, CUDA_GRAPH = TAGS = ("weights", "kv_cache", "cuda_graph")

Role = Literal["target", "draft"]
InFlight = Literal["keep", "retract", "drain", "abort"]
Method = Literal["plan", "loader", "in_place"]
Engine = Literal["torch", "nixl"]
Step = Literal["gather", "encode", "send", "stage", "vote", "commit"]
"""The phases of a publish. The first three are the trainer's."""
EventKind = Literal["commit", "refusal", "abort", "expiry", "rollback", "removal", "sleep", "wake"]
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
