"""A copy of a model's weights in host memory."""

from collections.abc import Iterator, Mapping
from typing import Self

import torch

from liveweights.core import delta, pages
from liveweights.core.digest import MODULUS, tensor_digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec, as_bytes, as_tensor


class HostCopy(Mapping[str, torch.Tensor]):
    """Owns tensors on the host, by name, which stay as they are when the trainer changes its own.

    It lives in the trainer's process, and one thread uses it at a time. A name's memory is overwritten by its next
    values, because fresh pages cost several times what the copy does. `spare` is more memory to overwrite.
    """

    def __init__(self, spare: Mapping[str, torch.Tensor] | None = None) -> None:
        self._spare = dict(spare or {})
        self._tensors: dict[str, torch.Tensor] = {}
        self._digests: dict[str, int] = {}

    @classmethod
    def with_room_for(cls, specs: Mapping[str, Spec]) -> Self:
        """Empty, with memory for these tensors set aside in huge pages."""
        specs = {name: spec for name, spec in specs.items() if spec.nbytes}
        storages = zip(specs, pages.allocate([spec.nbytes for spec in specs.values()]), strict=True)
        with torch.inference_mode(False):
            return cls({name: as_tensor(as_bytes(storage), specs[name]) for name, storage in storages})

    def put(self, name: str, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Copy a tensor in, cast to `dtype`, and return the copy. If that fails, the name is absent."""
        spec = Spec(tuple(tensor.shape), dtype or tensor.dtype)
        self._digests.pop(name, None)
        memory = self._tensors.pop(name, self._spare.pop(name, None))
        if memory is None or Spec.of(memory) != spec:
            with torch.inference_mode(False):  # Memory made in that mode could not be overwritten outside it.
                memory = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        self._tensors[name] = memory.copy_(tensor.detach())
        return memory

    def put_all(self, tensors: NamedTensors, manifest: Manifest) -> list[tuple[str, torch.Tensor]]:
        """`put` each tensor in the dtype that is served, and return the copies."""
        return [(name, self.put(name, tensor, (manifest.spec(name) or tensor).dtype)) for name, tensor in tensors]

    def put_delta(self, name: str, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> bytes | None:
        """Like `put`, but return the delta from the old values: b"" if they are equal, None if no delta will do."""
        spec = Spec(tuple(tensor.shape), dtype or tensor.dtype)
        if name not in self._tensors or Spec.of(self._tensors[name]) != spec:
            self.put(name, tensor, dtype)
            return None
        before, memory = self.digest(name), self._tensors.pop(name)
        del self._digests[name]
        blob, gain = delta.encode_and_hash(name, memory, tensor.detach().to("cpu", spec.dtype).contiguous())
        self._tensors[name] = memory
        # If a bit has flipped here since `before` was taken, the delta would carry that error to whoever applies it.
        # The receiver could not tell, since the digest is linear. So the new values are hashed, and the sums compared.
        return blob if self.digest(name) == (before + gain) % MODULUS else None

    def adopt(self, tensors: NamedTensors) -> None:
        """Take over tensors that another `HostCopy` made, without copying them again."""
        for name, tensor in tensors:
            self._digests.pop(name, None)
            self._spare.pop(name, None)
            self._tensors[name] = tensor

    def digest(self, name: str) -> int:
        """The tensor's digest, which is computed once for each of its values."""
        if name not in self._digests:
            self._digests[name] = tensor_digest(name, self._tensors[name])
        return self._digests[name]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
