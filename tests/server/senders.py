"""Senders that call SGLang's stock weight routes as RL frameworks do. They need neither SGLang nor liveweights.

Each has `send(tensors, **fields)`, which makes one call and returns its reply, refused or not. `fields` go into the
request, and `ranks` counts the server's ranks over all replicas. Stock SGLang takes tensors and broadcasts only inside
`transaction(url)`, and has no IPC route on a CPU.
"""

import base64
import contextlib
import os
import pickle
import socket
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import httpx
import torch
import torch.distributed as dist
import zmq
from torch.distributed import distributed_c10d
from torch.multiprocessing import reductions

from tests.waiting import until

HOST = "127.0.0.1"
TIMEOUT = 300.0

_http = httpx.Client(timeout=TIMEOUT, trust_env=False, limits=httpx.Limits(keepalive_expiry=1))
_calls = ThreadPoolExecutor(32)


def post(url, route, **fields):
    return _http.post(url + route, json=fields)


def post_later(url, route, **fields):
    """A future of the reply, for a call that stays open while its caller sends the bytes."""
    return _calls.submit(post, url, route, **fields)


def succeeded(reply):
    if not reply.is_success:
        raise RuntimeError(f"{reply.request.url.path} answered {reply.status_code}: {reply.text}")
    return reply


@contextlib.contextmanager
def transaction(url, selector="all"):
    succeeded(post(url, "/begin_weight_update", selector=selector))
    yield
    succeeded(post(url, "/end_weight_update"))


def pairs(tensors):
    return list(tensors.items() if isinstance(tensors, Mapping) else tensors)


def buckets(tensors, count):
    """At most `count` runs of about as many tensors each."""
    tensors = pairs(tensors)
    count = min(count, len(tensors))
    return [tensors[len(tensors) * index // count : len(tensors) * (index + 1) // count] for index in range(count)]


def serialize(value, by_value=False):
    """A handle to shared memory, as a sender's GPU tensors travel, or the bytes themselves.

    The tensors move to shared memory, and must live until the reply. A handle is good for one rank.
    """
    if by_value:
        return pickle.dumps(value)
    # Torch's default, a file descriptor, opens only in a process that has the sender's authentication key.
    strategy = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        return bytes(ForkingPickler.dumps(value))
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)


@contextlib.contextmanager
def regaining_its_memory():
    """The shared memory that this process hands out in the block must come back."""

    def shared():
        return set(Path("/dev/shm").glob(f"torch_{os.getpid()}_*"))

    before = shared()
    handle = serialize(torch.zeros(1))
    assert shared() - before, "torch names its files differently, so this check sees none."
    pickle.loads(handle)
    yield
    until(lambda: shared() <= before, 20)


def flatten(tensors):
    """What slime serializes: the bytes of all tensors in one, and where each lies."""
    metadata, at = [], 0
    for name, tensor in pairs(tensors):
        span = {"start_idx": at, "end_idx": at + tensor.nbytes, "numel": tensor.nbytes}
        metadata.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **span))
        at += tensor.nbytes
    parts = [_bytes(tensor) for _, tensor in pairs(tensors)]
    return {"flattened_tensor": torch.cat(parts or [torch.empty(0, dtype=torch.uint8)]), "metadata": metadata}


class _Sender:
    def close(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


class TensorSender(_Sender):
    route = "/update_weights_from_tensor"

    def __init__(self, url, ranks=1, *, flattened=False, by_value=False):
        self.url, self.ranks, self.flattened, self.by_value = url, ranks, flattened, by_value

    def send(self, tensors, **fields):
        value = self._pack(tensors)
        return post(self.url, self.route, **self._request([value] * self.ranks) | fields)

    def send_per_rank(self, tensors_by_rank, **fields):
        values = [self._pack(tensors) for tensors in tensors_by_rank]
        return post(self.url, self.route, **self._request(values) | fields)

    def request(self, tensors):
        """The handles in it keep their memory until they are opened."""
        return self._request([self._pack(tensors)] * self.ranks)

    def _pack(self, tensors):
        return flatten(tensors) if self.flattened else pairs(tensors)

    def _request(self, values):
        payloads = [base64.b64encode(serialize(value, self.by_value)).decode() for value in values]
        return {"serialized_named_tensors": payloads, "load_format": "flattened_bucket" if self.flattened else None}


class BroadcastSender(_Sender):
    """Rank 0 of a gloo group with the server's ranks. `init(**fields)` stands in for the HTTP call that forms it."""

    route = "/update_weights_from_distributed"

    def __init__(self, url, ranks=1, *, flattened=False, name=None, timeout=TIMEOUT, init=None):
        self.url, self.flattened, self.name = url, flattened, name or f"trainer-{uuid.uuid4().hex[:8]}"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        listener = socket.create_server((HOST, 0))
        port, size, patience = listener.getsockname()[1], ranks + 1, timedelta(seconds=timeout)
        self.init_request = {
            "master_address": HOST,
            "master_port": port,
            "rank_offset": 1,
            "world_size": size,
            "group_name": self.name,
            "backend": "gloo",
        }
        store = dist.TCPStore(
            HOST, port, size, True, patience, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        init = init or (lambda **fields: succeeded(post(url, "/init_weights_update_group", **fields)))
        joined = _calls.submit(init, **self.init_request)
        # No public function makes a group that stands apart from the default one, so every framework calls this.
        self._group, _ = distributed_c10d._new_process_group_helper(
            size, 0, [], dist.Backend("gloo"), dist.PrefixStore(self.name, store), self.name, timeout=patience
        )
        distributed_c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        joined.result()

    def send(self, tensors, **fields):
        reply = post_later(self.url, self.route, **self.request(tensors) | fields)
        # It fails when the server closes the group, and the reply says why.
        with contextlib.suppress(RuntimeError):
            self.broadcast(tensors)
        return reply.result()

    def request(self, tensors):
        tensors = pairs(tensors)
        return {
            "names": [name for name, _ in tensors],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in tensors],
            "shapes": [list(tensor.shape) for _, tensor in tensors],
            "group_name": self.name,
            "load_format": "flattened_bucket" if self.flattened else None,
        }

    def broadcast(self, tensors):
        # NCCL knows FP8, and gloo does not.
        parts = [_bytes(t) if t.element_size() == 1 else t.contiguous() for _, t in pairs(tensors)]
        if self.flattened and parts:
            parts = [torch.cat([_bytes(part) for part in parts])]
        for work in [self._group.broadcast(part, 0) for part in parts]:
            work.wait()

    def vanish(self):
        """Close this end without a word to the server, as a trainer that is killed does."""
        group, self._group = self._group, None
        if group is not None:
            dist.destroy_process_group(group)

    def close(self):
        if self._group is not None:
            post(self.url, "/destroy_weights_update_group", group_name=self.name)
            self.vanish()


class IpcSender(_Sender):
    """checkpoint-engine's parameter server, in the protocol of version 0.1.2 or 0.4.2. `errors` are the workers'."""

    route = "/update_weights_from_ipc"

    def __init__(self, url, ranks=1, *, protocol="0.4.2", bucket_count=3, timeout=TIMEOUT):
        self.url, self.ranks, self.bucket_count, self.timeout = url, ranks, bucket_count, timeout
        self.hears_errors = {"0.1.2": False, "0.4.2": True}[protocol]
        self.errors = []

    def send(self, tensors, **fields):
        with self.sockets() as (handles, sockets):
            reply = post_later(self.url, self.route, **{"zmq_handles": handles} | fields)
            self.exchange(sockets, tensors)
            return reply.result()

    @contextlib.contextmanager
    def sockets(self):
        """The request's `zmq_handles`, and a bound socket for each."""
        handles = {f"CPU-{rank}": f"ipc://@checkpoint-engine-{uuid.uuid4().hex}.sock" for rank in range(self.ranks)}
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(zmq.Context.instance().socket(zmq.REQ)) for _ in handles]
            for each, address in zip(sockets, handles.values(), strict=True):
                each.linger = 0
                each.rcvtimeo = each.sndtimeo = int(self.timeout * 1000)
                each.bind(address)
            yield handles, sockets

    def exchange(self, sockets, tensors, *, stop_after=None):
        """With `stop_after`, fall silent after so many buckets."""
        self.errors = []
        parts = buckets(tensors, self.bucket_count)
        half = max((sum(_aligned(tensor.nbytes) for _, tensor in part) for part in parts), default=256)
        buffer = torch.empty(2 * half, dtype=torch.uint8)
        self._say(sockets, lambda: serialize(reductions.reduce_tensor(buffer)))
        for index, part in enumerate(parts):
            if index == stop_after:
                return
            if self.errors and self.hears_errors:
                for each in sockets:
                    each.send_pyobj(RuntimeError("a worker failed"))
                return
            listed, at = [], index % 2 * half
            for name, tensor in part:
                buffer[at : at + tensor.nbytes] = _bytes(tensor)
                listed.append({"name": name, "dtype": tensor.dtype, "shape": tensor.shape, "offset": at})
                at += _aligned(tensor.nbytes)
            self._say(sockets, lambda listed=listed: pickle.dumps(listed))
        for _ in range(1 + self.hears_errors):
            self._say(sockets, lambda: pickle.dumps(None))

    def _say(self, sockets, message):
        for each in sockets:
            each.send(message())
        self.errors += [reply.decode() for each in sockets if (reply := each.recv())]


def _bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _aligned(nbytes):
    return -(-nbytes // 256) * 256
