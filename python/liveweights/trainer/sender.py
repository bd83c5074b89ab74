"""Getting an update staged on every server: as a delta where one fits, and whole where it does not."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Patch
from liveweights.errors import Kind, LiveWeightsError
from liveweights.protocol import Publish, Receipt, Role, Status
from liveweights.trainer.baseline import Baseline
from liveweights.trainer.channels import Channels, Transport, uses_nccl
from liveweights.trainer.chooser import Chooser
from liveweights.trainer.client import Server
from liveweights.trainer.delivery import CURABLE, Calls, Delivered, deliver
from liveweights.trainer.roster import Roster, Targets, poll
from liveweights.transport.frames import Outgoing


class Staged(NamedTuple):
    votes: dict[Server, Receipt]
    bytes_sent: int
    caught_up: list[Server]
    """Those that were sent whole weights in place of the delta."""


class Sender:
    def __init__(self, transport: Transport, delta: bool | None) -> None:
        self._channels, self._delta = Channels(transport), delta
        self._chooser = Chooser()
        self._baselines: dict[Role, Baseline] = {}

    def stage(
        self, roster: Roster, targets: Targets, request: Publish, manifest: Manifest, tensors: NamedTensors
    ) -> Staged:
        """The servers that fail are noted in the roster."""
        role, wants_delta = request.role, self._wants_delta(targets, request.role)
        # Across nodes one server's death can break the stream of others, which then need it again.
        may_resend = roster.needed < len(roster.servers) and not self._channels.is_local(targets)
        # A lenient server takes names that its manifest lacks, and a baseline has no room for those.
        baseline = self._baseline(role, manifest, manifest.strict and (wants_delta or may_resend))
        base = baseline.digest if baseline and wants_delta else None
        on_base = {server: status for server, status in targets.items() if base and _takes_delta(status, role, base)}
        items = baseline.advance(tensors, bool(on_base)) if baseline else outgoing(manifest, tensors)
        first = self._stream(
            roster,
            on_base or targets,
            msgspec.structs.replace(request, base=base if on_base else None),
            items,
            lambda: baseline.digest if baseline and on_base else None,
        )
        votes, again = _sort_out(roster, first.answers)
        if role == "target" and not request.partial and len(votes) == len(first.answers):
            self._chooser.record(bool(on_base), first.seconds)
        again |= {server: status for server, status in targets.items() if server not in first.answers}
        if not (baseline and again and roster.spare + sum(server in roster.failed for server in again) >= 0):
            return Staged(votes, first.bytes_sent, [])
        refused_base = [s for s in again if s in roster.failed and roster.failed.pop(s).kind == Kind.BASE]
        deque(items, maxlen=0)
        # The rest of a partial update is the base, which a server on another base lacks as well.
        whole = baseline.whole(everything=len(refused_base) < len(on_base))
        second = self.stage_whole(roster, again, request, whole)
        return Staged(votes | second.votes, first.bytes_sent + second.bytes_sent, list(second.votes) if on_base else [])

    def stage_whole(self, roster: Roster, targets: Targets, request: Publish, items: Iterable[Outgoing]) -> Staged:
        delivered = self._stream(roster, targets, request, items)
        return Staged(_sort_out(roster, delivered.answers)[0], delivered.bytes_sent, [])

    def copy_of(self, role: Role, digest: str | None) -> Iterator[Outgoing] | None:
        """The whole weights that have this digest, if they are the ones that were kept."""
        baseline = self._baselines.get(role)
        return baseline.whole(everything=True) if baseline and digest and baseline.digest == digest else None

    def forget(self) -> None:
        """The kept copy is no longer what the fleet should serve."""
        self._baselines.clear()

    def close(self) -> None:
        self._channels.close()
        self._baselines.clear()

    def _stream(
        self,
        roster: Roster,
        targets: Targets,
        request: Publish,
        items: Iterable[Outgoing | Patch],
        claim: Callable[[], str | None] = lambda: None,
    ) -> Delivered:
        calls = Calls(roster, targets, request)
        return deliver(self._channels.lanes(targets, calls.alone), calls, items, claim)

    def _wants_delta(self, targets: Targets, role: Role) -> bool:
        if self._delta is False or all(status.models[role].staging != "plan" for status in targets.values()):
            return False
        # Finding the changes costs more than copying everything, in memory or over NCCL.
        return self._delta or (
            not (self._channels.is_local(targets) or uses_nccl(targets)) and self._chooser.wants_delta
        )

    def _baseline(self, role: Role, manifest: Manifest, wanted: bool) -> Baseline | None:
        if not wanted:
            self._baselines.pop(role, None)
        elif role not in self._baselines or self._baselines[role].manifest is not manifest:
            self._baselines[role] = Baseline(manifest)
        return self._baselines.get(role)


def outgoing(manifest: Manifest, tensors: NamedTensors) -> Iterator[Outgoing]:
    return (Outgoing(name, tensor, (manifest.spec(name) or tensor).dtype) for name, tensor in tensors)


def _takes_delta(status: Status, role: Role, base: str) -> bool:
    return status.weights == "ready" and status.models[role].staging == "plan" and status.models[role].digest == base


def _sort_out(
    roster: Roster, answers: Mapping[Server, Receipt | LiveWeightsError]
) -> tuple[dict[Server, Receipt], dict[Server, Status]]:
    """The votes, and the failed servers that are worth another stream."""
    votes = roster.sift(answers)
    # A broken stream does not say who broke it. The one that no longer answers did.
    suspects = [server for server in answers if server not in votes and roster.failed[server].kind in CURABLE]
    return votes, roster.sift(poll(suspects, roster.patience))
