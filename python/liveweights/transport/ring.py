"""Shared memory: a fixed ring of slots, which the sender fills while every rank on the host empties it.

The memory has no name. Its descriptor goes over a Unix socket, to processes of the same user only, and it is gone
with the last process that maps it, however that ends. The socket also carries headers and acknowledgements, so each
end sees the other's death at once.
"""

import contextlib
import fcntl
import functools
import io
import itertools
import mmap
import operator
import os
import select
import socket
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from liveweights.core.tensors import Feed
from liveweights.errors import Kind, UpdateRefused
from liveweights.transport.frames import MAX_HEADER_BYTES, Header, decode_header, unpack

SLOTS = 3
SLOT_BYTES = 8 << 20
"""What relays and older servers take."""
LARGE_SLOT_BYTES = 16 << 20
"""A frame costs each end about as much as copying 4 MB. Yet larger slots take longer to map and to fill at first."""
_LENGTH = struct.Struct("<I")
_POLL_SECONDS = 0.02


def host_id() -> str:
    """Equal for processes that can share a ring."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"


class Ring:
    """Owns the shared memory in a sender or a relay, and is reused for every update."""

    def __init__(self, slot_bytes: int = SLOT_BYTES) -> None:
        # In one step, as in `_accept_into`.
        (self._file,) = map(io.FileIO, map(os.memfd_create, ["liveweights"], [os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING]))
        self.descriptor, self.slot_bytes = self._file.fileno(), slot_bytes
        os.ftruncate(self.descriptor, SLOTS * slot_bytes)
        # Memory that shrinks under a reader would end it with SIGBUS.
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.slots = _map(self.descriptor)

    def close(self) -> None:
        self.slots = ()
        self._file.close()


class RingSender:
    """Sends one update through a ring, on one thread, and owns the sockets to its readers.

    A reader that leaves, or stays silent for `timeout` seconds, is dropped.
    """

    def __init__(self, ring: Ring, timeout: float) -> None:
        self.address = f"liveweights-{uuid.uuid4().hex}"
        self.bytes_sent = 0
        self._ring, self._timeout = ring, timeout
        self._readers: list[socket.SocketType] = []
        self._frames = self._acknowledged = 0
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(f"\0{self.address}")
            self._listener.listen(socket.SOMAXCONN)
            self._listener.settimeout(_POLL_SECONDS)
        except BaseException:
            self._listener.close()
            raise

    def accept(self, expected: Callable[[], int]) -> None:
        """Wait for the readers. Their number falls as servers refuse the update."""
        deadline = time.monotonic() + self._timeout
        while expected() > self._live_readers() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                _accept_into(self._readers, self._listener)
                if not self._share_memory(self._readers[-1]):
                    self._drop(self._readers[-1])
        self._listener.close()

    def slot(self) -> torch.Tensor:
        self._wait_until_pending(SLOTS - 1)
        return self._ring.slots[self._frames % SLOTS]

    def send(self, header: Header) -> None:
        encoded = msgspec.msgpack.encode(header)
        self._with_each(lambda reader: reader.sendall(_LENGTH.pack(len(encoded)) + encoded))
        self._frames += 1
        self.bytes_sent += _LENGTH.size + len(encoded) + header.nbytes
        if header.last:
            self._wait_until_pending(0)

    def close(self) -> None:
        for each in (self._listener, *self._readers):
            each.close()

    def _share_memory(self, reader: Any) -> bool:
        try:
            return _is_same_user(reader) and socket.send_fds(reader, [b"\0"], [self._ring.descriptor]) > 0
        except OSError:
            return False

    def _drop(self, reader: socket.SocketType) -> None:
        reader.close()  # First, so that an interrupt between these lines leaves no open socket outside the list.
        self._readers.remove(reader)

    def _live_readers(self) -> int:
        """Before the first frame, a reader's socket is readable only if it has hung up."""
        poll = select.poll()
        for reader in self._readers:
            poll.register(reader, select.POLLIN)
        return len(self._readers) - len(poll.poll(0))

    def _wait_until_pending(self, at_most: int) -> None:
        while self._frames - self._acknowledged > at_most:
            self._with_each(lambda reader: reader.recv(1))
            self._acknowledged += 1

    def _with_each(self, talk: Callable[[socket.SocketType], bytes | None]) -> None:
        deadline = time.monotonic() + self._timeout
        for reader in list(self._readers):
            with contextlib.suppress(OSError):
                reader.settimeout(max(deadline - time.monotonic(), _POLL_SECONDS))
                if talk(reader) != b"":
                    continue
            self._drop(reader)


def _accept_into(readers: list[socket.SocketType], listener: Any) -> None:
    """Accept one connection. From the system call to the list no Python runs, so Ctrl-C cannot lose the descriptor."""
    descriptors = map(operator.itemgetter(0), itertools.islice(iter(listener._accept, None), 1))
    readers.extend(map(functools.partial(socket.SocketType, socket.AF_UNIX, socket.SOCK_STREAM, 0), descriptors))


@contextlib.contextmanager
def receive(
    address: str, timeout: float, cancelled: Callable[[], bool], reader: Callable[..., "RingReader"] | None = None
) -> Iterator[Feed]:
    with socket.socket(socket.AF_UNIX) as sender:
        sender.settimeout(_POLL_SECONDS)
        try:
            sender.connect(f"\0{address}")
        except OSError as error:
            message = (
                "The sender's shared memory is not on this host, or the sender is gone. Try transport='broadcast'."
            )
            raise UpdateRefused(message, Kind.SENDER) from error
        if not _is_same_user(sender):
            raise UpdateRefused("Shared memory needs the sender and the server to run as one user.", Kind.SENDER)
        yield unpack((reader or RingReader)(sender, timeout, cancelled))


class RingReader:
    """A server rank's end of one update, on its helper thread. It owns that rank's mapping of the ring."""

    def __init__(self, sender: socket.socket, timeout: float, cancelled: Callable[[], bool]) -> None:
        self._sender, self._timeout, self._cancelled = sender, timeout, cancelled
        self._slots: tuple[torch.Tensor, ...] = ()

    def __iter__(self) -> Iterator[tuple[Header, torch.Tensor]]:
        self._attach()
        frames = 0
        while True:
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            if length > MAX_HEADER_BYTES:
                raise UpdateRefused(f"A frame's header has at most {MAX_HEADER_BYTES} bytes.", Kind.LIMIT)
            header = decode_header(self._read(length))
            yield header, self._slots[frames % SLOTS]
            # The last one is acknowledged too: if the sender has left by then, it may have reused the slots.
            try:
                self._sender.send(b"\0")
            except OSError as error:
                raise _gone() from error
            if header.last:
                return
            frames += 1

    def _attach(self) -> None:
        """The first byte brings the memory's descriptor."""
        self._read(1)

    def _read(self, count: int) -> bytes:
        data, deadline = b"", time.monotonic() + self._timeout
        while len(data) < count:
            try:
                more, descriptors, _, _ = socket.recv_fds(self._sender, count - len(data), 1)
            except TimeoutError:
                if self._cancelled():
                    raise UpdateRefused("The transaction was aborted.", Kind.ABORTED) from None
                if time.monotonic() > deadline:
                    raise UpdateRefused(f"The sender was silent for {self._timeout:g} seconds.", Kind.SENDER) from None
                continue
            except OSError as error:
                raise _gone() from error
            for descriptor in descriptors:
                with os.fdopen(descriptor) as owner:
                    self._slots = _map(owner.fileno())
            if not more:
                raise _gone()
            data += more
        return data


def _gone() -> UpdateRefused:
    return UpdateRefused("The sender went away before the end of the update.", Kind.SENDER)


def _map(descriptor: int) -> tuple[torch.Tensor, ...]:
    memory = mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(SLOTS, -1).unbind()


def _is_same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
