"""Turn many small reads into a few large ones, which run in parallel. A bucket charges a round trip for each."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from liveweights.transport.threads import spawn

Span = tuple[str, int, int]
"""A file's path, and the start and end of some bytes in it."""
Read = Callable[[str, int, int], bytes | memoryview]

RANGE_BYTES = 8 << 20
PARALLEL = 8  # s3fs keeps ten connections.
READ_AHEAD = 16
# A safetensors file is sorted by name and read in the model's order, so all 65 ranges of one may be in use at once.
MAX_OPEN = 80


@dataclass(slots=True)
class _Range:
    """One request, which stays inside one aligned block of `RANGE_BYTES`."""

    path: str
    start: int
    end: int
    number: int  # In the order of first use.
    uses: int = 0


def read_spans(read: Read, spans: Sequence[Span]) -> Iterator[memoryview]:
    """The bytes of each span in turn, in memory of their own. A file that ends early gives fewer.

    A range is held from `READ_AHEAD` ranges before its first use until its last.
    """
    ranges, covers = _plan(spans)
    fetched: dict[int, Future[bytes | memoryview]] = {}
    slots, is_over, requested = threading.Semaphore(PARALLEL), threading.Event(), 0

    # Not a ThreadPoolExecutor, which takes no work once the main thread has ended, as when a last save runs.
    def fetch(wanted: _Range) -> bytes | memoryview:
        with slots:
            return b"" if is_over.is_set() else read(wanted.path, wanted.start, wanted.end)

    try:
        for (_, start, end), cover in zip(spans, covers, strict=True):
            result, size = np.empty(end - start, np.uint8).data, 0
            for each in cover:
                for ahead in ranges[requested : each.number + READ_AHEAD]:
                    fetched[ahead.number] = spawn(fetch, ahead)
                    requested += 1
                part = memoryview(fetched[each.number].result())[max(start - each.start, 0) : end - each.start]
                result[size : size + len(part)] = part
                size += len(part)
                each.uses -= 1
                if not each.uses:
                    del fetched[each.number]
            yield result[:size]
    finally:
        is_over.set()


def _plan(spans: Sequence[Span]) -> tuple[list[_Range], list[list[_Range]]]:
    """The ranges to request, and for each span those that cover it."""
    ranges: list[_Range] = []
    covers: list[list[_Range]] = []
    recent: OrderedDict[tuple[str, int], _Range] = OrderedDict()
    # A long chain of versions reads a little from each one's deltas in turn, so each folder needs a range of its own.
    limit = MAX_OPEN + len({path.rpartition("/")[0] for path in {span[0] for span in spans}})
    for path, start, end in spans:
        covers.append([])
        while start < end:
            block = start // RANGE_BYTES
            stop = min(end, (block + 1) * RANGE_BYTES)
            if each := recent.get((path, block)):
                each.start, each.end = min(each.start, start), max(each.end, stop)
                recent.move_to_end((path, block))
            else:
                each = recent[path, block] = _Range(path, start, stop, len(ranges))
                ranges.append(each)
                if len(recent) > limit:  # That block is requested again if a later span needs it.
                    recent.popitem(last=False)
            each.uses += 1
            covers[-1].append(each)
            start = stop
    return ranges, covers
