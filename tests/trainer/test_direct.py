"""Shard to shard, from real gloo ranks to stand-in servers. What they generate is compared with a cold start."""

import os
import signal

import pytest
import torch

from liveweights import LiveWeightsError, Publisher
from liveweights.errors import Kind
from tests import toy
from tests.gather.ranks import Ranks
from tests.trainer import direct
from tests.trainer.tools import big, nbytes, stepped
from tests.waiting import until

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


def connect(ranks, servers, **options):
    ranks.run(direct.connect, [server.url for server in servers], options)


def succeeded(receipts):
    assert not any(isinstance(receipt, Exception) for receipt in receipts), receipts
    assert all(receipt == receipts[0] for receipt in receipts)
    return receipts[0]


def assert_serves(server, weights, version, tp=1, kind="plain", replicas=1):
    assert {server.token() for _ in range(replicas)} == {toy.token(weights, kind, tp)}
    assert server.status()["version"] == version


@pytest.mark.parametrize("layout", ["rows", "columns", "copies"])
def test_each_rank_sends_and_gets_its_share(two, start, layout):
    (server,) = start(tp=2, hidden=256)
    connect(two, [server])
    for seed in (1, 2):
        weights = toy.weights(seed, 256)
        receipt = succeeded(two.run(direct.publish, weights, seed, [layout]))
        assert_serves(server, weights, str(seed), tp=2)
        assert receipt.sent_by_rank == pytest.approx([nbytes(weights) / 2] * 2, rel=0.1)
        assert receipt.received_by_rank == pytest.approx([nbytes(weights) / 2] * 2, rel=0.1)
    with Publisher(server.url) as publisher:
        assert publisher.publish(weights).digest == receipt.digest


@slow
@pytest.mark.parametrize("layout", [["rows"], ["copies", "rows"], ["rows", "columns"], ["rows", "rows"]], ids="-".join)
def test_meshes_to_servers_of_several_sizes(four, start, layout):
    sizes = [(1, 1), (4, 1), (2, 2)]
    servers = [start(tp=tp, replicas=replicas, hidden=24)[0] for tp, replicas in sizes]
    connect(four, servers)
    weights = toy.weights(1, 24)
    receipt = succeeded(four.run(direct.publish, weights, "1", layout))
    assert len(receipt.received_by_rank) == 9 and all(receipt.sent_by_rank)
    for server, (tp, replicas) in zip(servers, sizes, strict=True):
        assert_serves(server, weights, "1", tp, replicas=replicas)


@slow
def test_uneven_and_empty_shards(four, start):
    (server,) = start(hidden=6)  # Of three rows the last rank holds none, and of six too.
    connect(four, [server])
    succeeded(four.run(direct.publish, toy.weights(1, 6), "1"))
    assert_serves(server, toy.weights(1, 6), "1")


def test_several_buckets_are_cast_on_the_way_and_can_be_rolled_back(two, start):
    (server,) = start(tp=2, hidden=2048, shadow="journal")
    connect(two, [server])
    weights = toy.weights(1, 2048)
    succeeded(two.run(direct.publish, {name: tensor.float() for name, tensor in weights.items()}, "1"))
    assert_serves(server, weights, "1", tp=2)
    server.post("/rollback_weights").raise_for_status()
    assert_serves(server, toy.weights(0, 2048), "default", tp=2)


@pytest.mark.parametrize("kind", ["derived", "repacked"])
def test_ranks_take_turns_where_the_server_needs_whole_tensors(two, start, kind):
    (server,) = start(tp=2, kind=kind)
    connect(two, [server])
    assert all(succeeded(two.run(direct.publish, toy.weights(1), "1")).sent_by_rank)
    assert_serves(server, toy.weights(1), "1", 2, kind)


def test_a_partial_update_and_one_after_a_sleep(two, start):
    (server,) = start(tp=2)
    connect(two, [server])
    part = {toy.Q: toy.weights(1)[toy.Q]}
    assert {error.kind for error in two.run(direct.publish, part, "1")} == {Kind.INCOMPLETE}
    succeeded(two.run(direct.publish, part, "1", ["rows"], {"partial": True}))
    assert_serves(server, toy.weights(0) | part, "1", tp=2)
    for path in ("/release_memory_occupation", "/resume_memory_occupation"):
        server.post(path).raise_for_status()
    succeeded(two.run(direct.publish, toy.weights(2), "2"))
    assert_serves(server, toy.weights(2), "2", tp=2)


def test_deltas_of_each_ranks_shards_go_only_to_servers_on_their_base(two, start):
    servers = start(2, tp=2, hidden=256)
    connect(two, servers, delta=True)
    weights = toy.weights(1, 256)
    assert not succeeded(two.run(direct.publish, weights, "1", ["columns"])).delta
    receipt = succeeded(two.run(direct.publish, weights := stepped(weights, 2), "2", ["columns"]))
    assert receipt.delta and receipt.bytes_sent < 0.1 * nbytes(weights)
    servers[1].post("/rollback_weights").raise_for_status()
    receipt = succeeded(two.run(direct.publish, weights := stepped(weights, 3), "3", ["columns"]))
    assert sum(receipt.received_by_rank[:2]) < 0.1 * nbytes(weights) < sum(receipt.received_by_rank[2:])
    for server in servers:
        assert_serves(server, weights, "3", tp=2)


@pytest.mark.parametrize(("node", "tp", "is_direct"), [("far", 2, True), ("far", 1, False), (None, 2, False)])
def test_auto_sends_shards_where_that_spares_a_link(two, start, node, tp, is_direct):
    (server,) = start(tp=tp, node=node)
    connect(two, [server], transport="auto")
    for seed in (1, 2):
        assert all(succeeded(two.run(direct.publish, toy.weights(seed), seed)).sent_by_rank) == is_direct
        assert_serves(server, toy.weights(seed), str(seed), tp)


def test_one_process_and_an_iterator(start):
    (server,) = start(tp=2)
    with Publisher(server.url, "direct") as publisher:
        assert max(publisher.publish(toy.weights(1), "1").received_by_rank) < 0.7 * nbytes(toy.weights(1))
        assert_serves(server, toy.weights(1), "1", tp=2)
        publisher.publish(iter(toy.weights(2).items()), "2")
        assert_serves(server, toy.weights(2), "2", tp=2)


def test_a_wrong_piece_is_refused_by_name(two, start):
    (server,) = start(tp=2)
    connect(two, [server])
    weights, spoilt = toy.weights(1), toy.weights(1)
    spoilt[toy.Q][-1, -1] = torch.nan
    cases = [(direct.publish_boxes, weights, fault) for fault in ("missing", "twice", "overlapping", "outside")]
    cases += [(direct.publish_tampered, weights, fault) for fault in ("missing", "twice", "misplaced")]
    for case in [*cases, (direct.publish_swapped, weights), (direct.publish, spoilt, "never")]:
        for error in two.run(*case):
            assert isinstance(error, LiveWeightsError) and toy.Q in str(error), (case[0], case[2:], error)
        assert_serves(server, toy.weights(0), "default", tp=2)
    succeeded(two.run(direct.publish_boxes, weights, None))
    assert_serves(server, weights, "boxes", tp=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=slow)], ids=lambda n: n.name)
@pytest.mark.parametrize("phase", ["sending", *(pytest.param(p, marks=slow) for p in direct.PHASES if p != "sending")])
def test_a_server_dies_or_freezes(two, start, phase, number):
    sound, faulty = start(2, tp=2, hidden=1536)
    connect(two, [sound, faulty], timeout=12, patience=2)
    for error in two.run(direct.publish_with_fault, big(1), phase, 0, faulty.pid, number, seconds=40):
        assert isinstance(error, LiveWeightsError) and faulty.url in str(error), error
    assert_serves(sound, big(0), "default", tp=2)
    if number == signal.SIGSTOP:
        faulty.thaw()
        assert_serves(faulty, big(0), "default", tp=2)
    else:
        connect(two, [sound, faulty], min_servers=1)
    succeeded(two.run(direct.publish, big(2), "2"))
    for server in [sound, faulty][: 1 + (number == signal.SIGSTOP)]:
        assert_serves(server, big(2), "2", tp=2)


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda n: n.name)
def test_the_rest_go_on_without_a_server(two, start, number):
    sound, faulty = start(2, tp=2, hidden=1536)
    connect(two, [sound, faulty], timeout=12, patience=2, min_servers=1)
    receipt = succeeded(two.run(direct.publish_with_fault, big(1), "begun", 0, faulty.pid, number, seconds=40))
    assert list(receipt.failed) == [faulty.url]
    assert_serves(sound, big(1), "never", tp=2)


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda n: n.name)
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("phase", direct.PHASES)
def test_a_trainer_rank_dies_or_freezes(two, start, phase, rank, number):
    (server,) = start(tp=2)
    with Ranks(2) as ranks:
        connect(ranks, [server], timeout=3)
        pid, alive = ranks.processes[rank].pid, ranks.pipes[1 - rank]
        for pipe in ranks.pipes:
            pipe.send((direct.publish_with_fault, (toy.weights(1), phase, rank, pid, number)))
        assert alive.poll(30)
        failure, error = alive.recv()
        assert isinstance(error, LiveWeightsError), failure or error
        until(lambda: server.status()["transaction"] is None)
        assert_serves(server, toy.weights(0), "default", tp=2)
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
            assert ranks.pipes[rank].poll(30)
            assert isinstance(ranks.pipes[rank].recv()[1], LiveWeightsError)
            assert_serves(server, toy.weights(0), "default", tp=2)
        else:
            connect(ranks := two, [server])
        succeeded(ranks.run(direct.publish, toy.weights(2), "2"))
    assert_serves(server, toy.weights(2), "2", tp=2)
