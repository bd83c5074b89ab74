"""The direct transport: messages of pieces, from each trainer rank to each server rank that keeps them.

An update has phases, and a phase has rounds. In a round a trainer rank fills a buffer and sends a message, even an
empty one, to each rank that it has not yet told that its phase has ended. A server rank takes one message from each
such sender. So every receive is known in advance, as NCCL needs, and no two ranks can wait for each other.
"""

import importlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from liveweights.core import pages
from liveweights.core.digest import Job, Region, scan
from liveweights.core.pages import ALIGNMENT, aligned
from liveweights.core.tensors import copy_into, tensor_of
from liveweights.errors import Kind, UpdateRefused
from liveweights.transport.engine import Engine, PointToPoint, Wait
from liveweights.transport.frames import Count
from liveweights.transport.groups import Group, GroupBroken
from liveweights.transport.threads import never

BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
PIECES_IN_A_BUFFER = 8
"""No piece is larger than this share of a sender's buffer."""
_ENTRY_BYTES = 128  # No less than an entry takes in a header, apart from its name and shape.
_HEADER_BYTES = 2 * ALIGNMENT


class MessageEntry(msgspec.Struct, array_like=True, omit_defaults=True):
    """A region of a tensor, and where its packed rows lie in a message."""

    name: str
    block: Count | None
    """The receiver's block that it lies in. Without one it is the next run of a tensor that is sent whole."""
    region: Region
    digest: Count = 0
    """Of the region's values, as the sender hashed them."""
    offset: Count = 0
    delta_bytes: Count | None = None
    """If set, the message holds a delta of that length in place of the rows."""
    dtype: str = ""
    shape: tuple[Count, ...] = ()
    """These two only for a tensor that is sent whole."""


class MessageHeader(msgspec.Struct, array_like=True):
    """The end of a message, before the four bytes of its own length."""

    entries: list[MessageEntry] = []
    ends_phase: bool = False
    names: bytes | None = None
    """Only in a sender's last message: which of the manifest's tensors the update holds."""


class Address(NamedTuple):
    """A rank of the server that is in this group."""

    group: str
    rank: int


def needs_key(serial: str, rank: int) -> str:
    """Where, in the group's store, a server rank says which regions it needs in one update."""
    return f"needs/{serial}/{rank}"


def bucket_in_parts(count: int, device: torch.device) -> list[torch.Tensor]:
    size = BUCKET_BYTES[device.type] // count
    with torch.inference_mode(False):  # Memory made in that mode could not be overwritten outside it.
        return [pages.empty(size, torch.uint8, device) for _ in range(count)]


def attach(group: Group, kind: str, rank: int, buffers: Sequence[torch.Tensor]) -> None:
    """Give the group its engine, which closes with it."""
    make = importlib.import_module("liveweights.transport.nixl").Nixl if kind == "nixl" else PointToPoint
    group.engine = make(group, rank, buffers)


class Outbox:
    """Owns one trainer rank's unfinished sends of one update, on the publishing thread.

    It fills one half of its bucket while the other is under way. A group that fails is closed, and the others go on.
    """

    def __init__(
        self, groups: Mapping[str, Group], everyone: Iterable[Address], buffers: Sequence[torch.Tensor], timeout: float
    ) -> None:
        self.sent: Counter[Address] = Counter()
        self.broken: dict[str, str] = {}
        """Why each group failed."""
        self.waited = 0.0
        """The seconds spent in the engines."""
        self._groups, self._everyone, self._buffers, self._timeout = groups, list(everyone), deque(buffers), timeout
        self._under_way: deque[dict[str, Wait]] = deque()
        self._waiting: dict[Address, list[tuple[MessageEntry, torch.Tensor, torch.dtype]]] = {}
        self._receivers: set[Address] = set()
        self._room = self._capacity = len(buffers[0]) - _HEADER_BYTES * len(self._everyone)

    @property
    def is_lost(self) -> bool:
        return len(self.broken) == len(self._groups)

    def begin_phase(self, receivers: Iterable[Address]) -> None:
        """All other ranks hear in the first round that nothing will come."""
        self._receivers, self._waiting = set(receivers), {address: [] for address in self._everyone}

    def add(self, to: Address, entry: MessageEntry, values: torch.Tensor, dtype: torch.dtype) -> None:
        """`values` are the region's rows, to be cast to `dtype`, or the bytes of its delta. They are read later."""
        # A delta is small but as slow to apply as its rows, so it counts for more, and the receiver can start early.
        cost = entry.region.nbytes if entry.delta_bytes is None else max(entry.region.nbytes // 4, entry.delta_bytes)
        cost += ALIGNMENT + _ENTRY_BYTES + len(entry.name.encode()) + 9 * len(entry.shape)
        if cost > self._room:
            self._flush(ends_phase=False)
        self._waiting[to].append((entry, values, dtype))
        self._room -= cost

    def end_phase(self) -> None:
        self._flush(ends_phase=True)

    def drain(self, at_most: int = 0) -> None:
        while len(self._under_way) > at_most:
            # One deadline for all, or several frozen servers would outlast the sound ones' patience.
            deadline = time.monotonic() + self._timeout
            for name, wait in self._under_way.popleft().items():
                self._attempt(name, wait, max(deadline - time.monotonic(), min(self._timeout / 10, 1)), never)

    def abandon(self) -> None:
        """For when another rank has lost every group, so that no server can get the whole update."""
        for name, group in self._groups.items():
            self.broken.setdefault(name, "Another trainer rank lost the group.")
            group.close()

    def finish(self, names: bytes) -> None:
        """After this a server votes, and may commit."""
        self.drain()
        end = _append(self._buffers[0], 0, MessageHeader(ends_phase=True, names=names))
        self._post(dict.fromkeys(self._everyone, self._buffers[0][:end]))
        self.drain()

    def _flush(self, ends_phase: bool) -> None:
        self.drain(len(self._buffers) - 1)
        waiting = {to: items for to, items in self._waiting.items() if to.group not in self.broken}
        bucket, messages, start = self._buffers[0], {}, 0
        for to, items in waiting.items():
            at, hashed = start, []
            for entry, values, dtype in items:
                nbytes, entry.offset = values.numel() * dtype.itemsize, at - start
                copy_into(bucket[at : at + nbytes].view(dtype).view(values.shape), values)
                if entry.delta_bytes is None:
                    hashed.append((entry, Job(entry.name, dtype, entry.region, bucket.untyped_storage(), at)))
                at += aligned(nbytes)
            for (entry, _), result in zip(hashed, scan([job for _, job in hashed]), strict=True):
                entry.digest = result.digest
            end = _append(
                bucket, at, MessageHeader([item[0] for item in items], ends_phase or to not in self._receivers)
            )
            messages[to], start = bucket[start:end], aligned(end)
        self._post(messages)
        self._waiting, self._room = {to: [] for to in self._receivers}, self._capacity

    def _post(self, messages: dict[Address, torch.Tensor]) -> None:
        by_group: dict[str, dict[int, torch.Tensor]] = {}
        for to, message in messages.items():
            by_group.setdefault(to.group, {})[to.rank] = message
            self.sent[to] += len(message)
        waits: dict[str, Wait] = {}

        def start(name: str) -> None:
            waits[name] = self._groups[name].engine.send(by_group[name])

        for name in by_group:
            self._attempt(name, start, name)
        self._under_way.append(waits)
        self._buffers.rotate()

    def _attempt(self, name: str, step: Callable[..., None], *arguments: object) -> None:
        started = time.perf_counter()
        try:
            if name not in self.broken:
                step(*arguments)
        except GroupBroken as error:
            self.broken[name] = str(error)
            self._groups[name].close()
        self.waited += time.perf_counter() - started


def receive(
    engine: Engine, senders: int, timeout: float, cancelled: Callable[[], bool]
) -> Iterator[list[tuple[MessageHeader, torch.Tensor]]]:
    """All messages of one update to one server rank, several at a time. Each is valid until more are asked for."""
    finished = 0
    while not finished:
        active = set(range(senders))
        while active:
            for messages in engine.receive(sorted(active), timeout, cancelled):
                headers = {sender: _header_of(message) for sender, message in messages.items()}
                active -= {sender for sender, header in headers.items() if header.ends_phase}
                finished += sum(header.names is not None for header in headers.values())
                yield [(headers[sender], message) for sender, message in messages.items()]
    if finished < senders:
        raise UpdateRefused(f"Only {finished} of {senders} trainer ranks finished the update.", Kind.PAYLOAD)


def _append(bucket: torch.Tensor, at: int, header: MessageHeader) -> int:
    encoded = msgspec.msgpack.encode(header)
    tail = tensor_of(encoded + len(encoded).to_bytes(4))
    bucket[at : at + len(tail)] = tail
    return at + len(tail)


def _header_of(message: torch.Tensor) -> MessageHeader:
    length = int.from_bytes(message[-4:].cpu().numpy().tobytes())
    try:
        return msgspec.msgpack.decode(message[-4 - length : -4].cpu().numpy().data, type=MessageHeader)
    except msgspec.DecodeError as error:
        raise UpdateRefused(f"A message's header is damaged: {error}.", Kind.PAYLOAD) from error
