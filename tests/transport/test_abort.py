"""An abort while the sender is healthy, idle or frozen."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from liveweights.errors import Conflict, UpdateRefused
from liveweights.protocol import Join
from liveweights.transport import groups, tensor
from liveweights.transport.broadcast import receive_bucket, receive_stream
from tests.transport.test_frames import joined

# Far past the test's own limit, so only the abort can end a wait.
TIMEOUT = 3600
pytestmark = pytest.mark.timeout(200)

SENDER = """
import sys, time, torch, torch.distributed as dist
from liveweights.protocol import Join
from liveweights.transport.broadcast import StreamSender
from liveweights.transport.frames import Outgoing, Packer
from liveweights.transport.groups import form_own
port, listener = map(int, sys.argv[1:])
store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
for line in sys.stdin:
    what, name = line.split()
    if what == "form":
        join = Join(group=name, address="127.0.0.1", port=port, rank_offset=1, world_size=2, backend="gloo")
        group = form_own(join, dist.PrefixStore(name, store), 0, 3600)
        continue
    time.sleep(float(name))
    if what == "bucket":
        group.wait(group.broadcast(torch.arange(3)), 60)
    else:
        packer = Packer(StreamSender(group, 60))
        packer.add(Outgoing("w", torch.arange(3), torch.int64))
        packer.finish(None)
"""


@pytest.fixture(scope="module")
def sender():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        command = [sys.executable, "-c", SENDER, str(port), str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[listener.fileno()]) as child:
            yield child, port
            child.kill()


@pytest.fixture(params=["stream", "bucket"])
def rank(request, sender, tmp_path):
    """A rank's groups, a function that receives from the one group, and one that has the sender send."""
    (child, port), name, ours = sender, tmp_path.name, groups.Groups(TIMEOUT)
    child.stdin.write(f"form {name}\n".encode())
    join = Join(group=name, address="127.0.0.1", port=port, rank_offset=1, world_size=2, backend="gloo")
    ours.join(join, 1, groups.form_own)

    def receive(aborted):
        with ours.using(name) as group:
            if request.param == "bucket":
                return joined(receive_bucket(group, ["w"], ["int64"], [[3]], None, TIMEOUT, cancelled=lambda: aborted))
            with receive_stream(group, TIMEOUT, cancelled=lambda: aborted) as feed:
                return joined(feed)

    yield ours, receive, lambda after: child.stdin.write(f"{request.param} {after}\n".encode())
    child.send_signal(signal.SIGCONT)
    ours.leave(name)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "idle"])
def test_an_abort_closes_the_group_of_a_silent_sender(rank, sender, monkeypatch, frozen):
    ours, receive, _ = rank
    monkeypatch.setattr(groups, "ABORT_SECONDS", TIMEOUT if frozen else 0)
    if frozen:
        os.kill(sender[0].pid, signal.SIGSTOP)
    with pytest.raises(UpdateRefused, match=r"aborted, and its sender is silent.*form it again"):
        receive(aborted=True)
    assert ours.names == []


def test_an_abort_leaves_the_group_of_a_slow_sender_usable(rank):
    _, receive, send = rank
    for aborted, delay in ((True, 1.3), (False, 0)):
        send(delay)
        assert torch.equal(receive(aborted)["w"], torch.arange(3))


def test_an_abort_ends_the_wait_for_a_payloads_sender():
    asked, thawed = threading.Event(), threading.Event()

    def loads(_):
        asked.set()
        thawed.wait()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tensor.receive, [b""], False, loads, min, TIMEOUT, cancelled=asked.is_set)
        try:
            assert isinstance(waiting.exception(100), Conflict)
        finally:
            thawed.set()
