"""A transaction under a pause. Its client may send a bucket again, so one that is refused does not end it."""

import contextlib
import heapq
from collections.abc import Collection, Iterator

from liveweights import ops
from liveweights.core.tensors import Feed, NamedTensors
from liveweights.protocol import SHOWN
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.staging import BetweenSteps
from liveweights.worker.transaction import Transaction

_UNKNOWN = "the tensors of a bucket whose names could not be read or matched"


class PausedTransaction(Transaction):
    """Owns one rank's record of the tensors that are missing, and of those that were refused and must come again.

    The front end decides from that record whether to commit. `stage` and `stage_parameters` run on a helper thread,
    and `refused` on the scheduler's.
    """

    def __init__(
        self, begin: ops.Begin, served: Served, shadow: Shadow, between_steps: BetweenSteps, *, keeps_rollback: bool
    ) -> None:
        """`keeps_rollback` says that the shadow still holds the weights for a rollback."""
        super().__init__(begin, served, shadow, between_steps)
        self._keeps_rollback = keeps_rollback
        self._present, self._owed = set[str](), set[str]()
        """Of the tensors that this rank needs, those that are staged. And all that must come again."""
        self._names_seen: set[str] = set()
        self._defers = False
        self._last: set[str] | None = None
        """The tensors of the last bucket, once it has been opened."""
        self._overwritten: set[str] = set()
        """The tensors of the last bucket, once writing them to the shadow may have begun."""

    @property
    def defers(self) -> bool:
        return self._defers

    def expect(self, source: ops.Source) -> None:
        super().expect(source)
        self._last, self._overwritten = None, set()

    def stage(self, feed: Feed) -> None:
        with self._bucket(feed.specs or ()):
            super().stage(feed)

    def stage_parameters(self, pairs: NamedTensors) -> None:
        tensors = dict(pairs)
        with self._bucket(tensors):
            super().stage_parameters(tensors.items())

    def refused(self, refusal: ops.Refused) -> None:
        """The last bucket was refused: here, on another rank, or before it reached any."""
        if not refusal.was_staged:
            self._last, self._overwritten = None, set()
        if self._last is None:
            self._last = self._manifest_names(refusal.names or [_UNKNOWN])
        self._owed |= self._last
        self._present -= self._overwritten
        self.intake.forget_ties()

    def recount(self) -> None:
        """From now on it is complete only if every tensor comes again."""
        self._present = set()

    def gaps(self) -> ops.Gaps:
        missing = len(self.served.needed) - len(self._present)
        return ops.Gaps(missing=missing, owed=heapq.nsmallest(SHOWN, self._owed))

    @contextlib.contextmanager
    def _bucket(self, sent_as: Collection[str]) -> Iterator[None]:
        self._last = names = self._manifest_names(sent_as)
        before = {name: self.staging.checksum(name) for name in names & self.written}
        # A repeated name means a retry or a new version, so tied tensors are not compared with earlier buckets'.
        if not self._names_seen.isdisjoint(sent_as):
            self.intake.forget_ties()
        # Values are normally checked as they are copied. They are checked first where a bad one would overwrite a good
        # copy or the rollback, or would stay in an optional tensor, which a complete update need not send again.
        is_first = self._keeps_rollback and self.staging.shadow.borrower is not None
        self._defers = bool(before or is_first or names & self.intake.manifest.optional)
        self._overwritten = set() if self._defers else names
        try:
            yield
            self._overwritten = names
            for write in self._deferred_writes:
                write()
            self.staging.flush()
        finally:
            self._defers = False
            self._deferred_writes.clear()
        # A tensor that comes again with other values starts a new version, so all the others must come again too.
        if any(self.staging.checksum(name) != checksum for name, checksum in before.items()):
            self.recount()
        self._present |= names & self.served.needed
        self._owed -= names - {_UNKNOWN}
        self._names_seen.update(sent_as)

    def _manifest_names(self, sent_as: Collection[str]) -> set[str]:
        """If no name matches, `_UNKNOWN`. That stays owed for good, so only a complete model can then commit."""
        names = {part for name in sent_as for part in self.intake.manifest.parts(name)}
        return names or ({_UNKNOWN} if set(sent_as) - self.intake.manifest.ignored else set())
