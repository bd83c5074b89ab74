"""Which trainer rank sends which bytes to which server rank: the intersections of what one holds and the other needs.

Everything here is a pure function of the ranks' layouts, so each rank works out its own routes and they agree.
A large model has many tensors but few ways of cutting them, and each of those is worked out once.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import torch
import zstandard

from liveweights.core.digest import Region
from liveweights.errors import Kind, UpdateRefused

_GRAIN = 4096
"""Replicas share out a region in parts of at least this many bytes."""

WHOLE = (Region(0, 1, 0, 0),)
"""In a layout, stands for a tensor that this rank can send or take only as a whole."""
Owners = dict[Region, list[tuple[int, int]]]
"""For each distinct region of a tensor, the ranks that list it, each with the region's index in its list."""


class Layout(NamedTuple):
    """The regions that one rank holds or needs of each tensor, in the order of a list of names that all ranks share."""

    patterns: list[tuple[Region, ...]]
    """The distinct lists of regions. The first is the empty one."""
    choices: npt.NDArray[np.int32]
    """For each name, its index in `patterns`."""

    @classmethod
    def of(cls, names: Sequence[str], regions: Mapping[str, Sequence[Region]]) -> "Layout":
        return cls.listing(regions.get(name, ()) for name in names)

    @classmethod
    def listing(cls, regions: Iterable[Iterable[Region]]) -> "Layout":
        patterns: dict[tuple[Region, ...], int] = {(): 0}
        choices = [patterns.setdefault(tuple(each), len(patterns)) for each in regions]
        return cls(list(patterns), np.array(choices, np.int32))

    @property
    def wholes(self) -> npt.NDArray[np.bool_]:
        """For each name, whether it is `WHOLE`."""
        return np.array([pattern == WHOLE for pattern in self.patterns])[self.choices]

    def encode(self) -> bytes:
        return zstandard.compress(msgspec.msgpack.encode((self.patterns, self.choices.tobytes())))

    @classmethod
    def decode(cls, data: bytes) -> "Layout":
        kind = tuple[list[tuple[Region, ...]], bytes]
        patterns, choices = msgspec.msgpack.decode(zstandard.decompress(data), type=kind)
        return cls(patterns, np.frombuffer(choices, np.int32))


class Move(NamedTuple):
    """A region that a sender sends to `receiver`. It lies in the sender's region `held` and the receiver's `block`."""

    receiver: int
    held: int
    block: int
    region: Region


class Routes:
    """The moves from the ranks that hold tensors to the ranks that need them. It never changes once it is made.

    `sizes` has each tensor's bytes, in the order of the layouts. A tensor that no rank holds is not sent. Any other is
    refused unless its distinct regions fill it exactly. Ranks that hold the same region share the sending evenly.
    """

    def __init__(self, sizes: Mapping[str, int], held: Sequence[Layout], needed: Sequence[Layout]) -> None:
        self._senders, self._receivers = len(held), len(needed)
        self._intersect = functools.cache(intersect)
        names, nbytes = list(sizes), np.array(list(sizes.values()), np.int64)
        table = np.stack([layout.choices for layout in (*held, *needed)], axis=1)
        alike: dict[tuple[int, bytes], list[int]] = defaultdict(list)
        for index in np.flatnonzero(table[:, : len(held)].any(axis=1)).tolist():
            alike[nbytes[index], table[index].tobytes()].append(index)
        self._groups: list[tuple[list[str], Owners, Owners]] = []
        for indices in alike.values():
            name, row = names[indices[0]], table[indices[0]]
            holders = owners_of(held, row[: len(held)])
            require_filled(name, Region.dense(0, sizes[name]), list(holders))
            self._groups.append(([names[index] for index in indices], holders, owners_of(needed, row[len(held) :])))

    def moves(self, sender: int) -> dict[str, list[Move]]:
        """By name, all that one rank sends. Tensors that are cut alike share one list."""
        return {name: moves for names, moves in self._moves(sender) for name in names}

    def traffic(self) -> npt.NDArray[np.int64]:
        """The bytes from each sender (a row) to each receiver (a column). It costs as much as all ranks' `moves`."""
        rows = [[0] * self._receivers for _ in range(self._senders)]
        for sender, row in enumerate(rows):
            for names, moves in self._moves(sender):
                for move in moves:
                    row[move.receiver] += len(names) * move.region.nbytes
        return np.array(rows, np.int64)

    @functools.cached_property
    def _places(self) -> dict[int, dict[int, list[tuple[Region, int]]]]:
        """By sender and group, each region that it holds, with its place among that region's holders."""
        places: dict[int, dict[int, list[tuple[Region, int]]]] = defaultdict(lambda: defaultdict(list))
        for number, (_, holders, _) in enumerate(self._groups):
            for region, owners in holders.items():
                for place, (rank, _) in enumerate(owners):
                    places[rank][number].append((region, place))
        return places

    def _moves(self, sender: int) -> Iterator[tuple[list[str], list[Move]]]:
        for number, places in self._places[sender].items():
            (names, holders, needers), moves = self._groups[number], []
            for region, place in places:
                owners = holders[region]
                for turn, (block, receivers) in enumerate(needers.items(), number):
                    for common in self._intersect(region, block):
                        # Rotated, so that parts too small to cut do not all fall to one replica.
                        for which, part in _share(common, len(receivers), (place + turn) % len(owners), len(owners)):
                            moves.append(Move(receivers[which][0], owners[place][1], receivers[which][1], part))
            if moves:
                yield names, moves


def owners_of(layouts: Sequence[Layout], choices: npt.NDArray[np.int32]) -> Owners:
    """Of one tensor, given each rank's choice for it."""
    owners: Owners = {}
    for rank in np.flatnonzero(choices).tolist():
        for index, region in enumerate(layouts[rank].patterns[choices[rank]]):
            owners.setdefault(region, []).append((rank, index))
    return owners


def intersect(a: Region, b: Region) -> list[Region]:
    """The bytes in both, as regions that `select` can take from either."""
    if not (a.nbytes and b.nbytes) or _end(a) <= b.offset or _end(b) <= a.offset:
        return []
    if a.rows > b.rows:
        a, b = b, a
    if a.rows == 1:
        return _between(b, a.offset, _end(a))
    if a.stride != b.stride:
        starts = range(a.offset, _end(a), a.stride)
        return [part for start in starts for part in _between(b, start, start + a.run)]
    found, (shift, column) = [], divmod(b.offset - a.offset, a.stride)
    for row, left in ((shift, column), (shift + 1, column - a.stride)):  # A row of `b` can reach into two of `a`.
        low, high, first, last = max(left, 0), min(left + b.run, a.run), max(row, 0), min(row + b.rows, a.rows)
        if low < high and first < last:
            found.append(_rows(a.offset + first * a.stride + low, a.stride, last - first, high - low))
    return found


def select(values: torch.Tensor, outer: Region, inner: Region, size: int) -> torch.Tensor:
    """A view of `inner`, given the values of `outer` as a matrix of its rows. An element stands for `size` bytes."""
    row, column = (
        divmod(inner.offset - outer.offset, outer.stride) if outer.rows > 1 else (0, inner.offset - outer.offset)
    )
    down, across = values.stride()
    step = down if outer.rows > 1 and inner.stride == outer.stride else inner.stride // size * across
    start = int(values.storage_offset()) + row * down + column // size * across
    return values.as_strided((inner.rows, inner.run // size), (step, across), start)


def cut(region: Region, limit: int) -> Iterator[Region]:
    """In order, parts of at most `limit` bytes, which is a multiple of every element's size."""
    offset, stride, rows, run = region
    if region.nbytes <= limit:
        yield region
    elif run > limit:
        for row, column in itertools.product(range(rows), range(0, run, limit)):
            yield Region.dense(offset + row * stride + column, min(limit, run - column))
    else:
        for row in range(0, rows, limit // run):
            yield _rows(offset + row * stride, stride, min(limit // run, rows - row), run)


def require_filled(name: str, whole: Region, parts: Sequence[Region]) -> None:
    """Refuse unless each byte of `whole` is in exactly one of the parts, and they hold no other."""
    if fault := _fault(whole, tuple(sorted(parts))):
        raise UpdateRefused(f"{name}: {fault[0]}", fault[1])


def lies_in(inner: Region, outer: Region) -> bool:
    return sum(part.nbytes for part in intersect(inner, outer)) == inner.nbytes


@functools.lru_cache(maxsize=4096)
def _fault(whole: Region, parts: tuple[Region, ...]) -> tuple[str, Kind] | None:
    reaching: list[Region] = []
    for part in parts:
        if not lies_in(part, whole):
            return f"the piece at byte {part.offset} is misplaced: it reaches outside the tensor.", Kind.SHARDING
        reaching = [other for other in reaching if _end(other) > part.offset]
        if twice := next((common for other in reaching for common in intersect(part, other)), None):
            return f"two pieces overlap at byte {twice.offset}, so one is misplaced or came twice.", Kind.SHARDING
        reaching.append(part)
    if absent := whole.nbytes - sum(part.nbytes for part in parts):
        return f"a piece is missing: none holds {absent} of {whole.nbytes} bytes.", Kind.INCOMPLETE
    return None


def _share(region: Region, receivers: int, place: int, holders: int) -> Iterator[tuple[int, Region]]:
    """Lay one copy for each receiver end to end, and give this holder its stretch: few parts, and even loads."""
    offset, stride, rows, run = region
    step = max(_GRAIN // run, 1) if rows > 1 else _GRAIN
    units = -(-(rows if rows > 1 else run) // step)
    start, stop = (edge * receivers * units // holders for edge in (place, place + 1))
    while start < stop:
        receiver, first = divmod(start, units)
        count = min(units - first, stop - start)
        if rows > 1:
            yield receiver, _rows(offset + first * step * stride, stride, min(count * step, rows - first * step), run)
        else:
            yield receiver, Region.dense(offset + first * step, min(count * step, run - first * step))
        start += count


def _between(region: Region, low: int, high: int) -> list[Region]:
    """What lies from byte `low` to `high`: the end of a row, whole rows, and the start of a row."""
    offset, stride, rows, run = region
    if rows == 1:
        low, high = max(low, offset), min(high, offset + run)
        return [Region.dense(low, high - low)] if low < high else []
    first, last = max(-((offset - low) // stride), 0), min((high - offset - run) // stride + 1, rows)

    def part_of(row: int) -> list[Region]:
        return _between(Region.dense(offset + row * stride, run), low, high) if 0 <= row < rows else []

    middle = [_rows(offset + first * stride, stride, last - first, run)] if first < last else []
    return part_of(first - 1) + middle + (part_of(last) if last >= first else [])


def _rows(offset: int, stride: int, rows: int, run: int) -> Region:
    return Region(offset, stride, rows, run) if rows > 1 else Region.dense(offset, run)


def _end(region: Region) -> int:
    return region.offset + (region.rows - 1) * region.stride + region.run
