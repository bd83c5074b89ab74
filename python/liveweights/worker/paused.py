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
    """Owns one rank's account of which tensors have come sound, and which a refused bucket still owes.

    The front end decides from that account whether to commit. Methods run on the same threads as `Transaction`'s.
    """

    def __init__(
        self, begin: ops.Begin, served: Served, shadow: Shadow, between_steps: BetweenSteps, *, keeps_rollback: bool
    ) -> None:
        """`keeps_rollback` says that the shadow holds the previous weights, which a refusal should not cost."""
        super().__init__(begin, served, shadow, between_steps)
        self._keeps_rollback = keeps_rollback
        self._missing, self._owed = set(served.needed), set[str]()
        self._sent_as: set[str] = set()
        self._checks_first = False
        self._last: set[str] | None = None
        """The tensors of the last bucket, once it has been opened."""
        self._overwritten: set[str] = set()
        """The same, once any of them may be in the shadow."""

    @property
    def defers(self) -> bool:
        return self._checks_first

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
        self._owed |= self._known(refusal.names or [_UNKNOWN]) if self._last is None else self._last
        self._missing |= self._overwritten & self.served.needed
        self.intake.forget_ties()

    def gaps(self) -> ops.Gaps:
        return ops.Gaps(missing=len(self._missing), owed=heapq.nsmallest(SHOWN, self._owed))

    @contextlib.contextmanager
    def _bucket(self, sent_as: Collection[str]) -> Iterator[None]:
        self._last = names = self._known(sent_as)
        before = {name: self.staging.checksum(name) for name in names & self.written}
        if not self._sent_as.isdisjoint(sent_as):  # A retry or the next version, whose tied tensors are not the last's.
            self.intake.forget_ties()
        # Copying checks the values in the same pass. Where a bad one would destroy something, they are read twice.
        is_first = self._keeps_rollback and not self.staging.touched
        self._checks_first = bool(before or is_first or names & self.intake.manifest.optional)
        self._overwritten = set() if self._checks_first else names
        try:
            yield
            self._overwritten = names
            for write in self._at_commit:
                write()
            self.staging.flush()
        finally:
            self._checks_first = False
            self._at_commit.clear()
        # Other values under the same name are the start of another version, which the earlier buckets are no part of.
        if any(self.staging.checksum(name) != checksum for name, checksum in before.items()):
            self._missing = set(self.served.needed)
        self._missing -= names
        self._owed -= names - {_UNKNOWN}
        self._sent_as.update(sent_as)

    def _known(self, sent_as: Collection[str]) -> set[str]:
        """The manifest's names. A bucket that has none of them can be made up for only by a complete model."""
        names = {part for name in sent_as for part in self.intake.manifest.parts(name)}
        return names or ({_UNKNOWN} if set(sent_as) - self.intake.manifest.ignored else set())
