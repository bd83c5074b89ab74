"""The channel to other nodes: one stream to each, which one of its servers passes on to all of them."""

import contextlib
import functools
import select
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator

import torch

from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable
from liveweights.protocol import Done, Relay, RingSource
from liveweights.trainer.client import Server
from liveweights.trainer.delivery import STREAM_SECONDS, Calls, Sending
from liveweights.trainer.roster import Targets
from liveweights.transport import tcp
from liveweights.transport.frames import Header
from liveweights.transport.ring import SLOT_BYTES
from liveweights.transport.threads import spawn

_POLL_MILLISECONDS = 20


class Relays:
    """A node whose relay fails is dropped, and its servers are recalled."""

    _calls: Calls

    def __init__(self) -> None:
        self.bytes_sent = 0
        self._relays: dict[socket.socket, list[Server]] = {}

    @contextlib.contextmanager
    def open(self, targets: Targets, calls: Calls) -> Iterator[Sending]:
        nodes: dict[str | None, list[Server]] = defaultdict(list)
        for server, status in targets.items():
            nodes[status.host].append(server)
        starting = {spawn(_start, servers, calls): servers for servers in nodes.values()}
        self._relays = {relay: servers for start, servers in starting.items() if (relay := start.result())}
        self._calls, self.bytes_sent = calls, 0
        with contextlib.closing(self):
            yield self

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

    def close(self) -> None:
        while self._relays:
            self._relays.popitem()[0].close()

    def _drop(self, relay: socket.socket) -> None:
        self._calls.recall(self._relays.pop(relay))
        relay.close()

    @functools.cached_property
    def _slot(self) -> torch.Tensor:
        return torch.zeros(SLOT_BYTES, dtype=torch.uint8)


def _start(servers: list[Server], calls: Calls) -> socket.socket | None:
    """Make the first server that is able the node's relay, and have it and the rest read its ring."""
    for index, server in enumerate(servers):
        try:
            relay, ring = _connect(server, calls.patience)
        except LiveWeightsError as error:
            calls.answer(server, error)
            continue
        calls.ask(servers[index:], ring)
        try:
            tcp.count_readers(relay, functools.partial(calls.readers, ring))
        except OSError:
            calls.recall(servers)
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
            relay.settimeout(2 * patience)  # It may itself be waiting out a frozen reader.
            ring = RingSource(address=tcp.greet(relay, request.token))
            on_failure.pop_all()
            return relay, ring
    except OSError as error:
        raise ServerUnavailable(f"{server.url} cannot relay to its node: {error}.", Kind.RELAY) from None
