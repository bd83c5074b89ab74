"""How trainer ranks keep in step: by votes in the process group's key-value store.

A rank can give up on a vote and leave the process group sound, which it cannot do with a collective. So a
collective starts only after a vote has shown that every rank is about to enter it.

Every round has one verdict, and the first to be written stands: go on (written by the last rank to arrive),
or the outcome of the whole call (written by a rank that failed, ran out of time, or has the result).
"""

import contextlib
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from liveweights.errors import Kind, LiveWeightsError, some

T = TypeVar("T")

_COUNT_BITS = 20  # One counter holds the number of arrivals, and above it the sum of their votes.
_MAX_OUTCOME_BYTES = 4 << 20  # TCPStore drops the connection at 8 MiB.
_LINGER_SECONDS = 5.0


class _Outcome(NamedTuple):
    """How a call ended for all ranks, and the rank that said so."""

    result: Any = None
    error: Exception | None = None
    rank: int = 0


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


class JointCall:
    """One call that all ranks of the default process group make together. `timeout` bounds each wait in it.

    Each rank makes its own, and uses it from one thread. It owns that rank's place in the rounds of votes.
    """

    def __init__(self, timeout: float, channel: str | None = None) -> None:
        """Calls on a named `channel` have their own rounds and connection, so another thread can make them."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.timeout = timeout
        store = dist.distributed_c10d._get_default_store()
        prefix, store = (f"liveweights-{channel}", store.clone()) if channel else ("liveweights", store)
        self._store = torch._C._distributed_c10d.PrefixStore(prefix, store)
        self._round = 0
        self._outcome: _Outcome | None = None

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. All return what it returned on rank 0, or raise the first error of any."""
        try:
            self._join()
            result = work()
            if self.rank == 0:
                self._end(_Outcome(result))
            else:
                self.vote()  # Rank 0 answers this one with the result.
        except Exception as error:
            outcome = self._end(_Outcome(error=error, rank=self.rank))
            if outcome.error is not None:
                if outcome.rank == self.rank and repr(outcome.error) == repr(error):
                    raise
                raise outcome.error from (None if isinstance(error, _Ended) else error)
        except BaseException as error:
            stopped = LiveWeightsError(f"Trainer rank {self.rank} was stopped by {type(error).__name__}.", Kind.RANKS)
            self._end(_Outcome(error=stopped, rank=self.rank))
            raise
        assert self._outcome is not None
        if self._outcome.error is not None:
            raise self._outcome.error
        return cast(T, self._outcome.result)

    def run_on_rank_0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its error."""
        return self.run(work if self.rank == 0 else lambda: cast(T, None))

    def vote(self, value: int = 0) -> int:
        """Wait for all ranks and return the sum of their values (under 2**24 each). Raises if the call has ended."""
        if self._outcome is None:
            self._advance()
            total = self._decide(value)
            if total is not None:
                return total
        raise self._why()

    def _join(self) -> None:
        # Skip the rounds of earlier calls, which the other ranks gave up on before this one arrived.
        self._advance()
        while self._store.check([self._key("verdict")]):
            self._advance()
        if self._decide(0) is None:
            raise self._why()

    def _why(self) -> Exception:
        assert self._outcome is not None
        return self._outcome.error or _Ended()

    def _key(self, kind: str, back: int = 0) -> str:
        return f"{kind}/{self._round - back}"

    def _advance(self) -> None:
        self._round = self._store.add(f"round/{self.rank}", 1)

    def _arrive(self, value: int) -> None:
        total, count = divmod(self._store.add(self._key("votes"), (value << _COUNT_BITS) + 1), 1 << _COUNT_BITS)
        if count == self.size:
            for back in (1, 2):  # Two rounds, since nobody deletes keys in the round that ends a call.
                self._store.delete_key(self._key("votes", back))
                self._store.delete_key(self._key("verdict", back))
            self._propose(pickle.dumps(total))

    def _propose(self, verdict: bytes) -> bytes:
        return self._store.compare_set(self._key("verdict"), "", verdict)  # type: ignore[arg-type]

    def _decide(self, value: int) -> int | None:
        self._arrive(value)
        try:
            self._store.wait([self._key("verdict")], timedelta(seconds=self.timeout))
            verdict = self._store.get(self._key("verdict"))
        except RuntimeError:  # Each kind of store has its own subclass for a timeout.
            late = (str(rank) for rank in range(self.size) if self._store.add(f"round/{rank}", 0) < self._round)
            message = (
                f"Waited {self.timeout:g} s for trainer rank {some(late)}, which is slow, has died or never called. "
                "Every rank must publish a DDP or sharded model. Ask the server which version it is serving."
            )
            verdict = self._propose(pickle.dumps(_Outcome(error=LiveWeightsError(message, Kind.RANKS), rank=self.rank)))
        decided = pickle.loads(verdict)
        if isinstance(decided, int):
            return decided
        self._leave(decided)
        return None

    def _end(self, proposal: _Outcome) -> _Outcome:
        """Propose an outcome, and return the one that stands."""
        if self._outcome is None:
            try:
                self._advance()
                self._leave(pickle.loads(self._propose(_pickled(proposal))))
            except dist.DistError as error:
                message = f"Lost the process group's store, so the trainer rank that hosts it has died ({error})."
                self._outcome = _Outcome(error=LiveWeightsError(message, Kind.RANKS), rank=self.rank)
        assert self._outcome is not None
        return self._outcome

    def _leave(self, outcome: _Outcome) -> None:
        self._outcome = outcome
        if getattr(outcome.error, "kind", None) == Kind.RANKS:
            return
        # Rank 0 may host the store and be about to exit, so it stays until the others have read the outcome.
        with contextlib.suppress(RuntimeError):  # The outcome stands whether or not they do.
            self._advance()
            self._arrive(0)
            if self.rank == 0:
                self._store.wait([self._key("verdict")], timedelta(seconds=min(self.timeout, _LINGER_SECONDS)))


class _Ended(Exception):
    """Unwinds a rank's work once rank 0 has the result."""


def _pickled(outcome: _Outcome) -> bytes:
    try:
        data = pickle.dumps(outcome)
        pickle.loads(data)  # Many exceptions can be dumped but not rebuilt.
        if len(data) <= _MAX_OUTCOME_BYTES:
            return data
        reason = f"it takes {len(data)} bytes, and the limit is {_MAX_OUTCOME_BYTES}"
    except Exception as error:  # Pickling runs the object's own code.
        reason = repr(error)
    if outcome.error is None:
        message = f"Rank 0 finished, but its result cannot be sent to the other ranks: {reason}."
    else:
        message = f"Trainer rank {outcome.rank} raised {type(outcome.error).__name__}: {str(outcome.error)[:4096]}"
    return pickle.dumps(_Outcome(error=LiveWeightsError(message), rank=outcome.rank))
