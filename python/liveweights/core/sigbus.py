"""Lets a process survive reading a mapped file that was cut short, or whose disk failed.

The kernel answers such a read with SIGBUS, in whichever thread and library made it. For a watched mapping, the handler
here puts zeros in the mapping's place and notes that it did, so the read goes on and its owner refuses the result.
Any other SIGBUS goes to the handler that was there before. The handler is compiled, since Python cannot run in one.
"""

import collections
import ctypes
import functools
import mmap
import signal
import threading
import weakref
from typing import Any

import llvmlite.binding  # type: ignore[import-untyped]
import numpy as np
import torch
from llvmlite import ir
from numba import carray, cfunc, types
from numba.extending import intrinsic

from liveweights.core.kernels import pointer
from liveweights.errors import Kind, UpdateRefused

MAX_MAPPINGS = 1 << 14

# Linux's values and layouts, alike on x86-64 and ARM64. `struct sigaction` is taken as 64-bit words.
_ACTION_WORDS, _HANDLER, _FLAGS = 19, 0, 17
_SA_SIGINFO, _SA_ONSTACK = 0x4, 0x08000000
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10 | 0x4000  # MAP_FIXED and MAP_NORESERVE
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_START, _STOP, _FAULTED = range(3)

# All that the handler sees: the earlier handler's `struct sigaction`, then a row for each mapping.
_STATE = np.zeros(_ACTION_WORDS + 3 * MAX_MAPPINGS, np.int64)
_earlier, _rows = _STATE[:_ACTION_WORDS], _STATE[_ACTION_WORDS:].reshape(-1, 3)
_free_rows = collections.deque(range(MAX_MAPPINGS))
_installing = threading.Lock()
_libc = ctypes.CDLL(None)

_mmap = types.ExternalFunction("mmap", types.int64(types.int64, types.int64, *[types.intc] * 3, types.int64))
_sigaction = types.ExternalFunction("sigaction", types.intc(types.intc, types.int64, types.int64))
_raise = types.ExternalFunction("raise", types.intc(types.intc))


class Watch:
    """Protects one file's mapping for as long as this object lives. Any thread may use it."""

    def __init__(self, storages: list[torch.UntypedStorage]) -> None:
        """`storages` are all parts of one mapping."""
        _install()
        if not _free_rows:
            raise UpdateRefused(f"A process reads at most {MAX_MAPPINGS} checkpoint files at once.", Kind.LIMIT)
        self._row = _free_rows.popleft()
        # The finalizer holds the storages, so that their addresses are not reused while the row names them.
        weakref.finalize(self, _forget, self._row, storages)
        _rows[self._row, _START] = min(each.data_ptr() for each in storages) // mmap.PAGESIZE * mmap.PAGESIZE
        _rows[self._row, _STOP] = max(each.data_ptr() + each.nbytes() for each in storages)
        _rows[self._row, _STOP] += -_rows[self._row, _STOP] % mmap.PAGESIZE

    @property
    def faulted(self) -> bool:
        """Whether a read failed, so that the mapping now holds zeros."""
        return bool(_rows[self._row, _FAULTED])


def _forget(row: int, storages: object) -> None:
    _rows[row, _STOP] = _rows[row, _FAULTED] = 0
    _free_rows.append(row)


def _install() -> None:
    """Done for every mapping, since `faulthandler` or another library may have replaced the handler meanwhile."""
    with _installing:
        ours, found = np.zeros((2, _ACTION_WORDS), np.int64)
        ours[_HANDLER], ours[_FLAGS] = _compiled_handler().address, _SA_SIGINFO | _SA_ONSTACK
        _libc.sigaction(signal.SIGBUS.value, ours.ctypes, found.ctypes)
        if found[_HANDLER] != ours[_HANDLER]:
            _earlier[:] = found


@functools.cache
def _compiled_handler() -> Any:
    llvmlite.binding.add_symbol("liveweights_sigbus_state", _STATE.ctypes.data)
    return cfunc(types.void(types.intc, types.int64, types.int64), cache=True)(_handle)


@intrinsic
def _state_address(typing_context: Any) -> Any:
    """Through a symbol, because compiled code is cached on disk and the address differs in each process."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        state = ir.GlobalVariable(builder.module, ir.IntType(64), "liveweights_sigbus_state")
        return builder.ptrtoint(state, ir.IntType(64))

    return types.int64(), generate


def _handle(number: Any, info: Any, context: Any) -> None:
    state = _state_address()
    rows = carray(pointer(state + 8 * _ACTION_WORDS), (MAX_MAPPINGS, 3), np.int64)
    is_fault = carray(pointer(info), 3, np.int32)[2] > 0  # si_code, which is not positive after a kill().
    address = carray(pointer(info), 3, np.int64)[2]  # si_addr
    for row in range(MAX_MAPPINGS if is_fault else 0):
        start, stop = rows[row, _START], rows[row, _STOP]
        if start <= address < stop:
            rows[row, _FAULTED] = 1
            if _mmap(start, stop - start, _READ_WRITE, _ZEROS, -1, 0) == start:
                return
    # Put the earlier handler back, for the faulting instruction to meet when it runs again.
    _sigaction(number, state, 0)
    carray(pointer(state), _ACTION_WORDS, np.int64)[_HANDLER] = (
        0  # If that one hands back to this, the default follows.
    )
    if not is_fault:
        _raise(number)
