"""One replica of a toy server without a front end: tests send the real managers their operations."""

import weakref
from typing import Any

import msgspec

from liveweights import ops
from liveweights.core import digest
from liveweights.core.tensors import Feed, Piece
from liveweights.errors import from_status
from liveweights.protocol import parse_tags
from liveweights.settings import Settings
from liveweights.states import Framing, Writing
from liveweights.worker.model import all_storages
from liveweights.worker.served import digest_of
from tests import toy
from tests.scheduler import start_replica


def digest_of_checkpoint(checkpoint):
    return digest.total(digest.tensor_digest(name, tensor) for name, tensor in checkpoint.items())


def pieces(checkpoint, length=1 << 30):
    """A bucket for each `length` elements of each tensor."""
    for name, tensor in checkpoint.items():
        whole = Piece.whole(name, tensor)
        for start in range(0, len(whole.data), length):
            yield [whole._replace(start=start, data=whole.data[start : start + length])]


class Given(msgspec.Struct, tag="given"):
    """A source that needs no transport: a function that stages into each rank's transaction."""

    stage: Any


class World:
    """Starts on `toy.weights(0)` under the label "0". `manifests` are by rank, and `settings` fields of `Settings`."""

    def __init__(
        self, size=1, kind="plain", make=toy.Toy, device="cpu", hidden=64, manifests=None, swaps=True, **settings
    ):
        self._make = lambda checkpoint: [
            toy.started(checkpoint, make, hidden=hidden, rank=rank, size=size, kind=kind, device=device)
            for rank in range(size)
        ]
        self.models = self._make(toy.weights(0, hidden))
        settings = Settings(commit="auto" if swaps else "copy", **settings)
        self.schedulers = start_replica(self.models, manifests or [toy.manifest(hidden)] * size, settings, "0")
        weakref.finalize(self, self.schedulers[0].tell, None).atexit = False
        self.ranks = [scheduler.manager.rank for scheduler in self.schedulers]
        self.served = [rank.served["target"] for rank in self.ranks]
        self.surveys = [served.survey for served in self.served]
        for scheduler in self.schedulers:
            scheduler.manager.sources.stage = lambda source, transaction: source.stage(transaction)

    def call(self, *requested):
        outcome = self.schedulers[0].submit(requested).result(120)
        if failure := outcome.failure:
            raise from_status(failure.status_code, failure.message, failure.kind)
        return outcome

    @property
    def state(self):
        return self.call().state

    @property
    def status(self):
        return self.state.models["target"]

    def read(self):
        return digest_of([served.read() for served in self.served])

    def serves(self, checkpoint):
        """Whether each rank holds the bits of a cold start on this checkpoint."""
        return [model.forward() for model in self.models] == [model.forward() for model in self._make(checkpoint)]

    def addresses(self):
        return [storage.data_ptr() for model in self.models for storage in all_storages(model.modules)]

    def begin(self, partial=False, deferred=False, unframed=False, framing=Framing.PUBLISH, role="target"):
        state, writing = self.state, Writing.SHADOW
        if unframed:
            writing = Writing.UNFRAMED
        elif state.weights != "ready" or state.models[role].staging == "in_place":
            writing = Writing.DEFERRED if deferred else Writing.LIVE
        self.call(ops.Begin(id="id", role=role, framing=framing, writing=writing, partial=partial or unframed))

    def stage(self, buckets):
        buckets = list(pieces(buckets) if isinstance(buckets, dict) else buckets)
        self.call(ops.Stage(Given(lambda transaction: transaction.stage(Feed(buckets=buckets)))))

    def commit(self, version="1"):
        return self.call(ops.Vote(), ops.Commit(version=version)).receipt

    def abort(self):
        self.call(ops.Abort())

    def update(self, buckets, version="1", **options):
        self.begin(**options)
        try:
            self.stage(buckets)
            return self.commit(version)
        finally:
            self.abort()

    def rollback(self):
        self.call(ops.Rollback(ops.Commit()))

    def release(self, tags=None, keep=False):
        self.call(ops.Release("epoch", parse_tags(tags), keep))

    def resume(self, tags=None):
        self.call(ops.Resume(parse_tags(tags)))
