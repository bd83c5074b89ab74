"""What the trainer does. Each update takes a version and its label; each mishap must leave the served weights alone."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import select
import shutil
import signal
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmark.soak.referee import ADAPTER
from liveweights import Publisher, Store, UpdateRefused
from liveweights.transport import frames
from tests.server.harness import NORM, Q
from tests.server.senders import BroadcastSender, IpcSender, TensorSender, buckets, post, succeeded, transaction
from tests.waiting import until

RANKS = 2
POLICIES = ["keep", "keep", "keep", "retract", "drain", "abort"]
IN_OPEN = 0x20  # inotify's


class Trainer(contextlib.ExitStack):
    """Owns every kind of client of the one server, on the soak's main thread. Senders that die are processes."""

    def __init__(self, server, folder, adapters, random):
        super().__init__()
        self.server, self.random, self.folder, self.adapters = server, random, str(folder), adapters
        self.outages = defaultdict(list)
        self.races = Counter()
        """How each mishap ended that can end in several ways."""
        self.store = Store(folder)
        self.publishers = [
            self.enter_context(Publisher(server.url, transport, delta))
            for transport in ("shm", "broadcast", "direct")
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
        self.bucket_senders = self.senders[:3]
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([__name__])
        self.updates = {self.publish: 8, self.bucket: 3, self.session: 2, self.disk: 2, self.pull: 2, self.sleep: 1}
        self.updates |= {self.paused: 3, self.paused_with_a_retry: 1}
        self.mishaps = {self.refusal: 8, self.rollback: 6, self.nap: 2, self.kill: 2, self.paused_refusal: 3}
        self.mishaps |= dict.fromkeys(
            [self.paused_rollback, self.end_with_abort, self.late_bucket, self.dead_holder], 2
        )
        self.mishaps |= dict.fromkeys([self.cut_short, self.wrong_rope_theta, self.two_way_folder], 2)
        self.mishaps |= {self.adapter_swap: 12, self.adapter_rollback: 4, self.adapter_refusal: 3}
        self.mishaps[self.paused_kill] = 1  # It waits out the server's timeout.

    def choose(self, actions):
        return self.random.choices(list(actions), list(actions.values()))[0]

    def publish(self, version, label):
        in_flight = self.random.choice(POLICIES)
        with self._outage(in_flight):
            self.random.choice(self.publishers).publish(version.tensors, label, in_flight=in_flight)

    def bucket(self, version, label):
        succeeded(self.random.choice(self.senders).send(version.tensors, weight_version=label))

    def session(self, version, label):
        with transaction(self.server.url):
            for part in buckets(version.tensors, 3):
                succeeded(self.random.choice(self.senders).send(part, weight_version=label))

    def paused(self, version, label):
        with self._pause():
            self._send(buckets(version.tensors, 3), label)
            self.server.ok("/continue_generation")

    def paused_with_a_retry(self, version, label):
        with self._pause():
            self._send(self._up_to_a_refusal(version, label), label)
            self.server.ok("/continue_generation")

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
            self.choose({self.publish: 1, self.bucket: 1, self.session: 1, self.paused: 1})(version, label)
            self.publisher.wake()

    def adapter_swap(self, other):
        index, in_flight = self.random.randrange(len(self.adapters)), self.random.choice(POLICIES)
        with self._outage(in_flight):
            self.random.choice(self.publishers).publish(
                self.adapters[index].path, f"adapter/{index}", in_flight=in_flight, adapter=ADAPTER
            )
        assert self.publisher.verify(self.adapters[index].path, adapter=ADAPTER) == []

    def adapter_rollback(self, other):
        before = self.publisher.status().adapters[ADAPTER]
        self.adapter_swap(other)
        assert self.publisher.rollback(adapter=ADAPTER).digest == before.digest

    def adapter_refusal(self, other):
        tensors, config = self.adapters[0].tensors, self.adapters[0].config
        name = self.random.choice(list(tensors))
        with pytest.raises(UpdateRefused, match=name):
            self.publisher.publish(tensors | {name: _poisoned(tensors[name])}, adapter=ADAPTER, config=config)

    def refusal(self, other):
        tensors = other.tensors
        tensors |= self.random.choice([{Q: tensors[Q][:7]}, {NORM: _poisoned(tensors[NORM])}, {"policy.x": tensors[Q]}])
        way = self.random.choice([*self.publishers, *self.senders])
        with contextlib.suppress(UpdateRefused):
            reply = way.publish(iter(tensors.items())) if isinstance(way, Publisher) else way.send(tensors)
            assert reply.status_code == 400

    def rollback(self, other):
        self.publish(other, f"undone/{other.label}")
        self.publisher.rollback()

    def paused_rollback(self, other):
        self.paused(other, f"undone/{other.label}")
        self.publisher.rollback()

    def paused_refusal(self, other):
        with self._pause():
            self._up_to_a_refusal(other, f"dropped/{other.label}")
            _refused(self.server.post("/continue_generation"), 409, "dropped")

    def paused_kill(self, other):
        with self._pause():
            self._run_until_killed(_die_between_buckets, other, self.random.randint(1, 2), False)
            until(lambda: self.publisher.status().transaction.phase == "failed")
            _refused(self.server.post("/continue_generation"), 409, "dropped")

    def end_with_abort(self, other):
        self.server.ok("/begin_weight_update")
        self._send(buckets(other.tensors, 3)[: self.random.randint(1, 3)], f"dropped/{other.label}")
        self.server.ok("/end_weight_update", abort=True)

    def late_bucket(self, other):
        self.server.ok("/begin_weight_update")
        succeeded(self.random.choice(self.senders).send(other.tensors))
        self.server.ok("/abort_weight_update")
        _refused(self.random.choice(self.bucket_senders).send(buckets(other.tensors, 3)[0]), 400, "is over")
        _refused(self.server.post("/end_weight_update"), 400, "is over")

    def dead_holder(self, other):
        self._run_until_killed(_die_between_buckets, other, 1, True)
        holder = self.publisher.status().transaction.owner
        _refused(self.server.post("/update_weights_from_disk", model_path=other.path), 409, holder)
        self.server.ok("/end_weight_update", abort=True)

    def cut_short(self, other):
        """The file is cut as a rank opens it. That is a race, so the server may also have read it whole by then."""
        with self._copy(other) as folder, _opening(file := folder / "model.safetensors") as wait:
            fields = {"model_path": str(folder), "weight_version": f"undone/{other.label}"}
            reply = self.server.pool.submit(self.server.post, "/update_weights_from_disk", **fields)
            wait()
            time.sleep(10 ** self.random.uniform(-3.5, -1.5))
            os.truncate(file, self.random.randrange(file.stat().st_size))
            reply = reply.result()
        if reply.is_success:
            assert self.publisher.verify(other.tensors) == []
            self.publisher.rollback()
        else:
            _refused(reply, 400, "cut short")
        when = "after" if reply.is_success else "while" if "while it was read" in reply.text else "before"
        self.races[f"cut short {when} it was read"] += 1

    def wrong_rope_theta(self, other):
        with self._copy(other) as folder:
            config = json.loads((folder / "config.json").read_text())
            config["rope_parameters"]["rope_theta"] *= 100
            (folder / "config.json").write_text(json.dumps(config))
            self._refuse_folder(folder, "rope_theta")

    def two_way_folder(self, other):
        with self._copy(other) as folder:
            torch.save(other.tensors | {NORM: -other.tensors[NORM]}, folder / "pytorch_model.bin")
            self._refuse_folder(folder, "pytorch_model.bin")

    def nap(self, other):
        with self._outage("sleep"):
            self.publisher.sleep(keep_weights=True)
            self.publisher.wake()

    def kill(self, other):
        self._run_until_killed(_die_half_way, other, self.random.choice(["shm", "broadcast"]))
        until(lambda: self.publisher.status().transaction is None)

    def _run_until_killed(self, send, version, *arguments):
        sender = self._forks.Process(target=send, args=(self.server.url, version.path, *arguments))
        sender.start()
        sender.join()
        assert sender.exitcode == -signal.SIGKILL
        sender.close()

    def _send(self, parts, label):
        for part in parts:
            succeeded(self.random.choice(self.bucket_senders).send(part, weight_version=label, flush_cache=False))

    def _up_to_a_refusal(self, version, label):
        """Send buckets, of which the last has a NaN. Returns those that the server still lacks."""
        parts, bad = buckets(version.tensors, 3), self.random.randint(1, 2)
        self._send(parts[:bad], label)
        *rest, (name, tensor) = parts[bad]
        reply = self.random.choice(self.bucket_senders).send([*rest, (name, _poisoned(tensor))], flush_cache=False)
        _refused(reply, 400, name)
        return parts[bad:]

    def _refuse_folder(self, folder, cause):
        """Read by the server, or by a publisher."""
        if self.random.random() < 0.5:
            _refused(self.server.post("/update_weights_from_disk", model_path=str(folder)), 400, cause)
        else:
            with pytest.raises(UpdateRefused, match=cause):
                self.random.choice(self.publishers).publish(folder)

    @contextlib.contextmanager
    def _copy(self, version):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(shutil.copytree(version.path, folder, dirs_exist_ok=True))

    @contextlib.contextmanager
    def _pause(self):
        """The block continues generation itself, since the reply to that is what differs."""
        with self._outage(mode := self.random.choice(["abort", "retract", "in_place"])):
            self.server.ok("/pause_generation", mode=mode)
            try:
                yield
            except BaseException:  # Or the load would wait for its answers.
                self.server.post("/continue_generation")
                raise

    @contextlib.contextmanager
    def _outage(self, kind):
        started = time.monotonic()
        yield
        self.outages[kind].append((started, time.monotonic()))


def _poisoned(tensor):
    return torch.full_like(tensor, torch.nan)


def _refused(reply, status, cause):
    assert reply.status_code == status and cause in reply.text, f"{reply.status_code}: {reply.text}"


@contextlib.contextmanager
def _opening(file):
    """Gives a function that returns once some process has opened the file."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init(), "rb") as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(file), IN_OPEN) >= 0
        yield lambda: select.select([events], [], [], 120)


def _die_between_buckets(url, path, count, begins):
    if begins:
        succeeded(post(url, "/begin_weight_update"))
    for part in buckets(load_file(f"{path}/model.safetensors"), 3)[:count]:
        succeeded(
            TensorSender(url, RANKS, flattened=True, by_value=True).send(
                part, weight_version="dropped", flush_cache=False
            )
        )
    os.kill(os.getpid(), signal.SIGKILL)


def _die_half_way(url, path, transport):
    sent = []

    def progress(nbytes):
        sent.append(nbytes)
        if len(sent) == 12:
            os.kill(os.getpid(), signal.SIGKILL)

    frames.MAX_ENTRIES = 2  # so that a small model takes many frames
    Publisher(url, transport, delta=False).publish(path, progress=progress)
