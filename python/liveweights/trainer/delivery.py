"""One stream of an update: its frames, to every channel at once, and the servers' answers."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import msgspec
import torch

from liveweights.core.tensors import Patch, copy_into
from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable
from liveweights.protocol import Abort, Done, Publish, Receipt, RingSource, Status, StreamSource
from liveweights.trainer.client import Server
from liveweights.trainer.roster import COLLATERAL, Roster, Targets
from liveweights.transport.frames import Header, Outgoing, Packer, Sink
from liveweights.transport.threads import spawn

CURABLE = (Kind.BASE, Kind.DIGEST, *COLLATERAL)
"""The kinds of error that whole weights, sent again, may get past."""
STREAM_SECONDS = 86400.0
"""For a call that lasts as long as the stream, whose steps have deadlines of their own."""


class Sending(Sink, Protocol):
    @property
    def bytes_sent(self) -> int: ...


class Channel(Protocol):
    def open(self, targets: Targets, calls: "Calls") -> contextlib.AbstractContextManager[Sending]:
        """Have the servers read a stream. What goes wrong with one of them is its answer, and is not raised."""

    def close(self) -> None: ...


class Delivered(NamedTuple):
    answers: dict[Server, Receipt | LiveWeightsError]
    bytes_sent: int
    seconds: float
    """From the first frame, so without the forming of a group."""


class Calls:
    """The requests that stay open while the servers read the stream."""

    def __init__(self, roster: Roster, targets: Targets, request: Publish) -> None:
        self.patience, self.alone = roster.patience, len(roster.servers) == 1
        self._roster, self._targets, self._request = roster, targets, request
        self._answers: dict[Server, Receipt | LiveWeightsError] = {}
        self._asked: set[Server] = set()
        self._recalls: dict[Server, Future[None]] = {}
        self._readers: Counter[str] = Counter()
        self._spare = roster.spare
        self._changed = threading.Condition()

    @property
    def hopeless(self) -> bool:
        return self._spare < 0 or len(self._answers) == len(self._targets)

    def ask(self, servers: Iterable[Server], source: RingSource | StreamSource) -> None:
        request = msgspec.structs.replace(self._request, source=source)
        for server in servers:
            with self._changed:
                self._asked.add(server)
                self._readers[repr(source)] += self._targets[server].ranks
            spawn(self._call, server, request, source)

    def readers(self, source: RingSource) -> int:
        """The ranks that are to read from it. Their number falls as servers refuse."""
        return self._readers[repr(source)]

    def answer(self, server: Server, answer: Receipt | LiveWeightsError) -> None:
        with self._changed:
            self._answers[server] = answer
            self._spare -= isinstance(answer, LiveWeightsError) and answer.kind not in CURABLE
            self._changed.notify()

    def recall(self, servers: Iterable[Server]) -> None:
        """Their stream has broken. If a frozen server broke it, the others would wait for it to go on."""
        with self._changed:
            for server in servers:
                # One that commits by itself has the last word on whether it did.
                if server not in self._answers and not self._request.commit:
                    self._recalls[server] = spawn(self._recall, server)

    def collect(self) -> dict[Server, Receipt | LiveWeightsError]:
        """Once the stream has ended."""
        for recall in self._recalls.values():
            recall.result()
        with self._changed:
            asked, waited = self._asked, self._roster.timeout
            if self._changed.wait_for(lambda: not asked or not asked.isdisjoint(self._answers), waited):
                waited = self.patience
                self._changed.wait_for(lambda: self._answers.keys() >= asked, waited)
            late = f"did not answer in {waited:g} seconds after the update was sent."
            return {
                s: self._answers.get(s) or ServerUnavailable(f"{s.url} {late}", Kind.TIMEOUT) for s in self._targets
            }

    def _call(self, server: Server, request: Publish, source: RingSource | StreamSource) -> None:
        answer: Receipt | LiveWeightsError
        try:
            answer = server.call("/publish_weights", request, Receipt, STREAM_SECONDS)
        except Exception as error:  # Any other would leave the stream waiting for this server.
            answer = error if isinstance(error, LiveWeightsError) else ServerUnavailable(f"{server.url}: {error!r}")
        with self._changed:
            self._readers[repr(source)] -= self._targets[server].ranks
            if server not in self._recalls:
                self.answer(server, answer)

    def _recall(self, server: Server) -> None:
        try:
            server.call("/weight_status", {}, Status, self.patience)
            server.call("/abort_weight_update", Abort(self._request.transaction), Done, 2 * self.patience)
            self.answer(server, ServerUnavailable(f"The stream to {server.url} broke.", Kind.SENDER))
        except LiveWeightsError as error:
            self.answer(server, error)


def deliver(
    lanes: Mapping[Channel, Targets],
    calls: Calls,
    items: Iterable[Outgoing | Patch],
    claim: Callable[[], str | None] = lambda: None,
) -> Delivered:
    """An error on this side is raised, once the servers have dropped the update."""
    try:
        with contextlib.ExitStack() as stack:
            sinks = [stack.enter_context(channel.open(targets, calls)) for channel, targets in lanes.items()]
            started, packer = time.perf_counter(), Packer(_Tee(sinks))
            try:
                for item in items:
                    if calls.hopeless:
                        packer.give_up("Another server has failed.")
                        break
                    packer.add(item)
                else:
                    packer.finish(claim())
            except BaseException as error:
                packer.give_up(repr(error))
                raise
    finally:
        answers = calls.collect()
    return Delivered(answers, sum(sink.bytes_sent for sink in sinks), time.perf_counter() - started)


class _Tee:
    """Frames are made in the first sink's slots, and copied to the others', which are as large."""

    _slot: torch.Tensor

    def __init__(self, sinks: list[Sending]) -> None:
        self._first, *self._others = sinks

    def slot(self) -> torch.Tensor:
        self._slot = self._first.slot()
        return self._slot

    def send(self, header: Header) -> None:
        self._first.send(header)
        for sink in self._others:
            copy_into(sink.slot()[: header.nbytes], self._slot[: header.nbytes])
            sink.send(header)
