"""Stand-in servers that pull from a store."""

import itertools
import os
import shutil
import tempfile
import uuid

import pytest
from typer.testing import CliRunner

from liveweights import Publisher, Store, UpdateRefused
from liveweights.cli import app
from liveweights.control import follower
from liveweights.store.backend import Backend
from tests import toy
from tests.standin import StandIn
from tests.trainer.tools import stepped
from tests.waiting import until


def steps(count):
    versions = [toy.weights(1)]
    while len(versions) < count:
        versions.append(stepped(versions[-1], len(versions), share=0.05))
    return versions


def command(server, *arguments):
    return CliRunner().invoke(app, [*arguments, "--url", server.url]).output


def test_a_follower_serves_what_it_has_until_a_keyframe_gets_it_past_damage(tmp_path):
    store, versions = Store(tmp_path), steps(3)
    with StandIn(follow=str(tmp_path), follow_seconds=0.05) as server, Publisher(server.url) as publisher:
        assert "empty store" in command(server, "status")
        store.publish(versions[0], "0")
        until(lambda: publisher.status().version == "0")

        server.post("/begin_weight_update").raise_for_status()  # Holds the follower off meanwhile.
        store.publish(versions[1], "1")
        (deltas,) = tmp_path.rglob("deltas.bin")
        deltas.write_bytes(deltas.read_bytes()[:-9])
        until(lambda: "1 behind" in command(server, "status"))
        server.post("/abort_weight_update").raise_for_status()
        assert "deltas.bin" in until(lambda: publisher.status().following.error)
        assert "stuck" in command(server, "status")
        assert server.token() == toy.token(versions[0])

        store.publish(versions[2], "2", keyframe=True)
        until(lambda: publisher.status().version == "2")
        assert server.token() == toy.token(versions[2])
        until(lambda: publisher.status().following.error is None)


def test_the_pull_command_reads_a_url_and_a_label_that_was_used_before():
    url, versions = "memory://reused-label", steps(4)
    store = Store(url)
    for label, weights in zip("123", versions, strict=False):
        store.publish(weights, label)
    store.prune(keep=2)
    store.publish(versions[3], "1")
    with StandIn() as server:
        for label, index in (("1", 3), ("2", 1), ("3", 2)):
            assert f'Serving version "{label}"' in command(server, "pull", label, "--store", url)
            assert server.token() == toy.token(versions[index])
        assert server.status()["last"]["delta"]


def test_an_optional_tensor_is_not_patched_on_an_unknown_base(tmp_path):
    store, versions = Store(tmp_path), steps(2)
    for label, weights in enumerate(versions):
        store.publish(weights, label)
    with StandIn() as server, Publisher(server.url) as publisher:
        manifest = server.schedulers[0].manager.rank.served["target"].survey.manifest
        vars(manifest).update(optional=frozenset([toy.Q]), required=manifest.required - {toy.Q})
        publisher.publish(versions[0] | {toy.Q: toy.weights(2)[toy.Q]}, "0")
        assert publisher.pull("1", str(tmp_path)).delta
        assert server.token() == toy.token(versions[1])


def cut_short(file):
    """Returns a function that repairs it."""
    data = file.read_bytes()
    file.write_bytes(data[:-9])
    return lambda: file.write_bytes(data)


def add_damaged(store, folder, weights, label, file="model.safetensors"):
    before = set(folder.rglob(file))
    store.publish(weights, label, keyframe=True)
    (new,) = set(folder.rglob(file)) - before
    return cut_short(new)


@pytest.mark.parametrize("cast", ["bfloat16", "float"])
@pytest.mark.parametrize("how", ["begun again", "pruned"])
def test_a_follower_moves_on_when_other_weights_take_its_label(tmp_path, how, cast):
    old, new = ({name: getattr(t, cast)() for name, t in toy.weights(seed).items()} for seed in (1, 2))
    Store(tmp_path).publish(old, "6")
    with StandIn(follow=str(tmp_path), follow_seconds=0.05) as server, Publisher(server.url) as publisher:
        assert publisher.status().following.behind == 0
        server.post("/begin_weight_update").raise_for_status()  # Holds the follower off meanwhile.
        if how == "pruned":
            Store(tmp_path).publish(old, "7")
            Store(tmp_path).prune(keep=1)
        else:
            shutil.rmtree(tmp_path)
        Store(tmp_path).publish(new, "6")
        Store(tmp_path).prune(keep=1)
        until(lambda: (following := publisher.status().following).newest == "6" and following.behind == 1)
        server.post("/abort_weight_update").raise_for_status()
        until(lambda: publisher.status().following.behind == 0)
        assert server.token() == toy.token(toy.weights(2))
        publisher.rollback()
        assert (publisher.status().version, publisher.status().following.behind) == ("6", 1)


def test_behind_counts_later_versions_and_knows_weights_that_were_published_directly(tmp_path):
    store, versions = Store(tmp_path), steps(4)
    for label, weights in enumerate(versions):
        store.publish(weights, label)
    with StandIn(follow=str(tmp_path), follow_seconds=0.05) as server, Publisher(server.url) as publisher:
        for weights, behind in ((versions[2], 1), (toy.weights(9), 4)):
            publisher.publish(weights, "2")
            assert publisher.status().following.behind == behind
        publisher.pull("1")
        store.pin("0")
        store.prune(keep=1)
        until(lambda: publisher.status().following.behind == 1)


@pytest.mark.parametrize("file", ["model.safetensors", "manifest.json", "0*.json"])
def test_a_follower_starts_and_wakes_on_the_newest_sound_version(tmp_path, monkeypatch, file):
    store = Store(tmp_path)
    for seed in (1, 2):
        store.publish(toy.weights(seed), seed)
    add_damaged(store, tmp_path, toy.weights(3), "3")
    repair = add_damaged(store, tmp_path, toy.weights(4), "4", file)
    monkeypatch.setattr(follower, "RETRY_SECONDS", 0.2)
    with StandIn(follow=str(tmp_path), follow_seconds=0.05) as server, Publisher(server.url) as publisher:
        for _ in ("start", "wake"):
            status = publisher.status()
            assert (status.version, status.unavailable) == ("2", None) and "damaged" in status.following.error
            assert server.token() == toy.token(toy.weights(2))
            publisher.sleep()
            publisher.wake()
            until(lambda: publisher.status().unavailable is None)
        repair()
        until(lambda: publisher.status().following.error is None)
        assert (publisher.status().version, server.token()) == ("4", toy.token(toy.weights(4)))


def test_a_follower_that_writes_in_place_is_not_torn_again_by_each_retry(tmp_path, monkeypatch):
    store, reads, read = Store(tmp_path), [], Backend.read
    store.publish(toy.weights(1), "1")
    repair = add_damaged(store, tmp_path, toy.weights(2), "2")
    monkeypatch.setattr(follower, "RETRY_SECONDS", 0.05)
    with StandIn(follow=str(tmp_path), follow_seconds=0.02, staging="in_place") as server:
        monkeypatch.setattr(Backend, "read", lambda *arguments: reads.append(server.status()) or read(*arguments))
        until(lambda: len(reads) > 6)
        assert {(status["version"], status["transaction"] is None) for status in reads} == {("1", True)}
        repair()
        until(lambda: server.status()["version"] == "2")
        assert server.token() == toy.token(toy.weights(2))


def test_a_pull_by_deltas_compares_a_tied_head_that_is_stored_separately(tmp_path):
    store, versions = Store(tmp_path), steps(3)
    heads = [versions[0], versions[1], stepped(versions[2], 7), versions[2]]
    for label, (weights, head) in enumerate(zip([*versions, versions[2]], heads, strict=True)):
        store.publish(weights | {toy.HEAD: head[toy.EMBEDDING].clone()}, label)
    with StandIn() as server, Publisher(server.url) as publisher:
        publisher.pull("0", str(tmp_path))
        assert publisher.pull("1", str(tmp_path)).bytes_sent < versions[0][toy.EMBEDDING].nbytes
        with pytest.raises(UpdateRefused, match="are tied in this model, but their values differ"):
            publisher.pull("2", str(tmp_path))
        assert server.token() == toy.token(versions[1])
        assert publisher.pull("3", str(tmp_path)).delta  # Equal again, by other deltas.
        assert server.token() == toy.token(versions[2])


@pytest.mark.parametrize("route", ["/pull_weight_version", "/publish_weights"])
def test_replicas_commit_one_version_though_its_label_keeps_changing(tmp_path, monkeypatch, route):
    logs = [tmp_path / "one", tmp_path / "two"]
    for seed, log in enumerate(logs, 1):
        # In float32, so that no stored digest can vouch for what is staged.
        Store(tmp_path).publish({name: tensor.float() for name, tensor in toy.weights(seed).items()}, "6")
        (tmp_path / "log").rename(log)
    listings, names = itertools.count(), Backend.names

    def swap_then_list(backend, folder):
        (link := tmp_path / uuid.uuid4().hex).symlink_to(logs[next(listings) % 2])
        link.replace(tmp_path / "log")
        return names(backend, folder)

    monkeypatch.setattr(Backend, "names", swap_then_list)
    source = {"source": {"type": "store", "url": str(tmp_path), "version": "6"}}
    with StandIn(replicas=2) as server:
        body = source if route == "/publish_weights" else {"store": str(tmp_path)}
        server.post(route, body | {"version": "6"}).raise_for_status()
        assert [server.token(), server.token()] == [toy.token(toy.weights(1))] * 2
    assert next(listings) == 1


def test_replicas_fetch_each_file_once_and_leave_no_spool(tmp_path, monkeypatch):
    url, reads, read = f"memory://{uuid.uuid4().hex}", [], Backend.read
    for label, weights in enumerate(versions := steps(3)):
        Store(url).publish(weights, label)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Backend, "read", lambda self, path, *span: reads.append(path) or read(self, path, *span))
    with StandIn(replicas=2) as server, Publisher(server.url) as publisher:
        publisher.pull("2", url)
        assert [server.token(), server.token()] == [toy.token(versions[2])] * 2
    assert len(set(reads)) == len(reads) == 6  # Three manifests, a keyframe and two files of deltas.
    assert os.listdir(tmp_path / f"liveweights-spool-{os.getuid()}") == []


def test_a_follower_keeps_sound_weights_whose_record_is_damaged_later(tmp_path):
    store = Store(tmp_path)
    for seed in (1, 2):
        store.publish(toy.weights(seed), seed)
    with StandIn(follow=str(tmp_path), follow_seconds=0.02) as server:
        max(tmp_path.glob("log/*.json")).write_text("damaged")
        until(lambda: server.status()["following"]["error"])
        assert (server.status()["version"], server.token()) == ("2", toy.token(toy.weights(2)))


def test_the_metrics_show_a_store_that_cannot_be_read(tmp_path, monkeypatch):
    def unreachable(url):
        raise OSError("The store is unreachable.")

    def gauges():
        values = {sample.name: sample.value for each in server.service.collector().collect() for sample in each.samples}
        return values["liveweights_versions_behind"], values["liveweights_follower_stuck"]

    Store(tmp_path).publish(toy.weights(1), "1")
    with StandIn(follow=str(tmp_path), follow_seconds=0.02) as server:
        assert gauges() == (0, 0)
        with monkeypatch.context() as patch:
            patch.setattr(follower, "open_log", unreachable)
            until(lambda: gauges() == (0, 1))
        until(lambda: gauges() == (0, 0))
