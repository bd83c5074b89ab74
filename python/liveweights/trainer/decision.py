"""The second phase of an update to a fleet: commit on the servers that voted, at once or a few at a time, or abort."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from liveweights import protocol
from liveweights.errors import Conflict, Kind, ServerUnavailable, UpdateRefused, some
from liveweights.protocol import Done, Publish, Receipt
from liveweights.trainer.client import Server
from liveweights.trainer.roster import Roster, Targets, commonest, each
from liveweights.transport.threads import spawn

_REFRESHES = 4
"""In each span of `patience`."""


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


class Decision:
    """Spans a transaction. It keeps the votes from expiring, and aborts wherever no commit was asked for."""

    def __init__(self, roster: Roster, targets: Targets, request: Publish) -> None:
        self._roster, self._request = roster, request
        self._transaction = str(request.transaction)
        self._open = list(targets)
        self._voters: set[Server] = set()
        self._is_decided = False
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        spawn(self._keep_alive)
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        # A decision stands even if a voter has not heard it: `level` or the next update carries it out.
        self._abort([server for server in self._open if not (self._is_decided and server in self._voters)])

    def agree(self, votes: Mapping[Server, Receipt], digest: str | None = None) -> dict[Server, Receipt]:
        """The votes for the values that most servers staged, or for `digest`. One label never names two."""
        digest = digest or commonest(vote.digest for vote in votes.values() if vote.digest)
        why = "It would serve other values than the fleet: the digest {}, and not {}."
        hint = " A partial update cannot level it." if self._request.partial else ""
        return self._roster.sift(
            {
                server: vote
                if vote.digest in (digest, None)
                else Conflict(why.format(vote.digest, digest) + hint, Kind.DIGEST)
                for server, vote in votes.items()
            }
        )

    def commit(self, voters: Iterable[Server], rolling: Rolling | None = None) -> dict[Server, Receipt]:
        """The servers that miss it are noted in the roster."""
        waiting, receipts = list(voters), dict[Server, Receipt]()
        batch, check = (rolling.batch, rolling.check) if rolling else (len(waiting), None)
        self._voters, self._is_decided = set(waiting), check is None
        while waiting:
            committed = self._roster.sift(each(waiting[:batch], self._commit))
            # Where the whole batch has died and can be spared, the next takes its place.
            if check and not self._is_decided and (committed or self._roster.spare < 0):
                self._try_out(list(committed), check)
                self._is_decided = True
            receipts |= committed
            del waiting[:batch]
        return receipts

    def _commit(self, server: Server) -> Receipt:
        timeout = self._roster.timeout if self._request.in_flight == "drain" else self._roster.patience
        request = protocol.Commit(self._transaction)
        try:
            return server.call("/commit_weight_update", request, Receipt, timeout)
        except ServerUnavailable as error:
            if error.kind == Kind.TIMEOUT:
                raise
            # Only the connection may have failed, and a commit can be repeated.
            return server.call("/commit_weight_update", request, Receipt, timeout)

    def _try_out(self, servers: list[Server], check: Callable[[list[str]], bool]) -> None:
        urls, roster = [server.url for server in servers], self._roster
        try:
            if not servers or roster.spare < 0:
                raise roster.blame("The rolling commit stopped at its first batch.")
            if not check(urls):
                raise UpdateRefused(f'Version "{self._request.version}" failed its check on {some(urls)}.', Kind.CHECK)
        except BaseException as error:
            undone = roster.ask(servers, "/rollback_weights", protocol.Rollback(self._request.in_flight), Receipt)
            for server in servers:
                if server not in undone:
                    error.add_note(f"{server.url} was not rolled back: {roster.failed[server]}")
            raise

    def _abort(self, servers: list[Server]) -> None:
        def abort(server: Server) -> None:
            server.call("/abort_weight_update", protocol.Abort(self._transaction), Done, self._roster.patience)

        # One that has failed may be frozen. It is told all the same, but not waited for.
        for server in servers:
            if server in self._roster.failed:
                spawn(abort, server)
        each([server for server in servers if server not in self._roster.failed], abort)

    def _keep_alive(self) -> None:
        request, patience = protocol.Commit(self._transaction), self._roster.patience
        while not self._ended.wait(patience / _REFRESHES):
            for server in self._open:
                if server not in self._roster.failed:
                    spawn(server.call, "/extend_weight_update", request, Done, patience)
