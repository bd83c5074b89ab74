"""What the manager needs of SGLang's scheduler. `server` implements it, and it is called on the scheduler's thread."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch

from liveweights import ops
from liveweights.core.peft import AdapterConfig
from liveweights.protocol import Role
from liveweights.transport.groups import Form


class Generation(Protocol):
    """The scheduler's requests and caches."""

    def settle(self, retract: bool, adapter: str | None = None) -> None:
        """Wait for the device, and optionally send the running requests, or an adapter's, back to the queue."""

    def switched(self, role: Role, commit: ops.Commit) -> None:
        """The weights have changed: fence old prefixes, change the label and flush."""

    def relabel(self, version: str) -> None:
        """Label the tokens that are generated from now on."""

    def evict(self, is_held: bool, unavailable: str | None) -> None:
        """If generation is held or paused, end every request: with a 503 that says `unavailable`, or as aborted."""

    def evict_adapter(self, name: str) -> None:
        """End an adapter's requests now, as aborted."""

    def load(self) -> dict[str, int]:
        """The counts that /get_load reports."""

    def observe(self, source: str, seconds: float) -> None:
        """Add an update to SGLang's own metric."""


class AdapterPool(Protocol):
    """SGLang's LoRA adapters, and their slots on the device. Modules go by the base checkpoint's names."""

    max_rank: int
    dtype: torch.dtype
    vocabulary: int
    layers: int

    def adapts(self, module: str) -> bool: ...

    def shape(self, module: str) -> tuple[int, int] | None:
        """Of the module's whole weight, if the layer knows it."""

    def pins(self, name: str, asked: bool) -> bool:
        """Whether the adapter will be pinned. Raises if it cannot be."""

    def prepare(self, name: str, tensors: Mapping[str, torch.Tensor], config: AdapterConfig) -> object:
        """On a helper thread, do all that can fail before `serve`. The tensors stay as they are from then on."""

    def serve(self, name: str, prepared: Any, pinned: bool) -> None:
        """Create or replace the adapter, and its slot's contents if it has one."""

    def drop(self, name: str) -> None: ...

    def copy_served(self, name: str) -> object:
        """A copy of the adapter's slot, or of what would be loaded into one."""

    def differences(self, served: Any, tensors: Mapping[str, torch.Tensor], config: AdapterConfig) -> set[str]:
        """On a helper thread, the names whose values that copy does not hold."""


class Runners(Protocol):
    """The parts of stock's routes that SGLang's model runners go on doing."""

    @property
    def form_group(self) -> Form: ...

    def require_updatable(self) -> None: ...

    def check(self, op: ops.Check) -> dict[str, Any] | None: ...

    def read_tensor(self, name: str, rows: int) -> list[Any] | None: ...

    def save_sharded(self, params: dict[str, Any]) -> None: ...

    def save_remote(self, params: dict[str, Any]) -> None: ...
