import contextlib
import gc
import itertools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from liveweights.errors import UpdateRefused
from liveweights.transport import ring
from liveweights.transport.frames import Outgoing, Packer
from liveweights.transport.ring import SLOT_BYTES, SLOTS, Ring, RingSender
from tests.transport.test_frames import joined

# It goes round the ring twice.
LARGE = torch.arange((2 * SLOTS * SLOT_BYTES) // 4 + 5, dtype=torch.int32)

STUCK_SENDER = """
import sys, torch
from liveweights.transport.frames import Outgoing, Packer
from liveweights.transport.ring import SLOT_BYTES, Ring, RingSender
sender = RingSender(Ring(), 300)
print(sender.address, flush=True)
sender.accept(lambda: 1)
Packer(sender).add(Outgoing("w", torch.ones(SLOT_BYTES + 1, dtype=torch.uint8), torch.uint8))
sys.stdin.read()
"""
OTHER_USER = """
import os, socket, sys
os.setuid(65534)
peer = socket.socket(socket.AF_UNIX)
peer.connect("\\0" + sys.argv[1])
print("connected", flush=True)
print(socket.recv_fds(peer, 1, 1)[:2])
"""


@pytest.fixture
def memory():
    with contextlib.closing(Ring()) as memory:
        yield memory


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def read(address, timeout=120, cancelled=bool):
    with ring.receive(address, timeout, cancelled) as feed:
        return joined(feed)


def send(sender, readers, tensor=LARGE):
    with contextlib.closing(sender):
        sender.accept(lambda: readers)
        packer = Packer(sender)
        packer.add(Outgoing("w", tensor, tensor.dtype))
        packer.finish(None)


def holdings():
    """The mappings of rings in this process."""
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:liveweights" in line}


def test_every_reader_gets_every_update(memory, pool):
    for tensor in (LARGE, -LARGE[:7]):
        sender = RingSender(memory, 120)
        reading = [pool.submit(read, sender.address) for _ in range(3)]
        send(sender, 3, tensor)
        assert all(torch.equal(each.result()["w"], tensor) for each in reading)
        assert tensor.nbytes < sender.bytes_sent < tensor.nbytes + 1024


def test_a_reader_that_leaves_holds_up_no_other(memory, pool):
    def leave():
        with ring.receive(sender.address, 120, bool) as feed:
            next(feed.buckets)

    sender = RingSender(memory, 120)
    leaving, staying = pool.submit(leave), pool.submit(read, sender.address)
    send(sender, 2)
    leaving.result()
    assert torch.equal(staying.result()["w"], LARGE)


def test_a_reader_that_was_dropped_never_finishes_on_overwritten_slots(memory):
    sender = RingSender(memory, 0.2)
    with ring.receive(sender.address, 120, bool) as feed:
        send(sender, 1, LARGE[:7])
        with pytest.raises(UpdateRefused, match="went away"):
            joined(feed)


@pytest.mark.parametrize(("timeout", "cancelled", "words"), [(0.1, False, "silent for 0.1"), (120, True, "aborted")])
def test_waiting_for_a_silent_sender_ends(memory, timeout, cancelled, words):
    with contextlib.closing(RingSender(memory, 120)) as sender, pytest.raises(UpdateRefused, match=words):
        read(sender.address, timeout, lambda: cancelled)


def test_a_killed_sender_is_noticed_and_leaves_nothing_behind():
    before = holdings()
    with subprocess.Popen([sys.executable, "-c", STUCK_SENDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        address = child.stdout.readline().decode().strip()
        with ring.receive(address, 300, bool) as feed:
            assert next(iter(next(feed.buckets))).data.all()
            assert holdings() - before
            assert "/dev/shm" not in Path(f"/proc/{child.pid}/maps").read_text()
            child.kill()
            with pytest.raises(UpdateRefused, match="went away"):
                next(feed.buckets)
    del feed
    assert not holdings() - before
    with pytest.raises(UpdateRefused, match="the sender is gone"):
        read(address)


def test_the_memory_cannot_shrink_under_a_reader(memory):
    with pytest.raises(PermissionError):
        os.ftruncate(memory.descriptor, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can start a process as another user.")
def test_another_user_does_not_get_the_memory(memory, pool):
    sender = RingSender(memory, 120)
    with subprocess.Popen([sys.executable, "-c", OTHER_USER, sender.address], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"connected\n"
        reading = pool.submit(read, sender.address)
        send(sender, 1, LARGE[:7])
        assert child.stdout.read() == b"(b'', [])\n"
    assert torch.equal(reading.result()["w"], LARGE[:7])


def test_a_server_takes_no_memory_from_another_user(monkeypatch):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0test-{os.getpid()}")
        listener.listen()
        monkeypatch.setattr(os, "geteuid", lambda user=os.geteuid(): user + 1)  # noqa: B008
        with pytest.raises(UpdateRefused, match="run as one user"):
            read(f"test-{os.getpid()}")


def test_an_interrupt_at_any_instruction_leaks_no_descriptor():
    """The traceback stays alive, as in a notebook or while the trainer waits for its servers."""

    def interrupted(after):
        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(count) == after:
                raise KeyboardInterrupt
            return trace

        count = itertools.count()
        with contextlib.closing(RingSender(memory, 120)) as sender:
            reader.connect(f"\0{sender.address}")
            sys.settrace(trace)
            try:
                sender.accept(lambda: 1)
            except KeyboardInterrupt as error:
                return error
            finally:
                sys.settrace(None)

    with contextlib.closing(Ring()) as memory:
        gc.collect()
        before = set(os.listdir("/proc/self/fd"))
        for after in itertools.count():
            with socket.socket(socket.AF_UNIX) as reader:
                error = interrupted(after)
            assert set(os.listdir("/proc/self/fd")) <= before, f"after {after} instructions"
            if error is None:
                break
    assert after > 100
