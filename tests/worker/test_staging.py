import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from liveweights import ops
from liveweights.core import delta, pages
from liveweights.core.tensors import Patch, Spec
from liveweights.errors import Conflict, UpdateRefused
from liveweights.states import Framing
from liveweights.worker import by_twin, in_place
from tests import toy
from tests.worker.world import Given, World, digest_of_checkpoint, pieces

A, B, C = (toy.weights(seed) for seed in range(3))
O = toy.Q.replace("q_proj", "o_proj")  # noqa: E741
QKV = toy.Q.replace("q_proj", "qkv_proj")
STAGED = {
    "plan, swap": {},
    "plan, journal": {"swaps": False, "shadow": "journal"},
    "plan, host shadow": {"swaps": False, "shadow": "host"},
    "derived, journal": {"kind": "derived", "swaps": False},
    "twin, swap": {"kind": "packed for good"},
    "twin for all, journal": {"kind": "packed for good", "swaps": False, "staging": "loader"},
}
IN_PLACE = {"repacked": {"kind": "repacked"}, "in place by plan": {"staging": "in_place"}}


def ways(table):
    return pytest.mark.parametrize("options", table.values(), ids=table)


def changed(checkpoint, name, value):
    tensor = checkpoint[name].clone()
    tensor.view(-1)[-1] = value
    return checkpoint | {name: tensor}


def patches(old, new):
    return [[Patch(name, Spec.of(new[name]), delta.encode(old[name].clone(), new[name]))] for name in new]


@ways(STAGED | IN_PLACE)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    size=st.sampled_from([2, 1]),
    updates=st.lists(
        st.tuples(
            st.lists(st.sampled_from(list(A)), min_size=1, unique=True) | st.permutations(list(A)),
            st.sampled_from([333, 1000, 1 << 20]),
            st.sampled_from([torch.bfloat16, torch.float32]),
            st.booleans(),
        ),
        min_size=2,
        max_size=4,
    ),
)
def test_whole_and_partial_updates_equal_a_cold_start(options, size, updates):
    """The shadow holds older values each time, and none of them may show."""
    world, expected = World(size, **options), A
    for seed, (names, length, dtype, deferred) in enumerate(updates, 1):
        sent = {name: toy.weights(seed, dtype=dtype)[name] for name in names}
        receipt = world.update(pieces(sent, length), str(seed), partial=len(names) < len(A), deferred=deferred)
        expected = expected | {name: tensor.bfloat16() for name, tensor in sent.items()}
        assert world.serves(expected)
        assert (receipt.tensors, receipt.staging, world.status.version) == (len(names), world.status.staging, str(seed))
        assert world.status.digest == (None if options == IN_PLACE["repacked"] else digest_of_checkpoint(expected))


@ways(STAGED)
def test_nothing_shows_before_the_commit_and_a_rollback_undoes_it(options, monkeypatch):
    monkeypatch.setattr(by_twin, "BATCH_BYTES", 1)
    world = World(2, **options)
    addresses, before = world.addresses(), world.status
    world.begin()
    for bucket in pieces(B):
        world.stage([bucket])
        assert world.serves(A)
    assert world.status == before
    world.commit()
    assert world.serves(B)
    assert (world.addresses() == addresses) == ("swaps" in options)
    assert all(m.root.get_parameter(toy.HEAD) is m.root.get_parameter(toy.EMBEDDING) for m in world.models)
    world.rollback()
    assert world.serves(A)
    assert (world.status, world.addresses()) == (before, addresses)
    with pytest.raises(Conflict, match="nothing to roll back"):
        world.rollback()


@ways(STAGED)
def test_a_dense_steps_rollback_lasts_until_the_shadow_is_written(options, monkeypatch):
    monkeypatch.setattr(by_twin, "BATCH_BYTES", 1)
    world = World(**options)
    world.update(B)
    with pytest.raises(UpdateRefused, match="expected shape"):
        world.update({toy.Q: torch.ones(3)})
    assert world.state.can_rollback
    world.begin()
    world.stage(C)
    with pytest.raises(Conflict):
        world.rollback()
    world.abort()
    assert (world.state.can_rollback, world.state.rollback_lost) == (False, True)
    assert world.serves(B)


@ways(STAGED | IN_PLACE)
@pytest.mark.parametrize(
    ("sent", "kind", "name"),
    [
        (changed(B, O, float("nan")), "finite", O),
        (changed(toy.weights(1, dtype=torch.float64), toy.NORM, 1e300), "finite", toy.NORM),
        (B | {toy.HEAD: C[toy.EMBEDDING]}, "tied", toy.HEAD),
        ({name: B[name] for name in B if name != toy.Q}, "incomplete", toy.Q),
    ],
    ids=["NaN in the last rank's part", "too large for the served dtype", "tied", "incomplete"],
)
def test_a_refusal_costs_nothing(options, sent, kind, name):
    world = World(2, **options)
    before = world.state
    with pytest.raises(UpdateRefused, match=name) as raised:
        world.update(sent, deferred=True)
    assert (raised.value.kind, world.state) == (kind, before)
    assert world.serves(A)
    world.update(C)
    assert world.serves(C)


@ways(STAGED | IN_PLACE)
def test_the_senders_memory_is_free_once_a_bucket_is_staged(options):
    world = World(**options)
    world.begin()
    for bucket in pieces(toy.weights(1), 1000):
        world.stage([bucket])
        bucket[0].data.zero_()
    world.commit()
    assert world.serves(B)


@ways(IN_PLACE)
def test_a_stream_that_breaks_off_in_place_damages_until_all_is_sent(options, monkeypatch):
    monkeypatch.setattr(in_place, "BATCH_BYTES", 1)
    world = World(2, **options)
    with pytest.raises(UpdateRefused, match="NaN"):
        world.update(changed(B, toy.NORM, float("nan")))
    assert (world.state.weights, world.status.digest, world.status.version) == ("damaged", None, "0")
    world.update({toy.NORM: C[toy.NORM]}, partial=True)
    assert (world.state.weights, world.state.unwritten_count) == ("damaged", len(C) - 1)
    world.update(C)
    assert (world.state.weights, world.state.can_rollback) == ("ready", False)
    assert world.serves(C)


@ways(STAGED)
def test_buckets_outside_a_transaction_are_counted_and_end_the_rollback(options):
    world = World(2, **options)
    world.update(B)
    for sent, name in enumerate(C, 1):
        world.update({name: C[name]}, unframed=True)
        assert (world.status.not_rewritten, world.status.digest) == (len(C) - sent, None)
    assert not world.state.can_rollback
    assert world.serves(C)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_deltas_land_in_fused_and_sharded_storage(size):
    world, generator = World(size), torch.Generator().manual_seed(0)
    new = {name: torch.where(torch.rand(A[name].shape, generator=generator) < 0.05, B[name], A[name]) for name in A}
    new[toy.Q], new[toy.NORM] = A[toy.Q], A[toy.NORM]
    world.update(C)
    world.update(A)
    assert world.update(patches(A, new)).delta
    assert world.serves(new)
    assert world.status.digest == digest_of_checkpoint(new)
    world.update([*pieces(B), *patches(B, changed(B, O, 5.0))])
    assert world.serves(changed(B, O, 5.0))
    assert world.status.digest == world.read()


@pytest.mark.parametrize("optional", [False, True])
def test_a_delta_cannot_bring_in_nan(optional):
    world = World()
    if optional:
        manifest = world.surveys[0].manifest
        vars(manifest).update(optional=frozenset([O]), required=manifest.required - {O})
    with pytest.raises(UpdateRefused, match=f"{O}: holds NaN"):
        world.update(patches(A, changed(A, O, float("nan"))))
    assert world.serves(A)


@ways(IN_PLACE)
def test_a_delta_needs_a_plan_and_a_shadow(options):
    with pytest.raises(UpdateRefused, match="a delta needs a copy plan"):
        World(**options).update(patches(A, A))


@ways(STAGED)
def test_a_ranks_own_parameters_mix_with_checkpoint_tensors(options):
    world = World(**options)
    parts = {name: C[name] for name in (toy.Q.replace("q_proj", f"{part}_proj") for part in "qkv")}
    world.begin(partial=True)
    world.stage({toy.Q: B[toy.Q], O: B[O]})
    world.call(ops.Stage(Given(lambda each: each.stage_parameters([(QKV, torch.cat(list(parts.values())))]))))
    assert world.serves(A)
    world.commit()
    assert world.serves(A | {O: B[O]} | parts)
    assert world.status.digest == world.read()


def test_no_room_for_a_shadow_is_a_refusal(monkeypatch):
    world, allocate = World(), pages.allocate
    monkeypatch.setattr(pages, "allocate", lambda sizes: allocate([1 << 60]))
    with pytest.raises(UpdateRefused, match=r"No room on cpu .* LIVEWEIGHTS_STAGING=in_place"):
        world.update(B)
    assert world.serves(A)


@pytest.mark.parametrize("step", ["commit", "rollback"])
def test_an_exchange_that_fails_half_way_is_never_served(step, monkeypatch):
    world = World()
    world.update(B)

    def fail(storages):
        world.ranks[0].shadow.swap(list(storages)[:2])
        raise RuntimeError("half way")

    monkeypatch.setattr(world.ranks[0].shadow, "exchange", fail)
    with pytest.raises(UpdateRefused, match="RuntimeError: half way"):
        world.update(C) if step == "commit" else world.rollback()
    assert (world.state.weights, world.status.version) == ("damaged", "1")


def test_a_failure_to_pack_again_is_damage_even_with_nothing_written():
    world = World(kind="repacked")
    world.begin(framing=Framing.BEGIN)
    world.models[0].pack = lambda: 1 / 0
    with pytest.raises(UpdateRefused, match="ZeroDivisionError"):
        world.abort()
    assert world.state.weights == "damaged"


class Requantized(toy.Toy):
    """Makes a new parameter each time, as SGLang's FP8 post-processing does."""

    def pack(self):
        self.root.model.norm.weight = nn.Parameter(self.root.model.norm.weight.roll(1), requires_grad=False)

    def unpack(self):
        self.root.model.norm.weight = nn.Parameter(self.root.model.norm.weight.roll(-1), requires_grad=False)


@pytest.mark.parametrize("kind", ["plain", "repacked"], ids=["twin", "no twin"])
def test_post_processing_keeps_the_addresses_that_graphs_hold(kind):
    world = World(kind=kind, make=Requantized, swaps=False)
    captured, addresses = world.models[0].root.model.norm.weight.data, world.addresses()
    world.update(B)
    assert world.serves(B)
    assert world.addresses() == addresses
    assert torch.equal(captured, B[toy.NORM].roll(1))
