"""The direct transport's engine on NIXL, which moves the same messages over RDMA where there is hardware for it.

A sender offers a slice of its buffer in a notification. The receiver reads that into its own buffer, and says when it
has. So a server rank gets no bytes that it did not ask for, and it registers only that buffer, never its weights.
"""

import atexit
import contextlib
import enum
import importlib
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from liveweights.core import cuda
from liveweights.core.pages import aligned
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.transport.engine import Wait
from liveweights.transport.groups import Group, GroupBroken

_POLL_SECONDS = 0.0005
_CHECK_SECONDS = 0.05
_PROBE_SECONDS = 1.0
_FLUSH_SECONDS = 0.1
_LINGER_SECONDS = 3.0

_abandoned: list["_Agent"] = []
"""Agents with a transfer that never ended. NIXL cannot cancel one, and it lands when the peer goes on, so their
buffers stay allocated for as long as the process lives."""

_Message = tuple[int, int]
"""The other rank, and how many messages went the same way before."""


class _Memory(NamedTuple):
    """A slice of a registered buffer."""

    address: int
    nbytes: int
    device: int
    kind: str

    @classmethod
    def of(cls, data: torch.Tensor) -> "_Memory":
        return cls(data.data_ptr(), data.nbytes, max(data.get_device(), 0), "VRAM" if data.is_cuda else "DRAM")


class _Says(enum.Enum):
    """What a notification is for."""

    OFFER = enum.auto()
    READ = enum.auto()
    PROBE = enum.auto()  # Needs no answer: sending it fails if the peer has died.
    CLOSED = enum.auto()  # The peer has no read under way, and will start none.


class _Note(NamedTuple):
    """A notification."""

    says: _Says
    rank: int
    number: int = 0
    memory: _Memory | None = None


class Nixl:
    """An `Engine` on a trainer or server rank, one for the life of its group. It owns the order of the messages and
    the deadlines. Every call into NIXL is left to its agent's thread, so that none can hold up the caller."""

    def __init__(self, group: Group, rank: int, buffers: Sequence[torch.Tensor]) -> None:
        try:
            library = importlib.import_module("nixl")
        except ImportError as error:
            message = f'transport="nixl" needs liveweights[nixl] on the trainer and on every server: {error}.'
            raise UpdateRefused(message, Kind.RESOURCES) from None
        self._buffer = buffers[0]
        self._agent = _Agent(library, group.store, rank, list(buffers))
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def send(self, messages: Mapping[int, torch.Tensor]) -> Wait:
        self._settle()
        offers = {(peer, self._sent[peer]): _Memory.of(data) for peer, data in messages.items()}
        self._sent.update(messages.keys())
        self._agent.offer(offers)

        def wait(timeout: float, cancelled: Callable[[], bool]) -> None:
            self._wait(lambda: [peer for peer, n in offers if (peer, n) in self._agent.unread], timeout, cancelled)

        return wait

    def receive(
        self, senders: Sequence[int], timeout: float, cancelled: Callable[[], bool]
    ) -> Iterator[dict[int, torch.Tensor]]:
        agent, left = self._agent, {peer: self._received[peer] for peer in senders}
        self._received.update(left.keys())
        while left:
            self._wait(lambda: [] if any(each in agent.offers for each in left.items()) else left, timeout, cancelled)
            places = self._places([message for message in left.items() if message in agent.offers])
            self._settle()
            agent.read({message: _Memory.of(place) for message, place in places.items()})
            self._wait(lambda: [peer for peer, _ in list(agent.reading)], timeout, cancelled)
            for peer, _ in places:
                del left[peer]
            yield {peer: place for (peer, _), place in places.items()}

    def close(self) -> None:
        self._agent.close()

    def _places(self, offered: list[_Message]) -> dict[_Message, torch.Tensor]:
        """Room in the buffer for as many of these as fit."""
        places, at = {}, 0
        for message in offered:
            if at + (nbytes := self._agent.offers[message].nbytes) <= len(self._buffer):
                places[message] = self._buffer[at : at + nbytes]
                at += aligned(nbytes)
        if not places:
            raise GroupBroken(f"Rank {offered[0][0]} sent more than a buffer's {len(self._buffer)} bytes at once.")
        return places

    def _settle(self) -> None:
        """NIXL knows nothing of CUDA streams, so the kernels that fill or empty a buffer must have ended."""
        cuda.synchronize(self._buffer.device)

    def _wait(self, late: Callable[[], Collection[int]], timeout: float, cancelled: Callable[[], bool]) -> None:
        """Until `late` names no rank."""
        agent, deadline = self._agent, time.monotonic() + timeout
        try:
            while True:
                agent.changed.clear()
                gone = set(agent.gone)  # Before `late`, since a peer may do its part and then close.
                if not (peers := list(late())):
                    return
                if agent.failure or (peers_gone := gone.intersection(peers)):
                    raise GroupBroken(agent.failure or f"Rank {min(peers_gone)} of the group has died or given up.")
                if cancelled():
                    raise GroupBroken("The update was aborted.")
                if time.monotonic() > deadline:
                    agent.has_timed_out = True
                    raise GroupBroken(f"Waited {timeout:g} s for rank {some(map(str, peers))} of the group.")
                agent.expect(peers)
                agent.changed.wait(_CHECK_SECONDS)
        finally:
            agent.expect([])


class _Agent:
    """Owns a NIXL agent and its registered buffers, and the one thread that calls it.

    Over TCP a transfer moves only while both ends poll. NIXL's own progress thread would spin on a core between
    updates too, so this one polls while there is work and otherwise sleeps. The engine reads the public fields.
    """

    def __init__(self, library: Any, store: Any, rank: int, buffers: list[torch.Tensor]) -> None:
        self.unread: set[_Message] = set()
        """Offered by this rank, and not yet read."""
        self.offers: dict[_Message, _Memory] = {}
        """Offered to this rank."""
        self.reading: set[_Message] = set()
        self.gone: set[int] = set()
        """Ranks that have died or closed, and so will touch no buffer."""
        self.failure: str | None = None
        self.has_timed_out = False
        self.changed = threading.Event()

        self._library, self._store, self._rank, self._buffers = library, store, rank, buffers
        self._nixl: Any = None
        self._peers: dict[int, str] = {}
        self._notes: deque[tuple[int, _Note]] = deque()
        self._reads: deque[tuple[_Message, _Memory]] = deque()
        self._transfers: dict[_Message, Any] = {}
        self._expected: list[int] = []
        self._is_closed, self._wake = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="liveweights-nixl", daemon=True)
        atexit.register(self._join)  # A thread that is inside NIXL when Python ends would abort the process.
        self._thread.start()

    def offer(self, messages: Mapping[_Message, _Memory]) -> None:
        self.unread.update(messages)
        self._notes.extend((peer, _Note(_Says.OFFER, self._rank, n, at)) for (peer, n), at in messages.items())
        self._wake.set()

    def read(self, places: Mapping[_Message, _Memory]) -> None:
        self.reading.update(places)
        self._reads.extend(places.items())
        self._wake.set()

    def expect(self, peers: list[int]) -> None:
        self._expected = peers
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _join(self) -> None:
        self.close()
        self._thread.join(2 * _LINGER_SECONDS)

    def _run(self) -> None:
        try:
            self._open()
            self._serve()
            self._wind_down()
        except Exception as error:  # NIXL's errors share no base class, and the store's are torch's.
            self.failure = f"NIXL failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}."
            self.changed.set()
        if self.has_timed_out or self._is_exposed():
            _abandoned.append(self)
        else:
            self._nixl = None  # Its destructor ends the connections and the registrations, so it goes first.
            self._buffers = []
        atexit.unregister(self._join)

    def _open(self) -> None:
        if self._buffers[0].is_cuda:
            torch.cuda.set_device(self._buffers[0].device)
        config = self._library.nixl_agent_config(enable_prog_thread=False)
        self._nixl = self._library.nixl_agent(uuid.uuid4().hex, config)
        self._nixl.register_memory(self._buffers)
        self._store.set(f"nixl/{self._rank}", self._nixl.get_agent_metadata())

    def _serve(self) -> None:
        worked = probed = time.monotonic()
        while not self._is_closed:
            self._wake.clear()
            self._poll()
            self._start_reads()
            now = time.monotonic()
            if self._expected and now - probed > _PROBE_SECONDS:
                probed = now
                self._store.num_keys()  # Raises if the trainer rank that hosts it has died.
                self._notes.extend((p, _Note(_Says.PROBE, self._rank)) for p in self._expected if self._meet(p))
            if self._expected or self._notes or self._is_exposed():
                worked = now
                time.sleep(_POLL_SECONDS)
            elif not self._is_closed:
                # The last notification may not have left yet.
                self._wake.wait(_CHECK_SECONDS if now - worked < _LINGER_SECONDS else None)

    def _wind_down(self) -> None:
        """Let the transfers with live peers end, so that an ordinary refusal costs no buffer."""
        began, told = time.monotonic(), set[int]()
        while time.monotonic() - began < (_LINGER_SECONDS if self._is_exposed() else _FLUSH_SECONDS):
            peers = {*self._peers, *(peer for peer, _ in self.offers)} - {peer for peer, _ in self._transfers}
            self._notes.extend((peer, _Note(_Says.CLOSED, self._rank)) for peer in peers - told)
            told |= peers
            self._poll()
            time.sleep(_POLL_SECONDS)

    def _is_exposed(self) -> bool:
        """Whether a peer may yet read or write a buffer."""
        return bool(self._transfers) or any(peer not in self.gone for peer, _ in list(self.unread))

    def _poll(self) -> None:
        for notes in self._nixl.get_new_notifs().values():
            for note in notes:
                self._hear(msgspec.msgpack.decode(note, type=_Note))
        for message, transfer in list(self._transfers.items()):
            with self._with_peer(message[0]):
                self._advance(message, self._nixl.check_xfer_state(transfer))
        for _ in range(len(self._notes)):
            peer, note = self._notes.popleft()
            if peer in self.gone:
                continue
            with self._with_peer(peer):
                if self._meet(peer):
                    self._nixl.send_notif(self._peers[peer], msgspec.msgpack.encode(note))
                else:
                    self._notes.append((peer, note))

    def _hear(self, note: _Note) -> None:
        if note.says is _Says.OFFER and note.memory:
            self.offers[note.rank, note.number] = note.memory
        elif note.says is _Says.READ:
            self.unread.discard((note.rank, note.number))
        elif note.says is _Says.CLOSED:
            self.gone.add(note.rank)
        self.changed.set()

    def _start_reads(self) -> None:
        while self._reads:
            message, place = self._reads.popleft()
            with self._with_peer(peer := message[0]):
                if peer not in self.gone and self._meet(peer):
                    ends = (self._nixl.get_xfer_descs([at[:3]], at.kind) for at in (place, self.offers.pop(message)))
                    self._transfers[message] = self._nixl.initialize_xfer("READ", *ends, self._peers[peer])
                    self._advance(message, self._nixl.transfer(self._transfers[message]))

    def _advance(self, message: _Message, state: str) -> None:
        if state == "ERR":
            raise GroupBroken(f"the read from rank {message[0]} ended with an error")
        if state == "DONE":
            self._transfers.pop(message).release()
            self._notes.append((message[0], _Note(_Says.READ, self._rank, message[1])))
            self.reading.discard(message)
            self.changed.set()

    def _meet(self, peer: int) -> bool:
        """Whether this agent knows how to reach a rank, which it learns from the store once that rank has started."""
        if peer not in self._peers and self._store.check([key := f"nixl/{peer}"]):
            self._peers[peer] = self._nixl.add_remote_agent(self._store.get(key))
        return peer in self._peers

    @contextlib.contextmanager
    def _with_peer(self, peer: int) -> Iterator[None]:
        try:
            yield
        except self._library.nixlRemoteDisconnectError:
            self.gone.add(peer)
            self._transfers = {message: each for message, each in self._transfers.items() if message[0] != peer}
            self.changed.set()
