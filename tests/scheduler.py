"""What stands in for SGLang's scheduler and tokenizer manager, around the real `worker`."""

import asyncio
import base64
import os
import pickle
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from liveweights.core.tensors import as_bytes
from liveweights.protocol import KV_CACHE, WEIGHTS, Join
from liveweights.transport.groups import Groups, form_own
from liveweights.worker.lora import Adapters
from liveweights.worker.manager import WeightManager
from liveweights.worker.model import all_storages
from liveweights.worker.sources import Sources
from liveweights.worker.startup import LoadedModel, start_rank
from liveweights.worker.tasks import Tasks
from tests import toy, toy_lora

STEP_SECONDS = 0.002


@dataclass
class Request:
    count: int
    adapter: str | None = None
    tokens: list = field(default_factory=list)
    versions: list = field(default_factory=list)
    done: Future = field(default_factory=Future)


def gloo_group(store, rank, size):
    """One that is not in torch's registry, so that several ranks can be threads of one process."""
    join = Join(group="tp", address="127.0.0.1", port=1, rank_offset=1, world_size=size, backend="gloo")
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), gloo, form_own(join, store, rank, 120).backend)
    group._set_default_backend(gloo)
    return group


def start_replica(models, manifests, settings, version="default", replica=0, replicas=1):
    """A scheduler for each TP rank's model, in one gloo group. The first takes the calls, and passes them on."""
    store, size = dist.HashStore(), len(models)
    with ThreadPoolExecutor(size) as pool:
        groups = list(pool.map(lambda rank: gloo_group(store, rank, size), range(size))) if size > 1 else [None]
    loaded = [
        LoadedModel(model=model, manifest=each, version=version, likely_unused=frozenset([toy.IGNORED]))
        for model, each in zip(models, manifests, strict=True)
    ]
    schedulers = [Scheduler(*pair, settings, replica, replicas) for pair in zip(loaded, groups, strict=True)]
    schedulers[0].others = schedulers[1:]
    for scheduler in schedulers:
        scheduler.manager = scheduler.built.result(120)
    return schedulers


class Scheduler(threading.Thread):
    """One rank. It is also its manager's `Generation`, `Runners` and `Saver`."""

    frees, backs_up, always_keeps = frozenset([WEIGHTS, KV_CACHE]), False, False
    form_group = staticmethod(form_own)

    def __init__(self, loaded, group, settings, replica, replicas):
        super().__init__(daemon=True)
        self.model, self.version, self.paused, self.running = loaded.model, loaded.version, False, []
        self.others, self.built = [], Future()
        self.pool, self.adapter_versions = toy_lora.Pool(), {}
        self._inbox, self._build = queue.SimpleQueue(), (loaded, group, settings, replica, replicas)
        self.start()

    def enable_lora(self):
        """Before the first call."""
        rank, tasks = self.manager.rank, self.manager.tasks
        rank.adapters = Adapters(self.pool, rank.record("target").survey.manifest, 0 if tasks.rank else tasks.size)

    def tell(self, function):
        """Have this rank run a function between two steps, or with None have all ranks end."""
        self._on_all(function and (lambda scheduler: scheduler is self and function()))

    def submit(self, requested):
        """A future of the replica's outcome."""
        reply = Future()
        reply.set_running_or_notify_cancel()
        self._on_all(lambda each: each.manager.submit(requested, reply.set_result if each is self else lambda _: None))
        return reply

    def run(self):
        try:
            manager = self._start_manager(*self._build)
        except Exception as error:
            self.built.set_exception(error)
            return
        self.built.set_result(manager)
        tasks = manager.tasks
        while True:
            call, steps = self._inbox.get() if tasks.rank else self._next(manager)
            for other in self.others:
                other._inbox.put((call, steps))
            if steps:
                self._step()
            tasks.tick(0.0 if steps or call != self._nothing else 0.2 if tasks.size == 1 else 0.002)
            if call is None:
                return
            call(self)

    @staticmethod
    def _nothing(scheduler):
        """A step without a call."""

    def _on_all(self, call):
        self._inbox.put(call)
        os.eventfd_write(self.manager.tasks.news, 1)

    def _next(self, manager):
        steps = self.running and not (self.paused or manager.writing or manager.unavailable)
        is_busy = (steps or manager.tasks.pending) and self._inbox.empty()
        return self._nothing if is_busy else self._inbox.get(), bool(steps)

    def _start_manager(self, loaded, group, settings, replica, replicas):
        device = next(self.model.modules[0].parameters()).device
        tasks = Tasks(group, device)
        rank = start_rank({"target": loaded}, settings, tasks, self, device_memory=torch.cuda.mem_get_info)
        sources = Sources(
            groups=Groups(settings.timeout),
            loads=pickle.loads,
            custom_loaders={},
            device=device,
            device_key=f"CPU-{replica * tasks.size + tasks.rank}",
            timeout=settings.timeout,
            tp_rank=tasks.rank,
            tp_size=tasks.size,
            replica=replica,
            replicas=replicas,
        )
        return WeightManager(rank=rank, tasks=tasks, sources=sources, generation=self, runners=self)

    def _step(self):
        token = sum(self.manager.tasks.gather(self.model.forward()))
        time.sleep(STEP_SECONDS)
        for request in list(self.running):
            request.tokens.append(token + self.pool.token(request.adapter))
            request.versions.append(self.adapter_versions.get(request.adapter) or self.version)
            if len(request.tokens) >= request.count:
                self.running.remove(request)
                request.done.set_result("length")

    def abort_all(self):
        while self.running:
            self.running.pop().done.set_result("abort")

    def settle(self, retract, adapter=None):
        """There is no KV to drop."""

    def switched(self, role, commit):
        if commit.adapter:
            self.adapter_versions[commit.adapter] = commit.version
        else:
            self.version = commit.version or self.version

    def evict_adapter(self, name):
        for request in [request for request in self.running if request.adapter == name]:
            self.running.remove(request)
            request.done.set_result("abort")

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
        """Leaves nothing of the weights, down to the smallest tensor."""
        if tag == WEIGHTS:
            models = [served.model for served in self.manager.rank.served.values()]
            for storage in all_storages([module for model in models for module in model.modules]):
                as_bytes(storage).fill_(0x11)

    def resume(self, tag):
        """The memory never left."""


class Link:
    """The service's `Link` to the first rank of each replica."""

    device, single_host, quantization, started_from = "cpu", True, None, ("toy", None)

    def __init__(self, schedulers):
        self.schedulers = schedulers
        self.count = self.dp_size = len(schedulers)
        self.tp_size = schedulers[0].manager.tasks.size
        self.paused, self.origin = False, ("toy", "auto")

    async def call(self, requested):
        return await asyncio.gather(*(asyncio.wrap_future(each.submit(requested)) for each in self.schedulers))

    def payloads(self, serialized):
        return [base64.b64decode(payload, validate=True) for payload in serialized]

    def abort_all(self):
        for scheduler in self.schedulers:
            scheduler.tell(scheduler.abort_all)

    def abort_unsent(self, adapter):
        """A request is sent as soon as it is admitted."""

    def switched(self, version, origin):
        self.origin = origin or self.origin

    async def pause(self, paused):
        self.paused = paused
        for scheduler in self.schedulers:
            scheduler.tell(lambda scheduler=scheduler: setattr(scheduler, "paused", paused))
