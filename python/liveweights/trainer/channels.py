"""The publisher's end of each transport, and the choice among them."""

import contextlib
import uuid
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from typing import Any, Literal

import msgspec
import torch
from torch._C._distributed_c10d import PrefixStore, TCPStore

from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable
from liveweights.protocol import MAX_SECONDS, Done, Join, RingSource, StreamSource
from liveweights.trainer.client import Server
from liveweights.trainer.delivery import Calls, Channel, Sending
from liveweights.trainer.relays import Relays
from liveweights.trainer.roster import Targets, each
from liveweights.transport import tcp
from liveweights.transport.broadcast import SLOT_BYTES, StreamSender
from liveweights.transport.frames import Header
from liveweights.transport.groups import Group, GroupBroken, form_own
from liveweights.transport.ring import Ring, RingSender, host_id
from liveweights.transport.threads import spawn

Transport = Literal["auto", "shm", "broadcast"]
_LEAVE_SECONDS = 5.0


class Channels:
    def __init__(self, transport: Transport) -> None:
        self._transport, self._host = transport, host_id()
        self._ring, self._relays, self._broadcast = SharedMemory(), Relays(), Broadcast()

    def is_local(self, targets: Targets) -> bool:
        if self._transport == "auto":
            return all(status.host == self._host for status in targets.values())
        return self._transport == "shm"

    def lanes(self, targets: Targets, alone: bool) -> dict[Channel, Targets]:
        """Which servers read from which channel. A server that is `alone` has nobody to relay to."""
        if self.is_local(targets):
            return {self._ring: targets}
        # A server without a host spans nodes, so its ranks cannot share a ring.
        spans_nodes = any(status.host is None for status in targets.values())
        if self._transport == "broadcast" or alone or spans_nodes or uses_nccl(targets):
            return {self._broadcast: targets}
        here = {server: status for server, status in targets.items() if status.host == self._host}
        lanes: dict[Channel, Targets] = {self._ring: here} if here else {}
        return lanes | {self._relays: {server: status for server, status in targets.items() if server not in here}}

    def close(self) -> None:
        for channel in (self._ring, self._relays, self._broadcast):
            channel.close()


class SharedMemory:
    def __init__(self) -> None:
        self._ring: Ring | None = None

    @contextlib.contextmanager
    def open(self, targets: Targets, calls: Calls) -> Iterator[Sending]:
        self._ring = self._ring or Ring()
        with contextlib.closing(RingSender(self._ring, calls.patience)) as sender:
            source = RingSource(address=sender.address)
            calls.ask(targets, source)
            sender.accept(lambda: calls.readers(source))
            yield sender

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring:
            ring.close()


class Broadcast:
    """Keeps its group for as long as the same servers are in it."""

    _calls: Calls

    def __init__(self) -> None:
        self.bytes_sent = 0
        self._group: Group | None = None
        self._sender: StreamSender | None = None
        self._members: list[Server] = []

    @contextlib.contextmanager
    def open(self, targets: Targets, calls: Calls) -> Iterator[Sending]:
        if not self._holds(targets):
            self.close()
            self._members, self._group = list(targets), _form(targets, calls)
        if self._group:
            calls.ask(targets, StreamSource(group=self._group.name))
            self._sender = StreamSender(self._group, calls.patience)
        self._calls, self.bytes_sent = calls, 0
        yield self

    def slot(self) -> torch.Tensor:
        if self._sender:
            with self._dropped_if_broken():
                return self._sender.slot()
        return torch.empty(SLOT_BYTES["cpu"], dtype=torch.uint8)

    def send(self, header: Header) -> None:
        """Once the group has broken, frames go nowhere, and the servers' answers say why."""
        if self._sender:
            with self._dropped_if_broken():
                self._sender.send(header)
                self.bytes_sent = self._sender.bytes_sent

    def close(self) -> None:
        if self._group:
            request = {"group_name": self._group.name}
            each(self._members, lambda s: s.call("/destroy_weights_update_group", request, Done, _LEAVE_SECONDS))
        self._drop()

    def _holds(self, targets: Targets) -> bool:
        name = self._group.name if self._group else None
        return self._members == list(targets) and all(name in status.groups for status in targets.values())

    @contextlib.contextmanager
    def _dropped_if_broken(self) -> Iterator[None]:
        try:
            yield
        except GroupBroken:
            self._drop()
            self._calls.recall(self._members)

    def _drop(self) -> None:
        """The connections close with the last reference, which lets the servers' ranks out of their collective."""
        if self._group:
            self._group.close()
        self._group = self._sender = None


def _form(targets: Targets, calls: Calls) -> Group | None:
    """If it does not form, every server is answered for."""
    listener = tcp.listen_for(next(iter(targets)).host)
    address, port = listener.getsockname()[:2]
    join = Join(
        group=f"liveweights-{uuid.uuid4().hex}",
        address=address,
        port=port,
        rank_offset=1,
        world_size=1 + sum(status.ranks for status in targets.values()),
        backend="nccl" if uses_nccl(targets) else "gloo",
        timeout=None if calls.alone else min(2 * calls.patience, MAX_SECONDS),
    )
    timeout = timedelta(seconds=calls.patience)
    # Given only a port, the store would listen on every interface.
    store = TCPStore(
        address, port, join.world_size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    joining = {}
    for server, status in targets.items():
        joining[server] = spawn(server.call, "/join_weight_group", join, Done)
        join = msgspec.structs.replace(join, rank_offset=join.rank_offset + status.ranks)
    device = torch.cuda.current_device() if join.backend == "nccl" else -1

    def form() -> Group:
        with torch.cuda.device(device):  # A new thread would start on device 0.
            return form_own(join, PrefixStore(join.group, store), 0, calls.patience)

    forming = spawn(form)
    steps: list[Future[Any]] = [forming, *joining.values()]
    done, waiting = wait(steps, calls.patience, FIRST_EXCEPTION)
    if not waiting and not any(step.exception() for step in done):
        return forming.result()
    cause = (forming in done and forming.exception()) or f"a server failed, or took over {calls.patience:g} seconds"
    for server, joined in joining.items():
        error = joined.exception() if joined in done else None
        if not isinstance(error, LiveWeightsError):
            error = ServerUnavailable(f"The broadcast group did not form: {cause}.", Kind.GROUP)
        calls.answer(server, error)
    return None


def uses_nccl(targets: Targets) -> bool:
    return all(status.device == "cuda" for status in targets.values()) and torch.cuda.is_available()
