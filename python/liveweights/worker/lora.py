"""LoRA adapters as models that the update path addresses.

Each version of an adapter lies whole in host memory of its own, which nothing serves while it is staged. The commit
hands it to SGLang under the adapter's unchanging id, and the version before it is the rollback.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from liveweights import ops
from liveweights.core.digest import Region
from liveweights.core.kernels import Array
from liveweights.core.manifest import Manifest
from liveweights.core.pages import aligned
from liveweights.core.peft import AdapterConfig
from liveweights.core.tensors import Bucket, Feed, Piece
from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.protocol import AdapterStatus, LoraLimits, Receipt
from liveweights.states import Framing
from liveweights.worker.changes import Changes, LiveWrites
from liveweights.worker.collaborators import AdapterPool
from liveweights.worker.intake import Intake
from liveweights.worker.ledger import CHANGED
from liveweights.worker.lora_targets import LoraTargets, check_pairs
from liveweights.worker.plan import Block, Plan, Share
from liveweights.worker.sampling import changed_share
from liveweights.worker.served import Contents, Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.staging import BetweenSteps, ByPlan
from liveweights.worker.survey import Survey
from liveweights.worker.transaction import Transaction

_NO_SHADOW = Shadow(torch.device("cpu"), swaps=False)


@dataclass(kw_only=True)
class AdapterVersion:
    """One version of one adapter on one rank."""

    served: Served
    tensors: dict[str, torch.Tensor]
    config: AdapterConfig
    pinned: bool
    prepared: object = None
    """What `AdapterPool.prepare` has made of it."""


class Adapters:
    """Owns one rank's adapters: what each serves, and what it served before. It runs on the scheduler's thread.

    `pool` is a message where the server takes no adapters. `copies` is that of `Block`: every rank holds all tensors.
    """

    def __init__(self, pool: AdapterPool | str, base: Manifest, copies: int = 1) -> None:
        self._pool, self.copies = pool, copies
        self._targets = None if isinstance(pool, str) else LoraTargets(base, pool)
        self.current: dict[str, AdapterVersion] = {}
        self._previous: dict[str, AdapterVersion | None] = {}
        """By the name of each adapter that can be rolled back. None stands for its absence."""

    @property
    def pool(self) -> AdapterPool:
        if isinstance(self._pool, str):
            raise UpdateRefused(self._pool, Kind.MODE)
        return self._pool

    @property
    def targets(self) -> LoraTargets:
        assert self.pool and self._targets
        return self._targets

    @property
    def limits(self) -> LoraLimits | None:
        return self._targets.limits if self._targets else None

    def version(self, name: str) -> AdapterVersion:
        if self.pool and name not in self.current:
            known = some(map(repr, self.current)) or "none"
            raise UpdateRefused(f"There is no adapter {name!r:.300}. This server has: {known}.", Kind.ADAPTER)
        return self.current[name]

    def config(self, name: str, config: Mapping[str, Any] | None) -> AdapterConfig:
        """Without a `config`, the adapter keeps the one that it has."""
        if self.pool and config is None and name not in self.current:
            raise UpdateRefused(
                f"The new adapter {name!r:.300} needs its PEFT config, in adapter_config.", Kind.ADAPTER
            )
        return self.current[name].config if config is None else AdapterConfig.parse(config)

    def manifest(self, name: str, config: Mapping[str, Any] | None) -> Manifest:
        if config is None:
            return self.version(name).served.survey.manifest
        return self.targets.of_config(self.config(name, config))

    def serve(self, name: str, version: AdapterVersion | None) -> None:
        if version:
            self.pool.serve(name, version.prepared, version.pinned)
        else:
            self.pool.drop(name)

    def committed(self, transaction: "AdapterTransaction", label: str | None, digest: str | None) -> None:
        name, new = transaction.name, transaction.new
        # Stock's load has no label, and is no successor of what an unload has left behind under its name.
        if label is None and transaction.framing is not Framing.CALL:
            label = transaction.before.version
        new.served.contents = Contents(version=label, digest=digest)
        self._previous[name], self.current[name] = self.current.get(name), new

    def rollback(self, name: str) -> Contents:
        """Undoing the first version removes the adapter."""
        if self.pool and name not in self._previous:
            raise Conflict(f"The adapter {name!r:.300} has nothing to roll back.", Kind.ROLLBACK)
        if (version := self._previous[name]) is None:
            self.remove(name)
            return Contents(version=None)
        self.pool.pins(name, version.pinned)  # Others may have been pinned since.
        self.serve(name, version)
        self.current[name] = version
        del self._previous[name]
        return version.served.contents

    def is_first_version(self, name: str) -> bool:
        return name in self._previous and self._previous[name] is None

    def forget_rollbacks(self) -> None:
        self._previous.clear()

    def remove(self, name: str) -> None:
        self.serve(name, None)
        self.current.pop(name, None)
        self._previous.pop(name, None)

    def serve_all(self) -> None:
        """After a wake, which puts the pool's memory back as it was before any update that came during the sleep."""
        for name, version in self.current.items():
            self.serve(name, version)

    def read(self, name: str, between_steps: BetweenSteps) -> Array:
        """On a helper thread: `Served.read_each`. A tensor for which SGLang holds other values counts as changed."""
        version, copies = self.version(name), []
        between_steps(lambda: copies.append(self.pool.copy_served(name)))
        tensors = version.tensors | self.targets.zeros(version.tensors, version.config.r)
        shares, differing = version.served.read_each(), self.pool.differences(copies[0], tensors, version.config)
        is_blamed = np.array([each in differing for each in version.served.readable_names])
        # Where only the zeros of a module without factors differ, no tensor is to blame, so all are.
        shares[is_blamed if is_blamed.any() else np.full_like(is_blamed, bool(differing))] = CHANGED
        return shares

    def status(self) -> dict[str, AdapterStatus]:
        return {
            name: AdapterStatus(
                version=version.served.contents.version,
                digest=version.served.contents.digest,
                rank=version.config.r,
                scale=version.config.scale,
                pinned=version.pinned,
                can_rollback=name in self._previous,
            )
            for name, version in self.current.items()
        }


class AdapterTransaction(Transaction):
    """One rank's part of an update of an adapter. Its one source is staged, and made ready for SGLang, on a helper."""

    def __init__(self, begin: ops.Begin, adapters: Adapters, between_steps: BetweenSteps) -> None:
        assert begin.adapter
        self._asked, self._adapters, self._between_steps = begin.adapter, adapters, between_steps
        self.name, self._old = begin.adapter.name, adapters.current.get(begin.adapter.name)
        self._config = adapters.config(self.name, begin.adapter.config)
        if begin.base is not None:
            raise Conflict("An adapter takes no deltas. Send it whole.", Kind.BASE)
        if added := [token for token, id in begin.adapter.added_tokens.items() if id >= adapters.pool.vocabulary]:
            message = f"added_tokens: SGLang cannot serve an adapter that adds {some(map(repr, added))}."
            raise UpdateRefused(message, Kind.ADAPTER)
        kept = self._old is not None and self._old.pinned
        self._pinned = adapters.pool.pins(self.name, kept if begin.adapter.pinned is None else begin.adapter.pinned)
        # The version's memory is laid out on the helper thread. What a stock call holds is not even known before.
        self.new = self._allocate(Manifest(specs={}))
        super().__init__(begin, self.new.served, _NO_SHADOW, between_steps)
        if begin.framing is not Framing.CALL:
            self.intake = Intake(adapters.manifest(self.name, begin.adapter.config))
        self._is_served = False

    def stage(self, feed: Feed) -> None:
        if self.framing is Framing.CALL:
            self.intake = Intake(self._adapters.targets.of_tensors(self._config, feed.specs or {}))
        self.new = self._allocate(self.intake.manifest)
        self.served = self.new.served
        self.staging = _IntoVersion(self.served, _NO_SHADOW, self._between_steps)
        if feed.specs is not None and not self.partial:
            self.intake.manifest.check(feed.specs)
            check_pairs(feed.specs)
        if self._asked.checksums is not None:
            feed.buckets = _with_checksums(feed, self._asked.checksums)
        super().stage(feed)
        self.intake.finish()
        have = self.written | self._keep_the_rest()
        check_pairs(have)
        self.intake.manifest.check_complete(have)
        self._share = self.finish()
        tensors = self.new.tensors | self._adapters.targets.zeros(self.new.tensors, self._config.r)
        self.new.prepared = self._adapters.pool.prepare(self.name, tensors, self._config)

    def vote(self) -> Share | None:
        if self.new.prepared is None:
            raise UpdateRefused("An adapter's tensors have to come whole. Use another transport.", Kind.FORMAT)
        return self._share

    def commit(self) -> None:
        self._is_served = True
        self._adapters.serve(self.name, self.new)

    def abort(self) -> None:
        """This may follow `commit`, when another rank's has failed."""
        if self._is_served:
            self._adapters.serve(self.name, self._old)

    def receipt(self) -> Receipt:
        receipt = super().receipt()
        receipt.adapter = self.name
        return receipt

    def _share_changed(self) -> float | None:
        if self._old is None or self._old.served.survey.plan.specs != self.served.survey.plan.specs:
            return None
        (old,), (new,) = self._old.served.survey.storages, self.served.survey.storages
        return changed_share(
            np.array([old.data_ptr()]), np.array([new.data_ptr()]), np.array([new.nbytes()]), new.device
        )

    def _keep_the_rest(self) -> set[str]:
        """In a partial update, copy what did not come from the served version, where that has the same shape."""
        old, new = self._old.tensors if self._old and self.partial else {}, self.new.tensors
        kept = {name for name in old.keys() & new.keys() - self.written if old[name].shape == new[name].shape}
        if kept:
            self.staging.write([Piece.whole(name, old[name]) for name in kept])
        return kept

    def _allocate(self, manifest: Manifest) -> AdapterVersion:
        dtype, starts, size = self._adapters.pool.dtype, {}, 0
        for name, spec in manifest.specs.items():
            starts[name], size = size, size + aligned(spec.numel)
        memory = torch.zeros(size, dtype=dtype, device="cpu")
        storage, tensors, blocks = memory.untyped_storage(), {}, {}
        for name, spec in manifest.specs.items():
            tensors[name] = memory[starts[name] : starts[name] + spec.numel].view(spec.shape)
            at = starts[name] * dtype.itemsize
            blocks[name] = [Block(Region.dense(0, spec.nbytes), storage, at, self._adapters.copies)]
        served = Served(
            role="target",
            model=cast(Any, None),  # No loader is involved.
            survey=Survey(manifest=manifest, plan=Plan(manifest.specs, blocks), method="plan", storages=[storage]),
            method="plan",
            contents=replace(self._old.served.contents, digest=None) if self._old else Contents(version=None),
        )
        return AdapterVersion(served=served, tensors=tensors, config=self._config, pinned=self._pinned)


class _IntoVersion(ByPlan):
    """Copies each tensor into the new version's own memory, on a helper thread. That needs no shadow."""

    @functools.cached_property
    def changes(self) -> Changes:
        return LiveWrites(self.shadow, self.plan.table.storages)

    def _enter_writing(self) -> None:
        """Nothing that is served is written, and the base keeps its rollback."""


def _with_checksums(feed: Feed, expected: Mapping[str, str]) -> Iterator[Bucket]:
    """Stock's `expected_checksums`: the SHA-256 of each tensor's bytes. Its tensors come whole."""
    buckets: list[Bucket] = [list(bucket) for bucket in feed.buckets]
    found = {
        piece.name: hashlib.sha256(piece.data.cpu().view(torch.uint8).numpy().data).hexdigest()
        for bucket in buckets
        for piece in bucket
        if isinstance(piece, Piece)
    }
    if wrong := sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name)):
        raise UpdateRefused(f"expected_checksums does not match {some(wrong)}.", Kind.DIGEST)
    return iter(buckets)
