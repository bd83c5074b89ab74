"""A trainer in a process of its own, since neither CUDA IPC nor NCCL reaches from a process to itself."""

import contextlib
import multiprocessing
import os
import signal
import socket
from datetime import timedelta

import torch
from torch.distributed import PrefixStore, TCPStore

from liveweights import ops
from liveweights.protocol import DeviceRingSource, Join, RingSource, StreamSource
from liveweights.transport import device_ring
from liveweights.transport.broadcast import StreamSender
from liveweights.transport.frames import Outgoing, Packer
from liveweights.transport.groups import form_group, form_own
from liveweights.transport.ring import Ring, RingSender
from liveweights.worker.sources import Sources
from tests import toy
from tests.gpu.places import sharing, stall
from tests.worker.world import Given

SECONDS = 60


class Trainer:
    """Holds `toy.weights` in float32 on `device`, and sends them to a `World` of one rank."""

    def __init__(self, device, hidden=64, slot_bytes=device_ring.SLOT_BYTES):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, str(device), hidden, slot_bytes), daemon=True)
        self.process.start()
        theirs.close()

    def join(self, world, backend):
        self._pipe.send({"backend": backend})
        join, groups = self._hear(), world.schedulers[0].manager.sources.groups
        groups.join(join, 1, form_own)

    def stage(self, world, transport, seed, *, stalls=False, dies=False):
        """Into the world's open transaction. With `dies` it is killed before its last tensor."""
        self._pipe.send({"transport": transport, "seed": seed, "stalls": stalls, "dies": dies})
        source, sources = self._hear(), world.schedulers[0].manager.sources
        world.call(ops.Stage(Given(lambda transaction: Sources.stage(sources, source, transaction))))
        assert self._hear() == transport

    def close(self):
        self.process.kill()
        self.process.join()

    def _hear(self):
        assert self._pipe.poll(2 * SECONDS), "The trainer is silent."
        return self._pipe.recv()


def _serve(pipe, device, hidden, slot_bytes):
    device, device_ring.SLOT_BYTES, held = torch.device(device), slot_bytes, {}
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with sharing(device):
        on_host, on_device, group = Ring(), device_ring.DeviceRing(device), None
        while True:
            if "backend" in (order := pipe.recv()):
                group = _form(pipe, order["backend"])
                continue
            if (seed := order["seed"]) not in held:
                held[seed] = {name: each.to(device).float() for name, each in toy.weights(seed, hidden).items()}
            with contextlib.ExitStack() as stack:
                if (transport := order["transport"]) == "broadcast":
                    sink = StreamSender(group, SECONDS)
                    pipe.send(StreamSource(group=group.name))
                else:
                    is_ipc = transport == "ipc"
                    sink = (
                        device_ring.DeviceSender(on_host, on_device, SECONDS)
                        if is_ipc
                        else RingSender(on_host, SECONDS)
                    )
                    stack.callback(sink.close)
                    pipe.send((DeviceRingSource if is_ipc else RingSource)(address=sink.address))
                    sink.accept(lambda: 1)
                    transport = "ipc" if is_ipc and sink.on_device else "shm"
                packer = Packer(sink)
                for name, tensor in held[seed].items():
                    if order["stalls"]:
                        stall(device)
                    if order["dies"] and name == toy.NORM:
                        os.kill(os.getpid(), signal.SIGKILL)
                    packer.add(Outgoing(name, tensor, torch.bfloat16))
                packer.finish(None)
            pipe.send(transport)


def _form(pipe, backend):
    listener = socket.create_server(("127.0.0.1", 0))
    port, limit = listener.getsockname()[1], timedelta(seconds=SECONDS)
    store = TCPStore("127.0.0.1", port, 2, True, limit, wait_for_workers=False, master_listen_fd=listener.detach())
    join = Join(group="g", address="127.0.0.1", port=port, rank_offset=1, world_size=2, backend=backend, connect=True)
    pipe.send(join)
    return form_group(join, PrefixStore(join.group, store), 0, SECONDS)
