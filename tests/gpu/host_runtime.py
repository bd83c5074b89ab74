"""CUDA's runtime as far as `core.cuda` calls it, on host memory, so that all else of CUDA IPC runs without a GPU."""

import contextlib
import ctypes
import mmap
import os
import struct
from unittest import mock

from cuda.bindings import runtime

from liveweights.core import cuda
from liveweights.protocol import Gpu

OK, ERRORS = runtime.cudaError_t.cudaSuccess, runtime.cudaError_t
_HANDLE = struct.Struct("ii")


class HostRuntime:
    """Its types and statuses are the real bindings'. A handle names a process and its descriptor of the memory."""

    cudaIpcMemHandle_t = runtime.cudaIpcMemHandle_t
    cudaIpcMemLazyEnablePeerAccess = runtime.cudaIpcMemLazyEnablePeerAccess

    def __init__(self):
        self.allocated, self.opened, self.calls = {}, {}, []

    def cudaSetDevice(self, index):
        return (OK,)

    def cudaGetLastError(self):
        return (OK,)

    def cudaMalloc(self, nbytes):
        self.calls.append("allocate")
        os.ftruncate(descriptor := os.memfd_create("device"), nbytes)
        return OK, _mapped(descriptor, self.allocated)

    def cudaFree(self, address):
        return _unmapped(*self.allocated.pop(address))

    def cudaIpcGetMemHandle(self, address):
        handle = runtime.cudaIpcMemHandle_t()
        ctypes.memmove(handle.getPtr(), _HANDLE.pack(os.getpid(), self.allocated[address][0]), _HANDLE.size)
        return OK, handle

    def cudaIpcOpenMemHandle(self, handle, flags):
        self.calls.append("open")
        process, descriptor = _HANDLE.unpack(ctypes.string_at(handle.getPtr(), _HANDLE.size))
        return OK, _mapped(os.open(f"/proc/{process}/fd/{descriptor}", os.O_RDWR), self.opened)

    def cudaIpcCloseMemHandle(self, address):
        return _unmapped(*self.opened.pop(address))


@contextlib.contextmanager
def installed():
    """Meanwhile the CPU counts as a GPU."""
    host, gpus = HostRuntime(), [Gpu(uuid="the CPU", node="here", nccl_cumem=False)]
    with mock.patch.multiple(cuda, _runtime=lambda: host, has_runtime=lambda _: True, describe=lambda _: gpus):
        yield host


def _mapped(descriptor, mappings):
    memory = mmap.mmap(descriptor, 0)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    mappings[address] = descriptor, memory
    return address


def _unmapped(descriptor, memory):
    memory.close()
    os.close(descriptor)
    return (OK,)
