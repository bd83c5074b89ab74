"""Pulls from a bucket, from a store that is damaged or being pruned, and from slime's folders."""

import collections
import copy
import itertools
import json
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from safetensors.torch import load_file

from liveweights import Store, UpdateRefused
from tests.server.harness import Server
from tests.store import s3
from tests.store.weights import raw
from tests.trainer.tools import stepped
from tests.waiting import until


@pytest.fixture(scope="module")
def proxy(s3_options):
    with s3.Proxy(s3_options) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def ranks(a, proxy):
    """A TP 2 server, which reaches the bucket through the proxy."""
    with Server(a, "--tp-size=2", env=s3.environment(proxy.options)) as server:
        yield server


def history(first, count):
    return list(itertools.accumulate(range(1, count), stepped, initial=first))


def stored(s3_options, versions):
    store = Store(url := f"s3://weights/{uuid.uuid4().hex}", s3_options)
    for label, tensors in enumerate(versions):
        store.publish(tensors, label)
    return url, store


def test_two_ranks_fetch_each_range_once_and_read_the_log_once(ranks, s3_options, proxy, b):
    url, _ = stored(s3_options, versions := history(b.tensors, 3))
    expected = {"1": {"model.safetensors": 1, "deltas.bin": 1}, "2": {"deltas.bin": 1}}
    with ranks.publisher() as publisher:
        for label, ranges in expected.items():
            proxy.take()
            assert publisher.pull(label, url).delta == (label == "2")
            requests = proxy.take()
            assert collections.Counter(each.target.rpartition("/")[2] for each in requests if each.range) == ranges
            assert len(set(requests)) == len(requests) <= 13
            assert publisher.verify(versions[int(label)]) == []


@pytest.mark.parametrize("lost", ["the base's manifest", "the deltas"])
def test_a_rank_that_cannot_take_the_deltas_gets_to_the_same_version(ranks, s3_options, proxy, b, monkeypatch, lost):
    versions, attempts = history(b.tensors, 2), itertools.count()
    url, store = stored(s3_options, versions[:1])
    store.publish(versions[1], "1", keyframe=True)
    with ranks.publisher(timeout=30) as publisher:
        proxy.take()
        publisher.pull("0", url)
        (manifest,) = {each.target for each in proxy.take() if each.target.endswith("manifest.json")}
        file = "deltas.bin" if lost == "the deltas" else manifest

        def only_the_first(request):
            return request.method == "GET" and request.target.endswith(file) and next(attempts) == 0

        monkeypatch.setattr(proxy, "denies", only_the_first)
        assert publisher.pull("1", url).version == "1"
        assert publisher.verify(versions[1]) == []
    # One rank was denied and read the keyframe, and the other took the deltas.
    assert {"model.safetensors", "deltas.bin"} <= {each.target.rpartition("/")[2] for each in proxy.take()}


def test_every_pull_beside_a_pruning_writer_gets_an_answer(ranks, b, tmp_path):
    """Two labels go round four sets of weights, so a label keeps changing its meaning."""
    store, versions, stop = Store(tmp_path, keyframe_every=2), history(b.tensors, 4), threading.Event()
    store.publish(versions[0], 0)

    def write():
        for step in itertools.takewhile(lambda _: not stop.wait(0.02), itertools.count(1)):
            store.publish(versions[step % 4], step % 2)
            store.prune(keep=1)

    served, outcomes = None, collections.Counter()
    with ThreadPoolExecutor(1) as pool, ranks.publisher(timeout=60) as publisher:
        writer = pool.submit(write)
        try:
            while outcomes.total() < 40 or (not served and outcomes.total() < 400):
                try:
                    label = publisher.pull(store=str(tmp_path)).version
                    (served,) = [each for each in versions[int(label) :: 2] if publisher.verify(each) == []]
                    outcomes["served"] += 1
                except UpdateRefused as error:
                    assert error.kind == "store" and (not served or publisher.verify(served) == [])
                    outcomes["refused"] += 1
        finally:
            stop.set()
        writer.result()
    print(outcomes)
    assert served


def test_a_config_is_compared_only_if_it_was_published_with_the_version(ranks, b, tmp_path):
    config = json.loads(Path(b.path, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    store = Store(url := str(tmp_path / "store"))
    store.publish(b.tensors, "other", files=tmp_path)
    store.publish(b.tensors, "inherited")
    store.publish(b.path, "same")
    with ranks.publisher() as publisher:
        with pytest.raises(UpdateRefused, match=r"rms_norm_eps.* got 0\.5"):
            publisher.pull("other", url)
        assert [publisher.pull(label, url).version for label in ("inherited", "same")] == ["inherited", "same"]
        shutil.rmtree(tmp_path / "store/files")
        assert publisher.pull("same", url).version == "same"


def test_a_follower_of_a_bucket_serves_the_newest_sound_version(a, b, s3_options):
    url, store = stored(s3_options, (versions := history(b.tensors, 4))[:2])
    files = fsspec.filesystem("s3", **s3_options, use_listings_cache=False)
    sound = set(files.find(url))
    store.publish(versions[2], "2")
    (deltas,) = [file for file in set(files.find(url)) - sound if file.endswith("deltas.bin")]
    files.pipe_file(deltas, files.cat_file(deltas)[:-9])

    env = s3.environment(s3_options) | {"LIVEWEIGHTS_FOLLOW": url, "LIVEWEIGHTS_FOLLOW_SECONDS": "0.1"}
    with Server(a, "--enable-memory-saver", env=env) as server, server.publisher() as publisher:
        for _ in ("start", "wake"):
            assert server.generate()["meta_info"]["weight_version"] == "1"
            assert publisher.verify(versions[1]) == []
            following = publisher.status().following
            assert (following.newest, following.behind) == ("2", 1) and deltas in following.error
            publisher.sleep()
            publisher.wake()
            until(lambda: publisher.status().unavailable is None)

        store.publish(versions[3], "3", keyframe=True)
        until(lambda: publisher.status().following.error is None)
        assert publisher.status().version == "3" and publisher.verify(versions[3]) == []

        files.rm(url, recursive=True)
        Store(url, s3_options).publish(a.tensors, "3")
        until(lambda: publisher.verify(a.tensors) == [])


@pytest.mark.slow
def test_slimes_version_0_is_the_revision_that_the_server_started_on(a, b, tmp_path):
    repository = tmp_path / "hub/models--nobody--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, version, commit in (("main", b, "b" * 40), ("older", a, "a" * 40)):
        shutil.copytree(version.path, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    start = copy.copy(a)
    start.path = "nobody/tiny"
    with Server(
        start, "--revision=older", env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    ) as server:
        local = tmp_path / "local"
        server.ok("/pull_weights", source_dir=str(tmp_path), local_checkpoint_dir=str(local), target_version=0)
    assert raw(load_file(local / "model.safetensors")) == raw(a.tensors)
