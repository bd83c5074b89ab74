"""`Publisher`: the trainer's handle on one server or on many."""

import contextlib
import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, Self, TypeVar, get_args

import torch

from liveweights import protocol
from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors
from liveweights.errors import LiveWeightsError, UpdateRefused
from liveweights.gather import JointCall, TensorStream, Weights, gather, gather_jointly
from liveweights.gather.adapter import AdapterTensors
from liveweights.gather.megatron import with_config
from liveweights.protocol import Done, InFlight, OfRole, PublishOptions, Receipt, Role, Status
from liveweights.trainer import audit, recovery
from liveweights.trainer.audit import Leveling
from liveweights.trainer.channels import Transport
from liveweights.trainer.client import Quorum, Server, poll
from liveweights.trainer.decision import Rolling
from liveweights.trainer.frozen import Frozen, parse_frozen
from liveweights.trainer.sender import Publication, Sender, Specs

__all__ = ["Progress", "Publisher", "ServerPool", "Transport"]

logger = logging.getLogger(__name__)

T = TypeVar("T")
Progress = Callable[[int], None]
Rename = Callable[[str], str] | None
Keep = Callable[[str], bool] | None

_OWNER_PREFIX = "the publisher"
_PATIENCE_SECONDS = 60.0


class ServerPool(Protocol):
    """Whatever starts and replaces a publisher's servers, such as a Ray fleet. It is called under the update lock."""

    def before_update(self, is_whole: bool) -> list[Server]:
        """The servers that are to take a publish or a pull. It `is_whole` if it replaces all of the target model."""

    def send(self, update: Publication, send: Callable[[Publication], Receipt]) -> Receipt:
        """Call `send`, and remember the update for the servers that start later."""


class Publisher:
    """Sends weights to running servers, from the trainer's process. Calls from several threads run one at a time.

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
        self.pool: ServerPool | None = None
        self.timeout, self.patience, self._id = timeout, patience, uuid.uuid4().hex[:12]
        self.owner = f"{_OWNER_PREFIX} {self._id} in process {os.getpid()} on {socket.gethostname()}"
        """How a server names this publisher while it holds a transaction."""
        self._sender, self._lock = Sender(transport, delta), threading.RLock()
        self._async_copy = HostCopy()
        self._async_thread: threading.Thread | None = None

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
        frozen: Frozen = None,
        adapter: str | None = None,
        config: Any = None,
        progress: Progress | None = None,
        rolling: Rolling | None = None,
        pinned: bool | None = None,
    ) -> Receipt:
        """Serve these weights, all or nothing. With a sharded or DDP model, every trainer rank calls this.

        Without a `version`, the label is made up. `progress` gets the size of each tensor once it is sent.
        Tensors whose names begin with one of `frozen` may be left out, and all others must be there.
        With `adapter`, only a PEFT model's or a folder's LoRA tensors are sent, and served under that name.
        """

        def reported(tensors: NamedTensors, progress: Progress) -> NamedTensors:
            for name, tensor in tensors:
                yield name, tensor
                progress(tensor.nbytes)

        def send(specs: Specs, stream: TensorStream) -> Receipt:
            update = self._prepare(
                specs,
                stream,
                rolling,
                version,
                frozen,
                role=role,
                partial=partial,
                in_flight=in_flight,
                pinned=pinned,
                **_of(source, adapter),
            )
            if progress:
                update.tensors = reported(update.tensors, progress)
                if update.offer:
                    update.offer.progress = progress
            return self._send(update)

        with self.exclusive():
            source, direct = _source(weights, adapter, config, rename), self._sender.direct
            return gather(
                source,
                send,
                rename=rename,
                keep=keep,
                timeout=self.timeout,
                assist=direct.assist,
                as_shards=direct.is_required,
            )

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
        frozen: Frozen = None,
        adapter: str | None = None,
        config: Any = None,
        rolling: Rolling | None = None,
        pinned: bool | None = None,
    ) -> Future[Receipt]:
        """Like `publish`, but returns once the weights are checked and copied, so that the trainer may change them."""
        copied: list[Publication] = []
        future: Future[Receipt] = Future()
        future.set_running_or_notify_cancel()

        def copy(specs: Specs, stream: TensorStream) -> str:
            update = self._prepare(
                specs,
                stream,
                rolling,
                version,
                frozen,
                role=role,
                partial=partial,
                in_flight=in_flight,
                pinned=pinned,
                **_of(source, adapter),
            )
            update.tensors = self._async_copy.put_all(update.tensors, update.manifest)
            update.offer = None  # It refers to the trainer's memory.
            copied.append(update)
            return self._id

        def send() -> Receipt:
            return self._send(copied[0])

        def run(ranks: JointCall | None, device: int) -> None:
            try:
                with torch.cuda.device(device):
                    future.set_result(ranks.run_on_rank_0(send) if ranks else send())
            except BaseException as error:
                # A training loop that never looks at the future must still hear that its servers are stale.
                logger.error("An update failed in the background: %s", error)
                future.set_exception(error)

        with self.exclusive():
            source = _source(weights, adapter, config, rename)
            sender, jointly = gather_jointly(source, copy, rename=rename, keep=keep, timeout=self.timeout)
            ranks = JointCall(self.timeout, channel=sender) if jointly else None
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
            self._async_thread = threading.Thread(target=run, args=(ranks, device), name="liveweights-publish")
            self._async_thread.start()
        return future

    def verify(
        self,
        weights: Weights,
        role: Role = "target",
        *,
        rename: Rename = None,
        keep: Keep = None,
        frozen: Frozen = None,
        adapter: str | None = None,
        config: Any = None,
    ) -> list[str]:
        """The names whose values in serving memory differ from these, on any rank of any server."""

        def compare(specs: Specs, stream: TensorStream) -> list[str]:
            model = protocol.checked(OfRole, role=role, **_of(source, adapter)) if adapter is not None else OfRole(role)
            return audit.verify(self._sender, self._quorum(), model, specs, stream, parse_frozen(frozen))

        with self.exclusive():
            source = _source(weights, adapter, config, rename)
            return gather(source, compare, rename=rename, keep=keep, timeout=self.timeout)

    def level(
        self,
        weights: Weights | None = None,
        *,
        store: str | None = None,
        in_flight: InFlight = "keep",
        rename: Rename = None,
        keep: Keep = None,
        frozen: Frozen = None,
        adapter: str | None = None,
        config: Any = None,
    ) -> Leveling:
        """End what publishers left open, and bring servers that are behind to the fleet's version.

        That is the base and every adapter, or `adapter` alone. They get it from `weights`, from `store` or from this
        publisher's own copy. Those that cannot are reported.
        No other publisher may be at work, since its transaction would be ended too.
        """

        def run(*gathered: Any) -> Leveling:
            fields, quorum = _of(source, adapter), self._quorum()
            options = protocol.checked(PublishOptions, in_flight=in_flight, owner=self.owner, **fields)
            found = recovery.recover(
                quorum, quorum.statuses(), lambda of: of.startswith(_OWNER_PREFIX), self._receipts()
            )
            return audit.level(
                self._sender,
                quorum,
                found,
                options,
                self.last,
                gathered or (store and os.fspath(store)),
                parse_frozen(frozen),
            )

        with self.exclusive():
            source = None if weights is None else _source(weights, adapter, config, rename)
            return run() if source is None else gather(source, run, rename=rename, keep=keep, timeout=self.timeout)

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

    def _prepare(
        self,
        specs: Specs,
        stream: TensorStream,
        rolling: Rolling | None,
        version: str | int | None,
        frozen: Frozen,
        **fields: Any,
    ) -> Publication:
        transaction = uuid.uuid4().hex
        label = transaction[:12] if version is None else str(version)
        options = protocol.checked(PublishOptions, version=label, transaction=transaction, owner=self.owner, **fields)
        if (prefixes := parse_frozen(frozen)) and options.partial:
            raise UpdateRefused("Give either `partial`, which takes any subset, or `frozen`, which needs all the rest.")
        is_whole = options.role == "target" and not (options.partial or prefixes or options.adapter)
        servers = self.pool.before_update(is_whole) if self.pool else None
        return self._sender.prepare(self._quorum(servers), options, rolling, specs, stream, self._receipts(), prefixes)

    def _send(self, update: Publication) -> Receipt:
        return self._noted(self.pool.send(update, self._sender.send) if self.pool else self._sender.send(update))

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


def _source(weights: Weights, adapter: str | None, config: Any, rename: Rename) -> Weights | AdapterTensors:
    """What `gather` is to read."""
    return with_config(weights, config) if adapter is None else AdapterTensors(weights, adapter, config, rename)


def _of(source: object, adapter: str | None) -> dict[str, Any]:
    """The fields with which a request names an adapter, once `gather` has read its config."""
    return {"adapter": adapter, "adapter_config": source.adapter_config if isinstance(source, AdapterTensors) else None}


def _ask_all(quorum: Quorum, path: str, body: Any, reply: type[T]) -> dict[Server, T]:
    """For calls that have no vote. Statuses come first, so that nothing is begun that is known to fail."""
    servers = list(quorum.statuses()) if len(quorum.servers) > 1 else quorum.servers
    quorum.require("Nothing was done.")
    answers = quorum.ask(servers, path, body, reply)
    quorum.require("The rest have done it.")
    return answers
