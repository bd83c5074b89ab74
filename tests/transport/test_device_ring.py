"""CUDA IPC between a real publisher and real workers, with host memory in the GPU's place. tests/gpu has the rest."""

import contextlib
import functools
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import local

import pytest
import torch
from cuda.bindings import runtime

from liveweights import Publisher, UpdateRefused, protocol
from liveweights.core import cuda
from liveweights.trainer import channels, remote
from liveweights.transport import device_ring
from liveweights.transport.frames import FrameEntry, Header, Outgoing
from liveweights.transport.ring import Ring
from tests import toy
from tests.gpu import host_runtime
from tests.gpu.host_runtime import ERRORS
from tests.standin import StandIn
from tests.trainer.tools import assert_serve
from tests.waiting import until

B, C = toy.weights(1), toy.weights(2)
CPU = torch.device("cpu")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(device_ring, "SLOT_BYTES", 4096)  # The toy goes round the ring five times.
    remote.warn_once.cache_clear()
    with host_runtime.installed() as host:
        yield host
        until(lambda: not host.opened, 5)


@pytest.fixture
def servers(gpu):
    with StandIn() as one, StandIn(replicas=2) as two:
        yield one, two


def connect(servers, **options):
    return Publisher([server.url for server in servers], **options)


def is_untouched(publisher):
    """Whether no byte went through the ring in host memory."""
    return not any(slot.any() for slot in publisher._sender.channels._ring.slots)


def test_updates_are_cast_into_one_reused_bucket_and_never_touch_the_hosts_ring(gpu, servers):
    with connect(servers) as publisher:
        assert len(publisher.statuses()[servers[1].url].gpus) == 2
        for version, weights in (("1", B), ("2", C)):
            publisher.publish({name: tensor.float() for name, tensor in weights.items()}, version)
            assert_serve(servers, weights, version)
            until(lambda: not gpu.opened, 5)
        assert gpu.calls == ["allocate", *["open"] * 6]
        assert is_untouched(publisher)
    assert not gpu.allocated


def test_a_refusal_half_way_unmaps_the_bucket_and_the_next_update_uses_it(gpu, servers):
    with connect(servers) as publisher:
        with pytest.raises(UpdateRefused, match="holds NaN"):
            publisher.publish(B | {toy.Q: B[toy.Q] / 0 * 0})
        assert_serve(servers, toy.weights(0), "default")
        until(lambda: not gpu.opened, 5)
        publisher.publish(B, "1")
        assert_serve(servers, B, "1")
        assert is_untouched(publisher)


@pytest.mark.parametrize("fault", [slow("no room"), "no peer access", slow("other bytes")])
def test_where_ipc_does_not_work_for_one_rank_all_use_the_host_and_the_trainer_hears_why(gpu, servers, fault, caplog):
    works, turn = gpu.cudaIpcOpenMemHandle, itertools.count()

    def elsewhere():
        _, address = gpu.cudaMalloc(3 * device_ring.SLOT_BYTES)
        gpu.opened[address] = gpu.allocated.pop(address)
        return host_runtime.OK, address

    if fault == "no room":
        gpu.cudaMalloc = lambda _: (ERRORS.cudaErrorMemoryAllocation, None)
    else:
        fail = elsewhere if fault == "other bytes" else lambda: (ERRORS.cudaErrorPeerAccessUnsupported, None)
        gpu.cudaIpcOpenMemHandle = lambda *arguments: fail() if next(turn) == 1 else works(*arguments)
    with connect(servers) as publisher:
        publisher.publish(B, "1")
        assert_serve(servers, B, "1")
        assert not is_untouched(publisher)
        assert not gpu.allocated
    assert "not by CUDA IPC" in caplog.text
    causes = {"no room": "MemoryAllocation", "no peer access": "PeerAccessUnsupported", "other bytes": "does not show"}
    assert causes[fault] in caplog.text


@pytest.mark.parametrize("reason", ["revision 2", *map(slow, ["a server on the CPU", "a trainer on the CPU", "shm"])])
def test_it_is_not_offered(gpu, reason, monkeypatch):
    if reason == "revision 2":
        monkeypatch.setattr(protocol, "REVISION", 2)
    elif reason == "a server on the CPU":
        cuda.describe = lambda _: []
    elif reason == "a trainer on the CPU":
        cuda.has_runtime = lambda _: False
    with StandIn() as server, connect([server], transport="shm" if reason == "shm" else "auto") as publisher:
        publisher.publish(B, "1")
        assert_serve([server], B, "1")
    assert gpu.calls == []


def test_each_end_waits_for_its_stream_before_it_hands_a_slot_over(gpu, monkeypatch):
    """Here a write or a read happens only once its thread waits for the stream, as late as a GPU may run it."""
    stream, seen = local(), []

    def synchronize(_):
        vars(stream).pop("queued", bool)()

    def read():
        with device_ring.receive(sender.address, CPU, 60, bool) as feed:
            for (piece,) in feed.buckets:
                stream.queued = lambda data=piece.data: seen.append(int(data[0]))

    monkeypatch.setattr(cuda, "synchronize", synchronize)
    with contextlib.closing(Ring()) as host, ThreadPoolExecutor() as pool:
        with contextlib.closing(device_ring.DeviceSender(host, device_ring.DeviceRing(CPU), 60)) as sender:
            reading = pool.submit(read)
            sender.accept(lambda: 1)
            for frame in range(10):
                stream.queued = lambda slot=sender.slot(), frame=frame: slot.fill_(frame)  # noqa: B008
                sender.send(Header([FrameEntry("w", "uint8", (640,), 0, 64, 64 * frame)], 64, last=frame == 9))
        reading.result()
    assert seen == list(range(10))


def test_looking_at_the_first_tensor_does_not_keep_it():
    device, items = channels._device_of_first(Outgoing(name, torch.ones(1), torch.float32) for name in "ab")
    first = weakref.ref(next(items).tensor)
    assert (device, next(items).name, first()) == (CPU, "b", None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a driver these calls would be carried out.")
def test_the_real_bindings_take_our_arguments(monkeypatch):
    """They convert their arguments before they look for a driver."""
    monkeypatch.setattr(runtime, "cudaSetDevice", lambda _: (host_runtime.OK,))
    assert cuda.has_runtime(torch.device("cuda"))
    monkeypatch.setattr(cuda, "has_runtime", lambda _: True)
    assert cuda.HANDLE_BYTES == runtime.CUDA_IPC_HANDLE_SIZE
    for function, call in {
        "cudaMalloc": lambda: cuda.allocate_shared(64, CPU),
        "cudaIpcOpenMemHandle": lambda: cuda.open_shared(bytes(64), 64, CPU),
        "cudaStreamCreateWithFlags": lambda: cuda.new_stream(CPU),
    }.items():
        with pytest.raises(cuda.CudaFailed, match=f"{function} failed on cpu with cudaError"):
            call()
