"""One rank sees something else than the others. All must still enter the same collectives, and end alike."""

import pytest
from safetensors.torch import save_file

from liveweights import ops
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Feed
from liveweights.errors import Conflict, UpdateRefused
from liveweights.transport import disk
from tests import toy
from tests.standin import StandIn
from tests.worker.test_staging import changed, patches
from tests.worker.world import Given, World, digest_of_checkpoint, pieces

A, B, C = (toy.weights(seed) for seed in range(3))


def stage_by_rank(world, *feeds):
    by_model = dict(zip(world.models, feeds, strict=True))
    world.begin()
    world.call(ops.Stage(Given(lambda transaction: transaction.stage(by_model[transaction.served.model]))))


@pytest.mark.parametrize("order", [1, -1])
def test_one_rank_finds_deltas_and_the_other_whole_tensors(order):
    world, new = World(2), changed(A, toy.Q, 5.0)
    stage_by_rank(world, *[Feed(buckets=patches(A, new)), Feed(buckets=pieces(new))][::order])
    world.commit()
    assert world.serves(new)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "words"), [({"digest": digest_of_checkpoint(C)}, "not the sender's"), ({"weights": C}, "same files")]
)
def test_one_rank_finds_another_version(order, other, words):
    world = World(2)
    odd = Feed(buckets=pieces(other.get("weights", B)), digest=other.get("digest"))
    stage_by_rank(world, *[Feed(buckets=pieces(B)), odd][::order])
    with pytest.raises(UpdateRefused, match=words):
        world.commit()
    world.abort()
    assert world.serves(A)
    world.update(C)
    assert world.serves(C)


def test_one_rank_has_lost_the_digest_that_a_delta_needs():
    world = World(2)
    world.served[1].forget_digest()
    with pytest.raises(Conflict, match="base"):
        world.call(ops.Begin(id="id", base=digest_of_checkpoint(B)))
    world.call(ops.Begin(id="id", base=digest_of_checkpoint(A)))


@pytest.mark.parametrize("order", [1, -1])
def test_one_rank_cannot_read_the_checkpoint_at_start_up(order):
    world = World(2, manifests=[toy.manifest(), Manifest(specs={}, strict=False)][::order])
    assert world.update(B).staging == "plan"
    assert world.serves(B)


def test_one_replica_finds_other_files(tmp_path, monkeypatch):
    for name, weights in {"b": B, "c": C}.items():
        save_file(weights, tmp_path / f"{name}.safetensors")
    files, receive = [tmp_path / "b.safetensors", tmp_path / "c.safetensors"], disk.receive
    monkeypatch.setattr(disk, "receive", lambda path: receive(files.pop()))
    with StandIn(replicas=2) as server:
        reply = server.post("/update_weights_from_disk", {"model_path": "shared"})
        assert (reply.status_code, "same files" in reply.text) == (400, True)
        assert server.serving() == {("default", toy.token(A))}
