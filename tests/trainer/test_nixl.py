"""The direct transport on NIXL, from real gloo ranks to stand-in servers, over TCP on loopback and shared memory."""

import contextlib
import os
import signal

import pytest
import torch

from liveweights import LiveWeightsError, Publisher
from tests import toy
from tests.gather.ranks import Ranks
from tests.trainer import direct
from tests.trainer.processes import Nursery
from tests.trainer.test_direct import assert_serves, connect, succeeded
from tests.trainer.tools import big, nbytes
from tests.waiting import until

pytestmark = pytest.mark.slow

LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}


@pytest.fixture(scope="module", params=["tcp", "tcp,sm,self"])
def environment(request):
    return LOOPBACK | {"UCX_TLS": request.param}


@pytest.fixture(scope="module")
def nursery(environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        started = Nursery()
    with contextlib.closing(started):
        yield started


@pytest.fixture(scope="module")
def two(environment):
    with Ranks(2, **environment) as ranks:
        yield ranks


def test_several_buckets_reach_servers_of_two_sizes(two, start):
    servers = {tp: start(tp=tp, hidden=2048)[0] for tp in (1, 2)}
    connect(two, servers.values(), transport="nixl")
    for seed, layout in enumerate(["rows", "columns"], 1):
        weights = toy.weights(seed, 2048)
        receipt = succeeded(two.run(direct.publish, weights, seed, [layout]))
        assert receipt.sent_by_rank == pytest.approx([nbytes(weights)] * 2, rel=0.1)
        for tp, server in servers.items():
            assert_serves(server, weights, str(seed), tp)
    with Publisher(servers[1].url) as publisher:
        assert publisher.publish(weights).digest == receipt.digest


def test_a_refusal_leaves_the_old_weights_and_the_next_update_works(two, start):
    (server,) = start(tp=2)
    connect(two, [server], transport="nixl")
    weights, spoilt = toy.weights(1), toy.weights(1)
    spoilt[toy.Q][-1, -1] = torch.nan
    for case in [(direct.publish, spoilt, "never"), (direct.publish_tampered, weights, "misplaced")]:
        for error in two.run(*case):
            assert isinstance(error, LiveWeightsError) and toy.Q in str(error), error
        assert_serves(server, toy.weights(0), "default", tp=2)
    succeeded(two.run(direct.publish, weights, "1"))
    assert_serves(server, weights, "1", tp=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_the_rest_go_on_without_a_server_that_dies_or_freezes(two, start, number):
    sound, faulty = start(2, tp=2, hidden=1536)
    connect(two, [sound, faulty], transport="nixl", timeout=60, patience=15, min_servers=1)
    receipt = succeeded(two.run(direct.publish_with_fault, big(1), "sending", 0, faulty.pid, number))
    assert list(receipt.failed) == [faulty.url]
    assert_serves(sound, big(1), "never", tp=2)
    if number == signal.SIGSTOP:
        faulty.thaw()  # Its reads go on now, from buffers that the trainer has filled again.
        until(lambda: faulty.status()["transaction"] is None)
        assert_serves(faulty, big(0), "default", tp=2)
        assert not succeeded(two.run(direct.publish, big(2), "2")).failed
        assert_serves(faulty, big(2), "2", tp=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_trainer_rank_dies_or_freezes(two, start, environment, number):
    (server,) = start(tp=2, hidden=2048)
    with Ranks(2, **environment) as ranks:
        connect(ranks, [server], transport="nixl", timeout=30, patience=15)
        pid = ranks.processes[1].pid
        for pipe in ranks.pipes:
            pipe.send((direct.publish_with_fault, (toy.weights(1, 2048), "sending", 1, pid, number)))
        assert ranks.pipes[0].poll(120)
        failure, error = ranks.pipes[0].recv()
        assert isinstance(error, LiveWeightsError), failure or error
        until(lambda: server.status()["transaction"] is None)
        assert_serves(server, toy.weights(0, 2048), "default", tp=2)
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
        connect(two, [server], transport="nixl")
        succeeded(two.run(direct.publish, toy.weights(2, 2048), "2"))
    assert_serves(server, toy.weights(2, 2048), "2", tp=2)
