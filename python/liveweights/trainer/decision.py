"""The two phases of an update. Each server stages it and votes; then all are told to commit, or all to abort."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Self

import msgspec

from liveweights import protocol
from liveweights.errors import (
    ROLLBACK_LOST,
    Conflict,
    Kind,
    LiveWeightsError,
    ServerUnavailable,
    UpdateRefused,
    annotate,
    some,
)
from liveweights.protocol import AbortRequest, Done, PublishOptions, Receipt, RingSource, Role, Status, StreamSource
from liveweights.trainer.client import STREAM_BROKE, Quorum, Server, Targets, commonest, on_each, poll
from liveweights.transport.threads import spawn

RETRYABLE = (Kind.BASE, Kind.DIGEST, *STREAM_BROKE)
"""The kinds of refusal after which a server may still take the whole weights."""
STREAM_SECONDS = 86400.0
"""The timeout of a request that lasts as long as the stream. The stream's steps have deadlines of their own."""
_BRIEF_SECONDS = 2.0
"""How long servers are waited for when the outcome no longer depends on them, as after Ctrl-C."""
_ABORT_AGAIN_SECONDS = 0.02
_DAMAGED = "A server that was written in place answers 503 until a whole update succeeds."


@dataclass(frozen=True)
class Rolling:
    """Commit on `batch` servers at a time. `check` gets the URLs of the first batch once they serve the update.

    If it returns false or raises, they are rolled back, and the rest never commit.
    """

    batch: int = 1
    check: Callable[[list[str]], bool] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.batch, int) or self.batch < 1:
            raise UpdateRefused(f"batch: expected a whole number of servers, 1 or more, got {self.batch!r}.")


def staging_of(status: Status, role: Role) -> str:
    """How the server would stage an update now."""
    return status.models[role].staging if status.weights == "ready" and role in status.models else "in_place"


def note_lost_rollbacks(error: Exception, targets: Targets) -> None:
    """A server's refusal says so itself. An error that arose in the trainer, in the middle of a stream, does not."""
    if ROLLBACK_LOST in str(error):
        return
    statuses = poll((server for server in targets if targets[server].can_rollback), _BRIEF_SECONDS)
    if lost := [server.url for server, now in statuses.items() if isinstance(now, Status) and now.rollback_lost]:
        annotate(error, f"The version on {some(lost)} {ROLLBACK_LOST}")


class Votes:
    """Phase one. Owns the /publish_weights requests that stay open while the servers read one stream.

    Each request waits on a thread of its own for its answer: a vote, which is a `Receipt`, or an error.
    """

    def __init__(self, quorum: Quorum, targets: Targets, options: PublishOptions) -> None:
        self.quorum, self._targets, self._options = quorum, targets, options
        self._answers: dict[Server, Future[Receipt | LiveWeightsError]] = {server: Future() for server in targets}
        self._asked: list[Server] = []
        self._open: set[Server] = set()
        """The servers whose request is on its way, or waits for its answer."""
        self._is_abandoned = False
        self._cancelling: dict[Server, Future[None]] = {}
        self._spare, self._unanswered = quorum.spare, len(targets)
        self._lock = threading.RLock()

    @property
    def is_lost(self) -> bool:
        """Whether sending more is useless: too many servers have failed, or none is reading."""
        return self._spare < 0 or not self._unanswered

    def request(
        self, servers: Iterable[Server], source: RingSource | StreamSource | protocol.DirectSource
    ) -> Callable[[], int]:
        """Tell the servers to read from `source`. Returns a count of their ranks, which falls as servers refuse."""
        body = protocol.Publish(source=source, **msgspec.structs.asdict(self._options))
        calls = {server: spawn(self._publish, server, body) for server in servers}
        self._asked += calls
        return lambda: sum(self._targets[server].ranks for server, call in calls.items() if not call.done())

    def answer(self, server: Server, answer: Receipt | LiveWeightsError) -> None:
        with self._lock:
            if not self._answers[server].done():
                self._spare -= isinstance(answer, LiveWeightsError) and answer.kind not in RETRYABLE
                self._unanswered -= 1
                self._answers[server].set_result(answer)

    def cancel(self, servers: Iterable[Server]) -> None:
        """Abort on servers whose stream has broken. If a frozen server broke it, they would go on waiting."""
        with self._lock:
            for server in servers:
                # A server that commits without being told must say itself whether it did.
                if not self._answers[server].done() and not self._options.commit:
                    self._cancelling[server] = spawn(self._cancel, server)

    def collect(self) -> dict[Server, Receipt | LiveWeightsError]:
        """Wait for the answers, once the stream has ended. After the first, the others have `patience`."""
        wait(self._cancelling.values())
        asked, waited = {server: self._answers[server] for server in self._asked}, self.quorum.timeout
        for server, error in self.quorum.wait(asked, waited, FIRST_COMPLETED).items():
            self.answer(server, error)
        if any(answer.done() for answer in asked.values()):
            wait(asked.values(), waited := self.quorum.patience)
        late = f"did not answer in {waited:g} seconds after the update was sent."
        return {
            server: answer.result() if answer.done() else ServerUnavailable(f"{server.url} {late}", Kind.TIMEOUT)
            for server, answer in self._answers.items()
        }

    def abandon(self) -> None:
        """Abort everywhere, and wait only a moment for that. It is for when no answer matters, as after Ctrl-C."""
        with self._lock:
            self._is_abandoned = True
        wait([spawn(self._abort_until_answered, server) for server in self._targets], _BRIEF_SECONDS)

    def _abort_until_answered(self, server: Server) -> None:
        """An abort can overtake the request, and then finds nothing. Only one that follows the answer is sure."""
        deadline = time.monotonic() + self.quorum.patience
        while True:
            is_last = server not in self._open or time.monotonic() > deadline
            server.call("/abort_weight_update", AbortRequest(self._options.transaction), Done, 2 * self.quorum.patience)
            if is_last:
                return
            time.sleep(_ABORT_AGAIN_SECONDS)

    def _publish(self, server: Server, body: protocol.Publish) -> None:
        with self._lock:
            if self._is_abandoned or server in self._cancelling:
                return
            self._open.add(server)
        answer: Receipt | LiveWeightsError
        try:
            answer = server.call("/publish_weights", body, Receipt, STREAM_SECONDS)
        except Exception as error:  # Without an answer, the stream would wait for this server.
            answer = error if isinstance(error, LiveWeightsError) else ServerUnavailable(f"{server.url}: {error!r}")
        with self._lock:
            self._open.discard(server)
            if server not in self._cancelling:
                self.answer(server, answer)

    def _cancel(self, server: Server) -> None:
        try:
            # An abort may have to wait for the stream's own timeout, so a status finds a frozen server sooner.
            server.call("/weight_status", {}, Status, self.quorum.patience)
            self._abort_until_answered(server)
            self.answer(server, ServerUnavailable(f"The stream to {server.url} broke.", Kind.SENDER))
        except LiveWeightsError as error:
            self.answer(server, error)


class Decision:
    """Phase two. Owns one transaction on all its servers, for the length of a `with` block on the sending thread.

    Meanwhile another thread keeps the votes from expiring. The block ends with `commit` or with an error, and
    either aborts wherever no commit is owed.
    """

    def __init__(self, quorum: Quorum, targets: Targets, options: PublishOptions) -> None:
        self._quorum, self._targets, self._options = quorum, targets, options
        self._transaction = str(options.transaction)
        self._rollback = protocol.RollbackRequest(options.in_flight, options.adapter)
        self._must_commit: set[Server] = set()
        self._canaries: list[Server] = []
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        try:
            spawn(self._extend_votes)
        except BaseException:  # Ctrl-C, perhaps after the thread has started.
            self._ended.set()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set()
        if isinstance(error, Exception):
            if damaged := self._abort_the_rest():
                annotate(error, f"The abort has damaged {some(server.url for server in damaged)}. {_DAMAGED}")
        elif error is not None:
            wait([spawn(self._end_after_interrupt, server) for server in self._targets], _BRIEF_SECONDS)

    def agreeing(self, votes: Mapping[Server, Receipt], digest: str | None = None) -> list[Server]:
        """The servers that staged `digest`, or else what most did. The others fail: a label never names two models."""
        digest = digest or commonest(vote.digest for vote in votes.values() if vote.digest)
        hint = " A partial update cannot bring it up to date." if self._options.partial else ""
        for server, vote in votes.items():
            if vote.digest not in (digest, None):
                message = f"It would serve other values than the fleet: the digest {vote.digest}, and not {digest}."
                self._quorum.failed[server] = Conflict(message + hint, Kind.DIGEST)
        return [server for server, vote in votes.items() if vote.digest in (digest, None)]

    def commit(self, voters: list[Server], rolling: Rolling | None = None) -> dict[Server, Receipt]:
        """Returns the receipts of those that committed. The others are added to `quorum.failed`."""
        waiting, receipts = list(voters), dict[Server, Receipt]()
        batch, check = (rolling.batch, rolling.check) if rolling else (len(waiting), None)
        if check is None:
            self._must_commit = set(voters)
        while waiting:
            self._canaries += () if self._must_commit else waiting[:batch]
            committed = self._quorum.successes(self._quorum.run(waiting[:batch], self._commit))
            # If the whole first batch has died and can be spared, the next one is checked in its place.
            if check and not self._must_commit and (committed or self._quorum.spare < 0):
                self._check_or_roll_back(list(committed), check)
                self._must_commit = set(voters)
            receipts |= committed
            del waiting[:batch]
        for server in self._abort_the_rest():
            error = self._quorum.failed[server]
            self._quorum.failed[server] = type(error)(f"{error} The abort has damaged it. {_DAMAGED}", error.kind)
        self._ended.set()
        return receipts

    def _commit(self, server: Server) -> Receipt:
        timeout = self._quorum.timeout if self._options.in_flight == "drain" else self._quorum.patience
        request = protocol.CommitRequest(self._transaction)
        try:
            return server.call("/commit_weight_update", request, Receipt, timeout)
        except ServerUnavailable as error:
            if error.kind == Kind.TIMEOUT:
                raise
            # Perhaps only the connection failed, and a commit is safe to repeat.
            return server.call("/commit_weight_update", request, Receipt, timeout)

    def _check_or_roll_back(self, canaries: list[Server], check: Callable[[list[str]], bool]) -> None:
        urls, quorum = [server.url for server in canaries], self._quorum
        try:
            if not canaries or quorum.spare < 0:
                raise quorum.error("The rolling commit stopped at its first batch.")
            if not check(urls):
                raise UpdateRefused(f'Version "{self._options.version}" failed its check on {some(urls)}.', Kind.CHECK)
        except Exception as error:
            undone = quorum.ask(canaries, "/rollback_weights", self._rollback, Receipt)
            for server in canaries:
                if server not in undone:
                    annotate(error, f"{server.url} was not rolled back: {quorum.failed[server]}")
            raise

    def _abort_the_rest(self) -> list[Server]:
        """Returns the servers that the abort has left damaged, because they had been written in place."""
        quorum, answering = self._quorum, []
        # A commit is owed even to a voter that has not heard of it: `level` or the next update delivers it.
        for server in self._targets.keys() - self._must_commit:
            if server in quorum.failed and quorum.failed[server].kind not in RETRYABLE:
                spawn(self._abort, server)  # It may be frozen, so it is told but not waited for.
            else:
                answering.append(server)
        on_each(answering, self._abort)
        if self._options.adapter:  # It is never written in place.
            return []
        in_place = (s for s in answering if staging_of(self._targets[s], self._options.role) == "in_place")
        statuses = poll(in_place, quorum.patience).items()
        return [server for server, status in statuses if isinstance(status, Status) and status.weights == "damaged"]

    def _end_after_interrupt(self, server: Server) -> None:
        """A decision to commit stands. Otherwise nothing may stay, not even on a canary that has committed."""
        if server in self._must_commit:
            self._commit(server)
            return
        self._abort(server)
        if server in self._canaries:
            last = server.call("/weight_status", {}, Status, self._quorum.patience).last
            if last and last.transaction == self._transaction:
                server.call("/rollback_weights", self._rollback, Receipt)

    def _abort(self, server: Server) -> None:
        server.call("/abort_weight_update", AbortRequest(self._transaction), Done, self._quorum.patience)

    def _extend_votes(self) -> None:
        request, patience = protocol.CommitRequest(self._transaction), self._quorum.patience
        while not self._ended.wait(patience / 4):
            for server in self._targets:
                if server not in self._quorum.failed:
                    spawn(server.call, "/extend_weight_update", request, Done, patience)
