"""`Publisher`: the trainer's handle on one server or on many."""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar, get_args

import msgspec

from liveweights import protocol
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.errors import LiveWeightsError, UpdateRefused
from liveweights.gather import JointCall, TensorStream, Weights, gather, gather_jointly
from liveweights.protocol import Done, InFlight, Publish, Receipt, Role, Status
from liveweights.trainer import recovery
from liveweights.trainer.background import Background
from liveweights.trainer.channels import Transport
from liveweights.trainer.client import Server
from liveweights.trainer.decision import Rolling
from liveweights.trainer.leveling import Leveler, Leveling, roll_back
from liveweights.trainer.manifests import Manifests, Progress, admit, differing, may_use_aliases, reported
from liveweights.trainer.recovery import prevailing
from liveweights.trainer.roster import Roster, poll
from liveweights.trainer.sender import Sender
from liveweights.trainer.update import Update, summary, warn_of_failures

__all__ = ["Progress", "Publisher", "Transport"]

T = TypeVar("T")
Specs = dict[str, Spec] | None
Rename = Callable[[str], str] | None
Keep = Callable[[str], bool] | None

_PATIENCE_SECONDS = 60.0


class Publisher:
    """Sends weights to running servers. Calls from several threads take turns.

    `servers` may change between calls. A call goes on without those that fail, as long as `min_servers` are left; by
    default it needs them all. `timeout` bounds each wait, and `patience` how long one server may hold up the others.
    """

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
        self._timeout, self._patience, self._id = timeout, patience, uuid.uuid4().hex[:12]
        self._owner = f"{recovery.OWNER} {self._id} in process {os.getpid()} on {socket.gethostname()}"
        self._sender, self._manifests, self._background = Sender(transport, delta), Manifests(), Background()
        self._lock = threading.RLock()

    def publish(
        self,
        weights: Weights,
        version: str | int | None = None,
        partial: bool = False,
        role: Role = "target",
        in_flight: InFlight = "keep",
        *,
        rename: Rename = None,
        keep: Keep = None,
        progress: Progress | None = None,
        rolling: Rolling | None = None,
    ) -> Receipt:
        """Serve these weights, all or nothing. With a sharded or DDP model, every trainer rank calls this.

        Without a `version`, the label is made up. `progress` gets the size of each tensor once it is sent.
        """

        def send(specs: Specs, stream: TensorStream) -> Receipt:
            request = self._request(version, partial, role, in_flight, rolling)
            update, tensors = self._prepare(request, rolling, specs, stream)
            return self._note(update.run(reported(tensors, progress) if progress else tensors))

        with self._turn():
            return gather(weights, send, rename=rename, keep=keep, timeout=self._timeout)

    def publish_async(
        self,
        weights: Weights,
        version: str | int | None = None,
        partial: bool = False,
        role: Role = "target",
        in_flight: InFlight = "keep",
        *,
        rename: Rename = None,
        keep: Keep = None,
        rolling: Rolling | None = None,
    ) -> Future[Receipt]:
        """Like `publish`, but returns once the weights are checked and copied, so that the trainer may change them."""
        captured: list[tuple[Update, NamedTensors]] = []

        def capture(specs: Specs, stream: TensorStream) -> str:
            request = self._request(version, partial, role, in_flight, rolling)
            update, tensors = self._prepare(request, rolling, specs, stream)
            captured.append((update, self._background.capture(update.manifest, tensors)))
            return self._id

        def send() -> Receipt:
            update, tensors = captured[0]
            return self._note(update.run(tensors))

        with self._turn():
            sender, jointly = gather_jointly(weights, capture, rename=rename, keep=keep, timeout=self._timeout)
            return self._background.start(send, JointCall(self._timeout, channel=sender) if jointly else None)

    def verify(self, weights: Weights, role: Role = "target", *, rename: Rename = None, keep: Keep = None) -> list[str]:
        """The names whose values in serving memory differ from these, on any rank of any server."""

        def compare(specs: Specs, stream: TensorStream) -> list[str]:
            roster = self._roster()
            manifest, targets = self._manifests.shared_by(roster, roster.statuses(), role)
            names = differing(roster, targets, role, manifest, admit(manifest, specs, stream, partial=True))
            warn_of_failures(roster)
            return names

        with self._turn():
            return gather(weights, compare, rename=rename, keep=keep, timeout=self._timeout)

    def level(
        self,
        weights: Weights | None = None,
        *,
        store: str | None = None,
        in_flight: InFlight = "keep",
        rename: Rename = None,
        keep: Keep = None,
    ) -> Leveling:
        """End what publishers left open, and bring the stragglers to the fleet's version. No other may be at work.

        They get it from `weights`, from `store` or from this publisher's own copy. Those that cannot are reported.
        """

        def start() -> Leveler:
            request = self._request(None, False, "target", in_flight, None)
            return Leveler(self._sender, self._manifests, self._roster(), request, self.last)

        with self._turn():
            if weights is None:
                return start().from_store(store) if store else start().from_copy()
            return gather(
                weights, lambda *got: start().from_weights(*got), rename=rename, keep=keep, timeout=self._timeout
            )

    def rollback(self, in_flight: InFlight = "keep") -> Receipt:
        """Undo the last update, on the servers that took it."""
        request = protocol.checked(protocol.Rollback, in_flight=in_flight)
        with self._turn():
            roster = self._roster()
            self._sender.forget()
            if len(roster.servers) == 1:
                return self._note(summary(roster, roster.ask(roster.servers, "/rollback_weights", request, Receipt)))
            targets = recovery.settle(roster, self._owner.__eq__, self.last).targets
            return self._note(roll_back(roster, targets, self.last, request))

    def pull(self, version: str | None = None, store: str | None = None, in_flight: InFlight = "keep") -> Receipt:
        """Have the servers load a version from a store: by default the newest of the one that they follow."""
        request = protocol.checked(protocol.Pull, version=version, store=store, in_flight=in_flight)
        with self._turn():
            return self._note(summary(*self._everywhere("/pull_weight_version", request, Receipt)))

    def sleep(self, tags: Sequence[str] | None = None, keep_weights: bool = False) -> str:
        """Give memory back. Unless the weights are kept, `wake` must be followed by a `publish`."""
        return self._tell("/release_memory_occupation", {"tags": tags, "keep_weights": keep_weights})

    def wake(self, tags: Sequence[str] | None = None) -> str:
        return self._tell("/resume_memory_occupation", {"tags": tags})

    def statuses(self) -> dict[str, Status | LiveWeightsError]:
        """By URL, each server's status, or why there is none. It does not wait for an update that is under way."""
        return {server.url: status for server, status in poll(self.servers, self._patience).items()}

    def status(self) -> Status:
        """That of a server on the fleet's version."""
        roster = self._roster()
        statuses = list(roster.statuses().values())
        roster.require()
        return next(filter(prevailing(statuses, self.last).is_on, statuses), statuses[0])

    def manifest(self, role: Role = "target") -> Manifest:
        """The names, shapes and dtypes that the servers take."""
        roster = self._roster()
        return self._manifests.shared_by(roster, roster.statuses(), role)[0]

    def close(self) -> None:
        """Waits for an update that is under way."""
        with self._turn():
            self._background.close()
            self._sender.close()
            for server in self.servers:
                server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """An update in the background is part of the turn of the call that started it, so it takes no other."""
        if self._background.is_this_thread:
            yield
            return
        with self._lock:
            self._background.wait()
            yield

    def _roster(self) -> Roster:
        servers = list(self.servers)
        patience = self._patience if len(servers) > 1 else self._timeout
        needed = self.min_servers or max(len(servers), 1)
        return Roster(servers=servers, needed=needed, timeout=self._timeout, patience=patience)

    def _request(
        self, version: str | int | None, partial: bool, role: Role, in_flight: InFlight, rolling: Rolling | None
    ) -> Publish:
        transaction = uuid.uuid4().hex + (f"{recovery.TRIED_ON}{rolling.batch}" if rolling and rolling.check else "")
        return protocol.checked(
            Publish,
            source={"type": "disk", "path": "."},  # Each channel puts in its own.
            version=transaction[:12] if version is None else str(version),
            role=role,
            partial=partial,
            in_flight=in_flight,
            transaction=transaction,
            owner=self._owner,
        )

    def _prepare(
        self, request: Publish, rolling: Rolling | None, specs: Specs, stream: TensorStream
    ) -> tuple[Update, NamedTensors]:
        """Whatever can be refused before any bytes move."""
        started, roster = time.perf_counter(), self._roster()
        # A server that froze in an earlier update of this publisher's may have come back, and still hold it.
        targets = recovery.settle(roster, self._owner.__eq__, self.last).targets
        manifest, targets = self._manifests.shared_by(roster, targets, request.role)
        status = next(iter(targets.values()))
        note = status.unavailable or f'Version "{status.version}" is still being served.'
        tensors = admit(manifest, specs, stream, partial=request.partial, note=note)
        update = Update(
            sender=self._sender,
            roster=roster,
            targets=targets,
            request=msgspec.structs.replace(request, aliases=may_use_aliases(manifest, specs, stream)),
            manifest=manifest,
            rolling=rolling,
            started=started,
        )
        return update, tensors

    def _everywhere(self, path: str, body: Any, reply: type[T]) -> tuple[Roster, dict[Server, T]]:
        roster = self._roster()
        # Nothing is begun that is known to fail, and a frozen server costs the short wait for its status.
        servers = list(roster.statuses()) if len(roster.servers) > 1 else roster.servers
        roster.require("Nothing was done.")
        answers = roster.ask(servers, path, body, reply)
        roster.require("The rest have done it.")
        return roster, answers

    def _tell(self, path: str, body: Any) -> str:
        with self._turn():
            roster, answers = self._everywhere(path, body, Done)
        warn_of_failures(roster)
        return "\n".join(dict.fromkeys(answer.message for answer in answers.values()))

    def _note(self, receipt: Receipt) -> Receipt:
        if receipt.role == "target":
            self.last = receipt
        return receipt
