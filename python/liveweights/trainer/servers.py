"""A publisher's servers, and its calls to them that need no weights."""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol, Self, TypeVar, get_args

from liveweights import protocol
from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest
from liveweights.errors import LiveWeightsError, UpdateRefused
from liveweights.protocol import Done, InFlight, OfRole, Receipt, Role, Status
from liveweights.trainer import recovery
from liveweights.trainer.channels import Transport
from liveweights.trainer.client import Quorum, Server, history_of, poll
from liveweights.trainer.notes import Notes
from liveweights.trainer.publication import Publication
from liveweights.trainer.sender import Sender

T = TypeVar("T")

OWNER_PREFIX = "the publisher"
_PATIENCE_SECONDS = 60.0


class ServerPool(Protocol):
    """Whatever starts and replaces a publisher's servers, such as a Ray fleet. It is called under the update lock."""

    def before_update(self, is_whole: bool) -> list[Server]:
        """The servers that are to take a publish or a pull. It `is_whole` if it replaces all of the target model."""

    def send(self, update: Publication, send: Callable[[Publication], Receipt]) -> Receipt:
        """Call `send`, and remember the update for the servers that start later."""


class Servers:
    """Owns the connections, the update lock and what outlasts an update. `Publisher` adds the calls with weights."""

    def __init__(
        self,
        urls: str | Server | Sequence[str | Server],
        transport: Transport = "auto",
        delta: bool | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600.0,
        min_servers: int | None = None,
        patience: float | None = None,
    ) -> None:
        if transport not in get_args(Transport):
            raise UpdateRefused(f"Unknown transport {transport!r}; expected one of {', '.join(get_args(Transport))}.")
        if min_servers is not None and (not isinstance(min_servers, int) or min_servers < 1):
            raise UpdateRefused(f"min_servers: expected a whole number, 1 or more, got {min_servers!r}.")
        patience = min(timeout / 2, _PATIENCE_SECONDS) if patience is None else patience
        for name, seconds in (("timeout", timeout), ("patience", patience)):
            if not 0 < seconds <= protocol.MAX_SECONDS:
                raise UpdateRefused(f"{name}: expected a positive number of seconds, up to a week, got {seconds}.")
        listed = [urls] if isinstance(urls, str | Server) else list(urls)
        self.servers = [url if isinstance(url, Server) else Server(url, api_key, timeout) for url in listed]
        if len({server.url for server in self.servers}) < len(self.servers):
            raise UpdateRefused("A server is listed twice.")
        self.min_servers = min_servers
        self.last: Receipt | None = None
        """The target's last update, rollback or pull, on the rank that sent it."""
        self.pool: ServerPool | None = None
        self.timeout, self.patience, self._id = timeout, patience, uuid.uuid4().hex[:12]
        self.owner = f"{OWNER_PREFIX} {self._id} in process {os.getpid()} on {socket.gethostname()}"
        """How a server names this publisher while it holds a transaction."""
        self._sender, self._lock = Sender(transport, delta), threading.RLock()
        self._async_copy, self._notes = HostCopy(), Notes()
        self._async_thread: threading.Thread | None = None

    def rollback(self, in_flight: InFlight = "keep", *, adapter: str | None = None) -> Receipt:
        """Undo the last update of the base or of `adapter`, on the servers that took it. A first version is removed."""
        request = protocol.checked(protocol.RollbackRequest, in_flight=in_flight, adapter=adapter)
        with self.exclusive():
            quorum, known = self._quorum(), self._sender.adapters
            if adapter is None:
                self._sender.copies.clear()
            if len(quorum.servers) == 1:
                receipt = quorum.receipt(quorum.ask(quorum.servers, "/rollback_weights", request, Receipt))
            else:
                found = recovery.recover(quorum, quorum.statuses(), lambda of: of == self.owner, self._receipts())
                last = known.version(adapter) if adapter else self.last
                receipt = recovery.roll_back(quorum, found.targets, last, request)
            if adapter:
                known.record_rollback(adapter, receipt)
            return self._noted(receipt)

    def remove_adapter(self, adapter: str, in_flight: Literal["drain", "abort"] = "drain") -> str:
        """Stop serving an adapter, once its running requests have finished or been aborted. It cannot be undone."""
        request = protocol.checked(protocol.RemoveAdapter, adapter=adapter, in_flight=in_flight)
        with self.exclusive():
            quorum = self._quorum(self.pool.before_update(False) if self.pool else None)
            return self._sender.adapters.remove(quorum, request)

    def pull(
        self,
        version: str | None = None,
        store: str | None = None,
        in_flight: InFlight = "keep",
        *,
        adapter: str | None = None,
    ) -> Receipt:
        """Have the servers load a version from a store: by default the newest of the one that they follow."""
        request = protocol.checked(protocol.Pull, version=version, store=store, in_flight=in_flight, adapter=adapter)
        with self.exclusive():
            quorum = self._quorum(self.pool.before_update(adapter is None) if self.pool else None)
            before = quorum.statuses().values() if adapter else ()
            receipt = quorum.receipt(_ask_all(quorum, "/pull_weight_version", request, Receipt))
            if adapter:
                self._sender.adapters.record_pull(receipt, store, before)
            return self._noted(receipt)

    def sleep(self, tags: Sequence[str] | None = None, keep_weights: bool = False) -> str:
        """Give memory back. Unless the weights are kept, `wake` must be followed by a `publish`."""
        return self._tell("/release_memory_occupation", {"tags": tags, "keep_weights": keep_weights})

    def wake(self, tags: Sequence[str] | None = None) -> str:
        return self._tell("/resume_memory_occupation", {"tags": tags})

    def statuses(self) -> dict[str, Status | LiveWeightsError]:
        """By URL, each server's status, or why there is none. It does not wait for an update that is under way."""
        return {server.url: status for server, status in poll(self.servers, self.patience).items()}

    def status(self) -> Status:
        """The status of a server that is on the fleet's version."""
        quorum = self._quorum()
        statuses = list(quorum.statuses().values())
        quorum.require()
        return next(filter(recovery.fleet_version(statuses, self.last).is_on, statuses), statuses[0])

    def history(self) -> list[protocol.Event]:
        """Each server's last 1,000 commits, refusals, aborts, expiries, rollbacks and sleeps, the newest last."""
        quorum = self._quorum()
        self._notes.wait()
        return history_of(quorum)

    def adapters(self) -> list[str]:
        """The adapters that this publisher has sent and not removed. A status has those that are served."""
        return [name for name, goal in dict(self._sender.adapters.current).items() if not goal.removed]

    def manifest(self, role: Role = "target") -> Manifest:
        """The names, shapes and dtypes that the servers take."""
        quorum = self._quorum()
        return self._sender.manifest(quorum, quorum.statuses(), OfRole(role))[0]

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the update lock: wait for an update that is under way, and keep other threads from starting one."""
        # A rolling commit's check may use the publisher from the thread of `publish_async`, for which others wait.
        if self._async_thread is threading.current_thread():
            yield
            return
        with self._lock:
            if self._async_thread:
                self._async_thread.join()
            yield

    def close(self) -> None:
        """Waits for an update that is under way."""
        with self.exclusive():
            self._async_copy = HostCopy()
            self._sender.copies.clear()
            self._sender.adapters.clear()
            self._sender.channels.close()
            self._sender.direct.close()
            self._notes.wait()
            for server in self.servers:
                server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _quorum(self, servers: list[Server] | None = None) -> Quorum:
        servers = list(self.servers) if servers is None else servers
        needed = self.min_servers or max(len(self.servers), 1)
        return Quorum(servers=servers, needed=needed, timeout=self.timeout, patience=self.patience)

    def _tell(self, path: str, body: Any) -> str:
        with self.exclusive():
            answers = _ask_all(quorum := self._quorum(), path, body, Done)
        quorum.warn()
        return "\n".join(dict.fromkeys(answer.message for answer in answers.values()))

    def _noted(self, receipt: Receipt) -> Receipt:
        if receipt.role == "target" and receipt.adapter is None:
            self.last = receipt
        return receipt

    def _receipts(self) -> list[Receipt]:
        return [*filter(None, [self.last]), *self._sender.adapters.receipts.values()]


def _ask_all(quorum: Quorum, path: str, body: Any, reply: type[T]) -> dict[Server, T]:
    """For calls that have no vote. Statuses come first, so that nothing is begun that is known to fail."""
    servers = list(quorum.statuses()) if len(quorum.servers) > 1 else quorum.servers
    quorum.require("Nothing was done.")
    answers = quorum.ask(servers, path, body, reply)
    quorum.require("The rest have done it.")
    return answers
