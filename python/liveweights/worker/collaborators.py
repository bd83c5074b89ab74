"""What the manager needs of SGLang's scheduler. `server` implements it, and it is called on the scheduler's thread."""

from typing import Any, Protocol

from liveweights import ops
from liveweights.protocol import Role
from liveweights.transport.groups import Form


class Generation(Protocol):
    """The scheduler's requests and caches."""

    def settle(self, retract: bool) -> None:
        """Wait for the device, and optionally send the running requests back to the queue without their KV."""

    def switched(self, role: Role, commit: ops.Commit) -> None:
        """The weights have changed: fence old prefixes, change the label and flush."""

    def relabel(self, version: str) -> None:
        """Label the tokens that are generated from now on."""

    def evict(self, is_held: bool, unavailable: str | None) -> None:
        """If generation is held or paused, end every request: with a 503 that says `unavailable`, or as aborted."""

    def load(self) -> dict[str, int]:
        """The counts that /get_load reports."""

    def observe(self, source: str, seconds: float) -> None:
        """Add an update to SGLang's own metric."""


class Runners(Protocol):
    """The parts of stock's routes that SGLang's model runners go on doing."""

    @property
    def form_group(self) -> Form: ...

    def require_updatable(self) -> None: ...

    def check(self, op: ops.Check) -> dict[str, Any] | None: ...

    def read_tensor(self, name: str, rows: int) -> list[Any] | None: ...

    def save_sharded(self, params: dict[str, Any]) -> None: ...

    def save_remote(self, params: dict[str, Any]) -> None: ...
