"""Groups, and senders that never come, fall silent or die."""

import contextlib
import socket
import subprocess
import sys

import psutil
import pytest
from torch.distributed import TCPStore

from tests.server.harness import ROOT
from tests.server.senders import HOST, buckets, post_later, transaction
from tests.server.stock import accepted, connect, each_layout, each_tp, norm, ranks, refused, side_by_side
from tests.waiting import until

INIT, DESTROY = "/init_weights_update_group", "/destroy_weights_update_group"


def init_request(server, port, **fields):
    request = {"master_address": HOST, "master_port": port, "rank_offset": 1, "world_size": ranks(server) + 1}
    return request | {"group_name": "trainer", "backend": "gloo"} | fields


def assert_generation_goes_on(server, reply):
    """A generation that the call held up would end only after it."""
    server.generate(1)
    assert not reply.done()


@each_layout
def test_several_groups_at_once(server, a, b):
    with contextlib.ExitStack() as stack:
        senders = [stack.enter_context(connect(server, "broadcast", name=f"stage-{stage}")) for stage in range(3)]
        assert server.status()["groups"] == ["stage-0", "stage-1", "stage-2"]

        def send_together(version):
            parts = zip(senders, buckets(version.tensors, 3), strict=True)
            for reply in server.pool.map(lambda part: part[0].send(part[1], weight_version=version.label), parts):
                accepted(reply)

        send_together(b)
        server.assert_serves(b)
        with transaction(server.url):
            send_together(a)
        server.assert_serves(a)
        senders[1].close()
        assert server.status()["groups"] == ["stage-0", "stage-2"]
        accepted(senders[2].send(b.tensors))
    assert server.status()["groups"] == []


@each_tp
def test_forming_a_group_can_be_repeated(server, b):
    with connect(server, "broadcast", name="trainer") as sender:
        request = sender.init_request
        # AReaL sends the port as text.
        accepted(server.post(INIT, **request | {"master_port": str(request["master_port"])}))
        refused(server.post(INIT, **request | {"world_size": 9}), "'trainer'", "Destroy it first")
        accepted(sender.send(norm(b)))
    refused(server.post(DESTROY, group_name="trainer"), "'trainer'")
    with connect(server, "broadcast", name="trainer") as sender:
        accepted(sender.send(b.tensors, weight_version="b"))
    server.assert_serves(b)


@each_tp
def test_a_group_that_cannot_be_formed(server):
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        for fields, word in [
            ({"group_name": ""}, "group"),
            ({"backend": "mpi"}, "backend"),
            ({"backend": "nccl"}, "gloo"),
            ({"rank_offset": 0}, "rank_offset"),
            ({"rank_offset": ranks(server) + 1}, "rank_offset"),
            ({"rank_offset": 2}, "rank_offset"),
            ({"world_size": 1}, "world_size"),
            ({"master_port": 70000}, "port"),
        ]:
            refused(server.post(INIT, **init_request(server, unused.getsockname()[1], **fields)), word)
    assert server.status()["groups"] == []


def test_a_trainer_that_never_forms_its_group(tp1, tp2, b):
    def check(server):
        # Nothing listens; something listens and says nothing; the store is up and rank 0 never joins.
        with socket.socket() as closed, socket.create_server((HOST, 0)) as mute:
            closed.bind((HOST, 0))
            listener = socket.create_server((HOST, 0))
            port = listener.getsockname()[1]
            store = TCPStore(HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
            ports = {"closed": closed.getsockname()[1], "mute": mute.getsockname()[1], "store": store.port}
            replies = {
                f"{name}-{server.process.port}": post_later(
                    server.url, INIT, **init_request(server, port, group_name=f"{name}-{server.process.port}")
                )
                for name, port in ports.items()
            }
            assert_generation_goes_on(server, next(iter(replies.values())))
            for name, reply in replies.items():
                refused(reply.result(), name, "did not form")
        for name in replies:
            with connect(server, "broadcast", name=name) as sender:
                accepted(sender.send(b.tensors, weight_version="b"))
        server.assert_serves(b)

    side_by_side(check, tp1, tp2)


def test_a_broadcast_that_never_comes(tp1, tp2, a, b):
    def check(server):
        with connect(server, "broadcast") as sender:
            reply = post_later(server.url, sender.route, **sender.request(b.tensors), weight_version="b")
            sender.broadcast(buckets(b.tensors, 2)[0])
            assert_generation_goes_on(server, reply)
            refused(reply.result(), "never came", "form it again")
            server.assert_serves(a)
        with connect(server, "broadcast", name=sender.name) as sender:
            accepted(sender.send(b.tensors, weight_version="b"))
        server.assert_serves(b)

    side_by_side(check, tp1, tp2)


def test_a_parameter_server_that_falls_silent_or_never_comes(tp1, tp2, dp2, a, b):
    def check(server):
        sender = connect(server, "ipc-0.4.2")
        with sender.sockets() as (handles, sockets):
            reply = post_later(server.url, sender.route, zmq_handles=handles, weight_version="b")
            if server is not dp2:
                sender.exchange(sockets, b.tensors, stop_after=2)
            assert_generation_goes_on(server, reply)
            refused(reply.result(), "silent")
        server.assert_serves(a)

    side_by_side(check, tp1, tp2, dp2)


@each_tp
@pytest.mark.parametrize("ending", ["dies", "is aborted"])
def test_an_exchange_that_ends_half_way(server, ending, a, b):
    sender = connect(server, "ipc-0.1.2")
    with sender.sockets() as (handles, sockets):
        reply = post_later(server.url, sender.route, zmq_handles=handles, weight_version="b")
        sender.exchange(sockets, b.tensors, stop_after=2)
        if ending == "is aborted":
            server.ok("/abort_weight_update")
    refused(reply.result(), "went away" if ending == "dies" else "aborted")
    server.assert_serves(a)


DOOMED = """
import sys
from safetensors.torch import load_file
from tests.server.senders import BroadcastSender, buckets, post_later

tensors = load_file(sys.argv[1] + "/model.safetensors")
senders = []
for url, ranks in zip(sys.argv[2::2], sys.argv[3::2]):
    senders += [BroadcastSender(url, int(ranks), name=f"{use}-{ranks}") for use in ("idle", "busy")]
for sender in senders[1::2]:
    post_later(sender.url, sender.route, **sender.request(tensors), weight_version="b")
    sender.broadcast(buckets(tensors, 2)[0])
print("half way", flush=True)
sys.stdin.read()
"""


def test_a_trainer_that_is_killed_in_its_collective(tp1, tp2, a, b):
    command = [sys.executable, "-c", DOOMED, b.path, tp1.url, "1", tp2.url, "2"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        assert "half way\n" in trainer.stdout
        trainer.kill()
    for server in (tp1, tp2):
        until(lambda server=server: server.status()["transaction"] is None)
        server.assert_serves(a)
        # Its successor takes both names, though nobody destroyed the groups.
        for use in ("idle", "busy"):
            with connect(server, "broadcast", name=f"{use}-{ranks(server)}") as sender:
                accepted(sender.send(b.tensors, weight_version="b"))
        server.assert_serves(b)


def test_groups_and_exchanges_leave_no_thread_or_descriptor(tp1, b):
    def run(times):
        for _ in range(times):
            for route in ("tensor", "broadcast", "ipc-0.1.2", "ipc-0.4.2"):
                with connect(tp1, route) as sender:
                    accepted(sender.send(b.tensors))
                    refused(sender.send({"unknown": b.tensors["lm_head.weight"]}), "unknown")

    def held():
        processes = [psutil.Process(pid) for pid in tp1.process.pids()]
        return sum(process.num_threads() + process.num_fds() for process in processes)

    run(1)
    before = held()
    run(8)
    until(lambda: held() < before + 8)
