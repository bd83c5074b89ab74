"""What the trainer does. Each update takes a version and its label; each mishap must leave the served weights alone."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections import defaultdict

import torch

from liveweights import Publisher, Store, UpdateRefused
from liveweights.transport import frames
from tests.server.harness import NORM, Q
from tests.server.senders import BroadcastSender, IpcSender, TensorSender, buckets, succeeded, transaction
from tests.waiting import until

RANKS = 2


class Trainer(contextlib.ExitStack):
    def __init__(self, server, folder, random):
        super().__init__()
        self.server, self.random, self.folder = server, random, str(folder)
        self.outages = defaultdict(list)
        self.store = Store(folder)
        self.publishers = [
            self.enter_context(Publisher(server.url, transport, delta))
            for transport in ("shm", "broadcast")
            for delta in (False, True)
        ]
        self.publisher = self.publishers[0]
        self.senders = [
            TensorSender(server.url, RANKS),
            TensorSender(server.url, RANKS, flattened=True),
            self.enter_context(BroadcastSender(server.url, RANKS)),
            IpcSender(server.url, RANKS, protocol="0.1.2"),
            IpcSender(server.url, RANKS),
        ]
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([__name__])
        self.updates = {self.publish: 8, self.bucket: 3, self.session: 2, self.disk: 2, self.pull: 2, self.sleep: 1}
        self.mishaps = {self.refusal: 4, self.rollback: 3, self.abandon: 1, self.nap: 1, self.kill: 1}

    def choose(self, actions):
        return self.random.choices(list(actions), list(actions.values()))[0]

    def publish(self, version, label):
        in_flight = self.random.choice(["keep", "keep", "keep", "retract", "drain", "abort"])
        with self._outage(in_flight):
            self.random.choice(self.publishers).publish(version.tensors, label, in_flight=in_flight)

    def bucket(self, version, label):
        succeeded(self.random.choice(self.senders).send(version.tensors, weight_version=label))

    def session(self, version, label):
        with transaction(self.server.url):
            for part in buckets(version.tensors, 3):
                succeeded(self.random.choice(self.senders).send(part, weight_version=label))

    def disk(self, version, label):
        self.server.ok("/update_weights_from_disk", model_path=version.path, weight_version=label)

    def pull(self, version, label):
        self.store.publish(version.tensors, version=label)
        self.publisher.pull(label, self.folder)
        self.store.prune(3)

    def sleep(self, version, label):
        with self._outage("sleep"):
            self.publisher.sleep()
            self.publisher.wake(["weights"])
            self.choose({self.publish: 1, self.bucket: 1, self.session: 1})(version, label)
            self.publisher.wake()

    def refusal(self, other):
        tensors = other.tensors
        tensors |= self.random.choice(
            [{Q: tensors[Q][:7]}, {NORM: tensors[NORM] * torch.inf}, {"policy.x": tensors[Q]}]
        )
        way = self.random.choice([*self.publishers, *self.senders])
        with contextlib.suppress(UpdateRefused):
            reply = way.publish(iter(tensors.items())) if isinstance(way, Publisher) else way.send(tensors)
            assert reply.status_code == 400

    def rollback(self, other):
        self.publish(other, f"undone/{other.label}")
        self.publisher.rollback()

    def abandon(self, other):
        self.server.ok("/begin_weight_update")
        succeeded(self.random.choice(self.senders).send(other.tensors))
        self.server.ok("/abort_weight_update")

    def nap(self, other):
        with self._outage("sleep"):
            self.publisher.sleep(keep_weights=True)
            self.publisher.wake()

    def kill(self, other):
        arguments = self.server.url, self.random.choice(["shm", "broadcast"]), other.path
        sender = self._forks.Process(target=_die_half_way, args=arguments)
        sender.start()
        sender.join()
        assert sender.exitcode == -signal.SIGKILL
        sender.close()
        until(lambda: self.publisher.status().transaction is None)

    @contextlib.contextmanager
    def _outage(self, kind):
        started = time.monotonic()
        yield
        self.outages[kind].append((started, time.monotonic()))


def _die_half_way(url, transport, path):
    sent = []

    def progress(nbytes):
        sent.append(nbytes)
        if len(sent) == 12:
            os.kill(os.getpid(), signal.SIGKILL)

    frames.MAX_ENTRIES = 2  # so that a small model takes many frames
    Publisher(url, transport, delta=False).publish(path, progress=progress)
