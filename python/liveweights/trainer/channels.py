"""Sending one stream of tensors to many servers: the choice of transport for each, and the loop that fills frames."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch

from liveweights.core import cuda
from liveweights.core.tensors import copy_into
from liveweights.protocol import DeviceRingSource, PublishOptions, Receipt, RingSource
from liveweights.trainer.client import Quorum, Server, Targets
from liveweights.trainer.decision import RETRYABLE, Votes
from liveweights.trainer.remote import Broadcast, Relays, uses_nccl, warn_once
from liveweights.transport.device_ring import DeviceRing, DeviceSender
from liveweights.transport.frames import Header, Item, Packer, device_of
from liveweights.transport.ring import LARGE_SLOT_BYTES, SLOT_BYTES, Ring, RingSender, host_id

Transport = Literal["auto", "shm", "broadcast", "direct", "nixl"]
_THROUGH_THE_HOST = "Weights pass through host memory, and not by CUDA IPC"
_Sink = RingSender | Relays | Broadcast


@dataclass
class Delivery:
    """What came of one stream."""

    receipts: dict[Server, Receipt] = field(default_factory=dict)
    retryable: Targets = field(default_factory=dict)
    """The servers that failed, but still answer and may take whole weights."""
    bytes_sent: int = 0
    seconds: float = 0.0
    """From the first frame on, so without the time to form a group."""
    working_seconds: float = 0.0
    """Of those, the ones spent in making frames, and not in waiting for a transport."""


class Channels:
    """Owns the rings and the broadcast group, which updates reuse. One thread of the sending rank uses it at a time."""

    def __init__(self, transport: Transport) -> None:
        # These carry what a direct publisher cannot send as shards: an adapter, a folder, a background update.
        self._transport, self._host = "auto" if transport in ("direct", "nixl") else transport, host_id()
        self._ring: Ring | None = None
        self._device_ring: DeviceRing | None = None
        self._relays, self._broadcast = Relays(), Broadcast()

    def is_local(self, targets: Targets) -> bool:
        """Whether all of them read from a ring on this node."""
        if self._transport == "auto":
            return all(status.host == self._host for status in targets.values())
        return self._transport == "shm"

    def ways(self, targets: Targets, servers: int) -> dict[Server, Literal["shm", "broadcast", "relay"]]:
        """How a stream reaches each of the targets, which are among so many `servers`."""
        if self.is_local(targets):
            return dict.fromkeys(targets, "shm")
        # A lone server has nobody to relay to. One without a host spans nodes, so its ranks cannot share a ring.
        cannot_relay = servers == 1 or any(status.host is None for status in targets.values())
        if self._transport == "broadcast" or cannot_relay or uses_nccl(targets):
            return dict.fromkeys(targets, "broadcast")
        return {server: "shm" if status.host == self._host else "relay" for server, status in targets.items()}

    def send(
        self,
        quorum: Quorum,
        targets: Targets,
        options: PublishOptions,
        items: Iterable[Item],
        digest: Callable[[], str | None] = lambda: None,
    ) -> Delivery:
        """Stream `items`, and then the `digest` that they must add up to. Refusals go into `quorum.failed`.

        An error on the trainer's side is raised, once the servers have dropped the update. Ctrl-C is raised at once.
        """
        device = None
        if self.may_share_a_gpu(targets):
            device, items = _device_of_first(items)
        votes = Votes(quorum, targets, options)
        try:
            try:
                with contextlib.ExitStack() as stack:
                    stack.callback(self._relays.close)
                    sinks = [stack.enter_context(opening) for opening in self._open(targets, votes, device)]
                    started, tee = time.perf_counter(), _Tee(sinks)
                    _pack(Packer(tee), items, digest, votes)
                    working = time.perf_counter() - started - tee.waited
            except Exception:
                votes.collect()
                raise
            answers = votes.collect()
        except BaseException as error:
            if not isinstance(error, Exception):
                self._broadcast.drop()  # It may be in the middle of a collective.
                votes.abandon()
            raise
        seconds, receipts = time.perf_counter() - started, quorum.successes(answers)
        # A broken stream does not say which server broke it. It was the one that now gives no status.
        retryable = quorum.statuses(s for s in targets if s not in receipts and quorum.failed[s].kind in RETRYABLE)
        return Delivery(receipts, retryable, sum(sink.bytes_sent for sink in sinks), seconds, working)

    def close(self) -> None:
        ring, self._ring, self._device_ring = self._ring, None, None
        if ring:
            ring.close()
        self._broadcast.close()

    def may_share_a_gpu(self, targets: Targets) -> bool:
        """Whether every rank has named its GPU, and knows the ring whose slots are on one."""
        on_gpus = all(status.has_revision_3 and status.gpus for status in targets.values())
        return on_gpus and self._transport == "auto" and self.is_local(targets)

    def _open(
        self, targets: Targets, votes: Votes, device: torch.device | None
    ) -> list[contextlib.AbstractContextManager[_Sink]]:
        """Share the servers out among the transports. One that cannot be reached gets that as its vote."""
        if device and (on_device := self._ring_on(device)):
            return [self._open_device_ring(targets, votes, on_device)]
        ways = self.ways(targets, len(votes.quorum.servers))
        if "broadcast" in ways.values():
            return [self._broadcast.open(targets, votes)]
        here, away = ({s: targets[s] for s in targets if ways[s] == way} for way in ("shm", "relay"))
        rings = [self._open_ring(here, votes, slot_bytes(here, away))] if here or not away else []
        return [*rings, self._relays.open(away, votes)] if away else [*rings]

    @contextlib.contextmanager
    def _open_ring(self, targets: Targets, votes: Votes, size: int) -> Iterator[RingSender]:
        with contextlib.closing(RingSender(self._ring_of(size), votes.quorum.patience)) as sender:
            sender.accept(votes.request(targets, RingSource(address=sender.address)))
            yield sender

    def _ring_of(self, size: int) -> Ring:
        if self._ring is None or self._ring.slot_bytes != size:
            old, self._ring = self._ring, Ring(size)
            if old:
                old.close()
        return self._ring

    def _ring_on(self, device: torch.device) -> DeviceRing | None:
        if not cuda.has_runtime(device):
            return None
        if self._device_ring is None or self._device_ring.device != device:
            try:
                self._device_ring = DeviceRing(device)
            except cuda.CudaFailed as error:
                warn_once(f"{_THROUGH_THE_HOST}: {error}.")
                return None
        return self._device_ring

    @contextlib.contextmanager
    def _open_device_ring(self, targets: Targets, votes: Votes, on_device: DeviceRing) -> Iterator[RingSender]:
        with contextlib.closing(DeviceSender(self._ring_of(SLOT_BYTES), on_device, votes.quorum.patience)) as sender:
            sender.accept(votes.request(targets, DeviceRingSource(address=sender.address)))
            if not sender.on_device:
                warn_once(f"{_THROUGH_THE_HOST}: a server's rank cannot read {on_device.device}. Its log says why.")
                self._device_ring = None
            yield sender


def slot_bytes(here: Targets, away: Targets) -> int:
    """Of the ring for the servers on this node, while those that are away get the same frames."""
    return SLOT_BYTES if away or not all(status.has_revision_3 for status in here.values()) else LARGE_SLOT_BYTES


def _device_of_first(items: Iterable[Item]) -> tuple[torch.device | None, Iterator[Item]]:
    """Where the trainer's tensors are, and all the items still. The first is not kept alive, since it may be large."""
    rest = iter(items)
    first = list(itertools.islice(rest, 1))
    device = device_of(first[0]) if first else None
    return device, itertools.chain((first.pop() for _ in range(len(first))), rest)


def _pack(packer: Packer, items: Iterable[Item], digest: Callable[[], str | None], votes: Votes) -> None:
    try:
        for item in items:
            if votes.is_lost:
                return packer.give_up("Another server has failed.")
            packer.add(item)
        packer.finish(digest())
    except Exception as error:
        packer.give_up(repr(error))
        raise


class _Tee:
    """Several sinks as one, on the sending thread. A frame is made in the first's slot and copied to the others'."""

    _slot: torch.Tensor

    def __init__(self, sinks: list[_Sink]) -> None:
        self._first, *self._others = sinks
        self.waited = 0.0

    def slot(self) -> torch.Tensor:
        started = time.perf_counter()
        self._slot = self._first.slot()
        self.waited += time.perf_counter() - started
        return self._slot

    def send(self, header: Header) -> None:
        started = time.perf_counter()
        self._first.send(header)
        for sink in self._others:
            copy_into(sink.slot()[: header.nbytes], self._slot[: header.nbytes])
            sink.send(header)
        self.waited += time.perf_counter() - started
