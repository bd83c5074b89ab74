"""Broadcasts from rank 0 of a group: stock's bucket of a tensor a collective, and a `Publisher`'s stream of frames.

Whatever is refused is still received to its end, so that the sender leaves its collective and the group stays usable.
Only if the sender falls silent, past the timeout or after an abort, is the group closed.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import msgspec
import torch
import torch.distributed as dist

from liveweights.core import pages
from liveweights.core.tensors import Feed, Spec, as_tensor, buckets_of, parse_dtype, tensor_of
from liveweights.errors import UpdateRefused, first_line
from liveweights.protocol import MAX_BUCKET_BYTES, MAX_TENSORS
from liveweights.transport.frames import MAX_HEADER_BYTES, Header, decode_header, unpack
from liveweights.transport.groups import Group, GroupBroken
from liveweights.transport.threads import never

SLOTS = 3
SLOT_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
FORMATS = (None, "flattened_bucket")


class StreamSender:
    """Sends one update to a group, on one of the trainer's threads, and owns its unfinished broadcasts.

    A frame is two collectives: two lengths, then its bytes followed by its header.
    """

    def __init__(self, group: Group, timeout: float) -> None:
        self.bytes_sent = 0
        self._group, self._timeout = group, timeout
        self._pending: collections.deque[list[dist.Work]] = collections.deque()
        self._frames = 0

    def slot(self) -> torch.Tensor:
        self._wait_until_pending(SLOTS - 1)
        return _buffer(self._group, self._frames)[: SLOT_BYTES[self._group.device.type]]

    def send(self, header: Header) -> None:
        encoded = tensor_of(msgspec.msgpack.encode(header))
        frame = _buffer(self._group, self._frames)[: header.nbytes + len(encoded)]
        frame[header.nbytes :] = encoded
        lengths = torch.tensor([header.nbytes, len(encoded)], device=frame.device)
        with _collective():
            self._pending.append([self._group.broadcast(lengths), self._group.broadcast(frame)])
        self._frames += 1
        self.bytes_sent += lengths.nbytes + len(frame)
        if header.last:
            self._wait_until_pending(0)

    def _wait_until_pending(self, at_most: int) -> None:
        with _collective():
            while len(self._pending) > at_most:
                for work in self._pending.popleft():
                    self._group.wait(work, self._timeout)


@contextlib.contextmanager
def receive_stream(group: Group, timeout: float, *, cancelled: Callable[[], bool] = never) -> Iterator[Feed]:
    frames = _frames(group, timeout, cancelled)
    try:
        yield unpack(frame for frame in frames)
    finally:
        collections.deque(frames, maxlen=0)


def _frames(group: Group, timeout: float, cancelled: Callable[[], bool]) -> Iterator[tuple[Header, torch.Tensor]]:
    """A full frame is staged while the next arrives. A short one is staged at once: its sender is still at work."""
    lengths = torch.zeros(2, dtype=torch.int64, device=group.device)
    previous, count = None, 0
    while True:
        with _collective():
            group.wait(group.broadcast(lengths, cancelled), timeout, cancelled)
            nbytes, header_bytes = lengths.tolist()
            frame = _buffer(group, count)[: nbytes + header_bytes]
            if len(frame) != nbytes + header_bytes:
                raise UpdateRefused(f"A frame of {nbytes + header_bytes} bytes is larger than the buffer.")
            work = group.broadcast(frame)
        if previous:
            yield previous
        with _collective():
            group.wait(work, timeout, cancelled)
            header = decode_header(frame[nbytes:].cpu().numpy().data)
        previous, count = (header, frame), count + 1
        if header.last or nbytes < SLOT_BYTES[group.device.type]:
            yield previous
            previous = None
        if header.last:
            return


def receive_bucket(
    group: Group,
    names: Sequence[str],
    dtypes: Sequence[str],
    shapes: Sequence[Sequence[int]],
    load_format: str | None,
    timeout: float,
    *,
    cancelled: Callable[[], bool] = never,
) -> Feed:
    lengths = f"names, dtypes and shapes differ in length: {len(names)}, {len(dtypes)} and {len(shapes)}."
    # Without the sizes there is no way to take the sender's bytes, and only closing the group sets it free.
    with _collective():
        if len(dtypes) != len(shapes):
            raise UpdateRefused(lengths)
        if load_format not in FORMATS:
            raise UpdateRefused(f"Unknown load_format {load_format!r}; expected none or 'flattened_bucket'.")
        specs = [Spec(tuple(shape), parse_dtype(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True)]
        if any(length < 0 for spec in specs for length in spec.shape):
            raise UpdateRefused("shapes holds a negative length.")
        if len(specs) > MAX_TENSORS or sum(spec.nbytes for spec in specs) > MAX_BUCKET_BYTES:
            raise UpdateRefused(f"A bucket has at most {MAX_TENSORS} tensors and {MAX_BUCKET_BYTES} bytes.")
        sizes = [spec.nbytes for spec in specs]
        memory = _allocate(sum(sizes), group.device)
        parts = memory.split(sizes) if sizes else ()
        for work in [group.broadcast(part, cancelled) for part in ([memory] if load_format and sizes else parts)]:
            group.wait(work, timeout, cancelled)
    if len(names) != len(specs):
        raise UpdateRefused(lengths)
    tensors = [(name, as_tensor(part, spec)) for name, part, spec in zip(names, parts, specs, strict=True)]
    return Feed(buckets=buckets_of(tensors), specs=dict(zip(names, specs, strict=True)))


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except UpdateRefused as error:
        raise GroupBroken(str(error)) from None
    except (RuntimeError, OSError) as error:
        raise GroupBroken(f"The broadcast failed: a peer died or never came ({first_line(error)}).") from None


def _allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    try:
        return pages.empty(nbytes, torch.uint8, device)
    except (OSError, torch.OutOfMemoryError) as error:
        raise UpdateRefused(f"No room on {device} for a bucket of {nbytes} bytes. Send smaller ones.") from error


def _buffer(group: Group, frame: int) -> torch.Tensor:
    if not group.buffers:
        size = SLOT_BYTES[group.device.type] + MAX_HEADER_BYTES
        group.buffers = [_allocate(size, group.device) for _ in range(SLOTS)]
    return group.buffers[frame % SLOTS]
