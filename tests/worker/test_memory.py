import mmap

import pytest
import torch

from liveweights.core import pages
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import as_bytes
from liveweights.errors import Conflict, UpdateRefused
from liveweights.protocol import State, parse_tags
from liveweights.worker.served import Contents, Served
from liveweights.worker.survey import Survey
from tests import toy
from tests.worker.world import World, digest_of_checkpoint

A, B = toy.weights(0), toy.weights(1)
KINDS = pytest.mark.parametrize("kind", ["plain", "derived", "repacked"])


@KINDS
@pytest.mark.parametrize("unframed", [False, True])
def test_serving_resumes_with_the_last_tensor_and_what_no_checkpoint_holds(kind, unframed):
    world = World(2, kind)
    for seed in (1, 2):
        world.release()
        assert "Released: weights, kv_cache. Call Publisher.wake()" in world.state.why_unavailable()
        with pytest.raises(Conflict, match="released"):
            world.begin()
        world.resume()
        for name, tensor in toy.weights(seed).items():
            assert "resumed but not reloaded" in world.state.why_unavailable()
            assert name in world.state.unwritten
            assert world.status.digest is None
            assert world.update({name: tensor}, partial=True, unframed=unframed).staging == "in_place"
        assert world.state.why_unavailable() is None
        assert world.serves(toy.weights(seed))


@KINDS
@pytest.mark.parametrize("in_a_file", [False, True])
def test_kept_weights_come_back_with_their_digest(kind, in_a_file, tmp_path):
    world = World(kind=kind)
    world.ranks[0].stash_folder = str(tmp_path) if in_a_file else None
    world.update(B)
    before = world.status
    world.release(keep=True)
    world.release()
    assert not world.serves(B)
    assert not list(tmp_path.iterdir())
    world.resume()
    world.resume()
    assert world.serves(B)
    assert (world.status, world.state.weights, world.state.can_rollback) == (before, "ready", False)


def test_keeping_half_written_weights_does_not_make_them_ready():
    world = World()
    world.release()
    world.resume()
    world.update({toy.Q: B[toy.Q]}, partial=True)
    world.release(keep=True)
    world.resume()
    assert world.state.unwritten_count == len(B) - 1
    world.update({name: B[name] for name in B if name != toy.Q}, partial=True)
    assert world.serves(B)
    assert world.status.digest == digest_of_checkpoint(B)


def test_a_model_without_a_manifest_is_not_served_after_a_resume():
    world = World(manifests=[Manifest(specs={}, strict=False)])
    world.release()
    world.resume()
    assert "Unwritten: every tensor" in world.state.why_unavailable()
    world.update(B)
    assert world.state.why_unavailable() is None
    assert world.serves(B)


def test_a_draft_comes_back_by_itself():
    world, draft = World(), toy.started(B)
    blind = Survey.blind(toy.manifest())
    rank = world.ranks[0]
    rank.served["draft"] = Served(
        role="draft", model=draft, survey=blind, method="in_place", contents=Contents(version=None)
    )
    world.release()
    world.resume()
    assert draft.forward() == toy.token(B)


def test_a_stash_that_cannot_be_written_releases_nothing(tmp_path):
    world = World()
    world.ranks[0].stash_folder = str(tmp_path / "gone")
    with pytest.raises(UpdateRefused, match=r"gone: No such file.*LIVEWEIGHTS_STASH_FOLDER"):
        world.release()
    assert world.state.why_unavailable() is None
    assert world.serves(A)


def test_a_resume_that_failed_can_be_repeated():
    world, resumed = World(), []
    world.release(keep=True)

    def resume(tag):
        resumed.append(tag)
        if len(resumed) == 2:
            raise torch.OutOfMemoryError

    world.ranks[0].saver.resume = resume
    with pytest.raises(UpdateRefused, match="OutOfMemoryError"):
        world.resume()
    assert world.state.weights == "released"
    world.resume()
    assert resumed == ["weights", "kv_cache", "kv_cache", "cuda_graph"]
    assert world.serves(A)


def test_only_what_generation_needs_stops_it():
    world = World()
    world.release(["cuda_graph"])
    assert (world.state.memory["cuda_graph"], world.state.why_unavailable()) == ("released", None)
    world.release(["kv_cache"])
    world.update(B)
    assert world.state.why_unavailable().startswith("Released: kv_cache.")
    assert world.serves(B)


def test_an_unknown_tag_lists_the_known():
    with pytest.raises(UpdateRefused, match="Unknown tag 'weight'; expected any of weights, kv_cache, cuda_graph"):
        parse_tags(["weights", "weight"])


@pytest.mark.parametrize("order", [1, -1])
def test_merged_states_show_the_worst(order):
    awake, asleep = World(), World()
    awake.update(B)
    asleep.release(["weights"])
    state = State.merge([awake.state, asleep.state][::order])
    assert (state.weights, state.away, state.memory["weights"]) == ("released", ["weights"], "released")
    assert (state.can_rollback, state.models["target"].digest, state.unwritten_count) == (False, None, len(A))


def test_giving_pages_back_spares_the_neighbours():
    storages = pages.allocate([100, 3 * mmap.PAGESIZE, 100])
    before, middle, after = (as_bytes(storage).fill_(1) for storage in storages)
    pages.give_back([storages[1]])
    assert (before.sum(), middle.sum(), after.sum()) == (100, mmap.PAGESIZE, 100)


def test_a_release_needs_no_room(monkeypatch):
    world = World()
    monkeypatch.setattr(pages, "allocate", lambda sizes: mmap.mmap(-1, 1 << 60))
    world.release(keep=True)
    assert not world.serves(A)
    world.resume()
    assert world.serves(A)


def test_the_digest_sees_a_write_between_two_buckets_in_place():
    world = World()
    world.release()
    world.resume()
    world.begin(partial=True)
    world.stage(B)
    world.served[0].survey.plan.blocks[toy.NORM][0].span.view().zero_()
    world.commit()
    assert world.status.digest == world.read() != digest_of_checkpoint(B)
