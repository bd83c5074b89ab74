"""What stands in for SGLang's scheduler and tokenizer manager, around the real manager and `core`."""

import asyncio
import os
import pickle
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import torch

from liveweights.core import pages
from liveweights.core.memory import KV_CACHE, WEIGHTS
from liveweights.transport.groups import Groups, form_own
from liveweights.worker.manager import WeightManager
from liveweights.worker.model import all_storages
from liveweights.worker.rank import Rank
from liveweights.worker.served import Contents, Served, digest_of
from liveweights.worker.shadow import Shadow
from liveweights.worker.sources import Sources
from liveweights.worker.survey import METHODS, survey
from liveweights.worker.tasks import Tasks
from tests import toy

CPU = torch.device("cpu")
STEP_SECONDS = 0.002


@dataclass
class Request:
    count: int
    tokens: list = field(default_factory=list)
    versions: list = field(default_factory=list)
    done: Future = field(default_factory=Future)


class Scheduler(threading.Thread):
    """One replica at TP 1. It is also the manager's `Generation`, `Runners` and `Saver`."""

    frees, backs_up, always_keeps = frozenset([WEIGHTS, KV_CACHE]), False, False
    form_group = staticmethod(form_own)

    def __init__(self, settings, checkpoint, kind, replica, replicas):
        super().__init__(daemon=True)
        self.model = toy.Toy(len(checkpoint[toy.NORM]), kind=kind)
        self.model.load(checkpoint.items())
        self.model.pack()
        self.settings, self.replica, self.replicas = settings, replica, replicas
        self.version, self.paused, self.running = "default", False, []
        self._inbox, self.built = queue.SimpleQueue(), Future()
        self.start()
        self.manager = self.built.result(120)

    def tell(self, errand):
        """Have it run a function between two steps, or with None end."""
        self._inbox.put(errand)
        os.eventfd_write(self.manager.tasks.news, 1)

    def run(self):
        try:
            manager = self._build()
        except Exception as error:
            self.built.set_exception(error)
            return
        self.built.set_result(manager)
        while True:
            steps = self.running and not (self.paused or manager.writing or manager.unavailable)
            if steps:
                self._step()
            manager.tasks.tick(0.0 if steps or not self._inbox.empty() else 0.2)
            if not self._inbox.empty() or not (steps or manager.tasks.pending):
                if (errand := self._inbox.get()) is None:
                    return
                errand()

    def _build(self):
        settings, tasks = self.settings, Tasks(None, CPU)
        found = survey(self.model, toy.manifest(self.model.hidden, settings.strict), tasks.gather, 0)
        method = max(found.method, settings.staging, "plan" if settings.strict else "loader", key=METHODS.index)
        served = Served(
            role="target", model=self.model, survey=found, method=method, contents=Contents(version=self.version)
        )
        served.contents = replace(served.contents, digest=digest_of([served.read()]))
        rank = Rank(
            served={"target": served},
            shadow=Shadow(CPU, swaps=settings.commit == "auto"),
            saver=self,
            between_steps=tasks.between_steps,
            stash_folder=settings.stash_folder,
        )
        sources = Sources(
            groups=Groups(settings.timeout),
            loads=pickle.loads,
            custom_loaders={},
            device=CPU,
            device_key=f"CPU-{self.replica}",
            timeout=settings.timeout,
            replica=self.replica,
            replicas=self.replicas,
        )
        return WeightManager(rank=rank, tasks=tasks, sources=sources, generation=self, runners=self)

    def _step(self):
        token = self.model.forward()
        time.sleep(STEP_SECONDS)
        for request in list(self.running):
            request.tokens.append(token)
            request.versions.append(self.version)
            if len(request.tokens) >= request.count:
                self.running.remove(request)
                request.done.set_result("length")

    def abort_all(self):
        while self.running:
            self.running.pop().done.set_result("abort")

    def settle(self, retract):
        """There is no device to wait for and no KV to drop."""

    def switched(self, role, commit):
        self.version = commit.version or self.version

    def relabel(self, version):
        self.version = version

    def evict(self, is_held, unavailable):
        if is_held or self.paused:
            self.abort_all()

    def observe(self, source, seconds):
        """There are no metrics."""

    def require_updatable(self):
        """No mode forbids it."""

    def pause(self, tag):
        if tag == WEIGHTS:
            pages.give_back(all_storages(self.model.modules))

    def resume(self, tag):
        """The pages come back when they are touched."""


class Link:
    """The service's `Link` to some schedulers."""

    device, tp_size, single_host = "cpu", 1, True

    def __init__(self, schedulers):
        self.schedulers = schedulers
        self.count = self.dp_size = len(schedulers)
        self.paused, self.origin = False, ("toy", "auto")

    async def call(self, requested):
        async def ask(scheduler):
            reply = Future()
            reply.set_running_or_notify_cancel()
            scheduler.tell(lambda: scheduler.manager.submit(requested, reply.set_result))
            return await asyncio.wrap_future(reply)

        return await asyncio.gather(*map(ask, self.schedulers))

    def abort_all(self):
        for scheduler in self.schedulers:
            scheduler.tell(scheduler.abort_all)

    def switched(self, version, origin):
        self.origin = origin or self.origin

    def pause(self, paused):
        self.paused = paused
        for scheduler in self.schedulers:
            scheduler.tell(lambda scheduler=scheduler: setattr(scheduler, "paused", paused))
