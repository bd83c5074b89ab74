"""Where the `gpu` tests run: on a GPU or, with TRITON_INTERPRET=1, on the CPU in its place."""

import contextlib
import os
import threading
from unittest import mock

import pytest
import torch

from liveweights.core import table

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")]
GPU_OR_INTERPRETER = GPU[:1] if INTERPRETED else GPU
_INTERPRETER = threading.Lock()


def interpreting():
    """With the interpreter on, the CPU's tensors meanwhile go through the device's kernels."""
    if not INTERPRETED:
        return contextlib.nullcontext()
    from liveweights.core import device

    def alone(function, wrap=lambda result: result):
        def call(*arguments):
            with _INTERPRETER:  # Its state is global.
                return wrap(function(*arguments))

        return call

    scan, compare = alone(device.scan), alone(device.compare, table.Compared._make)
    exchange, swap = alone(device.exchange), alone(device.swap)
    compiled_copy = table.copy

    def copy(rows, place):
        """The sample behind a commit's `changed` has 2,048 rows, which would take the interpreter a minute."""
        return (scan if len(rows) < 1000 else compiled_copy)(rows, place)

    return mock.patch.multiple(table, scan=scan, copy=copy, compare=compare, exchange=exchange, swap=swap)


def sharing(device):
    """On the CPU, host memory meanwhile stands in for what CUDA IPC shares."""
    if torch.device(device).type != "cpu":
        return contextlib.nullcontext()
    from tests.gpu import host_runtime

    return host_runtime.installed()


def stall(device):
    """Queue a long wait on the current stream, so that whoever fails to wait for that stream reads old bytes."""
    if torch.device(device).type != "cpu":
        torch.cuda._sleep(200_000_000)
