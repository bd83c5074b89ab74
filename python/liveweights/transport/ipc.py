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

from liveweights.core.tensors import Bucket, Feed, Piece, Spec, as_tensor
from liveweights.errors import UpdateRefused
from liveweights.transport.tensor import Loads

_POLL_MILLISECONDS = 20
_DEVICE_ARGUMENT = 6


@contextlib.contextmanager
def receive(
    address: str, loads: Loads, device: torch.device, timeout: float, cancelled: Callable[[], bool]
) -> Iterator[Feed]:
    if not address.startswith("ipc://"):
        raise UpdateRefused(f"zmq_handles: expected an ipc:// address, got {address[:80]!r}.", "payload")
    peer, reply = _Peer(address, timeout), b""
    try:
        yield Feed(buckets=_buckets(peer, loads, device, cancelled))
    except Exception as error:
        reply = str(error).encode()
        raise
    finally:
        # Which version the peer speaks shows only in whether it sends more. The update need not wait to find out.
        threading.Thread(target=peer.see_out, args=(reply,), daemon=True).start()


def _buckets(peer: "_Peer", loads: Loads, device: torch.device, cancelled: Callable[[], bool]) -> Iterator[Bucket]:
    def take() -> Any:
        message = peer.take(cancelled)
        try:
            return loads(message)
        except Exception as error:  # The allow-list also stops the exception by which the peer reports a failure.
            raise UpdateRefused(
                f"checkpoint-engine gave up, or sent something else than its protocol ({error}).", "sender"
            ) from error

    rebuild, arguments = take()
    if rebuild.__name__ != "rebuild_tensor":
        arguments = (*arguments[:_DEVICE_ARGUMENT], device.index, *arguments[_DEVICE_ARGUMENT + 1 :])
    buffer = rebuild(*arguments)
    peer.answer(b"")
    while (listed := take()) is not None:
        specs = [(each, Spec(tuple(each["shape"]), each["dtype"])) for each in listed]
        yield [
            Piece.whole(each["name"], as_tensor(buffer[each["offset"] :][: spec.nbytes], spec)) for each, spec in specs
        ]
        if buffer.is_cuda:
            torch.cuda.current_stream().synchronize()
        peer.answer(b"")


class _Peer:
    def __init__(self, address: str, timeout: float) -> None:
        self._timeout = timeout
        self._owed = self._heard = False
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        self._socket.linger = 1000
        self._departures = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)

    def take(self, cancelled: Callable[[], bool]) -> bytes:
        deadline = time.monotonic() + self._timeout
        while not self._departures.poll(0):
            if self._socket.poll(_POLL_MILLISECONDS):
                self._owed = self._heard = True
                return self._socket.recv()
            if cancelled() or time.monotonic() > deadline:
                break
        raise UpdateRefused(f"checkpoint-engine went away, or was silent for {self._timeout:g} seconds.", "sender")

    def answer(self, reply: bytes) -> None:
        self._owed = False
        self._socket.send(reply)

    def see_out(self, reply: bytes) -> None:
        """Answer whatever else comes, until the peer closes its socket."""
        with self._socket, self._departures, contextlib.suppress(UpdateRefused):
            while self._owed or (self._heard and self.take(lambda: False)):
                self.answer(reply)
