"""The publisher's end of the two transports that reach other nodes: TCP streams to relays, and a broadcast."""

import contextlib
import functools
import logging
import select
import socket
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, Self

import msgspec
import torch
from torch._C._distributed_c10d import PrefixStore

from liveweights.core import cuda
from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable
from liveweights.protocol import MAX_SECONDS, Done, Gpu, Join, Relay, RingSource, StreamSource
from liveweights.trainer.client import Server, Targets, on_each
from liveweights.trainer.decision import STREAM_SECONDS, Votes
from liveweights.transport import broadcast, ring, tcp
from liveweights.transport.frames import Header
from liveweights.transport.groups import Group, GroupBroken, form_group
from liveweights.transport.threads import spawn

logger = logging.getLogger(__name__)

_POLL_MILLISECONDS = 20
_LEAVE_SECONDS = 5.0


class Relays:
    """Owns one TCP stream to each other node, for one update, on the sending thread.

    One server on each node is its relay, and passes the stream through a ring to itself and its neighbours.
    If a relay fails, the update is cancelled on its node and goes on elsewhere.
    """

    _votes: Votes

    def __init__(self) -> None:
        self.bytes_sent = 0
        self._relays: dict[socket.socket, list[Server]] = {}

    @contextlib.contextmanager
    def open(self, targets: Targets, votes: Votes) -> Iterator[Self]:
        """The caller must `close`. Ctrl-C can come before this block's own exit has been arranged."""
        nodes: dict[str | None, list[Server]] = defaultdict(list)
        for server, status in targets.items():
            nodes[status.host].append(server)
        self.close()  # Ctrl-C may have come before the last update closed its streams.
        self._votes, self.bytes_sent, relays = votes, 0, self._relays

        def start(servers: list[Server]) -> None:
            if relay := _start_relay(servers, votes):
                relays[relay] = servers
                if relays is not self._relays:  # The update has ended meanwhile.
                    relay.close()

        for starting in [spawn(start, servers) for servers in nodes.values()]:
            starting.result()
        yield self

    def close(self) -> None:
        relays, self._relays = self._relays, {}
        while relays:
            relays.popitem()[0].close()

    def slot(self) -> torch.Tensor:
        return self._slot

    def send(self, header: Header) -> None:
        for relay in list(self._relays):
            try:
                self.bytes_sent += tcp.send_frame(relay, header, self._slot)
            except OSError:
                self._drop(relay)
        if header.last:
            for relay, ending in {relay: spawn(tcp.await_end, relay) for relay in self._relays}.items():
                if ending.exception():
                    self._drop(relay)

    def _drop(self, relay: socket.socket) -> None:
        self._votes.cancel(self._relays.pop(relay))
        relay.close()

    @functools.cached_property
    def _slot(self) -> torch.Tensor:
        return torch.zeros(ring.SLOT_BYTES, dtype=torch.uint8)


def _start_relay(servers: list[Server], votes: Votes) -> socket.socket | None:
    """Try one node's servers in order until one is its relay, and have that one and the rest read its ring."""
    for index, server in enumerate(servers):
        try:
            relay, source = _connect(server, votes.quorum.patience)
        except LiveWeightsError as error:
            votes.answer(server, error)
            continue
        try:
            tcp.count_readers(relay, votes.request(servers[index:], source))
        except OSError:
            votes.cancel(servers)
            relay.close()
            break
        return relay
    return None


def _connect(server: Server, patience: float) -> tuple[socket.socket, RingSource]:
    try:
        with tcp.listen_for(server.host) as listener, contextlib.ExitStack() as on_failure:
            address, port = listener.getsockname()[:2]
            request = Relay(address=address, port=port, token=uuid.uuid4().hex, patience=patience)
            call = spawn(server.call, "/relay_weights", request, Done, STREAM_SECONDS)
            arrivals, deadline = select.poll(), time.monotonic() + patience
            arrivals.register(listener, select.POLLIN)
            while not arrivals.poll(_POLL_MILLISECONDS):
                if call.done():
                    call.result()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it did not connect to {address}:{port} in {patience:g} seconds")
            relay = on_failure.enter_context(listener.accept()[0])
            relay.settimeout(2 * patience)  # The relay may itself wait that long for a frozen reader.
            source = RingSource(address=tcp.greet(relay, request.token))
            on_failure.pop_all()
            return relay, source
    except OSError as error:
        raise ServerUnavailable(f"{server.url} cannot relay to its node: {error}.", Kind.RELAY) from None


class Broadcast:
    """Owns a gloo or NCCL group of this process, as rank 0, and every rank of the servers, on the sending thread.

    The group is kept for the next update as long as the same servers are in it.
    """

    _votes: Votes

    def __init__(self) -> None:
        self.bytes_sent = 0
        self._group: Group | None = None
        self._sender: broadcast.StreamSender | None = None
        self._members: list[Server] = []

    @contextlib.contextmanager
    def open(self, targets: Targets, votes: Votes) -> Iterator[Self]:
        if not self._holds(targets):
            self.close()
            self._members, self._group = list(targets), _form_group(targets, votes)
        if self._group:
            votes.request(targets, StreamSource(group=self._group.name))
            self._sender = broadcast.StreamSender(self._group, votes.quorum.patience)
        self._votes, self.bytes_sent = votes, 0
        yield self

    def slot(self) -> torch.Tensor:
        if self._sender:
            with self._dropped_if_broken():
                return self._sender.slot()
        return torch.empty(broadcast.SLOT_BYTES["cpu"], dtype=torch.uint8)

    def send(self, header: Header) -> None:
        """Once the group has broken, frames go nowhere, and the servers' answers say why."""
        if self._sender:
            with self._dropped_if_broken():
                self._sender.send(header)
                self.bytes_sent = self._sender.bytes_sent

    def close(self) -> None:
        if self._group:
            request = {"group_name": self._group.name}
            on_each(self._members, lambda s: s.call("/destroy_weights_update_group", request, Done, _LEAVE_SECONDS))
        self.drop()

    def drop(self) -> None:
        """The connections close with the last reference, which lets the servers' ranks out of their collective."""
        if self._group:
            self._group.close()
        self._group = self._sender = None

    def _holds(self, targets: Targets) -> bool:
        name = self._group.name if self._group else None
        return self._members == list(targets) and all(name in status.groups for status in targets.values())

    @contextlib.contextmanager
    def _dropped_if_broken(self) -> Iterator[None]:
        try:
            yield
        except GroupBroken:
            self.drop()
            self._votes.cancel(self._members)


def _form_group(targets: Targets, votes: Votes) -> Group | None:
    """If the group does not form, each server gets the reason as its vote."""
    patience, is_nccl = votes.quorum.patience, uses_nccl(targets)
    store = tcp.host_store(next(iter(targets)).host, patience)
    join = Join(
        group=f"liveweights-{uuid.uuid4().hex}",
        address=store.host,
        port=store.port,
        rank_offset=1,
        world_size=1 + sum(status.ranks for status in targets.values()),
        backend="nccl" if is_nccl else "gloo",
        connect=is_nccl and all(status.has_revision_3 for status in targets.values()),
        timeout=None if len(votes.quorum.servers) == 1 else min(2 * patience, MAX_SECONDS),
    )
    joining = {}
    for server, status in targets.items():
        joining[server] = spawn(server.call, "/join_weight_group", join, Done)
        join = msgspec.structs.replace(join, rank_offset=join.rank_offset + status.ranks)
    device = torch.cuda.current_device() if is_nccl else -1

    def form() -> Group:
        with torch.cuda.device(device):  # A new thread would start on device 0.
            return form_group(join, PrefixStore(join.group, store), 0, patience)

    forming = spawn(form)
    steps: list[Future[Any]] = [forming, *joining.values()]
    done, waiting = wait(steps, patience, FIRST_EXCEPTION)
    if not waiting and not any(step.exception() for step in done):
        return forming.result()
    cause = (forming in done and forming.exception()) or f"a server failed, or took over {patience:g} seconds"
    for server, joined in joining.items():
        error = joined.exception() if joined in done else None
        if not isinstance(error, LiveWeightsError):
            error = ServerUnavailable(f"The broadcast group did not form: {cause}.", Kind.GROUP)
        votes.answer(server, error)
    return None


def uses_nccl(targets: Targets) -> bool:
    """Whether this process, on its current device, and the servers' ranks can be one NCCL group."""
    if not (all(status.device == "cuda" for status in targets.values()) and torch.cuda.is_available()):
        return False
    own = cuda.describe(torch.device("cuda", torch.cuda.current_device()))
    if obstacle := nccl_obstacle([*own, *(gpu for status in targets.values() for gpu in status.gpus)]):
        warn_once(f"Weights pass through host memory, and not over NCCL: {obstacle}")
    return obstacle is None


def nccl_obstacle(members: list[Gpu]) -> str | None:
    """Why NCCL would fail between these processes, if it would."""
    if shared := [gpu for gpu, count in Counter(member.uuid for member in members).items() if count > 1]:
        return f"GPU {shared[0]} is used by more than one of the trainer and the servers' ranks."
    if len({(member.node, member.nccl_cumem) for member in members}) > len({member.node for member in members}):
        return (
            "NCCL_CUMEM_ENABLE differs between processes on one node. SGLang makes it 0 unless it is set, and NCCL 1. "
            "Start the trainer and the servers with the same value."
        )
    return None


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
