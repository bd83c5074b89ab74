"""The state of a rank's memory and weights, and what each state allows.

    ready ──release──▶ released ──resume──▶ unwritten ──every tensor written──▶ ready
      └─a write in place fails─▶ damaged ──every tensor written──▶ ready

Weights that were kept over a release come back in the state that they had.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.protocol import Condition, Role, State

WEIGHTS, KV_CACHE, CUDA_GRAPH = TAGS = ("weights", "kv_cache", "cuda_graph")
_WORST_LAST: tuple[Condition, ...] = ("ready", "unwritten", "damaged", "released")
SHOWN = 16


@dataclass(kw_only=True)
class Memory:
    released: set[str] = field(default_factory=set)
    """Changed in place and equally on all ranks, since SGLang's DP attention holds this same set."""
    unwritten: dict[Role, set[str]] = field(default_factory=dict)
    damaged: set[Role] = field(default_factory=set)

    @property
    def condition(self) -> Condition:
        if WEIGHTS in self.released:
            return "released"
        return "damaged" if self.damaged else "unwritten" if self.unwritten else "ready"

    def to_release(self, tags: Sequence[str] | None) -> list[str]:
        return [tag for tag in parse_tags(tags) if tag not in self.released]

    def to_resume(self, tags: Sequence[str] | None) -> list[str]:
        return [tag for tag in parse_tags(tags) if tag in self.released]

    def require_weights(self) -> None:
        if WEIGHTS in self.released:
            raise Conflict(f"The weights are released. {_how_to_resume([WEIGHTS])}", Kind.ASLEEP)

    def lose(self, role: Role, names: Iterable[str], *, damaged: bool) -> None:
        self.unwritten[role] = set(names)
        (self.damaged.add if damaged else self.damaged.discard)(role)

    def wrote(self, role: Role, names: Iterable[str]) -> None:
        if role in self.unwritten:
            self.unwritten[role].difference_update(names)
            if not self.unwritten[role]:
                del self.unwritten[role]
                self.damaged.discard(role)


def parse_tags(tags: Sequence[str] | None) -> list[str]:
    if unknown := [repr(tag[:80]) for tag in tags or () if tag not in TAGS]:
        raise UpdateRefused(f"Unknown tag {some(unknown)}; expected any of {', '.join(TAGS)}.", Kind.TAG)
    return [tag for tag in TAGS if not tags or tag in tags]


def merge(states: Sequence[State]) -> State:
    """One state for several ranks or replicas, which is the worst of each thing."""
    first = states[0]
    models = {
        role: msgspec.structs.replace(
            model,
            digest=model.digest if all(state.models[role].digest == model.digest for state in states) else None,
            not_rewritten=max(state.models[role].not_rewritten for state in states),
        )
        for role, model in first.models.items()
    }
    return State(
        models=models,
        can_rollback=all(state.can_rollback for state in states),
        memory={tag: min(state.memory[tag] for state in states) for tag in TAGS},
        away=[tag for tag in TAGS if any(tag in state.away for state in states)],
        frees_memory=first.frees_memory,
        weights=max((state.weights for state in states), key=_WORST_LAST.index),
        unwritten=sorted({name for state in states for name in state.unwritten})[:SHOWN],
        unwritten_count=max(state.unwritten_count for state in states),
        groups=[group for group in first.groups if all(group in state.groups for state in states)],
    )


def why_unavailable(state: State) -> str | None:
    """None when generation may run."""
    reasons = [f"Released: {', '.join(state.away)}. {_how_to_resume(state.away)}"] if state.away else []
    if state.unwritten_count:
        cause = {"damaged": "damaged by a failed write in place", "unwritten": "resumed but not reloaded"}
        more = state.unwritten_count - len(state.unwritten)
        reasons.append(
            f"The weights are {cause.get(state.weights, 'gone')}. Unwritten: {', '.join(state.unwritten)}"
            f"{f' and {more} more' if more > 0 else ''}. Send them with Publisher.publish() or any update route."
        )
    return " ".join(reasons) or None


def _how_to_resume(tags: Sequence[str]) -> str:
    return f"Call Publisher.wake(), or /resume_memory_occupation with the tags {', '.join(tags)}."
