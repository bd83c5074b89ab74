"""The trainer's end of the direct transport: every rank sends its own shards, and rank 0 talks to the servers."""

import logging
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from liveweights.core import delta
from liveweights.core.digest import Job, Region, scan
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec, tensor_of
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather.joint import Joint
from liveweights.gather.pieces import Pieces, RankRoutes, Send
from liveweights.gather.selection import Clock
from liveweights.protocol import DirectSource, Engine, PublishOptions, Role
from liveweights.trainer.channels import Delivery, Transport
from liveweights.trainer.chooser import Chooser
from liveweights.trainer.client import Quorum, Server, Targets
from liveweights.trainer.decision import RETRYABLE, Votes, staging_of
from liveweights.trainer.links import Hosts, Links
from liveweights.trainer.remote import uses_nccl
from liveweights.transport import direct
from liveweights.transport.direct import Address, Outbox

logger = logging.getLogger(__name__)

_WORTH_IT = 0.75
"""`auto` goes shard to shard if the busiest link then carries at most this share of the model."""
_TRIAL_SECONDS = 30.0
"""How long `auto` gives a group to form, since a firewall may keep the other trainer ranks from the servers."""


class Order(NamedTuple):
    """What rank 0 tells the other trainer ranks of an update."""

    role: Role
    manifest: str
    engine: Engine
    timeout: float
    """For each wait for a server. It is below the ranks' timeout for each other, so that the server gets the blame."""
    keeps_copy: bool
    is_optional: bool
    """Whether rank 0 will gather the weights if this fails."""


@dataclass(kw_only=True)
class Offer:
    """Rank 0's side of one direct update: the tensors that passed the checks, and a tally of what was sent."""

    joint: Joint
    manifest: Manifest
    specs: Mapping[str, Spec] | None
    clock: Clock
    progress: Callable[[int], None] | None = None
    sent_by_rank: Counter[int] = field(default_factory=Counter)
    received: dict[Server, Counter[int]] = field(default_factory=dict)
    """The bytes that went to each rank of each server."""


class _Lead(NamedTuple):
    """What only rank 0 has while it sends."""

    offer: Offer
    pieces: Pieces
    targets: Targets
    votes: Votes
    on_base: list[Server]
    keeps_copy: bool


class Direct:
    """Owns what one trainer rank keeps between direct updates: groups, buckets, routes, and for deltas its shards.

    It runs under the publisher's lock. Rank 0 calls `choose` and `send`, which has every other rank call `assist`.
    """

    def __init__(self, transport: Transport, delta: bool | None) -> None:
        self._transport, self._delta, self._chooser = transport, delta, Chooser()
        self._links: Links | None = None
        self._hosts = Hosts()
        self._manifests: dict[object, Manifest] = {}
        self._plans: dict[object, RankRoutes] = {}
        self._copies: dict[Role, dict[tuple[str, Region], torch.Tensor]] = {}
        self._bases: dict[Role, str | None] = {}
        """On rank 0, the digest of a server that has the values in all ranks' copies."""
        self._has_worked = self._is_ruled_out = False

    @property
    def is_optional(self) -> bool:
        return self._transport == "auto"

    @property
    def is_required(self) -> bool:
        return self._transport in ("direct", "nixl")

    @property
    def name(self) -> str:
        return "nixl" if self._transport == "nixl" else "direct"

    def wants_delta(self, targets: Targets) -> bool:
        return self._chooser.wants_delta if self._chooses_by_timing(targets) else bool(self._delta)

    def choose(self, offer: Offer, targets: Targets, role: Role, could_pay: bool) -> Pieces | None:
        """This rank's pieces, if the update is to go shard to shard. `auto` considers that only if it `could_pay`."""
        if not (self.is_optional or self.is_required) or not offer.joint.takes_orders:
            return None
        old = [server.url for server, status in targets.items() if not status.has_revision_3]
        if self.is_optional and (old or self._is_ruled_out or not (could_pay and _pays(offer.joint, targets, role))):
            return None
        if old:
            raise UpdateRefused(f"{old[0]} runs a liveweights that is too old for the direct transport.", Kind.MODE)
        pieces = Pieces(offer.joint, offer.manifest)
        if offer.manifest.specs and pieces.specs == offer.specs:
            return pieces
        level = logging.INFO if self.is_optional else logging.WARNING
        logger.log(level, "The weights are gathered on rank 0: only whole tensors convert to the server's layout.")
        return None

    def send(self, offer: Offer, pieces: Pieces, quorum: Quorum, targets: Targets, options: PublishOptions) -> Delivery:
        """Stage the update. Refusals go into `quorum.failed`, and the `retryable` servers may take gathered weights.

        A server whose group broke because another froze, or whose base a delta did not fit, is sent it once more.
        """
        wants_delta = self.wants_delta(targets)
        base = self._bases.pop(options.role, None) if wants_delta else None
        on_base = [s for s, status in targets.items() if base and status.models[options.role].digest == base]
        lead = _Lead(offer, pieces, targets, Votes(quorum, targets, options), on_base, wants_delta)
        delivery = self._send(lead, options.role)
        if self._chooses_by_timing(targets) and len(delivery.receipts) == len(targets) and options.role == "target":
            self._chooser.record(any(receipt.delta for receipt in delivery.receipts.values()), delivery.seconds)
        again = delivery.retryable
        is_hopeful = (on_base or len(targets) > 1) and quorum.spare + len(again) >= 0
        if again and is_hopeful and not self.is_optional:
            for server in again:
                del quorum.failed[server]
            second = self._send(
                lead._replace(targets=again, votes=Votes(quorum, again, options), on_base=[]), options.role
            )
            delivery.receipts, delivery.retryable = delivery.receipts | second.receipts, second.retryable
        self._has_worked |= bool(delivery.receipts)
        if self.is_optional and again and not self._has_worked:
            self._is_ruled_out = True
            why = quorum.failed.get(next(iter(again)), "replicas of a tensor differ between the trainer's ranks")
            logger.warning("The weights are gathered on rank 0 from now on, since sending shards failed: %s", why)
        if wants_delta and len(digests := {receipt.digest for receipt in delivery.receipts.values()}) == 1:
            self._bases[options.role] = digests.pop()
        return delivery

    def assist(self, joint: Joint, order: Order) -> None:
        self._run(joint, order, None)

    def close(self) -> None:
        if self._links:
            self._links.close()
        self._hosts.close()
        self._links, self._copies, self._bases = None, {}, {}

    def _chooses_by_timing(self, targets: Targets) -> bool:
        return self._delta is None and self.is_optional and not uses_nccl(targets)

    def _send(self, lead: _Lead, role: Role) -> Delivery:
        offer, votes, quorum, started = lead.offer, lead.votes, lead.votes.quorum, time.perf_counter()
        engine: Engine = "nixl" if self._transport == "nixl" else "torch"
        timeout = min(quorum.patience, 0.75 * quorum.timeout)
        order = Order(role, offer.manifest.fingerprint, engine, timeout, lead.keeps_copy, self.is_optional)
        try:
            offer.joint.instruct(order)
            if not self._run(offer.joint, order, lead):
                return Delivery(retryable=lead.targets)
            receipts = quorum.successes(votes.collect())
        except BaseException:
            votes.abandon()
            raise
        failed = [server for server in lead.targets if server not in receipts]
        if any(quorum.failed[server].kind == Kind.TIMEOUT for server in failed) and len(quorum.servers) == 1:
            votes.abandon()  # Among several servers, the decision does this.
        retryable = quorum.statuses(server for server in failed if quorum.failed[server].kind in RETRYABLE)
        return Delivery(receipts, retryable, seconds=time.perf_counter() - started)

    def _run(self, joint: Joint, order: Order, lead: _Lead | None) -> bool:
        """The same steps on every rank. Returns False if nothing was begun, because gathering would do better."""
        try:
            joint.holdings.compare_replicas()
        except UpdateRefused as refusal:  # All ranks are here or none is.
            if order.is_optional and refusal.kind == Kind.SHARDING:
                return False
            raise
        links = self._links = self._links or Links(order.engine)
        try:
            self._transfer(joint, order, links, lead)
        except BaseException:
            links.close()  # This also ends the servers' wait, and through them the other ranks'.
            self._copies.pop(order.role, None)
            raise
        return True

    def _transfer(self, joint: Joint, order: Order, links: Links, lead: _Lead | None) -> None:
        call, hosts = joint.call, self._hosts

        def fetch_manifest() -> Manifest:
            info = call.share(lead.offer.manifest.to_wire() if lead else None)
            return lead.offer.manifest if lead else Manifest.from_wire(info)  # type: ignore[arg-type]

        manifest = call.once(order.manifest, self._manifests, fetch_manifest)
        pieces = lead.pieces if lead else Pieces(joint, manifest)
        everywhere = set.intersection(*map(set, call.exchange(list(links.groups))))
        forming = min(order.timeout, _TRIAL_SECONDS) if order.is_optional else order.timeout
        if lead:
            hosts.invite(lead.targets, everywhere, call.size, forming)
        joins = call.share(list(hosts.joins.values()))
        failed = links.open(call, joins, forming)

        needs: dict[str, list[bytes]] = {}
        if lead:
            serial = uuid.uuid4().hex
            source = DirectSource(group="", senders=call.size, serial=serial, engine=order.engine, timeout=call.timeout)
            needs = hosts.request(lead.votes, failed, source, order.timeout)
        on_base = {hosts.joins[server].group for server in lead.on_base} if lead else set()
        begun, on_base = call.share((list(needs) if lead and not lead.votes.is_lost else [], on_base))
        everyone = [
            Address(join.group, rank)
            for join in joins
            for rank in range(join.rank_offset, join.world_size)
            if join.group in begun
        ]
        outbox = Outbox({name: links.groups[name] for name in begun}, everyone, links.buffers, order.timeout)
        broken = {join.group: "Another server has failed." for join in joins if join.group not in begun}
        old = self._copies.pop(order.role, {})
        copy = _Copy(old) if order.keeps_copy else None
        started = time.perf_counter()
        if begun:
            limit = len(links.buffers[0]) // direct.PIECES_IN_A_BUFFER
            plan = pieces.plan([layout for name in begun for layout in needs.get(name, ())], limit, self._plans)
            for number, (receivers, sends) in enumerate(pieces.phases(plan)):
                outbox.begin_phase(everyone[receiver] for receiver in receivers)
                for send in sends:
                    if outbox.is_lost:
                        break
                    to = everyone[send.receiver]
                    outbox.add(to, *(copy.put(send, to.group in on_base) if copy else send)[1:])
                outbox.end_phase()
                if number < len(plan.turns) and call.vote(outbox.is_lost):
                    outbox.abandon()
                    break
            outbox.drain()
        if lead:
            lead.offer.clock.reading += pieces.gathering_seconds
            lead.offer.clock.working += time.perf_counter() - started - outbox.waited
        if lead and lead.offer.progress and not outbox.is_lost:
            for spec in pieces.specs.values():
                lead.offer.progress(spec.nbytes)

        # No server can vote before the last message, so none does unless every rank got this far.
        reports = call.exchange((outbox.broken, outbox.sent))
        broken |= {name: why for theirs, _ in reversed(reports) for name, why in theirs.items()}
        outbox.broken |= {name: why for name, why in broken.items() if name in begun}
        links.close(list(broken))
        listed = np.packbits(np.array([name in pieces.specs for name in sorted(manifest.specs)], np.bool_))
        outbox.finish(zlib.compress(listed.tobytes()))
        links.close(list(outbox.broken))
        if copy:
            self._copies[order.role] = copy.new
        if lead:
            hosts.give_up(lead.votes, broken, order.timeout)
            servers = {hosts.joins[server].group: server for server in lead.targets}
            for rank, (_, sent) in enumerate(reports):
                for to, nbytes in sent.items():
                    lead.offer.sent_by_rank[rank] += nbytes
                    lead.offer.received.setdefault(servers[to.group], Counter())[to.rank - call.size] += nbytes


class _Copy:
    """Owns the pieces that one trainer rank last sent, on the host, while it overwrites them with the new ones."""

    def __init__(self, old: dict[tuple[str, Region], torch.Tensor]) -> None:
        self._old, self.new = old, dict[tuple[str, Region], torch.Tensor]()
        self._name, self._deltas = "", dict[Region, tuple[torch.Tensor, int] | None]()

    def put(self, send: Send, as_delta: bool) -> Send:
        """Returns the piece, or its delta if that is wanted and smaller."""
        entry = send.entry
        if entry.block is None:
            return send
        if entry.name != self._name:
            self._name, self._deltas = entry.name, {}
        if entry.region not in self._deltas:  # Several ranks may need it.
            self._deltas[entry.region] = self._encode(send)
        if not (as_delta and (found := self._deltas[entry.region])):
            return send
        entry.delta_bytes, entry.digest = len(found[0]), found[1]
        return Send(send.receiver, entry, found[0], torch.uint8)

    def _encode(self, send: Send) -> tuple[torch.Tensor, int] | None:
        key, values = (send.entry.name, send.entry.region), send.values.to("cpu", send.dtype).contiguous()
        if (old := self._old.pop(key, None)) is None or Spec.of(old) != Spec.of(values):
            with torch.inference_mode(False):  # Memory made in that mode could not be overwritten outside it.
                self.new[key] = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
            return None
        self.new[key], blob = old, delta.encode(old, values)
        if blob is None:
            return None
        # The trainer's values are hashed and not the copy, so the server notices a bit that flipped in the copy.
        at = int(values.storage_offset()) * values.element_size()
        (result,) = scan([Job(key[0], values.dtype, key[1], values.untyped_storage(), at)])
        return tensor_of(blob), result.digest


def _pays(joint: Joint, targets: Targets, role: Role) -> bool:
    """Gathering puts the whole model on rank 0's link and on each server rank's. Here both ends share the load."""
    if not joint.is_sharded or any(staging_of(status, role) != "plan" for status in targets.values()):
        return False
    sent = sum(status.dp_size for status in targets.values()) / joint.call.size
    return max(sent, 1 / min(status.tp_size for status in targets.values())) <= _WORTH_IT
