"""How trainer ranks keep in step: by votes in the process group's key-value store.

A rank can give up on a vote and leave the process group sound, which it cannot do with a collective. So a
collective starts only after a vote has shown that every rank is about to enter it.

Every round has one verdict, and the first to be written stands: go on (written by the last rank to arrive),
or the outcome of the whole call (written by a rank that failed, ran out of time, or has the result).
"""

import contextlib
import pickle
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
import xxhash
import zstandard

from liveweights.errors import Kind, LiveWeightsError, some
from liveweights.transport.threads import spawn

T = TypeVar("T")

_COUNT_BITS = 20  # One counter holds the number of arrivals, and above it the sum of their votes.
_MAX_OUTCOME_BYTES = 4 << 20  # TCPStore drops the connection at 8 MiB.
_LINGER_SECONDS = 5.0
_REMEMBERED = 4
_last_steps: dict[str, Future[Any]] = {}
"""By channel, this rank's latest use of the store, which the next must follow."""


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

    def __init__(self, timeout: float, channel: str | None = None, *, alone: bool = False) -> None:
        """Calls on a named `channel` have their own rounds and connection, so another thread can make them.

        `alone` makes it a call of this process only, which needs no process group and no store.
        """
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.timeout, self._prefix = timeout, f"liveweights-{channel}" if channel else "liveweights"
        if self.size > 1:
            store = dist.distributed_c10d._get_default_store()
            self._store = torch._C._distributed_c10d.PrefixStore(self._prefix, store.clone() if channel else store)
        self._round = self._exchanges = 0
        self._outcome: _Outcome | None = None
        self._store_is_silent = False

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. All return what it returned on rank 0, or raise the first error of any."""
        if self.size == 1:
            return work()
        try:
            self._ask(self._join)
            result = work()
            if self.rank == 0:
                outcome = self._end(_Outcome(result))
            else:
                self.vote()  # Rank 0 answers this one with the result.
                raise AssertionError("Rank 0 voted where it should have ended the call.")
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
        if outcome.error is not None:
            raise outcome.error
        return cast(T, outcome.result)

    def run_on_rank_0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its error."""
        return self.run(work if self.rank == 0 else lambda: cast(T, None))

    def vote(self, value: int = 0) -> int:
        """Wait for all ranks and return the sum of their values (under 2**24 each). Raises if the call has ended."""
        return int(value) if self.size == 1 else self._ask(lambda: self._vote(value))

    def exchange(self, value: T, ranks: int | None = None) -> list[T]:
        """Every rank's value, or that of the first `ranks`. A value is pickled, and takes at most 4 MiB compressed."""
        if self.size == 1:
            return [value]
        # A rank can be one exchange ahead of another and no more, so two keys are enough.
        self._exchanges += 1
        keys = [f"value/{self._exchanges % 2}/{rank}" for rank in range(ranks or self.size)]
        data = zstandard.compress(pickle.dumps((self._round, value)))
        if len(data) > _MAX_OUTCOME_BYTES:
            message = f"Rank {self.rank} has {len(data)} bytes to tell the others; the limit is {_MAX_OUTCOME_BYTES}."
            raise LiveWeightsError(message, Kind.LIMIT)

        def step() -> list[T]:
            if self.rank < len(keys):
                self._store.set(keys[self.rank], data)  # type: ignore[arg-type]
            self._vote(0)
            found = [pickle.loads(zstandard.decompress(each)) for each in self._store.multi_get(keys)]
            if any(round != self._round - 1 for round, _ in found):
                raise LiveWeightsError(f"Trainer rank {self.rank} was so slow that the others gave up.", Kind.RANKS)
            return [each for _, each in found]

        return self._ask(step)

    def share(self, value: T) -> T:
        """Rank 0's value."""
        return self.exchange(value, 1)[0]

    def once(self, key: Hashable, known: dict[Any, T], make: Callable[[], T]) -> T:
        """What the collective `make` returns. It runs on all ranks unless all still have its result under this key."""
        if self.vote(key not in known):
            known[key] = make()
            if len(known) > _REMEMBERED:
                del known[next(other for other in known if other != key)]
        return known[key]

    def derive(self, mine: bytes, context: bytes, known: dict[Any, T], make: Callable[[list[bytes]], T]) -> T:
        """What `make` returns for all ranks' bytes. They travel only if they or a rank's `context` have changed."""
        key = tuple(self.exchange(xxhash.xxh3_128_intdigest(mine + context)))
        return self.once(key, known, lambda: make(self.exchange(mine)))

    def _ask(self, step: Callable[[], T]) -> T:
        """Use the store on another thread: its own timeout does not hold while the rank that hosts it is frozen.

        A step that was given up on still runs, in order, once the store answers. So the ranks' rounds stay in step.
        """
        before = _last_steps.get(self._prefix)

        def in_order() -> Any:
            nonlocal before
            if before:
                wait([before])
                before = None
            return None if self._store_is_silent and not self._round else step()

        _last_steps[self._prefix] = future = spawn(in_order)
        limit = self.timeout + min(self.timeout, _LINGER_SECONDS)
        if self._store_is_silent or not wait([future], limit).done:
            self._store_is_silent = True
            raise LiveWeightsError(
                f"The process group's store was silent for {limit:g} s, so the trainer rank that hosts it is frozen. "
                "Ask the server which version it is serving.",
                Kind.RANKS,
            )
        _last_steps.pop(self._prefix, None)
        return cast(T, future.result())

    def _vote(self, value: int) -> int:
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
        try:
            return self._ask(lambda: self._settle(proposal))
        except LiveWeightsError as error:
            return _Outcome(error=error, rank=self.rank)

    def _settle(self, proposal: _Outcome) -> _Outcome:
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
