"""What a fleet serves, and how a server that starts later comes to serve the same."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors
from liveweights.protocol import Receipt, Role, Status
from liveweights.trainer.publisher import Publisher


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """A version: the checkpoint or a stored version, with `tensors` written over it."""

    label: str | None = None
    digest: str | None = None
    stored: tuple[str, str] | None = None
    """A label, and the store that has it."""
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    partial: bool = True

    @property
    def needs_checkpoint(self) -> bool:
        return self.partial and self.stored is None

    def is_on(self, status: Status, role: Role) -> bool:
        if self.label is None or role not in status.models:  # Nothing has been said of it.
            return True
        model = status.models[role]
        # Quantized weights have no digest.
        same_values = None in (self.digest, model.digest) or self.digest == model.digest
        return model.version == self.label and same_values and status.weights != "damaged"

    def send(self, publisher: Publisher, role: Role) -> list[Receipt]:
        receipts = [publisher.pull(*self.stored)] if self.stored else []
        if self.tensors:
            receipts.append(publisher.publish(self.tensors, self.label, self.partial, role))
        return receipts


class History:
    """As on a server: the version served, and the one before it until the next update starts to write."""

    def __init__(self, first: Recipe) -> None:
        self.current: dict[Role, Recipe] = {"target": first, "draft": Recipe()}
        self._before: dict[Role, Recipe] = {}

    @property
    def can_go_back(self) -> bool:
        return bool(self._before)

    def learn(self, status: Status) -> None:
        """The first server to start says what the checkpoint is."""
        if self.current["target"].label is None:
            digest = None if status.models["target"].dummy else status.digest
            self.current["target"] = Recipe(label=status.version, digest=digest)

    def copying(
        self, role: Role, manifest: Manifest, tensors: NamedTensors, copies: dict[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Pass the tensors on, and leave their values in `copies`: on the host, in the served names and dtypes."""
        # Fresh pages cost several times what the copy does, so those of the version before are used again.
        spare, live = dict(self._before.pop(role, Recipe()).tensors), self.current[role].tensors
        for name, tensor in tensors:
            for part, values in manifest.split(name, tensor):
                buffer = spare.pop(part, None)
                if buffer is None or buffer is live.get(part):
                    with torch.inference_mode(False):  # A later update may come from outside that mode.
                        buffer = torch.empty(values.shape, dtype=manifest.specs[part].dtype, device="cpu")
                copies[part] = buffer.copy_(values.detach())
            if manifest.spec(name) is None and name not in manifest.ignored:
                copies[name] = tensor.detach().to("cpu", copy=True)  # For a server that is not strict about names.
            yield name, tensor

    def published(self, receipt: Receipt, copies: Mapping[str, torch.Tensor], partial: bool) -> None:
        base = self.current[receipt.role] if partial else Recipe(partial=False)
        self._advance(receipt, replace(base, tensors={**base.tensors, **copies}))

    def stored(self, receipt: Receipt, store: str) -> None:
        self._advance(receipt, Recipe(stored=(str(receipt.version), store)))

    def rolled_back(self, receipt: Receipt) -> None:
        self._advance(receipt, self._before.get(receipt.role, Recipe()))

    def _advance(self, receipt: Receipt, recipe: Recipe) -> None:
        self._before = {receipt.role: self.current[receipt.role]}
        self.current[receipt.role] = replace(recipe, label=receipt.version, digest=receipt.digest)
