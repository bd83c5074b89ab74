"""The ranks of a toy server in one process, driven step by step as the manager drives them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from liveweights.core import digest
from liveweights.core.memory import KV_CACHE, WEIGHTS, merge
from liveweights.core.tensors import Feed, Piece, as_bytes
from liveweights.worker.model import all_storages
from liveweights.worker.rank import Rank
from liveweights.worker.served import Contents, Served, digest_of
from liveweights.worker.shadow import Shadow
from liveweights.worker.survey import METHODS, survey
from tests import toy


def digest_of_checkpoint(checkpoint):
    return digest.total(digest.tensor_digest(name, tensor) for name, tensor in checkpoint.items())


def pieces(checkpoint, length=1 << 30):
    """A bucket for each `length` elements of each tensor."""
    for name, tensor in checkpoint.items():
        whole = Piece.whole(name, tensor)
        for start in range(0, len(whole.data), length):
            yield [whole._replace(start=start, data=whole.data[start : start + length])]


def started(make, checkpoint, **arguments):
    model = make(**arguments)
    model.load(checkpoint.items())
    model.pack()
    return model


def survey_all(models, manifest):
    """A thread for each rank, since the survey is a collective."""
    barrier, values = threading.Barrier(len(models), timeout=120), [None] * len(models)

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        return survey(models[rank], manifest, gather, rank)

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(run, range(len(models))))


class Scrambler:
    """A `Saver` that leaves nothing of the weights, down to the smallest tensor."""

    frees, backs_up, always_keeps = frozenset([WEIGHTS, KV_CACHE]), False, False

    def __init__(self, *models):
        self.models = models

    def pause(self, tag):
        if tag == WEIGHTS:
            for storage in all_storages([module for model in self.models for module in model.modules]):
                as_bytes(storage).fill_(0x11)

    def resume(self, tag):
        """The memory never left."""


def make_rank(model, found, staging="plan", swaps=True, shadow="cpu", between_steps=lambda errand: errand()):
    method = max(found.method, staging, key=METHODS.index)
    served = Served(role="target", model=model, survey=found, method=method, contents=Contents(version="0"))
    return Rank(
        served={"target": served},
        shadow=Shadow(torch.device(shadow), swaps=swaps),
        saver=Scrambler(model),
        between_steps=between_steps,
        stash_folder=None,
    )


class World:
    """Starts on `toy.weights(0)` under the label "0"."""

    def __init__(self, size=1, kind="plain", make=toy.Toy, device="cpu", hidden=64, manifest=None, **options):
        self._make = lambda checkpoint: [
            started(make, checkpoint, hidden=hidden, rank=rank, size=size, kind=kind, device=device)
            for rank in range(size)
        ]
        self.models = self._make(toy.weights(0, hidden))
        self.surveys = survey_all(self.models, manifest or toy.manifest(hidden))
        self.ranks = [make_rank(*pair, **options) for pair in zip(self.models, self.surveys, strict=True)]
        self.served = [rank.served["target"] for rank in self.ranks]
        for served in self.served:
            served.contents = replace(served.contents, digest=self.read())

    @property
    def state(self):
        return merge([rank.state([]) for rank in self.ranks])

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

    def begin(self, partial=False, deferred=False, loose=False):
        in_place = self.state.weights != "ready"
        for rank in self.ranks:
            rank.begin("id", "target", partial=partial or loose, in_place=in_place, deferred=deferred, loose=loose)

    def stage(self, buckets):
        buckets = list(pieces(buckets) if isinstance(buckets, dict) else buckets)
        for rank in self.ranks:
            rank.transaction.stage(Feed(buckets=buckets))

    def commit(self, version="1"):
        voted = digest_of([rank.transaction.vote() for rank in self.ranks])
        written = digest_of([rank.transaction.commit() for rank in self.ranks])
        receipt = self.ranks[0].transaction.receipt()
        for rank in self.ranks:
            rank.committed(rank.transaction, version, voted or written)
        return receipt

    def abort(self):
        for rank in self.ranks:
            rank.abort()

    def update(self, buckets, version="1", **options):
        self.begin(**options)
        try:
            self.stage(buckets)
            return self.commit(version)
        finally:
            self.abort()

    def rollback(self):
        for rank in self.ranks:
            rank.rollback()

    def release(self, tags=None, keep=False):
        for rank in self.ranks:
            todo = rank.memory.to_release(tags)
            rank.release(todo, keep, rank.stash(todo, keep))

    def resume(self, tags=None):
        for rank in self.ranks:
            todo = rank.memory.to_resume(tags)
            rank.reclaim(todo)
            rank.resumed(todo)
