"""One update from its check to its receipt: as a delta for the servers that can take one, and whole for the others."""

import functools
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Patch
from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.gather import TensorStream
from liveweights.protocol import ManifestInfo, OfRole, PublishOptions, Receipt, Role, Status
from liveweights.trainer import recovery
from liveweights.trainer.adapters import SentAdapters, copied, manifest_key
from liveweights.trainer.catchup import Goal, catch_up
from liveweights.trainer.channels import Channels, Transport
from liveweights.trainer.chooser import Chooser
from liveweights.trainer.client import Quorum, Server, Targets, commonest, frozen
from liveweights.trainer.decision import Decision, Rolling, note_lost_rollbacks, staging_of
from liveweights.trainer.direct import Direct, Offer
from liveweights.trainer.frozen import leaves_out, warn_if_never_loaded
from liveweights.trainer.publication import Publication, Specs, checked
from liveweights.trainer.remote import uses_nccl
from liveweights.trainer.sent import LastSent
from liveweights.transport.frames import Outgoing, whole


class Sender:
    """Owns what a publisher keeps between updates: its channels, the servers' manifests, and the weights last sent.

    It runs on the trainer rank that sends, under the publisher's lock.
    """

    def __init__(self, transport: Transport, delta: bool | None) -> None:
        self.channels, self.direct = Channels(transport), Direct(transport, delta)
        self.copies: dict[Role, LastSent] = {}
        """The weights last sent. A delta against them goes only to servers that report the same digest."""
        self.adapters = SentAdapters()
        self._delta, self._chooser = delta, Chooser()
        self._manifests: dict[str, Manifest] = {}

    def manifest(self, quorum: Quorum, targets: Targets, model: OfRole) -> tuple[Manifest, Targets]:
        """Return the manifest that most servers have, and the servers whose names, shapes and dtypes match it.

        Any other server is added to `quorum.failed`. Raises if too few are left.
        """
        fingerprints: dict[Server, str] = {}
        for server, status in targets.items():
            try:
                fingerprint = manifest_key(server, status, model)
            except UpdateRefused as error:
                quorum.failed[server] = error
                continue
            if fingerprint not in self._manifests:
                for info in quorum.ask([server], "/weight_manifest", model, ManifestInfo).values():
                    self._manifests[fingerprint] = Manifest.from_wire(info)
            if server not in quorum.failed:
                fingerprints[server] = fingerprint
        quorum.require()
        manifest = self._manifests[str(commonest(fingerprints.values()))]
        for server, fingerprint in fingerprints.items():
            if (own := self._manifests[fingerprint]) is manifest:
                continue
            # A server without a twin cannot know which tensors its loader ignores, and lists them as optional.
            unused = (own.optional & manifest.ignored) | (own.ignored & manifest.optional)
            if odd := sorted({name for name, _ in own.specs.items() ^ manifest.specs.items()} - unused):
                message = f"{server.url} serves another model or dtype than the rest. It differs in {some(odd, 3)}."
                quorum.failed[server] = UpdateRefused(message, Kind.MODEL)
        quorum.require()
        return manifest, {server: targets[server] for server in fingerprints if server not in quorum.failed}

    def manifest_of(self, server: Server, status: Status, model: OfRole) -> Manifest:
        """Of a server that `manifest` has returned. Its tensors are like the others', but its config may not be."""
        return self._manifests[manifest_key(server, status, model)]

    def prepare(
        self,
        quorum: Quorum,
        options: PublishOptions,
        rolling: Rolling | None,
        specs: Specs,
        stream: TensorStream,
        known: list[Receipt],
        prefixes: tuple[str, ...],
        started: float,
    ) -> Publication:
        """Refuse whatever can be refused before any bytes move. `prefixes` are those of frozen tensors."""
        selected = time.perf_counter()
        targets: Targets = quorum.statuses()
        if any(status.transaction for status in targets.values()):
            # A server that froze during an earlier update of this publisher may have come back, and still hold it.
            targets = recovery.recover(quorum, targets, lambda owner: owner == options.owner, known).targets
        model = OfRole(role=options.role, adapter=options.adapter, adapter_config=options.adapter_config)
        manifest, targets = self.manifest(quorum, targets, model)
        status = next(iter(targets.values()))
        version = recovery.as_adapter(status, options.adapter).version
        note = status.unavailable or (f'Version "{version}" is still being served.' if version else "")
        specs, tensors = checked(manifest, specs, stream, partial=options.partial, note=note, prefixes=prefixes)
        if is_frozen := bool(prefixes) and leaves_out(manifest, specs):
            options = replace(options, partial=True)
            warn_if_never_loaded({} if options.adapter else targets, options.role)
        for server, each in targets.items():
            if (own := self.manifest_of(server, each, model)) is not manifest:
                try:
                    own.check_config(stream.config)
                except UpdateRefused as error:
                    quorum.failed[server] = error
        quorum.require()
        targets = {server: each for server, each in targets.items() if server not in quorum.failed}
        # Tied weights, such as embedding and head, may come under both names. The server then hashes both to compare
        # them. `aliases=False` promises that no second name will come, which saves that work.
        options = replace(options, aliases=any(specs is None or name in specs for name in manifest.aliases))
        in_place = [s for s in targets if not options.adapter and staging_of(targets[s], options.role) == "in_place"]
        if rolling and rolling.check:
            if in_place:
                message = f"{in_place[0].url} would be written in place, so a failed check could not be rolled back."
                raise Conflict(message, Kind.ROLLBACK)
            options = recovery.with_canaries(options, rolling.batch, targets)
        if in_place and options.in_flight == "drain" and len(quorum.servers) > 1:
            # Such a server drains its requests before it reads the first frame, so every step needs the whole timeout.
            quorum.failed |= frozen(targets, quorum.patience)
            quorum.require()
            quorum.patience, targets = quorum.timeout, {s: targets[s] for s in targets if s not in quorum.failed}
        return Publication(
            quorum=quorum,
            targets=targets,
            options=options,
            manifest=manifest,
            tensors=tensors,
            rolling=rolling,
            started=started,
            selected=selected,
            clock=stream.clock,
            is_frozen=is_frozen,
            senders=stream.joint.call.size if stream.joint else 1,
            offer=Offer(joint=stream.joint, manifest=manifest, specs=specs, clock=stream.clock)
            if stream.joint
            else None,
        )

    def send(self, update: Publication) -> Receipt:
        """Stage the update on every server, and commit it if enough of them vote for it."""
        try:
            return self._send(update)
        except Exception as error:
            note_lost_rollbacks(error, {} if update.options.adapter else update.targets)
            raise

    def _send(self, update: Publication) -> Receipt:
        quorum, adapter, stage = update.quorum, None, self._stage
        if update.options.adapter:
            update.copy(functools.partial(copied, update.manifest))
            adapter, stage = self.adapters.goal_of(update.options, update.tensors), self._stage_adapter
        if len(quorum.servers) == 1 and not update.rolling:
            # With nobody to agree with, the server commits in the same step as it votes.
            receipts, voters = stage(update, update.options), []
        else:
            with Decision(quorum, update.targets, update.options) as decision:
                voters = decision.agreeing(stage(update, replace(update.options, commit=False)))
                quorum.require("None has committed.")
                receipts = decision.commit(voters, update.rolling)
        if receipts:
            missed = [s for s in voters if s not in receipts and quorum.failed[s].kind != Kind.TIMEOUT]
            committed = next(iter(receipts.values()))
            if adapter:
                goal: Goal | None = self.adapters.record(committed, adapter, update.targets.values())
            else:
                self._record(update, committed)
                goal = self.goal_from_copy(committed.role, committed.version, committed.digest) if missed else None
            if missed and goal:
                options = replace(update.options, transaction=None)
                again = catch_up(self.channels, quorum, quorum.statuses(missed), goal, options)
                receipts |= again.receipts
                update.add(again)
                update.caught_up += again.receipts
        return update.receipt(receipts)

    def goal_from_copy(self, role: Role, label: str | None, wanted: str | None) -> Goal | None:
        """The weights last sent, if they have the digest `wanted`."""
        if wanted and (copy := self.copies.get(role)) and copy.digest() == wanted:
            return Goal(label=label, digest=wanted, tensors=copy.tensors.items(), partial=bool(copy.absent))
        return None

    def keeps_copy(self, quorum: Quorum, targets: Targets, manifest: Manifest, role: Role) -> bool:
        """Whether a stream to these servers passes through a host copy of the model."""
        # Across nodes, one server's death can break the stream of others, which then need it again.
        may_resend = quorum.needed < len(quorum.servers) and not self.channels.is_local(targets)
        # With LIVEWEIGHTS_STRICT=0 a server takes names outside its manifest. The copy would lack those.
        return manifest.strict and (may_resend or self._wants_delta(targets, role))

    def _chooses_by_timing(self, targets: Targets) -> bool:
        """In shared memory and over NCCL there is no choice: finding the changes costs more than sending all."""
        return self._delta is None and not (self.channels.is_local(targets) or uses_nccl(targets))

    def _wants_delta(self, targets: Targets, role: Role) -> bool:
        wanted = self._chooser.wants_delta if self._chooses_by_timing(targets) else bool(self._delta)
        return wanted and any(status.models[role].staging == "plan" for status in targets.values())

    def _record(self, update: Publication, committed: Receipt) -> None:
        if kept := self.copies.get(committed.role):
            kept.tensors.adopt(update.optional.items())
            if update.is_frozen and committed.digest:
                self.copies[committed.role] = kept.after_frozen_update(update.sent, committed.digest)

    def _stage_adapter(self, update: Publication, options: PublishOptions) -> dict[Server, Receipt]:
        """As `_stream`, without deltas: an adapter is small, and a step changes all of it."""
        quorum = update.quorum
        first = self.channels.send(quorum, update.targets, options, whole(update.tensors))
        update.add(first)
        # One server's death can break the stream of others, which then need it again.
        if not first.retryable or quorum.needed == len(quorum.servers) or quorum.spare + len(first.retryable) < 0:
            return first.receipts
        second = catch_up(self.channels, quorum, first.retryable, Goal(tensors=update.tensors), options)
        update.add(second)
        return first.receipts | second.receipts

    def _stage(self, update: Publication, options: PublishOptions) -> dict[Server, Receipt]:
        """Returns the servers' votes, or with `options.commit` the receipt of the lone server."""
        quorum, offer, targets = update.quorum, update.offer, update.targets
        pieces = offer and self.direct.choose(offer, targets, options.role, not self.channels.is_local(targets))
        if not (offer and pieces):
            return self._stream(update, options, targets)
        self.copies.pop(options.role, None)
        first = self.direct.send(offer, pieces, quorum, targets, options)
        if not (first.retryable and self.direct.is_optional) or quorum.spare + len(first.retryable) < 0:
            return first.receipts
        for server in first.retryable:
            quorum.failed.pop(server, None)
        return first.receipts | self._stream(update, options, first.retryable)

    def _stream(self, update: Publication, options: PublishOptions, targets: Targets) -> dict[Server, Receipt]:
        """Send gathered tensors from this rank.

        A delta's base is the weights that it was computed against. Servers that do not hold the base, or whose
        stream broke, then get whole tensors from the host copy, in a second stream of the same transaction.
        """
        quorum, manifest, role = update.quorum, update.manifest, options.role
        wants_delta = self._wants_delta(targets, role)
        copy = self._copy(role, manifest, self.keeps_copy(quorum, targets, manifest, role))
        base = copy.digest() if copy is not None and wants_delta else None
        on_base = {
            server: status
            for server, status in targets.items()
            if base and staging_of(status, role) == "plan" and status.models[role].digest == base
        }
        items = (
            whole(update.tensors, manifest) if copy is None else _copy_and_encode(copy.tensors, update, bool(on_base))
        )
        first = self.channels.send(
            quorum,
            on_base or targets,
            replace(options, base=base if on_base else None),
            items,
            lambda: copy.digest() if copy is not None and on_base else None,
        )
        update.add(first)
        all_took_it = len(first.receipts) == len(on_base or targets)
        if (
            self._chooses_by_timing(targets)
            and all_took_it
            and role == "target"
            and (update.is_frozen or not options.partial)
        ):
            self._chooser.record(bool(on_base), first.seconds)

        behind = {**first.retryable, **{s: status for s, status in targets.items() if on_base and s not in on_base}}
        too_many_lost = quorum.spare + len(first.retryable) < 0  # Even if every retry succeeds.
        if copy is None or not behind or too_many_lost:
            return first.receipts
        deque(items, maxlen=0)  # The first stream may have stopped early, and the copy must take the rest.
        tensors = {**copy.tensors, **update.optional}
        # A partial update changes some tensors, and a server that is behind may differ in the others too. If a server
        # really held the base, the copy is that server's whole new model, so all of it is sent. If none did, the copy's
        # other tensors may be stale, and only this update's are sent.
        refused_base = sum(quorum.failed[server].kind == Kind.BASE for server in first.retryable)
        if refused_base < len(on_base):
            goal = Goal(digest=copy.digest(), tensors=tensors.items())
        else:
            goal = Goal(tensors=[(name, tensors[name]) for name in update.sent])
        second = catch_up(self.channels, quorum, behind, goal, options)
        update.add(second)
        update.caught_up += second.receipts if on_base else ()
        return first.receipts | second.receipts

    def _copy(self, role: Role, manifest: Manifest, is_needed: bool) -> LastSent | None:
        if not is_needed:
            self.copies.pop(role, None)
            return None
        if role not in self.copies or self.copies[role].manifest is not manifest:
            self.copies[role] = LastSent.empty(manifest)
        return self.copies[role]


def _copy_and_encode(copy: HostCopy, update: Publication, as_delta: bool) -> Iterator[Outgoing | Patch]:
    """Write each tensor to the host copy, and yield the tensor or its delta for the stream."""
    manifest, sent = update.manifest, update.sent
    for name, tensor in update.tensors:
        if not (parts := manifest.split(name, tensor)):
            yield Outgoing(name, tensor, tensor.dtype)
        for part, values in parts:
            spec, blob, into = manifest.specs[part], None, copy if part in manifest.required else update.optional
            first_digest = into.digest(part) if part in sent else None
            if as_delta and into is copy and spec.nbytes:
                blob = copy.put_delta(part, values, spec.dtype)
            else:
                into.put(part, values, spec.dtype)
            if first_digest not in (None, into.digest(part)) and sent[part] != name:
                message = f"{name} and {sent[part]} are tied in this model, but their values differ."
                raise UpdateRefused(message, Kind.TIED)
            sent.setdefault(part, name)
            yield Outgoing(part, into[part], spec.dtype) if blob is None else Patch(part, spec, blob)
