"""The worker's end of checkpoint-engine's ZMQ protocol, versions 0.1.2 and 0.4.2.

The parameter server sends a handle to its buffer, then lists of the tensors in it, then None. Each gets an empty
reply, or the text of an error. 0.4.2 then sends a second None, and after an error an exception instead.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import zmq

from liveweights.core import cuda
from liveweights.core.tensors import Bucket, Feed, Piece, Spec, as_tensor
from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.transport.tensor import Loads
from liveweights.transport.threads import never

_POLL_MILLISECONDS = 20
_DEVICE_ARGUMENT = 6


@contextlib.contextmanager
def receive(
    address: str, loads: Loads, device: torch.device, timeout: float, cancelled: Callable[[], bool]
) -> Iterator[Feed]:
    if not address.startswith("ipc://") or not 0 < len(address.encode()) - len("ipc://") <= zmq.IPC_PATH_MAX_LEN:
        expected = f"ipc:// and a path of at most {zmq.IPC_PATH_MAX_LEN} bytes"
        raise UpdateRefused(f"zmq_handles: expected {expected}, got {address[:80]!r}.", Kind.PAYLOAD)
    peer, reply = _Peer(address, timeout), b""
    try:
        yield Feed(buckets=_buckets(peer, loads, device, cancelled))
    except Exception as error:
        reply = str(error).encode()
        raise
    finally:
        # Which version the peer speaks shows only in whether it sends more. The update need not wait to find out.
        threading.Thread(target=peer.finish, args=(reply,), daemon=True).start()


def _buckets(peer: "_Peer", loads: Loads, device: torch.device, cancelled: Callable[[], bool]) -> Iterator[Bucket]:
    message = peer.receive(cancelled)
    with _protocol():
        buffer = _open_buffer(loads(message), device)
    while True:
        peer.answer(b"")
        message = peer.receive(cancelled)
        with _protocol():
            if (listed := loads(message)) is None:
                return
            bucket: Bucket = [_piece(buffer, each) for each in listed]
        yield bucket
        # The answer lets the peer overwrite this half of its buffer.
        cuda.synchronize(buffer.device)


@contextlib.contextmanager
def _protocol() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The allow-list also stops the exception by which the peer reports a failure.
        raise UpdateRefused(
            f"checkpoint-engine gave up, or sent something else than its protocol ({error}).", Kind.SENDER
        ) from error


def _open_buffer(handle: tuple[Callable[..., torch.Tensor], tuple[Any, ...]], device: torch.device) -> torch.Tensor:
    rebuild, arguments = handle
    if rebuild.__name__ != "rebuild_tensor":
        arguments = (*arguments[:_DEVICE_ARGUMENT], device.index, *arguments[_DEVICE_ARGUMENT + 1 :])
    buffer = rebuild(*arguments)
    if buffer.dtype != torch.uint8 or buffer.dim() != 1:
        raise TypeError(f"the buffer is {buffer.dtype} of shape {tuple(buffer.shape)}, and not a row of bytes")
    return buffer


def _piece(buffer: torch.Tensor, listed: dict[str, Any]) -> Piece:
    name, offset, spec = str(listed["name"]), listed["offset"], Spec(tuple(listed["shape"]), listed["dtype"])
    if not 0 <= offset <= len(buffer) - spec.nbytes:
        raise ValueError(f"{name}: {spec.nbytes} bytes at offset {offset} lie outside a buffer of {len(buffer)}")
    return Piece.whole(name, as_tensor(buffer[offset : offset + spec.nbytes], spec))


class _Peer:
    """Owns the socket to checkpoint-engine for one exchange: on a rank's helper thread, and `finish` on its own."""

    def __init__(self, address: str, timeout: float) -> None:
        self._timeout = timeout
        self._must_reply = self._is_connected = False
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        self._socket.setsockopt(zmq.LINGER, 1000)
        self._departures: zmq.Socket[bytes] = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)

    def receive(self, cancelled: Callable[[], bool]) -> bytes:
        deadline = time.monotonic() + self._timeout
        while not self._departures.poll(0):
            if self._socket.poll(_POLL_MILLISECONDS):
                self._must_reply = self._is_connected = True
                return self._socket.recv()
            if cancelled():
                raise Conflict("The exchange was aborted.", Kind.ABORTED)
            if time.monotonic() > deadline:
                break
        raise UpdateRefused(f"checkpoint-engine went away, or was silent for {self._timeout:g} seconds.", Kind.SENDER)

    def answer(self, reply: bytes) -> None:
        self._must_reply = False
        self._socket.send(reply)

    def finish(self, reply: bytes) -> None:
        """Answer whatever else comes, until the peer closes its socket."""
        with self._socket, self._departures, contextlib.suppress(UpdateRefused):
            while self._must_reply or (self._is_connected and self.receive(never)):
                self.answer(reply)
