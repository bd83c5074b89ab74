"""The NIXL engine between real processes on loopback: ranks 0 and 1 send, and rank 2 receives."""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
import uuid
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from liveweights.core.pages import ALIGNMENT
from liveweights.errors import UpdateRefused
from liveweights.transport import nixl
from liveweights.transport.groups import Group, GroupBroken
from liveweights.transport.threads import never
from tests.gather.ranks import Ranks
from tests.waiting import until

SIZE = 1 << 20
RECEIVER = 2


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3, UCX_NET_DEVICES="lo") as ranks:
        yield ranks


def _open(links, size=SIZE):
    """The engine, its buffers, and every rank's process id."""
    os.environ["UCX_TLS"] = links
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, (uuid.uuid4().hex, os.getpid()))
    store = dist.PrefixStore(found[0][0], dist.distributed_c10d._get_default_store().clone())
    group = Group(name="test", backend=None, store=store, device=torch.device("cpu"), release=bool)
    buffers = [torch.zeros(size, dtype=torch.uint8) for _ in range(1 if dist.get_rank() == RECEIVER else 2)]
    return nixl.Nixl(group, dist.get_rank(), buffers), buffers, [pid for _, pid in found]


def _close(engine, buffers):
    """Whether the buffers are freed once their owner has let go of them."""
    watched = [weakref.ref(buffer.untyped_storage()) for buffer in buffers]
    buffers.clear()
    engine.close()
    until(lambda: "liveweights-nixl" not in [thread.name for thread in threading.enumerate()])
    vars(engine).clear()
    gc.collect()
    return all(each() is None for each in watched)


def _message(sender, number):
    size = random.Random(f"{sender} {number}").choice([1, 63, 4097, SIZE // 2, SIZE])
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(sender + 2 * number))


def _exchange(engine, buffers, rounds):
    rank, waits = dist.get_rank(), []
    for number in range(rounds):
        if rank == RECEIVER:
            got = []
            for batch in engine.receive([0, 1], 60, never):
                for sender, data in batch.items():
                    assert data.untyped_storage().data_ptr() == buffers[0].data_ptr()
                    assert data.storage_offset() % ALIGNMENT == 0 and torch.equal(data, _message(sender, number))
                got += batch
            assert sorted(got) == [0, 1]
            continue
        if len(waits) == 2:
            waits.pop(0)(60, never)
        data = _message(rank, number)
        waits.append(engine.send({RECEIVER: buffers[number % 2][: len(data)].copy_(data)}))
    for wait in waits:
        wait(60, never)


def _stream(links):
    engine, buffers, _ = _open(links)
    _exchange(engine, buffers, 30)
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    return listening <= {"127.0.0.1"}, _close(engine, buffers)


@pytest.mark.parametrize("links", ["tcp", pytest.param("tcp,sm,self", marks=pytest.mark.slow)])
def test_messages_arrive_whole_and_in_order(ranks, links):
    assert ranks.run(_stream, links) == [(True, True)] * 3


def _failure(call):
    try:
        call()
    except GroupBroken as error:
        return str(error)


def _stop_sender(how):
    """Rank 1 offers more than sockets hold, and is stopped or killed before it is read."""
    engine, buffers, pids = _open("tcp", 32 * SIZE)
    _exchange(engine, buffers, 1)
    if dist.get_rank() == 1:
        engine.send({RECEIVER: buffers[0].fill_(7)})
        until(lambda: not engine._agent._notes)
    # Not a barrier, which rank 0 could still be in when rank 1 is killed.
    dist.gather_object(None, [None] * 3 if dist.get_rank() == RECEIVER else None, RECEIVER)
    if dist.get_rank() != RECEIVER:
        if how == signal.SIGSTOP:
            dist.barrier()
        elif dist.get_rank() == 1:
            time.sleep(60)
        return _close(engine, buffers)
    until(lambda: engine._agent.expect([1]) or engine._agent.offers)
    os.kill(pids[1], how)
    try:
        error = _failure(lambda: next(engine.receive([1], 2 if how == signal.SIGSTOP else 60, never)))
        address, is_freed = buffers[0].data_ptr(), _close(engine, buffers)
    finally:
        if how == signal.SIGSTOP:
            os.kill(pids[1], signal.SIGCONT)
    if how != signal.SIGSTOP:
        return error, is_freed
    # NIXL would go on with the read by itself over RDMA. Over TCP it needs this rank to poll.
    fresh, agent = [torch.zeros(32 * SIZE, dtype=torch.uint8) for _ in range(3)], nixl._abandoned[-1]
    until(lambda: agent._nixl.check_xfer_state(*agent._transfers.values()) == "DONE")
    dist.barrier()
    return error, is_freed, set(ctypes.string_at(address, 32 * SIZE)[::4096]), any(each.any() for each in fresh)


def test_a_read_that_timed_out_lands_in_a_buffer_that_is_kept_for_it(ranks):
    assert ranks.run(_stop_sender, signal.SIGSTOP)[RECEIVER] == (
        "Waited 2 s for rank 1 of the group.",
        False,
        {7},
        False,
    )


def _stop_receiver():
    engine, buffers, pids = _open("tcp")
    _exchange(engine, buffers, 1)
    dist.barrier()
    error = None
    if dist.get_rank() == 1:
        os.kill(pids[RECEIVER], signal.SIGSTOP)
        try:
            error = _failure(lambda: engine.send({RECEIVER: buffers[0]})(1, never))
            is_freed = _close(engine, buffers)
        finally:
            os.kill(pids[RECEIVER], signal.SIGCONT)
    dist.barrier()
    return error, is_freed if error else _close(engine, buffers)


@pytest.mark.slow
def test_a_sender_that_timed_out_keeps_its_buffers(ranks):
    assert ranks.run(_stop_receiver) == [(None, True), ("Waited 1 s for rank 2 of the group.", False), (None, True)]


def _give_up():
    engine, buffers, _ = _open("tcp")
    _exchange(engine, buffers, 1)
    wait = None if dist.get_rank() == RECEIVER else engine.send({RECEIVER: buffers[0]})
    dist.barrier()
    error = wait and _failure(lambda: wait(60, never))
    return error, _close(engine, buffers)


@pytest.mark.slow
def test_a_receiver_that_gives_up_frees_its_senders_at_once(ranks):
    assert ranks.run(_give_up) == [("Rank 2 of the group has died or given up.", True)] * 2 + [(None, True)]


def _cancel():
    engine, buffers, _ = _open("tcp")
    return _failure(lambda: next(engine.receive([(dist.get_rank() + 1) % 3], 60, lambda: True))), _close(
        engine, buffers
    )


@pytest.mark.slow
def test_a_wait_can_be_cancelled(ranks):
    assert ranks.run(_cancel) == [("The update was aborted.", True)] * 3


@pytest.mark.slow
def test_a_killed_sender_is_noticed():
    with Ranks(3, UCX_NET_DEVICES="lo") as ranks:
        assert ranks.run(_stop_sender, signal.SIGKILL)[1:] == [
            "died",
            ("Rank 1 of the group has died or given up.", True),
        ]


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(UpdateRefused, match=r"liveweights\[nixl\]"):
        nixl.Nixl(None, 0, [])
