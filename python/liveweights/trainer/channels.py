"""The publisher's end of a transport: how a set of servers comes to read one stream of frames."""

import contextlib
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from datetime import timedelta
from typing import Protocol

import msgspec
import torch
import torch.distributed as dist

from liveweights.errors import LiveWeightsError, ServerUnavailable
from liveweights.protocol import Done, Join, RingSource, Status, StreamSource
from liveweights.trainer.client import Server
from liveweights.transport.broadcast import StreamSender
from liveweights.transport.frames import Sink
from liveweights.transport.groups import Group, GroupBroken, address_toward, form_own
from liveweights.transport.ring import Ring, RingSender

Targets = Mapping[Server, Status]


class Sending(Sink, Protocol):
    bytes_sent: int


Ask = Callable[[Mapping[Server, RingSource | StreamSource]], Callable[[], list[Server]]]
"""Tells each server where to read. Returns a function that lists the servers that have not answered yet."""


class Channel(Protocol):
    def open(self, targets: Targets, ask: Ask) -> contextlib.AbstractContextManager[Sending]: ...

    def close(self) -> None: ...


def ranks_of(status: Status) -> int:
    return status.tp_size * status.dp_size


class SharedMemory:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._ring = Ring()

    @contextlib.contextmanager
    def open(self, targets: Targets, ask: Ask) -> Iterator[Sending]:
        with contextlib.closing(RingSender(self._ring, self._timeout)) as sender:
            waiting = ask(dict.fromkeys(targets, RingSource(address=sender.address)))
            sender.accept(lambda: sum(ranks_of(targets[server]) for server in waiting()))
            yield sender

    def close(self) -> None:
        self._ring.close()


class Broadcast:
    """Keeps its group for as long as the same servers are in it."""

    def __init__(self, pool: Executor, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._group: Group | None = None
        self._members: list[Server] = []

    @contextlib.contextmanager
    def open(self, targets: Targets, ask: Ask) -> Iterator[Sending]:
        group = self._group
        if group is None or self._members != list(targets) or any(group.name not in s.groups for s in targets.values()):
            self.close()
            group = self._group = self._form(targets)
        ask(dict.fromkeys(targets, StreamSource(group=group.name)))
        try:
            yield StreamSender(group, self._timeout)
        except GroupBroken as error:
            self._group = None
            group.close()
            raise ServerUnavailable(str(error), "group") from None

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            for server in self._members:
                with contextlib.suppress(LiveWeightsError):
                    server.call("/destroy_weights_update_group", {"group_name": group.name}, Done, timeout=5.0)
            group.close()

    def _form(self, targets: Targets) -> Group:
        self._members = list(targets)
        address = address_toward(self._members[0].host)
        # Given only a port, the store would listen on every interface.
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        join = Join(
            group=f"liveweights-{uuid.uuid4().hex}",
            address=address,
            port=listener.getsockname()[1],
            rank_offset=1,
            world_size=1 + sum(map(ranks_of, targets.values())),
            backend="nccl" if uses_nccl(targets) else "gloo",
        )
        timeout = timedelta(seconds=self._timeout)
        store = dist.TCPStore(
            address,
            join.port,
            join.world_size,
            True,
            timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        joining = []
        for server, status in targets.items():
            joining.append(self._pool.submit(server.call, "/join_weight_group", join, Done))
            join = msgspec.structs.replace(join, rank_offset=join.rank_offset + ranks_of(status))
        forming = self._pool.submit(form_own, join, dist.PrefixStore(join.group, store), 0, self._timeout)
        for joined in joining:
            joined.result()
        return forming.result()


def uses_nccl(targets: Targets) -> bool:
    return torch.cuda.is_available() and all(status.device == "cuda" for status in targets.values())
