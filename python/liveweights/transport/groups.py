"""Process groups between a sender, which is rank 0, and server ranks. They stand apart from torch's default group."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from liveweights.errors import Conflict, Kind, UpdateRefused, first_line, some
from liveweights.protocol import MAX_GROUPS, Join
from liveweights.transport.threads import never, within

ABORT_SECONDS = 5.0
"""How long a receiver waits for one broadcast of an aborted update, if its sender is alive."""
_PROBE_SECONDS = 1.0
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_ENVIRONMENT = threading.Lock()


@dataclass(kw_only=True)
class Group:
    """One process's end of a group, in a sender or a server rank. It owns the backend and the frame buffers, and one
    thread uses it at a time."""

    name: str
    backend: Any
    store: Store
    device: torch.device
    release: Callable[[Any], None]
    """Shuts down the backend that it is given."""
    buffers: list[torch.Tensor] = field(default_factory=list)
    """Kept between updates, since fresh pages cost more than the transfer."""
    timeout: float = math.inf
    """The deadline with which it was formed."""
    engine: Any = None
    """The direct transport's `Engine`, from its first update on."""
    connect_within: float | None = None
    """Set until NCCL has connected. It does that inside the first collective's call, with no deadline of its own."""

    def broadcast(self, tensor: torch.Tensor, cancelled: Callable[[], bool] = never) -> dist.Work:
        if (backend := self.backend) is None:
            raise RuntimeError("the group is closed")
        options = dist.BroadcastOptions()
        options.rootRank = 0
        if self.connect_within is None:
            return backend.broadcast([tensor], options)  # type: ignore[no-any-return]
        stream = torch.cuda.current_stream(self.device) if tensor.is_cuda else None

        def connect() -> dist.Work:
            if stream is not None:
                torch.cuda.set_stream(stream)  # So that the collective follows the caller's writes.
            return backend.broadcast([tensor], options)  # type: ignore[no-any-return]

        try:
            work = within(self.connect_within, connect, cancelled)
        except Conflict:
            raise GroupBroken("The update was aborted while its group was connecting.") from None
        self.connect_within = None
        return work

    def wait(self, work: dist.Work, timeout: float, cancelled: Callable[[], bool] = never) -> None:
        """Once `cancelled`, a sender that is alive still gets a few seconds, so that its group stays usable."""
        deadline, gives_up = time.monotonic() + timeout, math.inf
        while deadline - time.monotonic() > _PROBE_SECONDS and not self._ends_within(work, _PROBE_SECONDS):
            is_frozen = not self._sender_answers()
            if cancelled() and not work.is_completed():
                gives_up = min(gives_up, time.monotonic() + ABORT_SECONDS)
                if is_frozen or time.monotonic() >= gives_up:
                    raise GroupBroken("The update was aborted, and its sender is silent.")
        work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))

    def close(self) -> None:
        """Drops the backend: gloo closes its sockets only then, and a traceback may keep this object alive."""
        engine, self.engine = self.engine, None
        if engine:
            engine.close()
        last, self.backend, self.buffers = [self.backend], None, []
        if last[0] is not None:
            self.release(last[0])
            # On another thread, since the backend's destructor waits for a stuck collective.
            with contextlib.suppress(TimeoutError):
                within(_PROBE_SECONDS, last.clear)

    def _ends_within(self, work: dist.Work, seconds: float) -> bool:
        until = time.monotonic() + seconds
        if self.device.type == "cpu":
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=seconds))
        # NCCL is polled, since a wait that runs out ends its communicator.
        while not work.is_completed() and time.monotonic() < until:
            time.sleep(0.0002)
        return work.is_completed()

    def _sender_answers(self) -> bool:
        """Asks the store, which runs in the sender's process. Raises if that has died, which gloo can miss."""
        try:
            within(_PROBE_SECONDS, self.store.num_keys)
        except TimeoutError:
            return False
        return True


Form = Callable[[Join, Store, int, float], Group]
"""Forms a group from the request, the store, this process's rank and a timeout."""


def form_own(join: Join, store: Store, rank: int, timeout: float) -> Group:
    """A group with a `Publisher`. Gloo listens only on the address that leads to the sender."""
    timeout = min(timeout, join.timeout or timeout)
    backend: Any
    if join.backend == "nccl":
        # A broadcast holds its stream while it waits. Torch's ordinary pool also gives SGLang its streams.
        nccl = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        nccl._timeout = timedelta(seconds=timeout)
        backend = dist.ProcessGroupNCCL(store, rank, join.world_size, nccl)
        device = torch.device("cuda", torch.cuda.current_device())
    else:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=timeout)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_toward(join.address))]
        options._threads = 1
        backend = dist.ProcessGroupGloo(store, rank, join.world_size, options)
        device = torch.device("cpu")
    return Group(name=join.group, backend=backend, store=store, device=device, release=lambda backend: backend.abort())


def form_group(join: Join, store: Store, rank: int, timeout: float, form: Form = form_own) -> Group:
    """A group on which a peer's death or silence raises an error in the thread that waits, and nothing else."""
    with _without_watchdog() if join.backend == "nccl" else contextlib.nullcontext():
        group = form(join, store, rank, timeout)
    group.timeout = timeout
    if join.backend == "nccl":
        group.connect_within = timeout
    if join.connect:
        try:
            group.wait(group.broadcast(torch.zeros(1, dtype=torch.uint8, device=group.device)), timeout)
        except BaseException:
            group.close()
            raise
    return group


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """Torch's watchdog ends the process when a collective fails. A group made under this variable has none."""
    with _ENVIRONMENT:
        before, os.environ[_BLOCKING_WAIT] = os.environ.get(_BLOCKING_WAIT), "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_BLOCKING_WAIT]
            else:
                os.environ[_BLOCKING_WAIT] = before


def address_toward(host: str) -> str:
    """This machine's address on the route to `host`. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


class Groups:
    """Owns a server rank's open groups, by name. Its methods run on that rank's helper threads."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._open: dict[str, tuple[Join, Group]] = {}
        self._forming: dict[str, threading.Lock] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._open)

    def join(self, join: Join, rank: int, form: Form) -> bool:
        """Whether this call formed the group. A repeated request is answered by the one that the first formed."""
        if rank >= join.world_size:
            raise UpdateRefused(f"rank_offset puts a rank at {rank}, past world_size {join.world_size}.", Kind.GROUP)
        try:
            with self._forming.setdefault(join.group, threading.Lock()):
                self._leave_dead_groups()
                if join.group not in self._open:
                    self._open[join.group] = join, self._form(join, rank, form)
                    return True
                if self._open[join.group][0] != join:
                    raise Conflict(f"Group {join.group!r} exists with other settings. Destroy it first.", Kind.GROUP)
                return False
        finally:
            self._forming.pop(join.group, None)

    def leave(self, name: str) -> None:
        if entry := self._open.pop(name, None):
            entry[1].close()

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[Group]:
        """After a failed collective a group is out of step for good, so it is closed, which also frees the sender."""
        if name not in self._open:
            raise UpdateRefused(f"There is no group {name!r}; open groups: {some(self.names) or 'none'}.", Kind.GROUP)
        try:
            yield self._open[name][1]
        except GroupBroken as error:
            self.leave(name)
            raise UpdateRefused(f"{error} Group {name!r} is closed; form it again.", Kind.GROUP) from None

    def _form(self, join: Join, rank: int, form: Form) -> Group:
        if len(self._open) + len(self._forming) > MAX_GROUPS:
            raise UpdateRefused(f"A server has at most {MAX_GROUPS} groups. Destroy some first.", Kind.LIMIT)
        try:
            _wait_for_listener(join.address, join.port, self.timeout)
            # The store's own timeout does not cover a listener that says nothing.
            limit = timedelta(seconds=self.timeout)
            store = within(self.timeout, lambda: TCPStore(join.address, join.port, join.world_size, False, limit))
            return form_group(join, PrefixStore(join.group, store), rank, self.timeout, form)
        except (OSError, RuntimeError, ValueError) as error:
            message = f"Group {join.group!r} did not form with {join.address}:{join.port} in {self.timeout:g} seconds"
            raise UpdateRefused(f"{message}: {first_line(error)}", Kind.GROUP) from error

    def _leave_dead_groups(self) -> None:
        """A trainer that was killed never destroys its group, and its successor wants the name."""
        for name, (_, group) in list(self._open.items()):
            try:
                within(_PROBE_SECONDS, group.store.num_keys)
            except TimeoutError:
                continue  # Frozen or busy. A dead one's connection fails at once.
            except RuntimeError:
                self.leave(name)


class GroupBroken(Exception):
    """A collective failed or was given up, so the group cannot be used again."""


def _wait_for_listener(host: str, port: int, timeout: float) -> None:
    """Torch's own wait backs off for seconds at a time, and runs far past its timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection((host, port), timeout).close()
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
