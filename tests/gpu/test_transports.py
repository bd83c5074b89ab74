"""CUDA IPC and NCCL between two processes. On the CPU, shared memory and gloo stand in for them."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from liveweights.core import cuda
from liveweights.errors import UpdateRefused
from liveweights.protocol import Join
from liveweights.transport.groups import form_group
from tests import toy
from tests.gpu.places import GPU, sharing
from tests.gpu.trainer import Trainer
from tests.worker.world import World

CUDA = torch.device("cuda:0")
TWO_GPUS = [GPU[0], pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There are not two CUDA devices.")]


@pytest.mark.parametrize(
    ("transport", "server", "trainer"),
    [
        pytest.param("ipc", "cpu", "cpu", marks=pytest.mark.slow),
        pytest.param("broadcast", "cpu", "cpu", marks=pytest.mark.slow),
        pytest.param("ipc", "cuda:0", "cuda:0", marks=GPU),
        pytest.param("ipc", "cuda:0", "cuda:1", marks=TWO_GPUS),
        pytest.param("broadcast", "cuda:0", "cuda:1", marks=TWO_GPUS),
    ],
)
def test_a_trainers_pending_writes_arrive_and_its_death_costs_only_a_refusal(transport, server, trainer):
    with sharing(server), contextlib.closing(Trainer(trainer, slot_bytes=16 << 10)) as sender:
        world = World(device=server, swaps=False, timeout=20.0)
        if transport == "broadcast":
            sender.join(world, "gloo" if server == "cpu" else "nccl")
        for seed in (1, 2):
            world.begin()
            sender.stage(world, transport, seed, stalls=True)
            world.commit()
            assert world.serves(toy.weights(seed))
        world.begin()
        with pytest.raises(UpdateRefused, match=r"went away|a peer died"):
            sender.stage(world, transport, 3, dies=True)
        world.abort()
        assert world.serves(toy.weights(2))
        world.update(toy.weights(4))
        assert world.serves(toy.weights(4))


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=GPU)])
def test_a_group_connects_as_it_forms_and_gives_up_on_a_peer_that_never_comes(backend):
    fields = {"group": "g", "address": "127.0.0.1", "port": 1, "rank_offset": 1, "backend": backend, "connect": True}
    alone = form_group(Join(world_size=1, **fields), dist.HashStore(), 0, 60)
    assert alone.connect_within is None
    alone.close()
    with pytest.raises((TimeoutError, RuntimeError)):
        form_group(Join(world_size=2, **fields), dist.HashStore(), 1, 0.2)


@pytest.mark.parametrize("device", [pytest.param(CUDA, marks=GPU)])
def test_a_helpers_stream_is_not_from_torchs_pool_and_does_not_wait_for_the_default_one(device):
    own, value = cuda.new_stream(device), torch.zeros(1, device=device).add_(1)
    assert own.cuda_stream not in {torch.cuda.Stream(device).cuda_stream for _ in range(64)}
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    with torch.cuda.stream(own):
        value.add_(1)
    own.synchronize()
    assert not torch.cuda.default_stream().query()
    assert value.item() == 2
