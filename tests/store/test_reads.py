"""Small reads made into ranges, and the spool that shares those on a node."""

import fcntl
import itertools
import os
import random
import resource
import subprocess
import sys
import tempfile
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from liveweights.errors import UpdateRefused
from liveweights.store import Store, ranges, spool
from liveweights.store.backend import Backend
from liveweights.store.log import Log
from liveweights.store.reader import Reader
from liveweights.store.spool import Spool
from tests.store.kill import killed_at
from tests.store.weights import fill, raw, weights


@pytest.mark.parametrize("seed", range(20))
def test_any_spans_get_their_bytes_with_few_ranges_in_memory(monkeypatch, seed):
    for name, value in {"RANGE_BYTES": 16, "MAX_OPEN": 4, "READ_AHEAD": 3}.items():
        monkeypatch.setattr(ranges, name, value)
    draw, held = random.Random(seed), weakref.WeakValueDictionary()
    files = {name: draw.randbytes(draw.randrange(300, 500)) for name in ("v/a", "v/b")}
    starts = [draw.randrange(450) for _ in range(100)]
    spans = [(draw.choice(list(files)), start, start + draw.choice([0, 1, 16, 40, 200])) for start in starts]

    def read(path, start, end):
        assert 0 < end - start <= 16
        held[object()] = data = np.frombuffer(files[path][start:end], np.uint8)
        return data.data

    for (path, start, end), data in zip(spans, ranges.read_spans(read, spans), strict=True):
        assert data == files[path][start:end]
        assert len(held) <= 4 + 1 + 3 + ranges.PARALLEL  # A thread may not have let go of its result yet.


def test_a_file_is_fetched_once_in_any_order_and_in_parallel(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 100)
    spans, requests = [("v/a", start, start + 10) for start in range(0, 6400, 10)], []
    random.Random(0).shuffle(spans)
    together = threading.Barrier(8, timeout=60)

    def read(path, start, end):
        requests.append((start, end))
        together.wait()
        return bytes(end - start)

    assert len(list(ranges.read_spans(read, spans))) == 640
    assert sorted(requests) == [(start, start + 100) for start in range(0, 6400, 100)]


READS_AMONG_MANY_THREADS = """
import sys, threading, time
import psutil
from liveweights.store.backend import Backend
from liveweights.store.ranges import RANGE_BYTES, read_spans
from liveweights.store.spool import Spool

def anonymous():
    return (info := psutil.Process().memory_info()).rss - info.shared

for _ in range(32):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
spans = [("file", start, start + (1 << 20)) for start in range(0, 4 * RANGE_BYTES, 1 << 20)]
for backend in (Backend(sys.argv[1], {}), Backend("memory://store", {})):
    backend.write("file", bytes(4 * RANGE_BYTES))
    with (shared := Spool(backend)).hold():
        for start in range(0, 4 * RANGE_BYTES, RANGE_BYTES):  # as another rank would have
            shared.read("file", start, start + RANGE_BYTES)
        before = anonymous()
        for _ in range(8):
            assert sum(map(len, read_spans(shared.read, spans))) == 4 * RANGE_BYTES
        print((anonymous() - before) / RANGE_BYTES)
"""


def test_reading_leaves_no_ranges_behind_in_mallocs_arenas(tmp_path):
    """A scheduler has more threads than arenas, so each new thread gets the next arena in turn."""
    env = os.environ | {"MALLOC_ARENA_MAX": "16", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", READS_AMONG_MANY_THREADS, tmp_path]
    from_a_folder, from_the_spool = map(float, subprocess.check_output(command, env=env, timeout=300).split())
    assert from_a_folder < 3 and from_the_spool < 3


class Bucket(Backend):
    """In memory, with one file. It notes each read."""

    DATA = random.Random(0).randbytes(10_000)

    def __init__(self):
        self.url, self.reads = f"memory://{uuid.uuid4().hex}", []
        super().__init__(self.url, {})
        self.write("file", self.DATA)

    def read(self, path, start=None, end=None):
        self.reads.append(start)
        return super().read(path, start, end)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"liveweights-spool-{os.getuid()}"


def read_all(bucket):
    shared = Spool(bucket)
    with shared.hold():
        return b"".join(shared.read("file", start, start + 1000) for start in range(0, 10_000, 1000))


def test_readers_share_one_fetch_and_the_last_empties_the_spool(folder):
    bucket = Bucket()
    with Spool(bucket).hold(), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read_all, [bucket] * 8)) == {bucket.DATA}
        assert len(bucket.reads) == len(list(folder.iterdir())) == 10
        assert folder.stat().st_mode & 0o777 == 0o700
    assert list(folder.iterdir()) == []


def test_the_spool_keeps_to_its_limit(folder, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 3500)
    with Spool(bucket := Bucket()).hold():
        assert read_all(bucket) == bucket.DATA
        assert 3000 < sum(file.stat().st_size for file in folder.iterdir()) <= 3500


def test_a_damaged_spool_file_is_fetched_again(folder):
    with Spool(bucket := Bucket()).hold():
        read_all(bucket)
        short, changed, *_ = folder.iterdir()
        os.truncate(short, 500)
        changed.write_bytes(changed.read_bytes()[:8] + bytes(1000))
        assert read_all(bucket) == read_all(bucket) == bucket.DATA and len(bucket.reads) == 12


def test_the_next_pull_removes_what_a_killed_one_left(folder):
    bucket, left = Bucket(), set()
    for point in itertools.count(1, 3):
        if not killed_at(point, read_all, bucket):
            break
        left.add(len(list(folder.iterdir())))
        assert read_all(bucket) == bucket.DATA and list(folder.iterdir()) == []
    assert max(left) > 5


def test_a_frozen_reader_holds_up_nobody_for_long(folder, monkeypatch):
    monkeypatch.setattr(spool, "LOCK_SECONDS", 0.1)
    with Spool(bucket := Bucket()).hold():
        read_all(bucket)
        with next(folder.iterdir()).open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            assert read_all(bucket) == bucket.DATA and len(bucket.reads) == 11


def test_a_folder_that_others_can_enter_is_left_alone(folder, caplog):
    folder.mkdir()
    folder.chmod(0o755)
    (folder / "theirs").touch()
    assert read_all(Bucket()) == Bucket.DATA
    assert [file.name for file in folder.iterdir()] == ["theirs"] and "not private" in caplog.text


def test_a_full_disk_costs_only_the_sharing(folder, caplog):
    bucket, limits = Bucket(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        data = read_all(bucket)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert data == bucket.DATA and len(bucket.reads) == 10 and "too large" in caplog.text


@pytest.mark.parametrize("file", ["manifest.json", "model.safetensors"])
def test_a_file_that_was_repaired_in_the_bucket_is_read_again(folder, file):
    bucket = Bucket()
    fill(Store(bucket.url), [0])
    chain, shared = Log(bucket).read().listed, Spool(bucket)
    sound = bucket.read(path := chain[0].path(file))
    with shared.hold():
        bucket.write(path, sound[:-1])
        with pytest.raises(UpdateRefused, match=f"{file}.* is damaged"):
            dict(Reader(bucket, shared).tensors(chain))
        bucket.write(path, sound)
        assert raw(dict(Reader(bucket, shared).tensors(chain))) == raw(weights(0))
