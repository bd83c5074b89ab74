import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from liveweights import ops
from liveweights.core import delta, digest
from liveweights.core.digest import Region
from liveweights.core.tensors import Feed, Packed, Patch, Piece, Spec
from liveweights.errors import Conflict, UpdateRefused
from liveweights.transport.frames import Outgoing, Packer, unpack
from liveweights.worker.parts import BlockBox
from liveweights.worker.plan import Span
from tests import toy
from tests.worker.world import Given, World, digest_of_checkpoint, pieces

HIDDEN = 256
A = toy.weights(0, HIDDEN)
O = toy.Q.replace("q_proj", "o_proj")  # noqa: E741
WAYS = {
    "journal": {"shadow": "journal", "swaps": False},
    "journal, swap": {"shadow": "journal"},
    "shadow, swap": {},
    "shadow, copy": {"shadow": "host", "swaps": False},
}
ways = pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)


def step(weights, seed, share=0.01, dense=()):
    """So large a share of the values changes, and all of those of the `dense` tensors."""
    generator, other = torch.Generator().manual_seed(seed), toy.weights(seed + 100, HIDDEN)
    return {
        name: torch.where(torch.rand(old.shape, generator=generator) < share + (name in dense), other[name], old)
        for name, old in weights.items()
    }


def patches(old, new):
    blobs = {name: delta.encode(old[name].clone(), new[name]) for name in new}
    return [[Patch(n, Spec.of(new[n]), b) if b is not None else Piece.whole(n, new[n]) for n, b in blobs.items()]]


class Frames(list):
    """A sink that keeps its frames."""

    def slot(self):
        self.filling = torch.zeros(200_000 // 64 * 64, dtype=torch.uint8)
        return self.filling

    def send(self, header):
        self.append((header, self.filling))


def framed(weights):
    packer = Packer(frames := Frames())
    for name, tensor in weights.items():
        packer.add(Outgoing(name, tensor, tensor.dtype))
    packer.finish(None)
    return list(unpack(frames).buckets)


SENT_AS = {
    "pieces": lambda old, new: pieces(new, 10_001),
    "float32": lambda old, new: pieces({name: tensor.float() for name, tensor in new.items()}, 7_777),
    "frames": lambda old, new: framed(new),
    "deltas": patches,
    "twice": lambda old, new: [*framed(step(old, 50)), *pieces(new)],
    "two deltas": lambda old, new: [*patches(old, middle := step(old, 51)), *patches(middle, new)],
}


@ways
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    size=st.sampled_from([2, 1]),
    updates=st.lists(
        st.tuples(
            st.sampled_from(list(SENT_AS)),
            st.sampled_from([0.01, 0, 0.1]),
            st.lists(st.sampled_from(list(A)), max_size=2),
            st.booleans(),
        ),
        min_size=3,
        max_size=5,
    ),
)
def test_sparse_and_dense_steps_equal_a_cold_start_and_can_be_undone(options, size, updates):
    world, served = World(size, hidden=HIDDEN, **options), A
    for seed, (way, share, dense, undoes) in enumerate(updates):
        new = step(served, seed, share, dense)
        world.begin()
        world.stage(SENT_AS[way](served, new))
        assert world.serves(served)
        assert world.commit().digest == digest_of_checkpoint(new)
        assert world.serves(new)
        if undoes:
            world.rollback()
            assert world.serves(served)
        else:
            served = new


def test_the_journal_holds_just_the_words_that_differ_and_moves_nothing():
    world, new = World(hidden=HIDDEN, swaps=False), step(A, 1)
    addresses, journal = world.addresses(), world.update(new).journal
    changed = sum(int((A[name].view(torch.int16) != new[name].view(torch.int16)).sum()) for name in A)
    assert (journal.words, journal.nbytes, journal.spilled_bytes) == (changed, 8 * changed, 0)
    assert (world.state.journal, world.addresses()) == (journal, addresses)
    assert world.update(step(new, 2, 0, [O])).journal.spilled_bytes == A[O].nbytes
    assert world.addresses() == addresses


def test_a_server_with_a_shadow_reports_no_journal():
    world = World(hidden=HIDDEN)
    assert (world.update(step(A, 1)).journal, world.state.journal) == (None, None)


@ways
@pytest.mark.parametrize("failure", ["NaN", "abort"])
@pytest.mark.parametrize("dense", [[], [toy.NORM], [O]], ids=["sparse", "a small tensor", "a matrix"])
def test_a_failed_update_keeps_the_rollback_of_a_sparse_step(options, failure, dense):
    world, good, bad = World(2, hidden=HIDDEN, **options), step(A, 1, dense=dense), toy.weights(2, HIDDEN)
    world.update(good)
    if failure == "NaN":
        bad[toy.NORM][-1] = float("nan")
        with pytest.raises(UpdateRefused, match="NaN"):
            world.update(bad)
    else:
        world.begin()
        world.stage(bad)
        world.abort()
    assert (world.state.can_rollback, world.state.rollback_lost) == (True, False)
    assert world.serves(good)
    world.rollback()
    assert world.serves(A)
    assert world.status.digest == digest_of_checkpoint(A) == world.read()


def test_a_failed_update_keeps_the_rollback_of_a_small_drafts_dense_step():
    world = World(hidden=HIDDEN)
    world.ranks[0].served["draft"] = dataclasses.replace(World().ranks[0].served["target"], role="draft")
    world.update(toy.weights(1), role="draft")
    world.begin()
    world.stage(toy.weights(2, HIDDEN))
    world.abort()
    assert (world.state.can_rollback, world.state.rollback_lost) == (True, False)


@ways
def test_a_nan_in_a_sparse_step_is_refused(options):
    world, bad = World(2, hidden=HIDDEN, **options), step(A, 1)
    bad[O][-1, -1] = float("inf")
    with pytest.raises(UpdateRefused, match=f"{O}: holds NaN"):
        world.update(framed(bad))
    assert world.serves(A)


def test_frames_of_whole_tensors_are_staged_without_a_tensor_each(monkeypatch):
    world, new = World(hidden=HIDDEN), step(A, 1)
    whole = {name: new[name] for name in (toy.Q, toy.NORM)}
    buckets, iterate = framed(whole), Packed.__iter__
    monkeypatch.setattr(Packed, "__iter__", lambda packed: 1 / 0 if len(packed) else iterate(packed))
    world.update(buckets, partial=True)
    assert world.serves(A | whole)


@ways
@pytest.mark.parametrize("odd", [(31, 34), (30, 33)])
def test_a_span_can_be_put_again_at_any_alignment(options, odd):
    world = World(hidden=HIDDEN, **options)
    rotary = world.models[0].root.rotary
    storage, expected = rotary.untyped_storage(), rotary.clone().view(torch.uint8)
    before = expected.clone()

    def put(transaction):
        for value, (start, stop) in enumerate([(0, 40), (20, 60), (100, 104), odd, (102, 110)], 200):
            expected[start:stop] = value
            transaction.staging.put(Span(storage, start, stop), expected[start:stop].clone())
            assert torch.equal(transaction.staging.changes.read(Span(storage, 3, 201)), expected[3:201])

    world.begin(partial=True)
    world.call(ops.Stage(Given(put)))
    assert torch.equal(rotary.view(torch.uint8), before)
    world.commit()
    assert torch.equal(rotary.view(torch.uint8), expected)
    world.rollback()
    assert torch.equal(rotary.view(torch.uint8), before)


@ways
@pytest.mark.parametrize("share", [0.01, 1])
def test_boxes_of_columns_and_of_rows_fill_a_block(options, share):
    world, new = World(2, hidden=HIDDEN, **options), step(A, 1, share)

    def boxes(transaction):
        transaction.stage(Feed(buckets=pieces({name: new[name] for name in new if name not in (toy.Q, O)})))
        for name in (toy.Q, O):
            ((offset, _, rows, run),) = (block.region for block in transaction.staging.plan.blocks[name])
            rows, run = (run // (2 * HIDDEN), 2 * HIDDEN) if rows == 1 else (rows, run)
            for top, bottom, left, right in [(0, 5, 0, run), (5, rows, 0, 6), (5, rows, 6, run)]:
                region = Region(offset + top * 2 * HIDDEN + left, 2 * HIDDEN, bottom - top, right - left)
                data = new[name].view(torch.uint8).as_strided(region[2:], (region.stride, 1), region.offset)
                transaction.staging.write_boxes([BlockBox(name, 0, region, data.contiguous())])

    world.begin(partial=True)
    world.call(ops.Stage(Given(boxes)))
    assert world.commit().digest == digest_of_checkpoint(new)
    assert world.serves(new)


def test_the_fused_cast_rounds_as_torch_does():
    bits = torch.randint(-(2**31), 2**31, [100_003], dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    bits[::2] = bits[::2] & ~0xFFFF | 0x8000  # Half way between two values.
    values = bits.view(torch.float32)
    values = values[values.bfloat16().isfinite()]
    memory = torch.zeros(len(values), dtype=torch.bfloat16)
    job = digest.Job.reading(Piece.whole("w", memory))._replace(source=Piece.whole("w", values))
    assert digest.scan([job]) == [(digest.tensor_digest("w", values.bfloat16()), True)]
    assert torch.equal(memory.view(torch.int16), values.bfloat16().view(torch.int16))
    for bad in (float("nan"), torch.finfo(torch.float32).max):
        values[77] = bad
        assert not digest.scan([job])[0].finite


def test_an_aborted_dense_update_gives_its_memory_back():
    world = World(hidden=HIDDEN, **WAYS["journal"])
    world.update(step(A, 1))
    world.begin()
    world.stage(toy.weights(2, HIDDEN))
    assert world.ranks[0].shadow._spares
    world.abort()
    assert not world.ranks[0].shadow._spares
    world.rollback()
    assert world.serves(A)


def test_the_weights_cannot_be_reset_under_a_staged_journal():
    world, new = World(hidden=HIDDEN, **WAYS["journal"]), step(A, 1)
    world.begin()
    world.stage(new)
    with pytest.raises(Conflict, match="before a reset"):
        world.call(ops.Check("reset_tensors", False, None, "all", None))
    world.commit()
    assert world.serves(new)
