"""Each stated limit, at and past its value, on a server whose memory and CPU time are capped."""

import contextlib
import json
import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from liveweights import Publisher
from liveweights.control.routes import MAX_BODY_BYTES
from liveweights.core.manifest import MAX_AXES, Manifest
from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused
from liveweights.protocol import MAX_GROUPS, MAX_LABEL, MAX_NAME, MAX_PATH, MAX_TENSORS
from liveweights.transport import adapter_folder
from liveweights.transport.frames import MAX_ENTRIES, MAX_HEADER_BYTES, FrameEntry, Header
from liveweights.transport.ring import SLOT_BYTES, Ring, RingSender
from tests import toy
from tests.standin import StandInProcess

A = toy.weights(0)
SPARE_BYTES, SPARE_SECONDS = 512 << 20, 60


@pytest.fixture(scope="module")
def capped():
    with StandInProcess(timeout=300) as server:
        with Publisher(server.url) as publisher:
            publisher.publish(A, "0")
        process = psutil.Process(server.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES, resource.RLIM_INFINITY))
        process.rlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + SPARE_SECONDS,) * 2)
        yield server


@pytest.fixture
def server(capped):
    yield capped
    assert capped.token() == toy.token(A)
    assert capped.status()["transaction"] is None


def assert_refused(response, words):
    assert response.status_code == 400
    assert words in response.json()["message"]
    assert response.json()["kind"] != "internal"
    assert len(response.content) < 64 << 10


def send_frames(server, *headers, **fields):
    with (
        contextlib.closing(Ring()) as ring,
        ThreadPoolExecutor(1) as pool,
        contextlib.closing(RingSender(ring, 120)) as sender,
    ):
        body = {"source": {"type": "shm", "address": sender.address}, "partial": True, **fields}
        answer = pool.submit(server.post, "/publish_weights", body)
        sender.accept(lambda: 0 if answer.done() else 1)
        for header in (*headers, Header(last=True)):
            sender.slot()
            sender.send(header)
        return answer.result()


def test_tensors():
    """A model of a trillion parameters: 61 layers of 384 experts, with three matrices and their scales in each."""
    spec = Spec((2048, 7168), torch.bfloat16)
    specs = {f"model.layers.{index % 61}.mlp.experts.{index // 61}.weight": spec for index in range(61 * 384 * 6)}
    manifest = Manifest(specs=specs)
    manifest.check(specs)
    manifest.check_complete(specs)
    with pytest.raises(UpdateRefused, match=f"more than the limit of {MAX_TENSORS}"):
        manifest.check(dict.fromkeys(map(str, range(MAX_TENSORS + 1)), spec))


def test_labels(server):
    assert send_frames(server, version="é" * MAX_LABEL).json()["version"] == "é" * MAX_LABEL
    for field in ("version", "transaction", "owner", "base"):
        assert_refused(send_frames(server, **{field: "v" * (MAX_LABEL + 1)}), f"<= {MAX_LABEL} - at `$.{field}`")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (("/x" * MAX_PATH)[: MAX_PATH - 1], "no such folder"),
        (("/x" * MAX_PATH)[:MAX_PATH], "File name too long"),
        ("/" + "x" * 300, "File name too long"),
        ("/x\0y", "no such folder"),
        ("/" * (MAX_PATH + 1), f"<= {MAX_PATH}"),
    ],
    ids=["long", "longest", "long part", "null", "too long"],
)
def test_paths(server, path, words):
    assert_refused(server.post("/publish_weights", {"source": {"type": "disk", "path": path}}), words)


def test_an_adapters_path_that_is_too_long():
    with pytest.raises(UpdateRefused, match="File name too long"):
        adapter_folder.describe("/" + "x" * 300)


def test_bodies(server):
    def post(content, path="/weight_status"):
        return httpx.post(server.url + path, content=content, timeout=120, trust_env=False, verify=False)

    assert post(b"{}".ljust(MAX_BODY_BYTES)).status_code == 200
    assert_refused(post(b"{}".ljust(MAX_BODY_BYTES + 1)), f"at most {MAX_BODY_BYTES} bytes")
    assert_refused(post(b" " * MAX_BODY_BYTES for _ in range(2 * SPARE_BYTES // MAX_BODY_BYTES)), "at most")
    assert_refused(post(b'{"a":' + b"[" * (MAX_BODY_BYTES - 5)), "malformed")
    assert_refused(post(json.dumps({"tags": ["x"] * 200_000}), "/release_memory_occupation"), "Unknown tag")


def entry(name=toy.NORM, dtype="bfloat16", shape=(64,), offset=0, nbytes=128, start=0, delta_bytes=None):
    return FrameEntry(name, dtype, shape, offset, nbytes, start, delta_bytes)


FRAMES = {
    "longest names": ([entry(f"{index:0{MAX_NAME}}") for index in range(MAX_ENTRIES)], "Not in the model"),
    "name too long": ([entry("n" * (MAX_NAME + 1))], f"at most {MAX_NAME} characters"),
    "header too long": ([entry("n" * MAX_HEADER_BYTES)], f"at most {MAX_HEADER_BYTES} bytes"),
    "huge shape": ([entry(shape=(2**62, 2**62))], "expected shape (64,)"),
    "countless axes": ([entry(toy.IGNORED, shape=(2**62,) * 100_000)], f"at most {MAX_AXES} axes"),
    "huge start": ([entry(start=2**63)], "its place in the frame"),
    "late start": ([entry(start=2**40)], "expected elements from 0"),
    "past the slot": ([entry(offset=SLOT_BYTES - 64)], "its place in the frame"),
    "huge ignored tensor": ([entry(toy.IGNORED, shape=(2**62,))], "ended in the middle"),
    "endless delta": ([entry(nbytes=SLOT_BYTES, delta_bytes=2**62)], "delta is larger than its tensor"),
    "damaged delta": ([entry(delta_bytes=128)], "delta is damaged"),
}


@pytest.mark.parametrize(("entries", "words"), FRAMES.values(), ids=FRAMES)
def test_frames(server, entries, words):
    assert_refused(send_frames(server, Header(entries, SLOT_BYTES)), words)


def test_groups(server):
    """Each waits for a sender at a port that is ours, and where nothing listens."""
    # Each has a thread, whose stack counts against the cap though it is hardly touched.
    process = psutil.Process(server.pid)
    process.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
    before = process.memory_info().rss
    with contextlib.ExitStack() as stack:
        silent = stack.enter_context(socket.socket())
        silent.bind(("127.0.0.1", 0))
        join = {"address": "127.0.0.1", "port": silent.getsockname()[1], "rank_offset": 1, "world_size": 2}
        clients, url = [], httpx.URL(server.url)
        for index in range(MAX_GROUPS + 1):
            body = json.dumps(join | {"group": str(index), "backend": "gloo"})
            request = f"POST /join_weight_group HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            clients.append(stack.enter_context(socket.create_connection((url.host, url.port))))
            clients[-1].sendall(request.encode())
        refused = select.select(clients, [], [], 120)[0][0]
        assert f"at most {MAX_GROUPS} groups" in refused.makefile().read()
        assert process.memory_info().rss - before < SPARE_BYTES
