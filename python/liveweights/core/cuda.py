"""What torch does not offer of CUDA: a stream outside its pool, and memory that another process can map."""

import ctypes
import functools
import importlib
import importlib.util
import os
import weakref
from pathlib import Path
from typing import Any

import torch

from liveweights.core.tensors import as_bytes
from liveweights.protocol import Gpu

HANDLE_BYTES = 64


class CudaFailed(RuntimeError):
    """A call to CUDA's runtime returned an error."""


def has_runtime(device: torch.device) -> bool:
    """ROCm's devices are called "cuda" too. The bindings come with torch's own CUDA wheels, but not with all builds."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and all(importlib.util.find_spec(name) for name in ("cuda", "cuda.bindings"))


@functools.cache
def describe(device: torch.device) -> list[Gpu]:
    """This process on this device, as a status lists it: nothing unless the device is a GPU."""
    if device.type != "cuda":
        return []
    # Unless told otherwise, NCCL uses cuMem wherever CUDA 12 supports it, and ROCm's library does not.
    cumem = os.environ.get("NCCL_CUMEM_ENABLE", "0" if torch.version.hip else "1") != "0"
    node = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return [Gpu(uuid=str(torch.cuda.get_device_properties(device).uuid), node=node, nccl_cumem=cumem)]


def new_stream(device: torch.device) -> Any:
    """A stream that nobody else gets. Torch hands out the same 32 in turn, to SGLang's forward steps among others."""
    if not has_runtime(device):
        return torch.get_device_module(device).Stream()
    # Without the flag it would wait for the default stream, and hold that up.
    stream = _call(device, "cudaStreamCreateWithFlags", _runtime().cudaStreamNonBlocking)
    return torch.cuda.ExternalStream(int(stream), device)


def synchronize(device: torch.device) -> None:
    """Wait for this thread's stream."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def allocate_shared(nbytes: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
    """Bytes on the device, and the handle by which other processes map them. They go with their last view.

    They are not torch's. Its expandable segments and the memory saver's regions have no such handle, and it keeps
    memory that it has shared for as long as a reader that died has not given it back.
    """
    address = int(_call(device, "cudaMalloc", nbytes))
    memory = _adopt(address, nbytes, device, "cudaFree")
    handle = _call(device, "cudaIpcGetMemHandle", address)
    return memory, ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def open_shared(handle: bytes, nbytes: int, device: torch.device) -> torch.Tensor:
    """Map another process's bytes until their last view goes. From another GPU, `device` reads them as a peer."""
    opaque = _runtime().cudaIpcMemHandle_t()
    ctypes.memmove(opaque.getPtr(), handle.ljust(HANDLE_BYTES), HANDLE_BYTES)
    address = _call(device, "cudaIpcOpenMemHandle", opaque, _runtime().cudaIpcMemLazyEnablePeerAccess)
    return _adopt(int(address), nbytes, device, "cudaIpcCloseMemHandle")


def _adopt(address: int, nbytes: int, device: torch.device, release: str) -> torch.Tensor:
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    weakref.finalize(storage, _call, device, release, address).atexit = False
    return as_bytes(storage)


def _call(device: torch.device, function: str, *arguments: Any) -> Any:
    runtime = _runtime()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        # Torch does not tell the runtime of device 0 on a new thread, which then has no context.
        status, *results = runtime.cudaSetDevice(device.index or 0)
        if not status:
            status, *results = getattr(runtime, function)(*arguments)
    if status:
        runtime.cudaGetLastError()  # Or torch would raise it after its next launch.
        raise CudaFailed(f"{function} failed on {device} with {status.name}")
    return results[0] if results else None


def _runtime() -> Any:
    return importlib.import_module("cuda.bindings.runtime")
