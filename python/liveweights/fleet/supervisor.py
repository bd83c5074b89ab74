"""Keeps a fleet's servers on its version. New and restarted ones get it before they are put into service."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

from liveweights.errors import LiveWeightsError, ServerUnavailable
from liveweights.fleet.history import FleetVersions, is_on
from liveweights.fleet.member import NOT_CURRENT, RUNNING, SERVING, Member, MemberState
from liveweights.fleet.members import Members
from liveweights.protocol import AbortRequest, Done, PublishOptions, Pull, Receipt, Status
from liveweights.trainer.catchup import catch_up
from liveweights.trainer.channels import Channels, Transport
from liveweights.trainer.client import Quorum, Server, frozen, poll
from liveweights.trainer.publication import Publication
from liveweights.trainer.publisher import Publisher
from liveweights.trainer.recovery import as_adapter

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10.0
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30.0


class Supervisor:
    """The fleet's `ServerPool`. Owns a thread that brings members up to date between updates, under the update lock."""

    def __init__(self, publisher: Publisher, members: Members, history: FleetVersions, transport: Transport) -> None:
        self.released: set[str] = set()
        """The tags of the memory that the fleet has released."""
        self.keeps_weights = False
        self._publisher, self._members, self._history, self._transport = publisher, members, history, transport
        self._thread = threading.Thread(target=self._run, name="liveweights-supervisor", daemon=True)
        self._thread.start()

    def before_update(self, is_whole: bool) -> list[Server]:
        """A whole update suits any running server. Any other suits only those on the current version."""
        members = self._members
        if not is_whole:
            self._bring_up_to_date()
            members.take_out_of_service(members.that_are(MemberState.UNCONFIRMED))
        self.wait_for_enough(RUNNING if is_whole else SERVING)
        members.expect_change()
        joining = members.that_are(MemberState.JOINING) if is_whole else []
        return [member.server for member in members.that_are(*SERVING) + joining]

    def send(self, update: Publication, send: Callable[[Publication], Receipt]) -> Receipt:
        history, role = self._history, update.options.role
        if update.options.adapter:
            receipt = send(update)
        elif history.store is not None and role == "target":
            history.record_stored(receipt := send(update), history.store)
        else:
            update.offer = None  # The copy for later servers needs whole tensors on this rank.
            copy, update.tensors = history.copy_in_passing(role, update.manifest, update.tensors)
            history.record_copy(receipt := send(update), copy, update.options.partial)
        self._members.advance(receipt)
        return receipt

    def wait_for_enough(self, states: Sequence[MemberState]) -> None:
        """Wait until `min_servers` are in these states. The caller holds the update lock, so it catches them up too."""
        members, needed = self._members, self._publisher.min_servers or 1
        deadline = time.monotonic() + self._publisher.timeout
        while len(members.that_are(*states)) < needed:
            if len(members.that_are(MemberState.STARTING, *RUNNING)) < needed or time.monotonic() > deadline:
                raise ServerUnavailable(f"This call needs {needed} or more servers. {members.describe()}")
            with members.changed:
                members.changed.wait(1.0)
            if len(members.that_are(*states)) < needed:
                self._bring_up_to_date()

    def prefetch(self, server: Server) -> None:
        """Have a new server read the stored version without the update lock, since reading a whole model is slow."""
        if stored := self._history.current["target"].stored:
            with contextlib.suppress(LiveWeightsError):  # Its catch-up tries again, and keeps the reason.
                server.call("/pull_weight_version", Pull(stored.version, stored.url), Receipt)

    def join(self) -> None:
        self._thread.join(_STATUS_SECONDS)

    def _run(self) -> None:
        """Try at once when a member or the version changes, and otherwise at growing intervals."""
        members, delay, tried, tried_step = self._members, _RETRY_SECONDS, set[Member](), -1

        def has_news() -> bool:
            pending = set(members.that_are(*NOT_CURRENT))
            return members.closed or bool(pending - tried or (pending and members.step != tried_step))

        while True:
            with members.changed:
                is_news = members.changed.wait_for(has_news, delay if tried else _RETRY_SECONDS)
            if members.closed:
                return
            delay = _RETRY_SECONDS if is_news or not tried else min(2 * delay, _LONGEST_RETRY_SECONDS)
            pending, tried_step = members.that_are(*NOT_CURRENT), members.step
            try:
                self._bring_up_to_date()
            except Exception:  # Without this thread no server would ever join again.
                logger.exception("Cannot bring the fleet's servers up to date.")
            tried = {member for member in pending if member.state is not MemberState.CURRENT}

    def _bring_up_to_date(self) -> None:
        """One try for each member that is not current. Only those that answer are worth taking the lock for."""
        statuses = _statuses(self._members.that_are(*NOT_CURRENT))
        # A server whose scheduler froze still gives a status, in which the update that it missed stays open.
        suspects = (member.server for member, status in statuses.items() if status.transaction)
        stuck = frozen(suspects, min(_STATUS_SECONDS, self._publisher.patience))
        for member in statuses:
            member.error = str(stuck[member.server]) if member.server in stuck else member.error
        if not (answering := [member for member in statuses if member.server not in stuck]):
            return
        with self._publisher.exclusive():
            before = _statuses([member for member in answering if member.state is not MemberState.CURRENT])
            for member, status in before.items():
                self._history.learn_checkpoint(status)
                member.error = None
                # No update of the fleet's is under way, so this transaction is one that the server dropped out of.
                if status.transaction:
                    self._call(member, "/abort_weight_update", AbortRequest(status.transaction.id))
                if woken := sorted(_released(status) - self.released):
                    self._call(member, "/resume_memory_occupation", {"tags": woken})
            self._catch_up(before)
            for member, status in _statuses(list(before)).items():
                self._confirm(member, before[member], status)
            self._members.notify()

    def _catch_up(self, statuses: dict[Member, Status]) -> None:
        for role, goal in self._history.goals():
            if not (behind := [member for member, status in statuses.items() if not is_on(goal, status, role)]):
                continue
            self._members.took_last_update.get(goal.adapter, set()).difference_update(behind)
            targets = {member.server: statuses[member] for member in behind}
            quorum, options = self._quorum(list(targets)), PublishOptions(role=role, owner=self._publisher.owner)
            # Channels of its own leave the broadcast group of the fleet's updates as it is.
            with contextlib.closing(Channels(self._transport)) as channels:
                catch_up(channels, quorum, targets, goal, options)
            for member in behind:
                member.error = quorum.reasons.get(member.server.url, member.error)

    def _confirm(self, member: Member, before: Status, status: Status) -> None:
        """Put a member into service if it has the fleet's version. Otherwise decide whether it may stay in it."""
        missing = self._history.missing_from(status)
        if not missing and self._sleeps_alike(member, status):
            member.step, member.error, member.failed_catch_ups = self._members.step, None, 0
            member.move(MemberState.CURRENT)
            return
        wanted = next(iter(missing), self._history.current["target"])
        served, which = as_adapter(status, wanted.adapter), f" of {wanted.adapter!r}" if wanted.adapter else ""
        member.failed_catch_ups += 1
        member.error = member.error or (
            f'It serves version "{served.version}"{which} with digest {served.digest}. '
            f'The fleet serves "{wanted.label}" with digest {wanted.digest}.'
        )
        if member.step is not None and any(goal.partial and not goal.stored for goal in missing):
            member.restart()  # The version builds on the checkpoint, which only a new server holds.
        elif member.step == self._members.step or (status.models, status.adapters) != (before.models, before.adapters):
            # One that only lags stays in service. This one may serve weights that the fleet never has.
            member.move(MemberState.JOINING)

    def _sleeps_alike(self, member: Member, status: Status) -> bool:
        """Release on this server what the fleet has released, since the trainer may be using that memory."""
        body = {"tags": sorted(self.released - _released(status)), "keep_weights": self.keeps_weights}
        is_released = not body["tags"] or self._call(member, "/release_memory_occupation", body)
        return is_released and _released(status) <= self.released

    def _call(self, member: Member, path: str, body: object) -> bool:
        """Whether the call succeeded. A failure goes into the member's status."""
        quorum = self._quorum([member.server])
        quorum.ask([member.server], path, body, Done)
        member.error = quorum.reasons.get(member.server.url, member.error)
        return not quorum.failed

    def _quorum(self, servers: list[Server]) -> Quorum:
        """With the servers in service too: their updates wait for the lock, so `patience` applies."""
        servers = list(dict.fromkeys([*servers, *self._publisher.servers]))
        return Quorum(servers=servers, needed=0, timeout=self._publisher.timeout, patience=self._publisher.patience)


def _statuses(members: list[Member]) -> dict[Member, Status]:
    answers = poll([member.server for member in members], _STATUS_SECONDS)
    for member in members:
        if isinstance(answer := answers[member.server], LiveWeightsError):
            member.error = str(answer)
    return {member: status for member in members if isinstance(status := answers[member.server], Status)}


def _released(status: Status) -> set[str]:
    return {tag for tag, state in status.memory.items() if state == "released"}
