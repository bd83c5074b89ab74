from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from liveweights import ops
from liveweights.core.digest import Region, tensor_digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.worker.model import all_storages, all_tensors
from liveweights.worker.survey import survey
from liveweights.worker.trace import trace
from tests import toy
from tests.worker.world import World, digest_of_checkpoint

SPECS = {"a": Spec((4, 6), torch.float32), "b": Spec((4, 6), torch.float32)}


class Tiny:
    """Loads `b` plainly, and `a` as `load_a(root, a, b)` says."""

    def __init__(self, load_a):
        self.root, self.load_a = nn.Module(), load_a
        self.modules = [self.root]
        self.root.a, self.root.b = (nn.Parameter(torch.full((4, 6), 3.0), requires_grad=False) for _ in range(2))
        self.root.both, self.root.extra, self.root.number = torch.zeros(8, 6), torch.zeros(4, 6), 1.0
        self.root.wide = torch.zeros(8, 7)

    def load(self, tensors):
        tensors = dict(tensors)
        self.root.b.data.copy_(tensors["b"])
        self.load_a(self.root, tensors["a"], tensors["b"])

    def pack(self):
        """Nothing is repacked."""

    unpack = derive = pack

    def pack_only(self, modules):
        """Nor here."""

    def blank(self):
        return Tiny(self.load_a)

    def methods(self, module):
        return []

    def checkpoint(self, names):
        return []


def on_a_thread(root, a, b):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(root.a.data.copy_, a).result()


def derives(root, a, b):
    root.a.data.copy_(a)
    root.extra.copy_(root.a * 2)


def changes_after_copying(root, a, b):
    root.a.data.copy_(a)
    root.a.data.mul_(2)


def rebinds(root, a, b):
    root.a.data.copy_(a)
    root.a = nn.Parameter(root.a.clone(), requires_grad=False)


def fails(root, a, b):
    root.a.data.zero_()
    raise ValueError("only for real checkpoints")


LOADERS = {
    "copies": (lambda root, a, b: root.a.data.copy_(a), "plan", True),
    "assigns to a slice": (lambda root, a, b: root.a.data.__setitem__(slice(None), a), "plan", True),
    "copies on a thread": (on_a_thread, "plan", True),
    "moves and reshapes": (lambda root, a, b: root.a.data.view(-1).copy_(a.to("cpu").clone().flatten()), "plan", True),
    "concatenates": (lambda root, a, b: root.both.copy_(torch.cat([a, b])), "plan", True),
    "reorders rows": (lambda root, a, b: [root.a.data[i].copy_(a[3 - i]) for i in range(4)], "plan", True),
    "pads its rows": (lambda root, a, b: root.both.view(4, 12)[:, 1:7].copy_(a), "plan", True),
    "pads two in one": (lambda root, a, b: root.wide[:, :6].copy_(torch.cat([a, b])), "plan", True),
    "interleaves rows": (lambda root, a, b: [root.both[i::2].copy_(t) for i, t in enumerate((a, b))], "plan", True),
    "interleaves columns": (lambda root, a, b: root.both.view(4, 12)[:, ::2].copy_(a), "loader", False),
    "derives": (derives, "plan", True),
    "computes": (lambda root, a, b: root.a.data.copy_(a + 1), "loader", False),
    "transposes": (lambda root, a, b: root.a.data.view(6, 4).copy_(a.t()), "loader", False),
    "takes a part": (lambda root, a, b: root.a.data[:2].copy_(a[:2]), "loader", False),
    "rounds on the way": (lambda root, a, b: root.a.data.copy_(a.bfloat16()), "loader", False),
    "goes through a temporary": (lambda root, a, b: root.a.data.copy_(torch.empty(4, 6).copy_(a)), "loader", False),
    "goes through numpy": (lambda root, a, b: root.a.data.copy_(torch.from_numpy(a.numpy())), "loader", False),
    "changes it after copying": (changes_after_copying, "loader", False),
    "rebinds": (rebinds, "plan", True),
    "keeps the tensor": (lambda root, a, b: setattr(root, "extra", a), "loader", False),
    "keeps a number": (lambda root, a, b: setattr(root, "number", float(a[0, 0])), "loader", False),
    "fails": (fails, "in_place", False),
}


@pytest.mark.parametrize(("load_a", "method", "readable"), LOADERS.values(), ids=LOADERS)
def test_each_kind_of_loader_gets_a_method_that_is_right_for_it(load_a, method, readable):
    model = Tiny(load_a)

    def contents():
        return [(id(t), t.data_ptr(), t.tolist()) for t in all_tensors(model.modules)], model.root.number

    before = contents()
    found = survey(model, Manifest(specs=SPECS), lambda value: [value], 0)
    assert (found.method, "a" in found.plan.blocks) == (method, readable)
    assert found.manifest.required == {"a", "b"}
    assert contents() == before


def test_the_trace_finds_a_ranks_rows_and_columns():
    model = toy.Toy(rank=1, size=2)
    traced = trace(model, toy.manifest().specs)
    (k,), (o,) = (traced.blocks[toy.Q.replace("q_proj", name)] for name in ("k_proj", "o_proj"))
    assert (k.region, k.at) == (Region.dense(16 * 128, 16 * 128), 32 * 128)
    assert k.storage is model.root.get_parameter(toy.Q.replace("q_proj", "qkv_proj")).untyped_storage()
    assert (o.region, o.at) == (Region(offset=64, stride=128, rows=64, run=64), 0)
    assert not traced.computed


@pytest.mark.parametrize(
    ("kind", "method"), [("derived", "plan"), ("packed for good", "loader"), ("repacked", "in_place")]
)
def test_ranks_agree_and_are_left_as_they_were(kind, method):
    world = World(2, kind)
    assert [found.method for found in world.surveys] == [method] * 2
    assert world.surveys[0].manifest == world.surveys[1].manifest
    assert toy.IGNORED not in world.surveys[0].manifest.required
    assert world.serves(toy.weights(0))


def test_one_ranks_odd_loader_decides_for_all():
    world = World(2, make=lambda kind, **rest: toy.Toy(kind="packed for good" if rest["rank"] else "plain", **rest))
    assert [found.method for found in world.surveys] == ["loader"] * 2


def test_the_manifest_has_the_served_dtype():
    stored = Manifest(specs={name: Spec.of(t) for name, t in toy.weights(0, dtype=torch.float32).items()})
    assert {spec.dtype for spec in World(manifests=[stored]).surveys[0].manifest.specs.values()} == {torch.bfloat16}


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_any_number_of_ranks_reads_back_the_checkpoint(size):
    """With eight, the last rank holds only the embedding's padding."""
    world, checkpoint = World(size), toy.weights(0)
    assert world.read() == digest_of_checkpoint(checkpoint)
    digests = world.call(ops.ReadDigests("target")).digests
    assert digests.tensors == {name: tensor_digest(name, tensor) for name, tensor in checkpoint.items()}
    fused = torch.cat([checkpoint[toy.Q.replace("q_proj", f"{part}_proj")] for part in "qkv"])
    others = {toy.HEAD: checkpoint[toy.EMBEDDING], toy.Q.replace("q_proj", "qkv_proj"): fused}
    for name, tensor in (checkpoint | others).items():
        assert world.call(ops.ReadTensor(name, 90)).values == tensor[:90].tolist()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_replica_that_differs_on_one_rank_has_no_digest(rank):
    world = World(2)
    world.models[rank].root.get_parameter(toy.NORM).data[5] += 1
    digests = world.call(ops.ReadDigests("target")).digests
    assert [name for name, value in digests.tensors.items() if value is None] == [toy.NORM]
    assert world.read() is world.status.digest is None


def test_a_draft_leaves_what_it_shares_to_the_target():
    target, draft = (toy.started(toy.weights(seed)) for seed in (0, 1))
    draft.root.model.embed_tokens.weight = draft.root.lm_head.weight = target.root.get_parameter(toy.EMBEDDING)
    shared = set(all_storages(target.modules))
    found = survey(draft, toy.manifest(), lambda value: [value], 0, shared)
    assert {toy.EMBEDDING, toy.HEAD} <= found.manifest.ignored
    assert (found.method, shared & set(found.storages)) == ("plan", set())
    assert target.forward() == toy.token(toy.weights(0))
