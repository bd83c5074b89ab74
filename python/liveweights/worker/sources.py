"""Opens the transport that a request names, on a helper thread, and stages what it yields."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from liveweights.core.tensors import Feed, Spec, buckets_of
from liveweights.errors import Kind, UpdateRefused, clear_frames, some
from liveweights.ops import BucketSource, IpcSource, Source, StoredSource, TensorSource
from liveweights.protocol import DeviceRingSource, DirectSource, DiskSource, RingSource, StreamSource
from liveweights.transport import broadcast, device_ring, disk, ipc, ring, tensor
from liveweights.transport.groups import GroupBroken, Groups
from liveweights.transport.threads import never
from liveweights.worker import boxes
from liveweights.worker.pull import store_feed
from liveweights.worker.transaction import Transaction

CustomLoader = Callable[[torch.nn.Module, list[tuple[str, torch.Tensor]]], Any]


@dataclass(kw_only=True)
class Sources:
    """Owns one rank's broadcast groups, and knows which part of a request is this rank's. It runs on helper threads."""

    groups: Groups
    loads: tensor.Loads
    custom_loaders: Mapping[str, CustomLoader]
    device: torch.device
    device_key: str
    """The name under which checkpoint-engine lists this rank's socket."""
    timeout: float
    tp_rank: int = 0
    tp_size: int = 1
    replica: int = 0
    replicas: int = 1

    @property
    def rank(self) -> int:
        """Among the ranks of all replicas."""
        return self.replica * self.tp_size + self.tp_rank

    def stage(self, source: Source, transaction: Transaction) -> None:
        if isinstance(source, TensorSource):
            self._stage_tensors(source, transaction)
        elif isinstance(source, DirectSource):
            self._stage_direct(source, transaction)
        else:
            with self._open(source, transaction.cancelled.is_set, transaction) as feed:
                transaction.stage(feed)

    def discard(self, source: Source, reason: str) -> None:
        """Receive and drop what a refused sender is sending, so that it leaves its collective or regains its memory.

        Direct senders need nothing: they have not begun, and the publisher stops them.
        """
        try:
            if isinstance(source, TensorSource):
                # torch keeps shared memory until each handle to it has been opened, however many payloads there are.
                for index in range(self.rank, len(source.payloads), self.tp_size * self.replicas):
                    self._tensors(source, functools.partial(_payload_of, index), never)
            elif isinstance(source, BucketSource | StreamSource | IpcSource):
                with self._open(source, never) as feed:
                    next(iter(feed.buckets), None)
                    raise UpdateRefused(reason)
        except UpdateRefused as error:
            clear_frames(error)

    @contextlib.contextmanager
    def _open(
        self, source: Source, cancelled: Callable[[], bool], transaction: Transaction | None = None
    ) -> Iterator[Feed]:
        match source:
            case DiskSource(path=path):
                yield disk.receive(path)
            case DeviceRingSource(address=address):
                with device_ring.receive(address, self.device, self.timeout, cancelled) as feed:
                    yield feed
            case RingSource(address=address):
                with ring.receive(address, self.timeout, cancelled) as feed:
                    yield feed
            case StreamSource(group=name):
                with (
                    self.groups.using(name) as group,
                    broadcast.receive_stream(group, self.timeout, cancelled=cancelled) as feed,
                ):
                    yield feed
            case BucketSource(name, names, dtypes, shapes, load_format):
                with self.groups.using(name) as group:
                    yield broadcast.receive_bucket(
                        group, names, dtypes, shapes, load_format, self.timeout, cancelled=cancelled
                    )
            case IpcSource(addresses):
                with ipc.receive(
                    self._own_address(addresses), self.loads, self.device, self.timeout, cancelled
                ) as feed:
                    yield feed
            case StoredSource() if transaction:
                with store_feed(source, transaction) as feed:
                    yield feed

    def _stage_direct(self, source: DirectSource, transaction: Transaction) -> None:
        """Any failure closes the group, which tells the senders, and through them this server's other ranks."""
        with self.groups.using(source.group) as group:
            try:
                boxes.stage(source, group, self.rank, transaction, self.timeout)
            except Exception as error:
                self.groups.leave(source.group)
                if isinstance(error, GroupBroken):
                    raise UpdateRefused(str(error), Kind.SENDER) from None
                raise

    def _stage_tensors(self, source: TensorSource, transaction: Transaction) -> None:
        load_format = source.load_format
        try:
            self._check(source)
        except UpdateRefused as error:
            self.discard(source, str(error))
            raise
        tensors = self._tensors(source, self._pick, transaction.cancelled.is_set)
        if load_format == "direct":
            transaction.stage_parameters(tensors)
        elif load_format is not None and load_format in self.custom_loaders:
            loader, on_device = self.custom_loaders[load_format], [(n, t.to(self.device)) for n, t in tensors]
            transaction.stage_custom(lambda model: loader(model, on_device), [name for name, _ in tensors])
        else:
            transaction.stage(Feed(buckets=buckets_of(tensors), specs={n: Spec.of(t) for n, t in tensors}))

    def _check(self, source: TensorSource) -> None:
        if source.is_custom and source.load_format not in self.custom_loaders:
            known = ", ".join(["direct", "flattened_bucket", *self.custom_loaders])
            message = f"Unknown load_format {source.load_format!r:.200}; expected none, or one of {known}."
            raise UpdateRefused(message, Kind.FORMAT)
        self._pick(source.payloads)

    def _tensors(
        self, source: TensorSource, pick: tensor.Pick, cancelled: Callable[[], bool]
    ) -> list[tuple[str, torch.Tensor]]:
        flattened = source.load_format == "flattened_bucket"
        loads = (lambda payload: dict(self.loads(payload)).items()) if source.is_mapping else self.loads
        return tensor.receive(source.payloads, flattened, loads, pick, self.timeout, cancelled=cancelled)

    def _pick(self, payloads: list[bytes]) -> bytes:
        if len(payloads) not in (self.tp_size, self.tp_size * self.replicas):
            message = (
                f"serialized_named_tensors: expected one payload for each of {self.tp_size} ranks, got {len(payloads)}."
            )
            raise UpdateRefused(message, Kind.PAYLOAD)
        return _payload_of(self.rank, payloads)

    def _own_address(self, addresses: Mapping[str, str]) -> str:
        if self.device_key not in addresses:
            raise UpdateRefused(
                f"zmq_handles: expected the key {self.device_key}, got {some(addresses) or 'none'}.", Kind.PAYLOAD
            )
        return addresses[self.device_key]


def _payload_of(rank: int, payloads: list[bytes]) -> bytes:
    """Replicas may share one list."""
    return payloads[rank % len(payloads)]
