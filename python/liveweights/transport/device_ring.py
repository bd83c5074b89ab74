"""CUDA IPC: the ring's protocol with its slots on the trainer's GPU, so that no weight passes through the host.

Before the first frame the sender offers the slots' handle, and each reader says whether it has mapped them and found
the sender's random bytes there. Only trying can tell, since it depends on peer access and on the containers. If any
reader cannot, all use the ring in host memory, which they have been given too.
"""

import contextlib
import functools
import logging
import os
import socket
from collections.abc import Callable, Iterator

import torch

from liveweights.core import cuda
from liveweights.core.tensors import Feed, tensor_of
from liveweights.transport import ring
from liveweights.transport.frames import Header

logger = logging.getLogger(__name__)

# Each frame costs both ends a wait for their stream, so the slots are far larger than the host's.
SLOT_BYTES = 128 << 20
_PROOF_BYTES = 16
_SIZE_BYTES = 8
_YES, _NO = b"y", b"n"


class DeviceRing:
    """Owns the slots on the trainer's GPU, and is reused for every update. Raises `CudaFailed` if there is no room."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # Memory made in that mode could not be overwritten outside it.
            memory, self.handle = cuda.allocate_shared(ring.SLOTS * SLOT_BYTES, device)
            self.device, self.slots = device, memory.split(SLOT_BYTES)


class DeviceSender(ring.RingSender):
    """Sends one update, on one of the trainer's threads: through `on_device` if all readers can map it."""

    def __init__(self, on_host: ring.Ring, on_device: DeviceRing, timeout: float) -> None:
        super().__init__(on_host, timeout)
        self.on_device: DeviceRing | None = on_device
        """None once a reader has declined it."""

    def accept(self, expected: Callable[[], int]) -> None:
        super().accept(expected)
        assert self.on_device
        first, proof, answers = self.on_device.slots[0], os.urandom(_PROOF_BYTES), []

        def hear(reader: socket.SocketType) -> bytes:
            answers.append(reader.recv(1))
            return answers[-1]

        first[:_PROOF_BYTES] = tensor_of(proof)
        cuda.synchronize(first.device)
        offer = self.on_device.handle + len(first).to_bytes(_SIZE_BYTES, "little") + proof
        self._with_each(lambda reader: reader.sendall(offer))
        self._with_each(hear)
        if _NO in answers:
            self.on_device = None
        self._with_each(lambda reader: reader.sendall(_YES if self.on_device else _NO))

    def slot(self) -> torch.Tensor:
        on_host = super().slot()
        return self.on_device.slots[self._frames % ring.SLOTS] if self.on_device else on_host

    def send(self, header: Header) -> None:
        if self.on_device:
            cuda.synchronize(self.on_device.device)  # The readers' streams know nothing of this one.
        super().send(header)


@contextlib.contextmanager
def receive(address: str, device: torch.device, timeout: float, cancelled: Callable[[], bool]) -> Iterator[Feed]:
    with ring.receive(address, timeout, cancelled, functools.partial(_DeviceReader, device)) as feed:
        try:
            yield feed
        finally:
            cuda.synchronize(device)  # After a refusal too, nothing may still read the slots when they are unmapped.
            feed.buckets = ()  # Unmaps them now. A stream that was left half way refers to itself.


class _DeviceReader(ring.RingReader):
    """A server rank's end of one update, on its helper thread. It owns that rank's mapping of the trainer's slots."""

    def __init__(
        self, device: torch.device, sender: socket.socket, timeout: float, cancelled: Callable[[], bool]
    ) -> None:
        super().__init__(sender, timeout, cancelled)
        self._device = device

    def __iter__(self) -> Iterator[tuple[Header, torch.Tensor]]:
        for frame in super().__iter__():
            yield frame
            cuda.synchronize(self._device)  # Asking for the next frame lets the sender overwrite this one.

    def _attach(self) -> None:
        super()._attach()
        handle, size, proof = (self._read(count) for count in (cuda.HANDLE_BYTES, _SIZE_BYTES, _PROOF_BYTES))
        slots = self._open(handle, int.from_bytes(size, "little"), proof)
        with contextlib.suppress(OSError):  # The next read finds that the sender has gone.
            self._sender.send(_YES if slots else _NO)
        if self._read(1) == _YES:
            self._slots = slots

    def _open(self, handle: bytes, slot_bytes: int, proof: bytes) -> tuple[torch.Tensor, ...]:
        try:
            if not cuda.has_runtime(self._device):
                raise cuda.CudaFailed(f"there are no CUDA bindings for {self._device}")
            memory = cuda.open_shared(handle, ring.SLOTS * slot_bytes, self._device)
            # Cloned, so that this device reads them as staging will. Peer access can be granted and still not work.
            if memory[:_PROOF_BYTES].clone().cpu().numpy().tobytes() != proof:
                raise cuda.CudaFailed("the mapping does not show what the trainer wrote")
        except cuda.CudaFailed as error:
            logger.warning("This rank cannot read the trainer's GPU memory: %s.", str(error))
            return ()
        return tuple(memory.split(slot_bytes))
