"""One safetensors or `torch.save` file, mapped into memory, and the check that it did not change while it was read."""

import os
import weakref
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from liveweights.core import sigbus
from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused, first_line

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{
        f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Listed(msgspec.Struct):
    """A tensor in a safetensors header."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class MappedFile:
    """Owns a file's descriptor and mapping, in whichever process reads it. A page is read only when it is touched.

    While this object lives, `tensors` can be read whatever happens to the file, and `confirm` says whether what was
    read is right. Deleting the file, or renaming another over it, changes nothing.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_symlink() and not path.exists():
            raise UpdateRefused(f"{path} is a link to {path.resolve()}, which is gone.", Kind.FILE)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._opened = os.fstat(self._descriptor)
            load = _load_safetensors if path.suffix == ".safetensors" else _load_pickled
            # By its descriptor, since the path may lead to another file by now.
            self.tensors, storages = load(f"/proc/self/fd/{self._descriptor}", self._opened.st_size)
        except Exception as error:  # torch.load has many error types for a damaged file.
            message = f"{path} is cut short or is not a file of plain tensors ({first_line(error)})."
            raise UpdateRefused(message, Kind.FILE) from error
        self._watch = sigbus.Watch(storages) if storages else None

    @property
    def modified(self) -> int:
        return self._opened.st_mtime_ns

    def confirm(self) -> None:
        """Raises unless all that was read so far is what the file held when it was opened."""
        try:
            now = os.fstat(self._descriptor)
        except OSError as error:  # On NFS, after another host deleted it.
            raise UpdateRefused(f"{self.path} was lost while it was read: {error.strerror}.", Kind.FILE) from error
        if now.st_size < self._opened.st_size:
            what = "was cut short"
        elif (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self.modified):
            what = "was written to"
        elif self._watch and self._watch.faulted:
            what = "was cut short, or its disk failed,"
        else:
            return
        raise UpdateRefused(f"{self.path} {what} while it was read. Save each version under a new name.", Kind.FILE)


def _load_safetensors(path: str, size: int) -> tuple[dict[str, torch.Tensor], list[torch.UntypedStorage]]:
    """The safetensors library would read the header through a mapping of its own, which nothing could protect."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError(f"its header claims {length} of its {size} bytes")
        header = msgspec.json.decode(file.read(length))
    header.pop("__metadata__", None)
    listed = msgspec.convert(header, dict[str, _Listed])
    memory: Any = torch.UntypedStorage.from_file(path, shared=False, nbytes=size)
    tensors, end = {}, 0
    for name, each in sorted(listed.items(), key=lambda pair: pair[1].data_offsets):
        if each.dtype not in _DTYPES:
            raise ValueError(f"{name} has the unknown dtype {each.dtype}")
        # The header counts 4-bit values, and torch counts pairs of them.
        shape = (*each.shape[:-1], each.shape[-1] // 2) if each.dtype == "F4" else each.shape
        spec, start = Spec(shape, _DTYPES[each.dtype]), end
        end += spec.nbytes
        if each.data_offsets != (start, end) or 8 + length + end > size:
            raise ValueError(f"{name} does not lie where the header says")
        own = memory[8 + length + start : 8 + length + end]
        empty: Any = torch.empty(0, dtype=spec.dtype, device="cpu")  # Torch's annotations demand strides.
        tensors[name] = empty.set_(own, 0, spec.shape)
    if 8 + length + end != size:
        raise ValueError(f"its header accounts for {8 + length + end} of its {size} bytes")
    return tensors, [memory]


def _load_pickled(path: str, size: int) -> tuple[dict[str, torch.Tensor], list[torch.UntypedStorage]]:
    loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    tensors = {name: tensor.detach() for name, tensor in loaded.items()}
    storages = (tensor.untyped_storage() for tensor in tensors.values())
    return tensors, [each for each in storages if each.nbytes() and not each.resizable()]  # Others are on the heap.
