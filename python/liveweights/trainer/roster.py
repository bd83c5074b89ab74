"""The servers that take part in one call: asking them all at once, and keeping track of those that drop out."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable
from liveweights.protocol import Status
from liveweights.trainer.client import Server
from liveweights.transport.threads import spawn

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)
Targets = Mapping[Server, Status]

COLLATERAL = (Kind.SENDER, Kind.GROUP)
"""The kinds of error that a sound server gives when another one breaks the stream."""
_SHOWN = 4


def attempt(work: Callable[..., T], *arguments: Any) -> T | LiveWeightsError:
    try:
        return work(*arguments)
    except LiveWeightsError as error:
        return error


def each(servers: Iterable[Server], work: Callable[[Server], T]) -> dict[Server, T | LiveWeightsError]:
    """All at once. The last runs on this thread, so a lone server costs no other."""
    servers = list(servers)
    others = {server: spawn(attempt, work, server) for server in servers[:-1]}
    last = {server: attempt(work, server) for server in servers[-1:]}
    return {server: call.result() for server, call in others.items()} | last


def poll(servers: Iterable[Server], timeout: float) -> dict[Server, Status | LiveWeightsError]:
    return each(servers, lambda server: server.call("/weight_status", {}, Status, timeout))


def commonest(values: Iterable[H]) -> H | None:
    """Of those that are as common, the first."""
    return next((value for value, _ in Counter(values).most_common(1)), None)


@dataclass(kw_only=True)
class Roster:
    servers: list[Server]
    needed: int
    timeout: float
    patience: float
    """How long one server may hold up the others."""
    failed: dict[Server, LiveWeightsError] = field(default_factory=dict)

    @property
    def spare(self) -> int:
        """How many more may fail."""
        return len(self.servers) - len(self.failed) - self.needed

    @property
    def reasons(self) -> dict[str, str]:
        return {server.url: str(error) for server, error in self.failed.items()}

    def statuses(self) -> dict[Server, Status]:
        return self.sift(poll((server for server in self.servers if server not in self.failed), self.patience))

    def ask(
        self, servers: Iterable[Server], path: str, body: Any, reply: type[T], timeout: float | None = None
    ) -> dict[Server, T]:
        return self.sift(each(servers, lambda server: server.call(path, body, reply, timeout)))

    def sift(self, answers: Mapping[Server, T | LiveWeightsError]) -> dict[Server, T]:
        """Note the failures, and return the rest."""
        self.failed.update((s, answer) for s, answer in answers.items() if isinstance(answer, LiveWeightsError))
        return {s: answer for s, answer in answers.items() if not isinstance(answer, LiveWeightsError)}

    def require(self, note: str = "") -> None:
        if self.spare < 0:
            raise self.blame(note)

    def blame(self, note: str = "") -> LiveWeightsError:
        """An error of the kind of the first cause, which names the servers at fault."""
        if not self.failed:
            return ServerUnavailable(f"This call needs {self.needed} or more servers, and has {len(self.servers)}.")
        causes = {s: error for s, error in self.failed.items() if error.kind not in COLLATERAL} or self.failed
        first = next(iter(causes.values()))
        if len(self.servers) == 1:
            return first
        lines = [str(error) if s.url in str(error) else f"{s.url}: {error}" for s, error in causes.items()]
        more = [f"And {len(lines) - _SHOWN} more."] if len(lines) > _SHOWN else []
        head = f"{len(causes)} of {len(self.servers)} servers failed. {note}".strip()
        return type(first)("\n".join([head, *lines[:_SHOWN], *more]), first.kind)
