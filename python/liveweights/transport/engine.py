"""What moves packed bytes from trainer ranks to server ranks for the direct transport."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist

from liveweights.core.pages import aligned
from liveweights.errors import Conflict, first_line
from liveweights.transport.groups import Group, GroupBroken
from liveweights.transport.threads import never, within

_UNUSED_TAG = 1
Wait = Callable[[float, Callable[[], bool]], None]
"""Waits for a transfer, given a timeout and a function that says whether to give up."""


class Engine(Protocol):
    """One rank's end of the links in a `Group`, whose first ranks are the trainer's and whose others are one server's.

    It is made from `(group, rank, buffers)`, and one thread uses it at a time. `buffers` are the bytes that this rank
    will send from or receive into. Messages between two ranks arrive in order, and none is empty. Any failure, timeout
    or cancellation raises `GroupBroken`. The caller then closes the engine, and a receiver drops its buffers.
    """

    def send(self, messages: Mapping[int, torch.Tensor]) -> Wait:
        """Start to send each of these ranks a slice of a buffer, which may be overwritten once the wait has returned.

        The next `send` may come before this one is waited for.
        """

    def receive(
        self, senders: Sequence[int], timeout: float, cancelled: Callable[[], bool]
    ) -> Iterator[dict[int, torch.Tensor]]:
        """One message from each of these ranks, as many at a time as fit in a buffer, at multiples of `ALIGNMENT`.

        They are valid until the next are asked for, by this call or the next.
        """

    def close(self) -> None:
        """Returns at once. It keeps alive any buffer that a late transfer could still reach."""


class PointToPoint:
    """The `Engine` on torch.distributed's `send` and `recv`, over gloo or NCCL. A message follows its length."""

    def __init__(self, group: Group, rank: int, buffers: Sequence[torch.Tensor]) -> None:
        self._group, self._rank, self._buffer = group, rank, buffers[0]
        self._unconnected = set(range(group.backend.size()) if group.device.type == "cuda" else ())

    def send(self, messages: Mapping[int, torch.Tensor]) -> Wait:
        # NCCL connects a pair when both first use it, so all ranks must go through their peers in one order.
        peers, backend = sorted(messages), self._group.backend
        lengths = torch.tensor([len(messages[peer]) for peer in peers], device=self._group.device).split(1)
        works = self._start(backend.send, dict(zip(peers, lengths, strict=True)), never)
        works += self._start(backend.send, {peer: messages[peer] for peer in peers}, never)
        return functools.partial(self._wait, works)

    def receive(
        self, senders: Sequence[int], timeout: float, cancelled: Callable[[], bool]
    ) -> Iterator[dict[int, torch.Tensor]]:
        def take(into: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
            self._wait(self._start(self._group.backend.recv, into, cancelled), timeout, cancelled)
            return into

        peers, lengths = sorted(senders), torch.zeros(len(senders), dtype=torch.int64, device=self._group.device)
        take(dict(zip(peers, lengths.split(1), strict=True)))
        batch: dict[int, torch.Tensor] = {}
        at = 0
        for peer, length in zip(peers, lengths.tolist(), strict=True):
            if not 0 < length <= len(self._buffer):
                raise GroupBroken(f"A message of {length} bytes does not fit the buffer.")
            if at + length > len(self._buffer):
                yield take(batch)
                batch, at = {}, 0
            batch[peer] = self._buffer[at : at + length]
            at += aligned(length)
        yield take(batch)

    def close(self) -> None:
        """Gloo cannot cancel a transfer. But a wait that runs out closes all connections, which frees both ends."""
        backend = self._group.backend
        if self._group.device.type == "cpu":
            for peer in set(range(backend.size())) - {self._rank}:
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _start(
        self, call: Callable[..., dist.Work], tensors: Mapping[int, torch.Tensor], cancelled: Callable[[], bool]
    ) -> list[dist.Work]:
        stream = torch.cuda.current_stream(self._group.device) if self._buffer.is_cuda else None

        def start() -> list[dist.Work]:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                return [call([tensor], peer, 0) for peer, tensor in tensors.items()]

        with _broken_on_error():
            if self._unconnected.isdisjoint(tensors):
                return start()
            self._unconnected -= tensors.keys()  # NCCL connects inside the call, with no deadline of its own.
            return within(self._group.timeout, start, cancelled)

    def _wait(self, works: list[dist.Work], timeout: float, cancelled: Callable[[], bool]) -> None:
        with _broken_on_error():
            if self._group.device.type == "cpu":  # For the same reason it cannot be polled, so another thread waits.
                within(timeout, lambda: [work.wait(timedelta(seconds=timeout + 1)) for work in works], cancelled)
            else:
                deadline = time.monotonic() + timeout
                for work in works:
                    self._group.wait(work, deadline - time.monotonic(), cancelled)


@contextlib.contextmanager
def _broken_on_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, Conflict) as error:
        raise GroupBroken(f"A direct transfer failed: a peer died, froze or gave up ({first_line(error)}).") from None
