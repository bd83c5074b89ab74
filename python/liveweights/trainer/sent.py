"""The publisher's copy of the weights that it last sent, against which it makes deltas."""

from collections.abc import Collection
from typing import NamedTuple

from liveweights.core.digest import total
from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest


class LastSent(NamedTuple):
    """One model's copy, which the sending thread overwrites with each update.

    It lacks the tensors that were left out as frozen. The digest is a sum, so a receipt shows their share of it.
    """

    manifest: Manifest
    tensors: HostCopy
    frozen: frozenset[str] = frozenset()
    frozen_digest: int = 0

    @classmethod
    def empty(cls, manifest: Manifest) -> "LastSent":
        required = {name: spec for name, spec in manifest.specs.items() if name in manifest.required}
        return cls(manifest, HostCopy.with_room_for(required))

    @property
    def absent(self) -> frozenset[str]:
        return self.manifest.required.difference(self.tensors)

    def digest(self) -> str | None:
        """As a server with these weights would report it. None while the share of an absent tensor is unknown."""
        if (absent := self.absent) and absent != self.frozen:
            return None
        return total([*map(self.tensors.digest, self.manifest.required - absent), self.frozen_digest if absent else 0])

    def after_frozen_update(self, sent: Collection[str], served_digest: str) -> "LastSent":
        if self.digest() == served_digest:
            return self
        tensors, frozen = self.tensors, self.manifest.required.difference(sent)
        if not frozen.isdisjoint(tensors):  # An earlier update left them here, and the servers now have other values.
            tensors = HostCopy()
            tensors.adopt((name, tensor) for name, tensor in self.tensors.items() if name not in frozen)
        rest = int(served_digest, 16) - sum(map(tensors.digest, self.manifest.required - frozen))
        return LastSent(self.manifest, tensors, frozen, rest)
