"""Real gloo ranks on loopback, which stay up to run many cases."""

import multiprocessing
import os
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# Slow to import, and none reads its rank from the environment then.
_PRELOADED = ["torch.distributed.fsdp", "torch._dynamo", "transformers.modeling_utils", "peft"]


class Ranks:
    def __init__(self, size=2, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.pipes, self.processes = [], []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (rank, size, listener.getsockname()[1], None if rank else listener, theirs, environment)
                self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self.processes[-1].start()
                self.pipes.append(ours)
                theirs.close()

    def run(self, function, *args, seconds=240):
        """What `function(*args)` returned on each rank, or "died"."""
        for pipe in self.pipes:
            pipe.send((function, args))
        results, failures = [], []
        for rank, pipe in enumerate(self.pipes):
            assert pipe.poll(seconds), f"rank {rank} hangs"
            try:
                failure, result = pipe.recv()
            except EOFError:
                failure, result = None, "died"
            results.append(result)
            failures += [f"rank {rank}: {failure}"] if failure else []
        assert not failures, "\n".join(failures)
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(rank, size, port, listener, pipe, environment):
    os.environ.update(
        environment,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        DS_ACCELERATOR="cpu",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    descriptor = listener and listener.detach()
    store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0, master_listen_fd=descriptor)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
