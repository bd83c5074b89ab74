"""Staging yields to decoding, where the two compete for a core.

A lower priority would not do: a helper that is preempted while it holds the GIL stops the scheduler's thread too.
"""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Of the process's main thread, which is the scheduler's. Sandboxes with a kernel of their own have no such file.
_STATISTICS = Path("/proc/self/schedstat")
# A helper rests for this many times as long as decoding was kept from a core during its last bucket.
_REST = 12.0
# A sender gives up on a server that falls silent, and an abort waits for the rest to end.
_LONGEST_REST_SECONDS = 1.0


class Clocks(NamedTuple):
    """In seconds: the time, and how long the scheduler's thread has run, and has waited for a core."""

    now: float
    running: float
    waiting: float


def read_clocks() -> Clocks:
    running, waiting, _ = map(int, _STATISTICS.read_bytes().split())
    return Clocks(time.perf_counter(), running / 1e9, waiting / 1e9)


def rest_after(before: Clocks, after: Clocks) -> float:
    """An update takes at most thirteen times as long for it. An idle scheduler mostly sleeps, and is not waited for."""
    elapsed, running, waiting = (end - start for start, end in zip(before, after, strict=True))
    is_decoding = running + waiting > elapsed / 2
    return min(_REST * min(waiting, elapsed), _LONGEST_REST_SECONDS) if is_decoding else 0.0


def paced(buckets: Iterable[T]) -> Iterator[T]:
    """A sender on this host rests too, once its ring is full."""
    if not _STATISTICS.exists():
        yield from buckets
        return
    before = read_clocks()
    for bucket in buckets:
        yield bucket
        after = read_clocks()
        seconds = rest_after(before, after)
        before = _rest(seconds, after, refill=after.now - before.now) if seconds else after


def _rest(seconds: float, start: Clocks, refill: float) -> Clocks:
    """Returns the clocks to count the next bucket from.

    The sender refills the ring as the rest begins, so what decoding loses then counts toward the next rest. What it
    loses later is not the update's doing.
    """
    time.sleep(min(seconds, refill))
    lost = read_clocks().waiting - start.waiting
    time.sleep(max(seconds - refill, 0))
    end = read_clocks()
    return end._replace(waiting=end.waiting - lost)
