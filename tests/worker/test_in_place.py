"""Weights that are repacked after loading, and senders that write to serving memory themselves."""

import pytest
import torch

from liveweights.states import Framing
from liveweights.worker.survey import Survey
from tests import toy
from tests.worker.world import World

A, B = toy.weights(0), toy.weights(1)


def without_a_twin(world):
    """As under offloading, where start-up makes no twin and so does not know whether the model repacks."""
    for served in world.served:
        served.survey, served.method = Survey.blind(served.survey.manifest), "in_place"
        served.forget_digest()
    return world


@pytest.mark.parametrize("kind", ["plain", "repacked", "packed for good"])
@pytest.mark.parametrize("quantized", [False, True])
def test_an_abort_before_any_write_leaves_the_weights_as_they_were(kind, quantized):
    world = without_a_twin(World(2, kind)) if quantized else World(2, kind)
    world.begin(partial=True, framing=Framing.BEGIN)
    world.abort()
    assert world.state.weights == "ready"
    assert world.serves(A)
    world.update(B)
    assert world.serves(B)


@pytest.mark.parametrize("kind", ["plain", "derived", "repacked", "packed for good"])
@pytest.mark.parametrize("knows_digest", [False, True])
def test_a_sender_that_wrote_by_itself_and_died_leaves_damage(kind, knows_digest):
    world = World(2, kind, swaps=False)
    if not knows_digest:
        world.update(A, unframed=True)
    world.begin(partial=True, framing=Framing.BEGIN)
    world.models[1].load([(toy.Q, B[toy.Q])])
    world.abort()
    assert world.state.weights == "damaged"
    world.update(B)
    assert world.serves(B)


@pytest.mark.parametrize(("kind", "quantized"), [("repacked", False), ("packed for good", False), ("repacked", True)])
@pytest.mark.parametrize("order", [1, -1])
def test_unframed_buckets_are_repacked_once_and_never_served_half_way(kind, quantized, order):
    world = without_a_twin(World(2, kind)) if quantized else World(2, kind)
    for seed in (1, 2):
        expected = toy.weights(seed - 1)
        for name, tensor in list(toy.weights(seed).items())[::order]:
            world.update({name: tensor}, unframed=True)
            expected[name] = tensor
            assert world.state.weights != "ready" or world.serves(expected)
        assert world.state.weights == "ready"


def test_post_processing_that_is_asked_for_after_the_last_bucket_does_not_run_again():
    world = World(kind="packed for good")
    world.update(B, unframed=True)
    world.begin(partial=True, framing=Framing.BEGIN)
    world.commit()
    assert world.serves(B)


def test_a_bucket_with_no_quantized_tensor_is_served_at_once():
    world = without_a_twin(World(kind="repacked"))
    specs = world.served[0].survey.manifest.specs
    specs[toy.NORM] = specs[toy.NORM]._replace(dtype=torch.int32)
    world.update({toy.Q: B[toy.Q]}, unframed=True)
    assert world.state.weights == "ready"
    assert world.serves(A | {toy.Q: B[toy.Q]})


def test_unframed_buckets_to_a_quantized_model_that_does_not_repack_are_served_at_once():
    world = without_a_twin(World())
    world.update({toy.Q: B[toy.Q]}, unframed=True)
    assert world.state.weights == "ready"
    assert world.serves(A | {toy.Q: B[toy.Q]})
