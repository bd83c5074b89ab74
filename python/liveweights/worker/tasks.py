"""Coroutines that every rank runs in step, on the scheduler's thread, between forward steps.

A helper thread finishes at a different step on each rank, so it never starts a collective. Instead the ranks tell
each other at each `tick` what is done, and resume a coroutine only once its work is done on all of them. Each piece
of work ends the same way everywhere: with the results of all ranks, or with the first rank's error.
"""

import contextlib
import logging
import os
import queue
import select
import threading
import types
import weakref
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from liveweights.core import cuda
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused, clear_frames, root_cause

logger = logging.getLogger(__name__)

T = TypeVar("T")
Task = Coroutine[Future[Any], None, None]
# Threads start as they are needed. Forming a group takes one for as long as its peer stays away.
_MAX_THREADS = 1024


class Tasks:
    """Owns a scheduler process's helper threads, and the coroutines that wait for them.

    Only `between_steps` may be called from a helper. `tick`, `gather`, `now` and `later` are collectives.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        """`group` is a gloo group of the ranks that receive each request in the same step, or None for a lone rank."""
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._group, self.device = group, device
        self._owner = threading.current_thread()
        self._pool = ThreadPoolExecutor(_MAX_THREADS, "liveweights", self._prepare_thread)
        self._waiting: list[tuple[Task, Future[Any]]] = []
        self._queued: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self.news = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        """Readable once a helper has something for the next `tick`, so that it can be polled beside sockets."""
        weakref.finalize(self, os.close, self.news).atexit = False
        self._poll = select.poll()
        self._poll.register(self.news, select.POLLIN)

    @property
    def pending(self) -> bool:
        return bool(self._waiting)

    def start(self, task: Task) -> None:
        with contextlib.suppress(StopIteration):
            self._waiting.append((task, task.send(None)))

    def tick(self, patience: float = 0.0) -> None:
        """Called once a step: run one function for a helper, and resume the coroutines whose work is done everywhere.

        An idle scheduler waits up to `patience` seconds for a helper, since spinning would take the GIL from it.
        """
        if not self._waiting:
            return
        if self._poll.poll(1000 * patience):
            os.eventfd_read(self.news)
        if not self._queued.empty():
            function, outcome = self._queued.get()
            try:
                function()
                cuda.synchronize(self.device)
                outcome.set_result(None)
            except Exception as error:  # It belongs to the helper that asked.
                outcome.set_exception(error)
        done = [future.done() for _, future in self._waiting]
        if self.size > 1:
            flags = torch.tensor(done, dtype=torch.uint8)
            dist.all_reduce(flags, dist.ReduceOp.MIN, self._group)
            done = flags.tolist()
        waiting, self._waiting = self._waiting, []
        for (task, future), finished in zip(waiting, done, strict=True):
            if finished:
                self.start(task)
            else:
                self._waiting.append((task, future))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def now(self, work: Callable[[], T]) -> list[T]:
        """Do the work on this thread. Returns every rank's result, or raises the same error on all."""
        outcomes = self.gather(self._attempt(work))
        if errors := [outcome for outcome in outcomes if isinstance(outcome, LiveWeightsError)]:
            raise root_cause(errors)
        return outcomes  # type: ignore[return-value]

    @types.coroutine
    def later(self, work: Callable[[], T]) -> Generator[Future[Any], None, list[T]]:
        """As `now`, but on a helper thread, while generation goes on."""
        future = self.in_background(work)
        future.add_done_callback(lambda _: os.eventfd_write(self.news, 1))
        yield future
        return self.now(future.result)

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Start work on a helper thread that the other ranks need not hear of."""

        def synchronized() -> T:
            try:
                return work()
            finally:
                cuda.synchronize(self.device)

        return self._pool.submit(synchronized)

    def between_steps(self, function: Callable[[], None]) -> None:
        """Run something on the scheduler's thread. The wait is as long as a forward step, which SGLang watches."""
        if threading.current_thread() is self._owner:
            function()
            return
        cuda.synchronize(self.device)
        outcome: Future[None] = Future()
        self._queued.put((function, outcome))
        os.eventfd_write(self.news, 1)
        outcome.result()

    def _attempt(self, work: Callable[[], T]) -> T | LiveWeightsError:
        try:
            return work()
        except Exception as error:  # Whatever it is, the other ranks must hear of it and the server must go on.
            if not isinstance(error, LiveWeightsError):
                logger.exception("A weight operation failed.")
            clear_frames(error)
            if isinstance(error, LiveWeightsError):
                return error
            return UpdateRefused(f"Rank {self.rank} failed with {type(error).__name__}: {error}", Kind.INTERNAL)

    def _prepare_thread(self) -> None:
        torch.set_grad_enabled(False)
        if self.device.type != "cpu":
            module = torch.get_device_module(self.device)
            module.set_device(self.device)
            module.set_stream(cuda.new_stream(self.device))
