"""One update in the trainer: the checks that need no values, and the account of sending it."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args

import torch
from msgspec.structs import replace

from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.errors import UpdateRefused
from liveweights.gather.quantize import as_served
from liveweights.gather.selection import Clock, TensorStream
from liveweights.protocol import PublishOptions, Receipt, Step
from liveweights.trainer.channels import Delivery
from liveweights.trainer.client import Quorum, Server, Targets
from liveweights.trainer.decision import Rolling
from liveweights.trainer.direct import Offer
from liveweights.trainer.frozen import complete_at_the_end, with_frozen

Specs = Mapping[str, Spec] | None
"""The shapes and dtypes that a stream will have. None for an iterator, which does not say in advance."""


@dataclass(kw_only=True)
class Publication:
    """One update that has passed the checks that need no values, and a tally of what sending it took."""

    quorum: Quorum
    targets: Targets
    options: PublishOptions
    manifest: Manifest
    tensors: NamedTensors
    rolling: Rolling | None
    started: float
    """When the trainer called."""
    selected: float
    """When its tensors had been named, and the first request could go out."""
    clock: Clock
    offer: Offer | None = None
    """Without one, the tensors are gathered on this rank."""
    senders: int = 1
    """How many trainer ranks take part."""
    is_frozen: bool = False
    """It is partial only in that it leaves frozen tensors out."""
    sent: dict[str, str] = field(default_factory=dict)
    """For each tensor that has entered the sender's copy, by the manifest's name, the name that the trainer gave it."""
    optional: HostCopy = field(default_factory=HostCopy)
    """Its optional tensors. No digest covers them, so they enter the sender's copy only once they are committed."""
    bytes_sent: int = 0
    caught_up: list[Server] = field(default_factory=list)

    def copy(self, make_copy: Callable[[NamedTensors], NamedTensors]) -> None:
        """From now on nothing refers to the trainer's memory."""
        started = time.perf_counter()
        self.tensors, self.offer = make_copy(self.tensors), None
        self.clock.working += time.perf_counter() - started

    def add(self, delivery: Delivery) -> None:
        self.bytes_sent += delivery.bytes_sent
        self.clock.working += delivery.working_seconds

    def receipt(self, receipts: Mapping[Server, Receipt]) -> Receipt:
        """From those of the servers that have committed."""
        receipt, seconds = self.quorum.receipt(receipts), time.perf_counter() - self.started
        sent, received = self._traffic(receipts)
        return replace(
            receipt,
            delta=any(each.delta for each in receipts.values()),
            caught_up=[server.url for server in dict.fromkeys(self.caught_up) if server in receipts],
            bytes_sent=sum(sent),
            sent_by_rank=sent,
            received_by_rank=received,
            seconds=seconds,
            phases=self._phases(seconds, receipt.phases),
        )

    def _phases(self, seconds: float, of_server: Mapping[str, float]) -> dict[str, float]:
        """Trainer and server work side by side. So the server's phases get only time for which the trainer waited."""
        phases = {"gather": self.selected - self.started + self.clock.reading}
        phases["encode"] = max(0.0, self.clock.working - self.clock.reading)
        for step in ("commit", "vote", "stage"):
            phases[step] = min(of_server.get(step, 0.0), max(0.0, seconds - sum(phases.values())))
        phases["send"] = max(0.0, seconds - sum(phases.values()))
        return {step: phases[step] for step in get_args(Step)}

    def _traffic(self, receipts: Mapping[Server, Receipt]) -> tuple[list[int], list[int]]:
        """The bytes from each trainer rank and to each server rank, as shards and in rank 0's streams."""
        offer, received = self.offer, []
        sent = [offer.sent_by_rank[rank] if offer else 0 for rank in range(self.senders)]
        sent[0] += self.bytes_sent
        for server, status in self.targets.items():
            pieces = offer.received.get(server) if offer else None
            stream = receipts[server].bytes_sent if server in receipts else 0
            received += [pieces[rank] if pieces else stream for rank in range(status.ranks)]
        return sent, received


def checked(
    manifest: Manifest,
    specs: Specs,
    stream: TensorStream,
    *,
    partial: bool,
    note: str = "",
    prefixes: tuple[str, ...] = (),
) -> tuple[Specs, NamedTensors]:
    """The tensors to send, checked against the manifest: now, or one by one if `specs` is unknown."""

    def one_by_one() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in stream:
            manifest.check({name: Spec.of(tensor)})
            yield name, tensor

    try:
        manifest.check_config(stream.config)
        if stream.resident and specs == manifest.specs and not prefixes:
            return specs, stream.resident
        specs, stream = as_served(manifest, specs, stream)
        needed = with_frozen(manifest, prefixes)
        if specs is None:
            return None, complete_at_the_end(needed, one_by_one()) if prefixes else one_by_one()
        specs, tensors = stream.as_tied_on(manifest, specs)
        manifest.check(specs)
        if prefixes or not partial:
            needed.check_complete(specs)
    except UpdateRefused as error:
        raise UpdateRefused(f"{error} {note}".strip(), error.kind) from None
    return specs, tensors
