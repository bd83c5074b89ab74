"""A bf16 model whose post-processing repacks its weights, as kernels for AMX and Blackwell need. None can be undone."""

import itertools
from random import Random

import pytest
import torch
from torch import nn

from liveweights import ops
from liveweights.errors import UpdateRefused
from tests import toy
from tests.worker.world import World, digest_of_checkpoint, pieces

REPACKINGS = {
    "transpose": lambda weight: weight.t().contiguous(),
    "padding": lambda weight: nn.functional.pad(weight, (0, 3, 0, 5)),
    "permutation": lambda weight: weight.unflatten(1, (-1, 4)).flip(2).flatten(1).roll(1, 0),
}


def repacking(repack):
    class Repacking(toy.Toy):
        def pack(self):
            self.pack_only(list(self.root.modules()))

        def pack_only(self, modules):
            for name, module in self.root.named_modules():
                if name.endswith("_proj") and module in modules:
                    assert not vars(module).get("is_packed"), "Post-processing ran twice on one layer."
                    module.weight, module.is_packed = nn.Parameter(repack(module.weight.data), False), True

    return Repacking


@pytest.fixture(params=REPACKINGS)
def make(request):
    return repacking(REPACKINGS[request.param])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"swaps": False}, {"shadow": "journal"}], ids=["swap", "copy", "journal"])
def test_updates_equal_cold_starts_and_roll_back(make, size, settings):
    world = World(size, make=make, **settings)
    addresses = world.addresses()
    assert world.status.digest == digest_of_checkpoint(toy.weights(0))
    for seed in (1, 2):
        receipt = world.update(pieces(toy.weights(seed), 1000))
        assert (receipt.staging, receipt.digest) == ("loader", digest_of_checkpoint(toy.weights(seed)))
        assert world.serves(toy.weights(seed)) and world.read() == receipt.digest
    world.rollback()
    assert world.serves(toy.weights(1)) and world.read() == digest_of_checkpoint(toy.weights(1))
    assert settings.get("swaps", True) or world.addresses() == addresses


def test_tensors_may_come_in_any_order(make):
    world, checkpoint = World(make=make), toy.weights(1)
    world.update({name: checkpoint[name] for name in sorted(checkpoint, key=lambda name: name[::-1])})
    assert world.serves(checkpoint)


def test_nothing_is_served_before_the_commit_or_after_a_refusal(make):
    world, poisoned = World(2, make=make), toy.weights(2)
    world.begin()
    world.stage(toy.weights(1))
    assert world.serves(toy.weights(0))
    world.abort()
    poisoned[toy.Q.replace(".0.", ".1.")][3, 3] = torch.inf
    with pytest.raises(UpdateRefused, match=r"layers\.1\.self_attn\.q_proj"):
        world.update(poisoned)
    assert world.serves(toy.weights(0)) and world.read() == digest_of_checkpoint(toy.weights(0))


def test_a_part_of_what_is_packed_together_is_refused_by_name(make):
    world = World(make=make)
    with pytest.raises(UpdateRefused, match=r"q_proj\.weight cannot be loaded without .*k_proj"):
        world.update({toy.Q: toy.weights(1)[toy.Q]}, partial=True)
    assert world.serves(toy.weights(0))


def test_a_flipped_bit_in_repacked_memory_is_found(make):
    world = World(make=make)
    world.update(toy.weights(1))
    name = toy.Q.replace("q_proj", "o_proj")
    world.models[0].root.get_parameter(name).data.view(torch.int16)[1, 1] ^= 1
    digests = world.call(ops.ReadDigests("target")).digests.tensors
    assert [name for name, value in digests.items() if value is None] == [name]


def test_after_a_sleep_it_is_written_in_place(make):
    world = World(2, make=make)
    world.release()
    world.resume()
    assert world.update(toy.weights(1)).staging == "in_place"
    assert world.serves(toy.weights(1)) and world.read() == digest_of_checkpoint(toy.weights(1))


@pytest.mark.parametrize("seed", range(8))
def test_unframed_buckets_that_are_sent_twice_leave_no_tensor_for_the_next_version(seed):
    random, world, weights = Random(seed), World(make=repacking(REPACKINGS["transpose"])), toy.weights(0)
    names = list(weights)
    for version in range(1, 9):
        # Some tensors stay as they are, and the buckets end anywhere.
        new = toy.weights(version)
        weights = {name: random.choice([weights, new, new])[name] for name in names}
        for start, stop in itertools.pairwise([0, *sorted(random.sample(range(1, 6), 2)), len(names)]):
            for _ in range(random.randint(1, 2)):
                world.update({name: weights[name] for name in names[start:stop]}, unframed=True)
        assert world.serves(weights)
