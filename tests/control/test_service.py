"""Orders of calls and failures that are hard to bring about in a real server."""

import asyncio
import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import pytest
from safetensors.torch import save_file

from liveweights import Conflict, Publisher, ServerUnavailable, Store, UpdateRefused, ops, protocol
from liveweights.core.tensors import buckets_of
from liveweights.worker.sources import Sources
from tests import toy
from tests.standin import StandIn
from tests.waiting import until


@pytest.fixture
def folder(tmp_path):
    save_file(toy.weights(1), tmp_path / "model.safetensors")
    return str(tmp_path)


def fail(*arguments):
    raise OSError("injected")


def spoil_a_session(server):
    server.post("/begin_weight_update").raise_for_status()
    assert server.post("/update_weights_from_disk", {"model_path": __file__}).status_code == 400


def test_a_failed_session_outlasts_another_publisher(folder):
    with StandIn() as server, Publisher(server.url) as publisher:
        spoil_a_session(server)
        publisher.publish(toy.weights(2))
        assert server.post("/update_weights_from_disk", {"model_path": folder}).is_client_error
        assert "is over" in server.post("/end_weight_update").text
        assert server.token() == toy.token(toy.weights(2))
        assert server.status()["transaction"] is None


def test_a_failed_session_does_not_stop_a_follower(tmp_path):
    store = Store(tmp_path)
    store.publish(toy.weights(1), "1")
    with StandIn(follow=str(tmp_path), follow_seconds=0.05) as server:
        spoil_a_session(server)
        store.publish(toy.weights(2), "2")
        until(lambda: server.status()["version"] == "2")
        assert server.token() == toy.token(toy.weights(2))


def test_a_transaction_id_serves_once(folder):
    request = {"source": {"type": "disk", "path": folder}, "transaction": "t"}
    with StandIn() as server:
        assert [server.post("/publish_weights", request).status_code for _ in range(2)] == [200, 409]


def test_a_release_drops_a_transaction_that_began_while_it_waited(folder):
    async def race(service):
        await service.sleep(protocol.Sleep(keep_weights=True))
        request = protocol.Publish(source=protocol.DiskSource(path=folder), commit=False)
        await asyncio.gather(
            service.wake(protocol.Wake()),
            service.coordinator.publish(request),
            service.sleep(protocol.Sleep(keep_weights=True)),
        )
        return await service.status()

    with StandIn() as server:
        server.status()
        status = asyncio.run(race(server.service))
        assert (status.weights, status.transaction) == ("released", None)


def test_a_release_that_failed_on_one_replica_can_be_repeated(monkeypatch):
    with StandIn(replicas=2) as server:
        ranks = [scheduler.manager.rank for scheduler in server.schedulers]
        with monkeypatch.context() as patch:
            patch.setattr(ranks[1], "stash", fail)
            assert "injected" in server.post("/release_memory_occupation").text
        assert server.generate().status_code == 503
        server.post("/release_memory_occupation").raise_for_status()
        assert [rank.state([], []).weights for rank in ranks] == ["released"] * 2


def test_a_failure_after_the_commit_is_no_refusal(monkeypatch):
    with StandIn() as server, Publisher(server.url) as publisher:
        monkeypatch.setattr(server.schedulers[0], "switched", fail)
        assert publisher.publish(toy.weights(1), "1").version == "1"
        assert server.token() == toy.token(toy.weights(1))


def test_a_get_takes_its_fields_from_the_query():
    with StandIn() as server:
        assert "no draft" in httpx.get(f"{server.url}/weight_digests?role=draft", trust_env=False).text


def test_a_partial_update_does_not_bring_back_what_was_rolled_back():
    with StandIn() as one, StandIn() as other, Publisher([one.url, other.url], delta=True, min_servers=1) as publisher:
        publisher.publish(toy.weights(1), "1")
        absent = publisher.servers.pop()
        publisher.rollback()
        publisher.servers.append(absent)
        change = {toy.NORM: toy.weights(2)[toy.NORM]}
        assert list(publisher.publish(change, "2", partial=True).failed) == [other.url]
        assert one.token() == toy.token(toy.weights(0) | change)


def test_a_new_publisher_does_not_guess_which_update_was_last():
    with StandIn() as one, StandIn() as other:
        for seed, urls in ((1, [one.url, other.url]), (2, [other.url])):
            with Publisher(urls) as publisher:
                publisher.publish(toy.weights(seed), str(seed))
        with Publisher([one.url, other.url]) as publisher, pytest.raises(Conflict, match="differ in their last"):
            publisher.rollback()
        assert [server.status()["version"] for server in (one, other)] == ["1", "2"]


@pytest.mark.parametrize("poison", [1.0, float("nan")])
def test_the_senders_memory_is_let_go_without_a_collection(poison, monkeypatch):
    held = []

    def receive(*arguments, **options):
        tensor = toy.weights(1)[toy.NORM] * poison
        held.append(weakref.ref(tensor.untyped_storage()))
        return [(toy.NORM, tensor)]

    monkeypatch.setattr("liveweights.transport.tensor.receive", receive)
    with StandIn() as server:
        server.status()
        gc.disable()
        try:
            with contextlib.suppress(UpdateRefused):
                asyncio.run(server.service.stock.bucket(ops.TensorSource([b""], None), None, ops.Commit(), ""))
            until(lambda: held[0]() is None, 20)
        finally:
            gc.enable()


@pytest.mark.parametrize("point", ["before its last bucket", "after it"])
def test_an_update_that_ran_out_of_time_reaches_no_later_one(point, folder, monkeypatch):
    disk_answers = threading.Event()

    def stalled(tensors):
        disk_answers.wait(120 * (point != "after it"))
        yield from buckets_of(tensors)
        disk_answers.wait(120)

    monkeypatch.setattr("liveweights.transport.disk.buckets_of", stalled)
    with StandIn(operation_timeout=3.0) as server, Publisher(server.url) as publisher:
        with pytest.raises(ServerUnavailable, match="No scheduler answered"):
            publisher.servers[0].call("/publish_weights", {"source": {"type": "disk", "path": folder}}, dict)
        for call in (lambda: publisher.publish(toy.weights(2)), publisher.sleep):
            with pytest.raises(Conflict, match="ran out of time"):
                call()
        disk_answers.set()
        until(lambda: not server.schedulers[0].manager.tasks.pending)
        assert server.token() == toy.token(toy.weights(0))
        publisher.publish(toy.weights(2))
        assert server.token() == toy.token(toy.weights(2))


def test_a_release_gives_up_at_its_deadline():
    with StandIn(drain_timeout=0.2) as server, ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.generate, 10**6)
        until(lambda: server.schedulers[0].running)
        response = server.post("/release_memory_occupation")
        assert (response.status_code, "1 requests are still running" in response.text) == (409, True)
        assert server.token() == toy.token(toy.weights(0))
        server.link.abort_all()
        assert running.result().status_code == 200


def test_a_release_that_can_free_nothing_says_so(monkeypatch):
    monkeypatch.setattr("tests.scheduler.Scheduler.frees", frozenset())
    monkeypatch.setattr("tests.scheduler.Scheduler.pause", lambda *_: None)
    with StandIn() as server, Publisher(server.url) as publisher:
        assert "Nothing was freed: start with --enable-memory-saver" in publisher.sleep()
        assert not publisher.status().frees_memory
        publisher.wake()
        assert server.token() == toy.token(toy.weights(0))


@pytest.mark.parametrize("form", [dict, lambda weights: iter(weights.items())], ids=["a state dict", "an iterator"])
def test_a_publisher_may_send_a_tied_head_but_not_another(form):
    weights = toy.weights(1)
    with StandIn() as server, Publisher(server.url) as publisher:
        with pytest.raises(UpdateRefused, match="are tied"):
            publisher.publish(form(weights | {toy.HEAD: -weights[toy.EMBEDDING]}))
        publisher.publish(form(weights | {toy.HEAD: weights[toy.EMBEDDING].clone()}))
        assert server.token() == toy.token(weights)


def test_a_request_without_aliases_takes_no_tied_head(tmp_path):
    save_file(toy.weights(1) | {toy.HEAD: toy.weights(2)[toy.EMBEDDING]}, tmp_path / "model.safetensors")
    with StandIn() as server:
        response = server.post(
            "/publish_weights", {"source": {"type": "disk", "path": str(tmp_path)}, "aliases": False}
        )
        assert (response.status_code, toy.HEAD in response.text) == (400, True)


@contextlib.contextmanager
def overtaken_call(server):
    """A call that the schedulers answer before the block, and that ends after it, as with a slow last replica."""
    call, answered, overtaken = server.link.call, threading.Event(), threading.Event()

    async def slow(requested):
        server.link.call = call
        outcomes = await call(requested)
        answered.set()
        await asyncio.to_thread(overtaken.wait, 60)
        return outcomes

    server.status()
    server.link.call = slow
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(server.post, "/weight_manifest")
        assert answered.wait(60)
        yield
        overtaken.set()
        reading.result().raise_for_status()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_late_answer_does_not_bring_an_older_state_back(replicas):
    with StandIn(replicas=replicas) as server, Publisher(server.url) as publisher:
        with overtaken_call(server):
            publisher.publish(toy.weights(1), "1")
        assert server.status()["version"] == "1"
        publisher.sleep(keep_weights=True)
        with overtaken_call(server):
            publisher.wake()
        assert server.token() == toy.token(toy.weights(1))


@contextlib.contextmanager
def brief_operations(server):
    replicas, settings = server.service.replicas, server.service.replicas.settings
    replicas.settings = msgspec.structs.replace(settings, operation_timeout=0.5)
    yield
    replicas.settings = settings


@pytest.mark.parametrize(("kind", "seed", "label"), [("commit", 1, "1"), ("rollback", 0, "default")])
def test_an_operation_that_ends_after_its_timeout_is_reported(folder, kind, seed, label):
    with StandIn() as server, Publisher(server.url) as publisher:
        publisher.publish(toy.weights(2), "2")
        path, body, thawed = "/rollback_weights", {}, threading.Event()
        if kind == "commit":
            path, body = "/commit_weight_update", {"transaction": "late"}
            vote = {"source": {"type": "disk", "path": folder}, "version": "1", "commit": False}
            server.post("/publish_weights", vote | body).raise_for_status()
        server.schedulers[0].tell(lambda: thawed.wait(60))
        with brief_operations(server):
            assert "No scheduler answered" in server.post(path, body).text
        thawed.set()
        until(lambda: server.status()["version"] == label, 30)
        assert server.token() == toy.token(toy.weights(seed))
        assert publisher.status().last.version == label
        assert [(event.kind, event.version) for event in publisher.history()][-1] == (kind, label)


def test_damage_that_shows_after_the_timeout_ends_the_running_requests(monkeypatch):
    written, disk_answers, stage = threading.Event(), threading.Event(), Sources.stage
    monkeypatch.setattr(Sources, "stage", lambda *arguments: (stage(*arguments), written.set(), disk_answers.wait(60)))
    with StandIn(staging="in_place", operation_timeout=3.0) as server, ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.generate, 10**6)
        until(lambda: server.schedulers[0].running)
        with Publisher(server.url) as publisher, pytest.raises(ServerUnavailable, match="No scheduler answered"):
            publisher.publish(toy.weights(1))
        assert written.wait(60)
        disk_answers.set()
        assert running.result(30).json()["meta_info"]["finish_reason"]["type"] != "length"
        assert server.status()["weights"] == "damaged"
