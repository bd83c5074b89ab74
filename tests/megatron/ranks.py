"""Gloo ranks that run Megatron-Core on a CPU. They are forked from one process, so that it is imported once."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import warnings
from pathlib import Path

import torch

from tests.gather import ranks


class MegatronRanks(ranks.Ranks):
    def __init__(self, size=4):
        context = multiprocessing.get_context("spawn")
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.parent = context.Process(target=_fork_ranks, args=(theirs,))
        self.parent.start()
        for pipe in theirs:
            pipe.close()

    def __exit__(self, *_):
        self.parent.terminate()
        self.parent.join()


def _fork_ranks(pipes):
    _import_megatron()
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        arguments = [(rank, len(pipes), port, None if rank else listener, pipe, {}) for rank, pipe in enumerate(pipes)]
        processes = [context.Process(target=ranks._serve, args=each) for each in arguments]
        for process in processes:
            process.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        multiprocessing.parent_process().join()
    finally:
        for process in processes:
            process.kill()


def _import_megatron():
    """With what it takes to run without a GPU or Transformer Engine."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1", UCX_NET_DEVICES="lo")
    sys.path.append(str(Path(sys.prefix) / "megatron"))
    sys.modules["flash_mla"] = None  # SGLang's copy can raise OSError, where Megatron expects ImportError.
    warnings.simplefilter("ignore")

    import mbridge  # noqa: F401
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    import liveweights.trainer.publisher  # noqa: F401
    import tests.megatron.models  # noqa: F401

    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.current_device = lambda: "cpu"
    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
