"""Shard to shard, from wrapped transformers models to real servers."""

import os
import signal

import psutil
import pytest

from liveweights import LiveWeightsError
from tests import quantized
from tests.gather.ranks import Ranks
from tests.server import direct
from tests.server.harness import Server
from tests.trainer import direct as faults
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


def assert_shared_out(receipt, version, within=0.25):
    """The margin is for the headers and the replicated norms of so small a model."""
    total = sum(tensor.nbytes for tensor in version.tensors.values())
    for counts in (receipt.sent_by_rank, receipt.received_by_rank):
        assert counts == pytest.approx([total / len(counts)] * len(counts), rel=within)


@pytest.mark.parametrize("wrapper", ["fsdp2", *(pytest.param(each, marks=slow) for each in ("fsdp1", "ddp", "zero3"))])
def test_two_ranks(two, tp2, b, wrapper):
    first, second = two.run(direct.publish, tp2.url, wrapper, "b", "llama", 1, {})
    assert first == second
    tp2.assert_serves(b)
    assert_shared_out(first, b, 0.5 if wrapper == "fsdp1" else 0.25)


@slow
@pytest.mark.parametrize("wrapper", ["hsdp", "fsdp2 with tp"])
def test_a_mesh_of_four_ranks(four, tp2, b, wrapper):
    receipt = four.run(direct.publish, tp2.url, wrapper, "b", "llama", 1, {})[0]
    tp2.assert_serves(b)
    assert_shared_out(receipt, b)


@slow
def test_each_replica_gets_it(two, dp2, b):
    assert len(two.run(direct.publish, dp2.url, "fsdp2", "b", "llama", 1, {})[0].received_by_rank) == 2
    dp2.assert_serves(b)


@slow
def test_ranks_take_turns_to_merge_lora(two, tp2):
    receipt, merged = two.run(direct.publish_merged, tp2.url)[0]
    assert all(receipt.sent_by_rank)
    with tp2.publisher() as publisher:
        assert publisher.verify(merged) == []


@slow
@pytest.mark.parametrize("flags", [[], ["--ep-size=2"]], ids=["tp", "ep"])
def test_fused_experts(two, make_version, flags):
    config = {"moe_intermediate_size": 48}
    old, *new = (make_version(f"seed-{seed}", "qwen3_moe", seed, **config) for seed in range(3))
    with Server(old, "--tp-size=2", *flags) as server:
        for seed, wrapper in enumerate(["fsdp2", "state dict"], 1):
            receipt = two.run(direct.publish, server.url, wrapper, f"seed-{seed}", "qwen3_moe", seed, config)[0]
            server.assert_serves(new[seed - 1])
            assert_shared_out(receipt, old)


@slow
@pytest.mark.parametrize("form", ["fp8-block", "fp8-tensor", "int4"])
def test_each_rank_quantizes_what_it_sends(two, tmp_path, form):
    old, new = (quantized.QuantizedVersion(tmp_path / f"v{seed}", "qwen3", seed, form) for seed in (0, 1))
    patient = {"LIVEWEIGHTS_TIMEOUT": "60"}  # Each rank may have to compile its quantizer first.
    with Server(old, "--tp-size=2", env=patient) as server, server.publisher() as publisher:
        publisher.publish(new.tensors)
        expected = server.output(8)
        publisher.publish(old.tensors)
        assert server.output(8) != expected
        receipt = two.run(direct.publish, server.url, "fsdp2", "v1", "qwen3", 1, quantized.SIZES)[0]
        assert server.output(8) == expected
        assert min(receipt.sent_by_rank) > 0.3 * receipt.bytes_sent


@slow
def test_one_tp_rank_freezes_while_shards_are_sent(two, a, b):
    with Server(a, "--tp-size=2") as server:
        # Of the server's children, only the schedulers have TCP connections.
        _, pid = (pid for pid in server.process.pids()[1:] if psutil.Process(pid).net_connections("tcp"))
        two.run(faults.connect, [server.url], {"timeout": 8})
        try:
            errors = two.run(faults.publish_with_fault, b.tensors, "begun", 0, pid, signal.SIGSTOP, seconds=60)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert all(isinstance(error, LiveWeightsError) for error in errors), errors
        until(lambda: server.status()["transaction"] is None)
        server.assert_serves(a)
        two.run(faults.publish, b.tensors, "b")
        server.assert_serves(b)
