"""A stream of frames over TCP, from a publisher to a relay, which puts them in a ring on its own node.

The relay connects, and sends the publisher's token and its ring's address. While its readers come, it asks how many
to wait for. Then the frames flow, and the relay hangs up once its readers have taken the last.
"""

import socket
import struct
from collections.abc import Callable
from datetime import timedelta

import msgspec
import torch
from torch._C._distributed_c10d import TCPStore

from liveweights.errors import Kind, UpdateRefused
from liveweights.transport.frames import MAX_HEADER_BYTES, Header, decode_header
from liveweights.transport.groups import address_toward
from liveweights.transport.ring import RingSender

_NUMBER = struct.Struct("<I")
_HOW_MANY, _READY = b"?", b"!"


def listen_for(host: str) -> socket.socket:
    """On the one address that leads to `host`."""
    address = address_toward(host)
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def host_store(toward: str, seconds: float) -> TCPStore:
    """For a new process group. Given only a port, the store would listen on every interface."""
    listener = listen_for(toward)
    address, port = listener.getsockname()[:2]
    timeout = timedelta(seconds=seconds)
    return TCPStore(address, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def greet(relay: socket.socket, token: str) -> str:
    """The address of the relay's ring."""
    relay.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if _read(relay, len(token)) != token.encode():
        raise ConnectionError("something other than the relay connected")
    return _read_message(relay).decode()


def count_readers(relay: socket.socket, expected: Callable[[], int]) -> None:
    while _read(relay, 1) == _HOW_MANY:
        relay.sendall(_NUMBER.pack(expected()))


def send_frame(relay: socket.socket, header: Header, slot: torch.Tensor) -> int:
    message = _message(msgspec.msgpack.encode(header))
    relay.sendall(message)
    relay.sendall(slot[: header.nbytes].numpy().data)
    return len(message) + header.nbytes


def await_end(relay: socket.socket) -> None:
    relay.recv(1)


def forward(publisher: socket.socket, token: str, ring: RingSender) -> None:
    """The relay's end. The bytes go from the socket straight into the ring's slots."""

    def expected() -> int:
        publisher.sendall(_HOW_MANY)
        return _read_number(publisher)

    publisher.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    publisher.sendall(token.encode() + _message(ring.address.encode()))
    ring.accept(expected)
    publisher.sendall(_READY)
    while True:
        header, slot = decode_header(_read_message(publisher)), ring.slot()
        if header.nbytes > len(slot):
            raise UpdateRefused(f"A frame has at most {len(slot)} bytes.", Kind.LIMIT)
        _fill(publisher, slot[: header.nbytes].numpy().data)
        ring.send(header)
        if header.last:
            return


def _message(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data


def _read_message(peer: socket.socket) -> bytes:
    if (length := _read_number(peer)) > MAX_HEADER_BYTES:
        raise UpdateRefused(f"A frame's header has at most {MAX_HEADER_BYTES} bytes.", Kind.LIMIT)
    return _read(peer, length)


def _read_number(peer: socket.socket) -> int:
    return int(_NUMBER.unpack(_read(peer, _NUMBER.size))[0])


def _read(peer: socket.socket, count: int) -> bytes:
    _fill(peer, memoryview(data := bytearray(count)))
    return bytes(data)


def _fill(peer: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := peer.recv_into(buffer)):
            raise ConnectionError("the other end hung up")
        buffer = buffer[count:]
