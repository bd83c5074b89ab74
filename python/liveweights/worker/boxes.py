"""A server rank's end of the direct transport: it says which regions it keeps, and checks the pieces that come."""

import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from liveweights.core import delta, routes
from liveweights.core.digest import Job, Region, scan
from liveweights.core.pages import ALIGNMENT
from liveweights.core.routes import WHOLE, Layout
from liveweights.core.tensors import Bucket, Feed, Piece, parse_dtype
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import DirectSource
from liveweights.transport import direct
from liveweights.transport.direct import MessageEntry, MessageHeader
from liveweights.transport.groups import Group, GroupBroken
from liveweights.transport.threads import within
from liveweights.worker.plan import Block, Plan, Share
from liveweights.worker.staging import BlockBox, ByPlan
from liveweights.worker.transaction import Transaction

_NOTHING = Region.dense(0, 0)
_layouts: dict[tuple[int, int], tuple[Plan, bytes]] = {}
"""A plan never changes, so its layout is made once for each way of staging.
The entry keeps the plan, and so its id, alive."""


def stage(source: DirectSource, group: Group, rank: int, transaction: Transaction, timeout: float) -> None:
    """Receive and stage one update, as the server's rank `rank`. After any error the caller must close the group."""
    rank, timeout, cancelled = source.senders + rank, min(timeout, source.timeout), transaction.cancelled.is_set
    if group.engine is None:
        direct.attach(group, source.engine, rank, direct.bucket_in_parts(1, group.device))
    arrivals = Received(transaction)
    try:
        key, needs = direct.needs_key(source.serial, rank), arrivals.needs()
        within(timeout, lambda: group.store.set(key, needs), cancelled)  # type: ignore[arg-type]
    except (RuntimeError, TimeoutError) as error:
        raise GroupBroken(f"The trainer's first rank has died or is frozen ({error}).") from None

    def buckets() -> Iterator[Bucket]:
        for messages in direct.receive(group.engine, source.senders, timeout, cancelled):
            with transaction.timed("stage"):
                wholes = arrivals.take(messages)
            yield wholes
        arrivals.finish()

    transaction.stage(Feed(buckets=buckets()))


class Received:
    """Owns the record of the pieces that one rank has got in one transaction. It runs on the helper thread.

    A piece of one of the copy plan's blocks is staged here. A tensor without a plan comes whole, and goes through the
    checks of any other transport.
    """

    def __init__(self, transaction: Transaction) -> None:
        self._transaction, staging = transaction, transaction.staging
        self._manifest, self._plan = transaction.served.survey.manifest, transaction.served.survey.plan
        self._staging = staging if isinstance(staging, ByPlan) else None
        self._blocks = {name: self._plan.blocks[name] for name in staging.copies_only} if self._staging else {}
        self._regions: dict[tuple[str, int], list[Region]] = defaultdict(list)
        self._shares: dict[str, list[Share]] = defaultdict(list)
        self._names = b""

    def needs(self) -> bytes:
        """This rank's layout, over the manifest's sorted names."""
        if (key := (id(self._plan), len(self._blocks))) not in _layouts:
            regions = (self._needed(name) if name in self._blocks else WHOLE for name in sorted(self._manifest.specs))
            _layouts[key] = self._plan, Layout.listing(regions).encode()
        return _layouts[key][1]

    def take(self, messages: list[tuple[MessageHeader, torch.Tensor]]) -> Bucket:
        """Stage the pieces of blocks, and return those of whole tensors."""
        boxes, pieces, digests = list[BlockBox](), list[Piece](), list[int]()
        for header, message in messages:
            self._names = header.names or self._names
            for entry in header.entries:
                nbytes = entry.region.nbytes if entry.delta_bytes is None else entry.delta_bytes
                data = message[entry.offset : entry.offset + nbytes]
                if len(data) != nbytes or entry.offset % ALIGNMENT:
                    raise UpdateRefused(f"{entry.name}: its place in the message is not a valid one.", Kind.PAYLOAD)
                if entry.block is None:
                    dtype = parse_dtype(entry.dtype)
                    pieces.append(
                        Piece(entry.name, entry.shape, entry.region.offset // dtype.itemsize, data.view(dtype))
                    )
                    digests.append(entry.digest)
                else:
                    boxes.append(self._box(entry, entry.block, data))
        if boxes and self._staging:
            self._staging.write_boxes(boxes)
        for piece, digest, result in zip(pieces, digests, scan(list(map(Job.reading, pieces))), strict=True):
            if digest != result.digest:
                raise _not_as_sent(piece.name)
        return list(pieces)

    def finish(self) -> None:
        """Refuse unless each element of each tensor in the update came once, and is what its sender hashed."""
        transaction, names = self._transaction, sorted(self._manifest.specs)
        listed = np.unpackbits(np.frombuffer(zlib.decompress(self._names), np.uint8), count=len(names))
        in_boxes = {names[index] for index in np.flatnonzero(listed)} - transaction.written | self._shares.keys()
        for name in sorted(in_boxes):
            if name not in self._blocks:
                raise UpdateRefused(f"{name}: a piece is missing: none of it came.", Kind.INCOMPLETE)
            for block, region in enumerate(self._needed(name)):
                routes.require_filled(name, region, self._regions.get((name, block), ()))
            if name in self._shares and Share.sum(self._shares[name]) != transaction.staging.shares[name]:
                raise _not_as_sent(name)
        transaction.wrote(in_boxes)

    def _box(self, entry: MessageEntry, number: int, data: torch.Tensor) -> BlockBox:
        name, region = entry.name, entry.region
        if name not in self._blocks:
            raise UpdateRefused(f"{name}: a piece came, but this rank has no copy plan of that name.", Kind.NAME)
        blocks, dtype = self._blocks[name], self._manifest.specs[name].dtype
        is_sound = min(region) >= 0 and region.nbytes and region.stride >= region.run
        is_aligned = not any(nbytes % dtype.itemsize for nbytes in (region.offset, region.stride, region.run))
        if not (is_sound and is_aligned and number < len(blocks) and routes.lies_in(region, blocks[number].region)):
            message = f"{name}: the piece at byte {region.offset} is misplaced: this rank does not keep it."
            raise UpdateRefused(message, Kind.SHARDING)
        self._regions[name, number].append(region)
        place = blocks[number]._replace(copies=0)
        self._shares[name] += [
            Share.of(entry.digest, each.copies) for each in blocks if each._replace(copies=0) == place
        ]
        self._transaction.intake.nbytes += len(data)
        if entry.delta_bytes is not None:
            self._transaction.intake.patches += 1
            blob, data = data.cpu().numpy().tobytes(), _served(blocks[number], region)
            delta.apply(data.view(dtype), blob)
        return BlockBox(name, number, region, data.view(dtype))

    def _needed(self, name: str) -> Iterator[Region]:
        """A loader that copies a tensor to one place twice leaves two blocks, of which one needs the bytes."""
        seen = set()
        for block in self._blocks[name]:
            yield _NOTHING if (place := block._replace(copies=0)) in seen else block.region
            seen.add(place)


def _served(block: Block, region: Region) -> torch.Tensor:
    """A copy on the host of the live bytes of a region."""
    rows = routes.select(block.span.view().view(block.region.rows, block.region.run), block.region, region, 1)
    return torch.empty(rows.shape, dtype=torch.uint8, device="cpu").copy_(rows).view(-1)


def _not_as_sent(name: str) -> UpdateRefused:
    return UpdateRefused(
        f"{name}: the staged values are not those that the trainer's ranks hashed. A piece was damaged or misplaced, "
        "or a delta met another base.",
        Kind.DIGEST,
    )
