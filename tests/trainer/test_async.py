"""`publish_async`."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from liveweights import Publisher, UpdateRefused
from liveweights.gather import gather
from liveweights.trainer.decision import Rolling
from tests import toy
from tests.gather.ranks import Ranks
from tests.trainer.tools import Watched, assert_serve, stepped

W1 = toy.weights(1)


@pytest.mark.parametrize("delta", [False, True])
def test_the_trainer_may_change_its_weights_while_they_travel(start, connect, delta):
    publisher = connect(servers := start(2), delta=delta)
    for version, expected in enumerate([W1, stepped(W1, 2)]):
        weights, released = {name: tensor.float() for name, tensor in expected.items()}, threading.Event()
        publisher.servers[0].before["/publish_weights"] = released.wait
        future = publisher.publish_async(weights, version)
        for tensor in weights.values():
            tensor.fill_(torch.nan)
        assert not future.done() and publisher.status().version != str(version)
        released.set()
        assert future.result(120).delta == (delta and version > 0)
        assert_serve(servers, expected, str(version))


def test_updates_arrive_in_order_and_close_waits(start, connect):
    publisher = connect(servers := start())
    futures = [publisher.publish_async(toy.weights(seed), seed) for seed in range(4)]
    assert publisher.verify(toy.weights(3)) == []
    futures.append(publisher.publish_async(W1, "last", rolling=Rolling(check=lambda urls: not publisher.verify(W1))))
    publisher.close()
    assert [future.result(0).version for future in futures] == ["0", "1", "2", "3", "last"]
    assert_serve(servers, W1, "last")


def test_a_wrong_name_is_raised_at_once_and_a_refusal_by_the_future(start, connect, caplog):
    publisher = connect(start())
    with pytest.raises(UpdateRefused, match="Not in the model"):
        publisher.publish_async(W1 | {"typo": torch.ones(1)})
    with pytest.raises(UpdateRefused, match="NaN"):
        publisher.publish_async(W1 | {toy.NORM: W1[toy.NORM] * torch.nan}).result(120)
    assert "failed in the background" in caplog.text
    assert publisher.publish_async(W1, "1").result(120).version == "1"


def _train_on_a_rank(url, spoil):
    """Rank 0's update is held back until both ranks have changed their shards and met again."""
    mesh = init_device_mesh("cpu", (2,))
    shards = {name: distribute_tensor(tensor.clone(), mesh, [Shard(0)]) for name, tensor in W1.items()}
    if spoil and dist.get_rank() == 1:
        shards[toy.NORM].to_local().fill_(torch.nan)
    server, released = Watched(url), threading.Event()
    server.before["/publish_weights"] = released.wait
    with Publisher(server) as publisher:
        future = publisher.publish_async(shards, "spoilt" if spoil else "1")
        for shard in shards.values():
            shard.to_local().zero_()
        # Another joint call, which uses the same store as the update's outcome does.
        gather(shards, lambda specs, tensors: len(list(tensors)))
        assert not future.done()
        dist.barrier()
        released.set()
        outcome = future.exception(120) or future.result()
        return outcome, publisher.verify(shards)


def test_every_trainer_rank_gets_the_same_receipt_or_error(start):
    servers = start()
    with Ranks() as ranks:
        first, second = ranks.run(_train_on_a_rank, servers[0].url, False)
        assert first == second and (first[0].version, first[1]) == ("1", list(W1))
        for error, _ in ranks.run(_train_on_a_rank, servers[0].url, True):
            assert isinstance(error, UpdateRefused) and error.kind == "finite"
    assert_serve(servers, W1, "1")
