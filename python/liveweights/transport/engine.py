"""What moves packed bytes from trainer ranks to server ranks for the direct transport."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

ALIGNMENT = 64
Wait = Callable[[float, Callable[[], bool]], None]
"""Waits for a transfer, given a timeout and a function that says whether to give up."""


class Engine(Protocol):
    """One rank's end of the links in a `Group`, whose first ranks are the trainer's and whose others are one server's.

    It is made from `(group, rank, buffers)`, and one thread uses it at a time. `buffers` are the bytes that this rank
    will send from or receive into. Messages between two ranks arrive in order, and none is empty. Any failure, timeout
    or cancellation raises `GroupBroken`. The caller then closes the engine and never touches those buffers again.
    """

    def send(self, messages: Mapping[int, torch.Tensor]) -> Wait:
        """Start to send each of these ranks a slice of a buffer, which may be overwritten once the wait has returned.

        The next `send` may come before this one is waited for.
        """

    def receive(
        self, senders: Sequence[int], timeout: float, cancelled: Callable[[], bool]
    ) -> Iterator[dict[int, torch.Tensor]]:
        """One message from each of these ranks, as many at a time as fit in a buffer, each at a multiple of `ALIGNMENT`.

        They are valid until the next are asked for, by this call or the next.
        """

    def close(self) -> None:
        """Returns at once. It keeps alive any buffer that a late transfer could still reach."""
