"""Sending one stream of tensors to many servers: the choice of transport for each, and the loop that fills frames."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Patch, copy_into
from liveweights.protocol import PublishOptions, Receipt, RingSource
from liveweights.trainer.client import Quorum, Server, Targets
from liveweights.trainer.decision import RETRYABLE, Votes
from liveweights.trainer.remote import Broadcast, Relays, uses_nccl
from liveweights.transport.frames import Header, Outgoing, Packer
from liveweights.transport.ring import Ring, RingSender, host_id

Transport = Literal["auto", "shm", "broadcast"]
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


class Channels:
    """Owns the ring and the broadcast group, which updates reuse. One thread of the sending rank uses it at a time."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._host = transport, host_id()
        self._ring: Ring | None = None
        self._relays, self._broadcast = Relays(), Broadcast()

    def is_local(self, targets: Targets) -> bool:
        """Whether all of them read from the ring in this node's shared memory."""
        if self._transport == "auto":
            return all(status.host == self._host for status in targets.values())
        return self._transport == "shm"

    def send(
        self,
        quorum: Quorum,
        targets: Targets,
        options: PublishOptions,
        items: Iterable[Outgoing | Patch],
        digest: Callable[[], str | None] = lambda: None,
    ) -> Delivery:
        """Stream `items`, and then the `digest` that they must add up to. Refusals go into `quorum.failed`.

        An error on the trainer's side is raised, once the servers have dropped the update. Ctrl-C is raised at once.
        """
        votes = Votes(quorum, targets, options)
        try:
            try:
                with contextlib.ExitStack() as stack:
                    sinks = [stack.enter_context(opening) for opening in self._open(targets, votes)]
                    started = time.perf_counter()
                    _pack(Packer(_Tee(sinks)), items, digest, votes)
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
        return Delivery(receipts, retryable, sum(sink.bytes_sent for sink in sinks), seconds)

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring:
            ring.close()
        self._broadcast.close()

    def _open(self, targets: Targets, votes: Votes) -> list[contextlib.AbstractContextManager[_Sink]]:
        """Share the servers out among the transports. One that cannot be reached gets that as its vote."""
        if self.is_local(targets):
            return [self._open_ring(targets, votes)]
        # A lone server has nobody to relay to. One without a host spans nodes, so its ranks cannot share a ring.
        cannot_relay = len(votes.quorum.servers) == 1 or any(status.host is None for status in targets.values())
        if self._transport == "broadcast" or cannot_relay or uses_nccl(targets):
            return [self._broadcast.open(targets, votes)]
        here = {server: status for server, status in targets.items() if status.host == self._host}
        relays = self._relays.open({server: status for server, status in targets.items() if server not in here}, votes)
        return [self._open_ring(here, votes), relays] if here else [relays]

    @contextlib.contextmanager
    def _open_ring(self, targets: Targets, votes: Votes) -> Iterator[RingSender]:
        self._ring = self._ring or Ring()
        with contextlib.closing(RingSender(self._ring, votes.quorum.patience)) as sender:
            sender.accept(votes.request(targets, RingSource(address=sender.address)))
            yield sender


def whole(tensors: NamedTensors, manifest: Manifest | None = None) -> Iterator[Outgoing]:
    """The tensors as items of a stream. With a manifest, each is cast to its served dtype on the way."""
    return (Outgoing(name, tensor, ((manifest and manifest.spec(name)) or tensor).dtype) for name, tensor in tensors)


def _pack(packer: Packer, items: Iterable[Outgoing | Patch], digest: Callable[[], str | None], votes: Votes) -> None:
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

    def slot(self) -> torch.Tensor:
        self._slot = self._first.slot()
        return self._slot

    def send(self, header: Header) -> None:
        self._first.send(header)
        for sink in self._others:
            copy_into(sink.slot()[: header.nbytes], self._slot[: header.nbytes])
            sink.send(header)
