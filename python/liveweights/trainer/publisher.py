"""`Publisher`: the trainer's handle on one server or on many."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self, TypeVar, get_args

import msgspec
import torch

from liveweights import protocol
from liveweights.core import digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Patch, Spec
from liveweights.errors import LiveWeightsError, UpdateRefused, some
from liveweights.protocol import Digests, Done, InFlight, ManifestInfo, Publish, Receipt, Role, Status
from liveweights.trainer.baseline import Baseline
from liveweights.trainer.channels import Broadcast, Channel, SharedMemory, Targets, uses_nccl
from liveweights.trainer.client import Server
from liveweights.trainer.delivery import deliver
from liveweights.trainer.gather import Weights, gather
from liveweights.transport.frames import Outgoing
from liveweights.transport.ring import host_id

T = TypeVar("T")
Transport = Literal["auto", "shm", "broadcast"]
Progress = Callable[[int], None]


class Publisher:
    """Sends weights to running servers. Not for use from two threads at once."""

    def __init__(
        self,
        urls: str | Server | Sequence[str | Server],
        transport: Transport = "auto",
        delta: bool | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600.0,
    ) -> None:
        if transport not in get_args(Transport):
            raise UpdateRefused(f"Unknown transport {transport!r}; expected one of {', '.join(get_args(Transport))}.")
        self._is_single = isinstance(urls, str | Server)
        listed = [urls] if isinstance(urls, str | Server) else list(urls)
        self.servers = [url if isinstance(url, Server) else Server(url, api_key, timeout) for url in listed]
        if not self.servers:
            raise UpdateRefused("A publisher needs at least one server.")
        self._transport, self._delta, self._timeout = transport, delta, timeout
        self._pool = ThreadPoolExecutor(len(self.servers) + 2, "liveweights")
        self._channels: dict[type, Channel] = {}
        self._manifests: dict[str, Manifest] = {}
        self._baselines: dict[Role, Baseline] = {}
        self._seconds: dict[bool, float] = {}
        """How long the last update took, with and without deltas."""

    def publish(
        self,
        weights: Weights,
        version: str | int | None = None,
        partial: bool = False,
        role: Role = "target",
        in_flight: InFlight = "keep",
        *,
        rename: Callable[[str], str] | None = None,
        keep: Callable[[str], bool] | None = None,
        progress: Progress | None = None,
    ) -> Receipt:
        """Serve these weights, all or nothing. With a sharded or DDP model, every trainer rank calls this.

        Without a `version`, the label is made up. `progress` gets the size of each tensor once it is sent.
        """

        def send(specs: dict[str, Spec] | None, tensors: NamedTensors) -> Receipt:
            transaction = uuid.uuid4().hex
            fields = {
                "source": {"type": "disk", "path": "."},
                "version": transaction[:12] if version is None else str(version),
                "role": role,
                "partial": partial,
                "in_flight": in_flight,
                "transaction": transaction,
                "owner": f"the publisher in process {os.getpid()} on {socket.gethostname()}",
            }
            return self._send(_message(Publish, fields), specs, tensors, progress)

        return gather(weights, send, rename=rename, keep=keep, timeout=self._timeout)

    def verify(
        self,
        weights: Weights,
        role: Role = "target",
        *,
        rename: Callable[[str], str] | None = None,
        keep: Callable[[str], bool] | None = None,
    ) -> list[str]:
        """The names whose values in serving memory differ from these, on any rank of any server."""

        def compare(specs: dict[str, Spec] | None, tensors: NamedTensors) -> list[str]:
            manifest = self._manifest(self._statuses(), role)
            request = _message(protocol.OfRole, {"role": role})
            reading = [self._pool.submit(server.call, "/weight_digests", request, Digests) for server in self.servers]
            ours = [
                (name, part, digest.tensor_digest(part, values.to(manifest.specs[part].dtype)))
                for name, tensor in _checked(tensors, manifest)
                for part, values in manifest.split(name, tensor)
            ]
            served = [call.result().tensors for call in reading]
            if unreadable := [name for name, part, _ in ours if any(part not in theirs for theirs in served)]:
                raise UpdateRefused(f"The server cannot read back {some(unreadable)}.", "unreadable")
            return list(
                dict.fromkeys(name for name, part, value in ours if any(theirs[part] != value for theirs in served))
            )

        return gather(weights, compare, rename=rename, keep=keep, timeout=self._timeout)

    def rollback(self, in_flight: InFlight = "keep") -> Receipt:
        """Undo the last update."""
        return self._everywhere("/rollback_weights", _message(protocol.Rollback, {"in_flight": in_flight}), Receipt)[0]

    def pull(self, version: str | None = None, store: str | None = None, in_flight: InFlight = "keep") -> Receipt:
        """Have the servers load a version from a store: by default the newest of the one that they follow."""
        request = _message(protocol.Pull, {"version": version, "store": store, "in_flight": in_flight})
        return self._everywhere("/pull_weight_version", request, Receipt)[0]

    def sleep(self, tags: Sequence[str] | None = None, keep_weights: bool = False) -> str:
        """Give memory back. Unless the weights are kept, `wake` must be followed by a `publish`."""
        return self._everywhere("/release_memory_occupation", {"tags": tags, "keep_weights": keep_weights}, Done)[
            0
        ].message

    def wake(self, tags: Sequence[str] | None = None) -> str:
        return self._everywhere("/resume_memory_occupation", {"tags": tags}, Done)[0].message

    def status(self) -> Status:
        return next(iter(self._statuses().values()))

    def manifest(self, role: Role = "target") -> Manifest:
        """The names, shapes and dtypes that the servers take."""
        return self._manifest(self._statuses(), role)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()
        self._baselines.clear()
        self._pool.shutdown(wait=False)
        for server in self.servers:
            server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(
        self, request: Publish, specs: Mapping[str, Spec] | None, tensors: NamedTensors, progress: Progress | None
    ) -> Receipt:
        started, role, targets = time.perf_counter(), request.role, self._statuses()
        manifest = self._manifest(targets, role)
        if specs is not None:
            try:
                manifest.check(specs)
                if not request.partial:
                    manifest.check_complete(specs)
            except UpdateRefused as error:
                status = next(iter(targets.values()))
                note = status.unavailable or f'Version "{status.version}" is still being served.'
                raise UpdateRefused(f"{error} {note}", error.kind) from None
        tensors = _checked(tensors, manifest, progress, check=specs is None)
        channel = self._channel(targets)
        baseline = self._baseline(role, manifest, channel, targets)
        base = baseline.digest if baseline else None
        as_delta = base is not None and all(_takes_delta(status, role, base) for status in targets.values())
        request = msgspec.structs.replace(request, commit=len(targets) == 1, base=base if as_delta else None)

        def send(
            request: Publish, to: Targets, items: Iterable[Outgoing | Patch], claim: Callable[[], str | None]
        ) -> Any:
            return deliver(
                channel, to, self._pool, lambda source: msgspec.structs.replace(request, source=source), items, claim
            )

        if baseline:
            items: Iterator[Outgoing | Patch] = baseline.advance(tensors, as_delta)
        else:
            items = (Outgoing(name, tensor, (manifest.spec(name) or tensor).dtype) for name, tensor in tensors)
        answers, bytes_sent = send(request, targets, items, lambda: baseline.digest if baseline and as_delta else None)
        behind = {
            s: targets[s]
            for s, answer in answers.items()
            if isinstance(answer, LiveWeightsError) and answer.kind == "base"
        }
        if baseline and behind:
            for _ in items:
                pass
            more, more_bytes = send(msgspec.structs.replace(request, base=None), behind, baseline.whole(), lambda: None)
            answers, bytes_sent = answers | more, bytes_sent + more_bytes
        receipts = self._decide(request, answers)
        self._seconds[as_delta] = seconds = time.perf_counter() - started
        return msgspec.structs.replace(
            receipts[0],
            delta=all(receipt.delta for receipt in receipts),
            bytes_sent=bytes_sent,
            seconds=seconds,
            pause_seconds=max(receipt.pause_seconds for receipt in receipts),
        )

    def _decide(self, request: Publish, answers: Mapping[Server, Receipt | LiveWeightsError]) -> list[Receipt]:
        for answer in answers.values():
            if isinstance(answer, LiveWeightsError):
                if not request.commit:
                    self._everywhere("/abort_weight_update", protocol.Abort(request.transaction), Done)
                raise answer
        if request.commit:
            return [answer for answer in answers.values() if isinstance(answer, Receipt)]
        return self._everywhere("/commit_weight_update", protocol.Commit(str(request.transaction)), Receipt)

    def _everywhere(self, path: str, body: Any, reply: type[T]) -> list[T]:
        if len(self.servers) == 1:
            return [self.servers[0].call(path, body, reply)]
        return list(self._pool.map(lambda server: server.call(path, body, reply), self.servers))

    def _statuses(self) -> dict[Server, Status]:
        return dict(zip(self.servers, self._everywhere("/weight_status", {}, Status), strict=True))

    def _manifest(self, targets: Targets, role: Role) -> Manifest:
        for server, status in targets.items():
            if role not in status.models:
                raise UpdateRefused(f"{server.url} has no model in the role {role!r}.", "role")
        server, status = next(iter(targets.items()))
        fingerprint = status.models[role].manifest
        if fingerprint not in self._manifests:
            self._manifests[fingerprint] = Manifest.from_wire(
                server.call("/weight_manifest", {"role": role}, ManifestInfo)
            )
        return self._manifests[fingerprint]

    def _channel(self, targets: Targets) -> Channel:
        is_local = {status.host for status in targets.values()} == {host_id()}
        kind = SharedMemory if self._transport == "shm" or (self._transport == "auto" and is_local) else Broadcast
        if kind not in self._channels:
            self._channels[kind] = (
                SharedMemory(self._timeout) if kind is SharedMemory else Broadcast(self._pool, self._timeout)
            )
        return self._channels[kind]

    def _baseline(self, role: Role, manifest: Manifest, channel: Channel, targets: Targets) -> Baseline | None:
        """Finding changes costs more than copying everything, in memory or over NCCL. Elsewhere both are timed."""
        wanted = self._delta
        if wanted is None:
            may_pay = isinstance(channel, Broadcast) and not uses_nccl(targets)
            wanted = may_pay and self._seconds.get(True, 0.0) <= self._seconds.get(False, 0.0)
        if not wanted or all(status.models[role].staging != "plan" for status in targets.values()):
            self._baselines.pop(role, None)
        elif role not in self._baselines or self._baselines[role].manifest is not manifest:
            self._baselines[role] = Baseline(manifest)
        return self._baselines.get(role)


def _takes_delta(status: Status, role: Role, base: str) -> bool:
    return status.weights == "ready" and status.models[role].staging == "plan" and status.models[role].digest == base


def _checked(
    tensors: NamedTensors, manifest: Manifest, progress: Progress | None = None, check: bool = True
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        if check:
            manifest.check({name: Spec.of(tensor)})
        yield name, tensor
        if progress:
            progress(tensor.nbytes)


def _message(kind: type[T], fields: Mapping[str, Any]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise UpdateRefused(f"{error}.") from None
