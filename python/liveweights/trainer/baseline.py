"""The publisher's copy of what it last sent, against which it finds the next changes."""

from collections.abc import Iterator

import torch

from liveweights.core import delta, digest, pages
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Patch, as_bytes, as_tensor
from liveweights.errors import Kind, UpdateRefused
from liveweights.transport.frames import Outgoing


class Baseline:
    """On the host, in the served dtypes. Its digest says whether a server holds the same, so it cannot go stale."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        specs = {name: spec for name, spec in manifest.specs.items() if spec.nbytes}
        storages = pages.allocate([spec.nbytes for spec in specs.values()])
        with torch.inference_mode(False):  # A later update may come from outside that mode.
            self._tensors = {
                name: as_tensor(as_bytes(s), spec) for (name, spec), s in zip(specs.items(), storages, strict=True)
            } | {name: torch.empty(s.shape, dtype=s.dtype) for name, s in manifest.specs.items() if not s.nbytes}
        self._digests: dict[str, int] = {}
        self._sent: list[str] = []

    @property
    def digest(self) -> str | None:
        required = self.manifest.required
        return digest.total(self._digests[name] for name in required) if required <= self._digests.keys() else None

    def advance(self, tensors: NamedTensors, as_delta: bool) -> Iterator[Outgoing | Patch]:
        """Take on the new values, and yield what carries a server from the old ones to them."""
        sent_as: dict[str, str] = {}
        self._sent = []
        for name, tensor in tensors:
            parts = self.manifest.split(name, tensor)
            if not parts:
                yield Outgoing(name, tensor, tensor.dtype)
                continue
            for part, values in parts:
                before = self._digests.pop(part, None)
                item = self._take(part, values, before if as_delta and part in self.manifest.required else None)
                if sent_as.setdefault(part, name) != name and before != self._digests[part]:
                    raise UpdateRefused(
                        f"{name} and {sent_as[part]} are tied in this model, but their values differ.", Kind.TIED
                    )
                self._sent.append(part)
                yield item

    def whole(self, everything: bool) -> Iterator[Outgoing]:
        """For a server on another base: what `advance` last took, or with `everything` all that it ever did."""
        names = dict.fromkeys(self._digests if everything else self._sent)
        return (Outgoing(name, self._tensors[name], self._tensors[name].dtype) for name in names)

    def _take(self, name: str, values: torch.Tensor, base: int | None) -> Outgoing | Patch:
        """As a delta if there is a `base`, which is the digest of the kept values."""
        kept = self._tensors[name]
        if base is None or not kept.numel():
            kept.copy_(values.detach())
        else:
            blob, gain = delta.encode_and_hash(name, kept, values.to("cpu", kept.dtype).contiguous())
            if blob is not None:
                self._digests[name] = (base + gain) % digest.MODULUS
                return Patch(name, self.manifest.specs[name], blob)
        self._digests[name] = digest.tensor_digest(name, kept)
        return Outgoing(name, kept, kept.dtype)
