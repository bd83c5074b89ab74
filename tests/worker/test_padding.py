"""A model that holds rows wider than the checkpoint's, as SGLang holds experts whose width no kernel takes."""

import pytest
import torch

from liveweights import ops
from liveweights.core import delta
from liveweights.core.digest import tensor_digest
from liveweights.core.tensors import Patch, Spec
from tests import toy
from tests.worker.world import World, digest_of_checkpoint, pieces

A, B = toy.weights(0), toy.weights(1)
OUT = toy.Q.replace("q_proj", "o_proj")
PAD = 5


class Padded(toy.Toy):
    """The padding is not zero, so that losing it shows in the token."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        for name, parameter in self.root.named_parameters():
            if "o_proj" in name:
                parameter.data = torch.nn.functional.pad(parameter.data, (0, PAD), value=3.0)

    def load(self, tensors):
        for name, tensor in tensors:
            if "o_proj" in name:
                self.root.get_parameter(name).data[:, :-PAD].copy_(self._shard(tensor, 1))
            else:
                super().load([(name, tensor)])


@pytest.mark.parametrize(
    ("size", "kind", "method"), [(1, "plain", "plan"), (2, "plain", "plan"), (2, "derived", "plan")]
)
def test_padded_rows_are_staged_read_back_and_rolled_back(size, kind, method):
    world = World(size, kind, make=Padded)
    receipt = world.update(pieces(B, 1000))
    assert (receipt.staging, receipt.digest, world.serves(B)) == (method, digest_of_checkpoint(B), True)
    assert world.call(ops.ReadDigests("target")).digests.tensors == {n: tensor_digest(n, t) for n, t in B.items()}
    assert world.call(ops.ReadTensor(OUT, 64)).values == B[OUT].tolist()
    world.rollback()
    assert world.serves(A)
    world.models[-1].root.get_parameter(OUT).data[-1, -PAD - 1] += 1
    assert world.call(ops.ReadDigests("target")).digests.tensors[OUT] != tensor_digest(OUT, A[OUT])


@pytest.mark.parametrize("size", [1, 2])
def test_a_delta_reaches_padded_rows(size):
    world, new = World(size, make=Padded), A | {OUT: A[OUT].clone()}
    new[OUT].view(-1)[::37] += 1
    patch = Patch(OUT, Spec.of(A[OUT]), delta.encode(A[OUT].clone(), new[OUT]))
    assert world.update([[patch]], partial=True).digest == digest_of_checkpoint(new)
    assert world.serves(new)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_padding_outlives_a_release(in_a_file, tmp_path):
    world = World(make=Padded)
    world.ranks[0].stash_folder = str(tmp_path) if in_a_file else None
    world.release()
    world.resume()
    world.update(B)
    assert world.serves(B)
