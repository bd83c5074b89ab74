"""`Publisher`: the trainer's handle on one server or on many."""

import contextlib
import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from liveweights import protocol
from liveweights.core.tensors import NamedTensors
from liveweights.errors import UpdateRefused
from liveweights.gather import JointCall, TensorStream, Weights, gather, gather_jointly, ranks
from liveweights.gather.adapter import AdapterTensors
from liveweights.gather.megatron import with_config
from liveweights.protocol import InFlight, OfRole, PublishOptions, Receipt, Role
from liveweights.trainer import audit, dry_run, mismatch, recovery
from liveweights.trainer.audit import Leveling
from liveweights.trainer.channels import Transport
from liveweights.trainer.decision import Rolling
from liveweights.trainer.dry_run import Report
from liveweights.trainer.frozen import Frozen, parse_frozen
from liveweights.trainer.mismatch import Mismatch
from liveweights.trainer.problems import Problem
from liveweights.trainer.publication import Publication, Specs
from liveweights.trainer.servers import OWNER_PREFIX, ServerPool, Servers

__all__ = ["Progress", "Publisher", "ServerPool", "Transport"]

logger = logging.getLogger(__name__)

Progress = Callable[[int], None]
Rename = Callable[[str], str] | None
Keep = Callable[[str], bool] | None


class Publisher(Servers):
    """Sends weights to running servers, from the trainer's process. Calls from several threads run one at a time.

    `servers` may change between calls. A call goes on without those that fail, as long as `min_servers` are left; by
    default it needs them all. `timeout` bounds each wait, and `patience` how long one server may hold up the others.
    """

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
            update = prepare(source, specs, stream)
            if progress:
                update.tensors = reported(update.tensors, progress)
                if update.offer:
                    update.offer.progress = progress
            return self._send(update)

        fields = {"role": role, "partial": partial, "in_flight": in_flight, "pinned": pinned}
        with self._publishing(version, rolling, frozen, adapter, fields) as prepare:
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
            update = prepare(source, specs, stream)
            update.copy(lambda tensors: self._async_copy.put_all(tensors, update.manifest))
            copied.append(update)
            return self._id

        def send() -> Receipt:
            return self._send(copied[0])

        def run(call: JointCall | None, device: int) -> None:
            try:
                with torch.cuda.device(device):
                    future.set_result(call.run_on_rank_0(send) if call else send())
            except BaseException as error:
                # A training loop that never looks at the future must still hear that its servers are stale.
                logger.error("An update failed in the background: %s", error)
                future.set_exception(error)

        fields = {"role": role, "partial": partial, "in_flight": in_flight, "pinned": pinned}
        with self._publishing(version, rolling, frozen, adapter, fields) as prepare:
            source = _source(weights, adapter, config, rename)
            sender, jointly = gather_jointly(source, copy, rename=rename, keep=keep, timeout=self.timeout)
            call = JointCall(self.timeout, channel=sender) if jointly else None
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
            self._async_thread = threading.Thread(target=run, args=(call, device), name="liveweights-publish")
            self._async_thread.start()
        return future

    def check(
        self,
        weights: Weights,
        partial: bool = False,
        role: Role = "target",
        *,
        rename: Rename = None,
        keep: Keep = None,
        frozen: Frozen = None,
        adapter: str | None = None,
        config: Any = None,
    ) -> Report:
        """A dry run of `publish`, which changes nothing and reads no value. A model on the meta device is enough."""

        def examine(specs: Specs, stream: TensorStream) -> Report:
            options = protocol.checked(
                PublishOptions, role=role, partial=partial, owner=self.owner, **_of(source, adapter)
            )
            return dry_run.run(self._sender, self._quorum(), options, specs, stream, parse_frozen(frozen, partial))

        with self.exclusive():
            try:
                source = _source(weights, adapter, config, rename)
                return gather(
                    source,
                    examine,
                    rename=rename,
                    keep=keep,
                    timeout=self.timeout,
                    assist=self._sender.direct.assist,
                    as_shards=True,
                    needs_values=False,
                )
            except UpdateRefused as refusal:
                return Report.of([Problem(refusal.kind, "", str(refusal))])

    def mismatch(
        self,
        model: torch.nn.Module,
        prompts: Sequence[str | Sequence[int]],
        *,
        new_tokens: int = 0,
        tolerance: float = 0.05,
        rename: Rename = None,
        keep: Keep = None,
        adapter: str | None = None,
    ) -> Mismatch:
        """Score the same tokens with `model` and on every server, and compare the log-probabilities.

        A prompt is text or token ids. Each server adds `new_tokens` of its own, which tests its decoding too.
        A mean gap above `tolerance`, in nats, counts as large. Every rank of a sharded model calls this.
        """
        with self.exclusive():
            verify = functools.partial(self.verify, model, rename=rename, keep=keep, adapter=adapter)
            scoring = mismatch.Scoring(self._sender, self._quorum(), adapter, new_tokens)
            return mismatch.measure(scoring, model, prompts, verify, tolerance)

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
                quorum, quorum.statuses(), lambda of: of.startswith(OWNER_PREFIX), self._receipts()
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

    @contextlib.contextmanager
    def _publishing(
        self,
        version: str | int | None,
        rolling: Rolling | None,
        frozen: Frozen,
        adapter: str | None,
        fields: dict[str, Any],
    ) -> Iterator[Callable[[object, Specs, TensorStream], Publication]]:
        """Hold the lock, and yield the function that checks gathered weights. The servers hear of any refusal."""
        transaction = uuid.uuid4().hex
        label = transaction[:12] if version is None else str(version)
        named: dict[str, Any] = {"version": label, "transaction": transaction, "owner": self.owner}
        is_sender = not ranks.initialized() or torch.distributed.get_rank() == 0

        def prepare(source: object, specs: Specs, stream: TensorStream) -> Publication:
            nonlocal is_sender
            is_sender = True
            options = protocol.checked(PublishOptions, **named, **fields, **_of(source, adapter))
            prefixes = parse_frozen(frozen, options.partial)
            is_whole = options.role == "target" and not (options.partial or prefixes or options.adapter)
            quorum = self._quorum(self.pool.before_update(is_whole) if self.pool else None)
            return self._sender.prepare(quorum, options, rolling, specs, stream, self._receipts(), prefixes, started)

        with self.exclusive():
            started = time.perf_counter()
            try:
                yield prepare
            except UpdateRefused as refusal:
                if is_sender:
                    self._notes.refused(self.servers, refusal, **named, role=fields["role"], adapter=adapter)
                raise

    def _send(self, update: Publication) -> Receipt:
        receipt = self.pool.send(update, self._sender.send) if self.pool else self._sender.send(update)
        self._notes.published(update.targets, receipt)
        return self._noted(receipt)


def _source(weights: Weights, adapter: str | None, config: Any, rename: Rename) -> Weights | AdapterTensors:
    """What `gather` is to read."""
    return with_config(weights, config) if adapter is None else AdapterTensors(weights, adapter, config, rename)


def _of(source: object, adapter: str | None) -> dict[str, Any]:
    """The fields with which a request names an adapter, once `gather` has read its config."""
    return {"adapter": adapter, "adapter_config": source.adapter_config if isinstance(source, AdapterTensors) else None}
