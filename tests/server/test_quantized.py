"""Quantized servers keep every promise, by every route. The oracle is stock SGLang, started on the same files."""

import contextlib
from typing import NamedTuple

import pytest
import torch

from liveweights import Store, UpdateRefused
from tests.quantized import QuantizedVersion
from tests.server.harness import JOURNAL, STOCK, Q, Server
from tests.server.senders import buckets, transaction
from tests.server.stock import ENDLESS, accepted, checksum, connect, refused
from tests.worker.world import digest_of_checkpoint

SETUPS = [
    ("online", "qwen3", 1, "journal"),
    pytest.param(("online", "qwen3", 1), marks=pytest.mark.slow),
    ("fp8-block", "qwen3_moe", 2),
    pytest.param(("online", "qwen3_moe", 2), marks=pytest.mark.slow),
    pytest.param(("fp8-channel", "qwen3_moe", 1), marks=pytest.mark.slow),
    pytest.param(("fp8-static", "llama", 1), marks=pytest.mark.slow),
    pytest.param(("int4", "qwen3_moe", 2, "journal"), marks=pytest.mark.slow),
]


class Setup(NamedTuple):
    server: Server
    old: QuantizedVersion
    new: QuantizedVersion
    before: tuple
    cold: tuple


def state(server):
    return checksum(server), server.output()


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "-".join(map(str, setup)))
def running(request, tmp_path_factory):
    form, family, tp_size, *journal = request.param
    env = JOURNAL if journal else {}
    folder = tmp_path_factory.mktemp(form)
    old, new = (QuantizedVersion(folder / label, family, seed, form) for seed, label in enumerate(["old", "new"]))
    flags = *old.flags, f"--tp-size={tp_size}"
    with contextlib.ExitStack() as stack:
        server = stack.push(Server(old, *flags, "--enable-memory-saver", env=env))
        with Server(new, *flags, env=STOCK) as stock:
            cold = state(stock)
        yield Setup(server, old, new, state(server.__enter__()), cold)


@pytest.fixture
def setup(running):
    for path in ("/abort_weight_update", "/end_weight_update", "/resume_memory_occupation", "/continue_generation"):
        running.server.post(path)
    running.server.publish(running.old, in_flight="abort")
    assert state(running.server) == running.before != running.cold
    return running


def by_publisher(transport):
    def update(server, version, folder):
        with server.publisher(transport=transport) as publisher:
            publisher.publish(version.tensors)

    return update


def from_disk(server, version, folder):
    server.ok("/update_weights_from_disk", model_path=version.path)


def from_a_store(server, version, folder):
    Store(str(folder)).publish(version.tensors, "1")
    with server.publisher() as publisher:
        publisher.pull("1", str(folder))


@contextlib.contextmanager
def paused(server):
    server.ok("/pause_generation")
    yield
    server.ok("/continue_generation")


def in_buckets(route, framing):
    """So many that some part a weight from its scale, and q from k."""

    def update(server, version, folder):
        with connect(server, route) as sender, framing(server):
            for bucket in buckets(version.tensors, 7):
                accepted(sender.send(bucket))

    return update


def by_ipc(server, version, folder):
    accepted(connect(server, "ipc-0.4.2").send(version.tensors))


ROUTES = {
    "shared memory": by_publisher("shm"),
    "broadcast": by_publisher("broadcast"),
    "direct": by_publisher("direct"),
    "disk": from_disk,
    "store": from_a_store,
    "stock tensors": in_buckets("flat-tensor", lambda server: transaction(server.url)),
    "stock broadcasts under a pause": in_buckets("broadcast", paused),
    "ipc": by_ipc,
}


def a_step_from(version):
    tensors = version.tensors
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and "scale" not in name:
            tensor.view(torch.uint8)[::50, 0] = 0
    return tensors


def digest(server):
    return server.status()["models"]["target"]["digest"]


@pytest.mark.parametrize("route", ROUTES)
def test_an_update_equals_a_cold_start_and_can_be_proved_and_undone(setup, route, tmp_path):
    server, old, new, before, cold = setup
    first = digest(server)
    ROUTES[route](server, new, tmp_path)
    assert state(server) == cold
    assert first != digest(server) is not None
    with server.publisher() as publisher:
        optional = publisher.manifest().optional
        assert digest(server) == digest_of_checkpoint({n: t for n, t in new.tensors.items() if n not in optional})
        assert publisher.verify(new.tensors) == publisher.verify(new.bf16_tensors) == []
        publisher.rollback()
        assert (state(server), digest(server)) == (before, first)
        assert publisher.verify(old.tensors) == [] != publisher.verify(new.tensors)


def test_reloading_its_own_checkpoint_changes_nothing(setup):
    for _ in range(2):
        from_disk(setup.server, setup.old, None)
        assert state(setup.server) == setup.before


def test_a_refused_or_aborted_update_leaves_no_trace(setup):
    server, _, new, before, _ = setup
    poisoned = new.tensors
    poisoned["model.norm.weight"][-1] = torch.nan
    with server.publisher() as publisher, pytest.raises(UpdateRefused, match=r"model\.norm\.weight"):
        publisher.publish(poisoned)
    server.ok("/begin_weight_update")
    accepted(connect(server, "tensor").send(new.tensors))
    assert state(server) == before
    server.ok("/abort_weight_update")
    assert state(server) == before


def test_a_sparse_step_can_be_undone_after_a_refusal(setup):
    server, old, new, _, cold = setup
    stepped, poisoned = a_step_from(new), old.tensors
    poisoned["model.norm.weight"][-1] = torch.nan
    with server.publisher() as publisher:
        publisher.publish(new.tensors)
        publisher.publish(stepped)
        assert state(server) != cold
        with pytest.raises(UpdateRefused, match=r"model\.norm\.weight"):
            publisher.publish(iter(poisoned.items()))
        assert publisher.verify(stepped) == []
        publisher.rollback()
    assert state(server) == cold


def test_buckets_with_no_transaction_may_each_come_twice(setup):
    server, old, new, before, cold = setup
    sender = connect(server, "flat-tensor")
    for version, expected in ((new, cold), (old, before)):
        for bucket in buckets(version.tensors, 7):
            accepted(sender.send(bucket))
            accepted(sender.send(bucket))
        assert state(server) == expected


def test_a_weight_without_its_scale_is_refused_by_name(setup):
    server, _, new, before, _ = setup
    module = Q.removesuffix("weight")
    if not (scale := next((name for name in new.tensors if name.startswith(f"{module}weight_scale")), None)):
        pytest.skip("The server computes the scales.")
    values = {name: tensor for name, tensor in new.tensors.items() if name != scale}
    with server.publisher() as publisher:
        for options in ({}, {"partial": True}):
            with pytest.raises(UpdateRefused, match=scale):
                publisher.publish(values, **options)
    server.ok("/begin_weight_update")
    accepted(connect(server, "tensor").send(values))
    refused(server.post("/end_weight_update"), scale)
    assert state(server) == before


@pytest.mark.parametrize("route", ["shared memory", "disk", "stock tensors", "stock broadcasts under a pause"])
def test_after_a_sleep(setup, route, tmp_path):
    server = setup.server
    with server.publisher() as publisher:
        publisher.sleep(keep_weights=True)
        publisher.wake()
        assert state(server) == setup.before
        publisher.sleep()
        publisher.wake()
        ROUTES[route](server, setup.new, tmp_path)
        assert state(server) == setup.cold
        assert publisher.verify(setup.new.tensors) == []


def test_a_delta_from_a_store(setup, tmp_path):
    server, new = setup.server, setup.new
    earlier = a_step_from(new)
    store = Store(str(tmp_path))
    store.publish(earlier, "1")
    store.publish(new.tensors, "2")
    with server.publisher() as publisher:
        publisher.pull("1", str(tmp_path))
        assert state(server) != setup.cold
        receipt = publisher.pull("2", str(tmp_path))
    assert state(server) == setup.cold
    assert receipt.delta == (receipt.staging == "plan")


def test_generation_goes_on_through_an_update(setup):
    server = setup.server
    last, chunks = server.stream(ENDLESS)
    receipt = server.publish(setup.new)
    assert receipt.staging != "in_place" and not last.done()
    seen = len(chunks)
    server.output()
    server.ok("/abort_request", abort_all=True)
    spans = last.result()["meta_info"]["weight_versions"]
    assert len(chunks) > seen and [span["version"] for span in spans] == ["old", "new"]


def test_shapes_may_come_in_int32_as_slime_sends_them(setup):
    if not (narrow := {n: t.int() for n, t in setup.new.tensors.items() if n.endswith(".weight_shape")}):
        pytest.skip("Only INT4 has them.")
    with transaction(setup.server.url):
        accepted(connect(setup.server, "flat-tensor").send(setup.new.tensors | narrow))
    assert state(setup.server) == setup.cold
