import itertools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from liveweights.core import delta, digest, kernels, table
from liveweights.core.digest import MODULUS, Job, Region, scan, tensor_digest
from liveweights.core.tensors import Patch, Piece, Spec
from liveweights.worker.parts import patched
from liveweights.worker.plan import Block
from liveweights.worker.plan_table import PlanTable

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float8_e4m3fn]
ONE_NAN = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def random_bits(shape, dtype, seed):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).view(dtype)


def cuts(length):
    inner = st.lists(st.integers(0, length), max_size=3)
    return inner.map(lambda points: list(itertools.pairwise(sorted({0, length, *points}))))


@st.composite
def cut_tensors(draw):
    """A matrix of any bits, as the rectangles that ranks hold and the flat pieces that a sender sends."""
    rows, columns = draw(st.integers(1, 40)), draw(st.sampled_from([1, 3, 8, 61, 1024, 2051]))
    tensor = random_bits(
        (rows, columns), draw(st.sampled_from([*FLOATS, *ONE_NAN, torch.int8])), draw(st.integers(0, 99))
    )
    return tensor, list(itertools.product(draw(cuts(rows)), draw(cuts(columns)))), draw(cuts(rows * columns))


def stage_cut(run, tensor, rectangles, pieces, held_on="cpu", sent_from="cpu"):
    """Copy each piece into each rectangle, and check the bytes and the guards around them. Returns the scans."""
    size, flat, scans = tensor.element_size(), tensor.view(-1).to(sent_from), []
    stride, guard = tensor.shape[1] * size, 3 * size
    for (top, bottom), (left, right) in rectangles:
        region = Region(top * stride + left * size, stride, bottom - top, (right - left) * size)
        memory = torch.full([region.nbytes + 2 * guard], 7, dtype=torch.uint8, device=held_on)
        job = Job("w", tensor.dtype, region, memory.untyped_storage(), guard)
        copied = run([job._replace(source=Piece("w", tensor.shape, low, flat[low:high])) for low, high in pieces])
        wanted = tensor.view(torch.uint8)[top:bottom, left * size : right * size].flatten()
        assert torch.equal(memory.cpu(), torch.nn.functional.pad(wanted, (guard, guard), value=7))
        assert run([job]) == [(sum(each.digest for each in copied) % MODULUS, all(each.finite for each in copied))]
        scans += copied
    return scans


@seeded
@given(cut_tensors())
def test_any_cut_gives_the_whole_tensors_digest(case):
    scans, tensor = stage_cut(scan, *case), case[0]
    assert sum(each.digest for each in scans) % MODULUS == tensor_digest("w", tensor)
    assert all(each.finite for each in scans) == tensor.double().isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_are_found_in_every_position(dtype):
    """Every lane of a word, the partial words at both ends, and both sides of a page's edge."""
    first, length = kernels.PAGE // dtype.itemsize - 13, 27
    largest = torch.full([length], torch.finfo(dtype).max, dtype=torch.float64) * torch.tensor([1, -1, 1]).repeat(9)
    bad = [float("nan")] + [float("inf"), -float("inf")] * (dtype != torch.float8_e4m3fn)
    tensors = [largest.index_fill(0, torch.tensor(at), value) for at in range(length) for value in bad]
    pieces = [Piece("w", (first + length,), first, tensor.to(dtype)) for tensor in (largest, *tensors)]
    assert [each.finite for each in scan([Job.reading(piece) for piece in pieces])] == [True] + [False] * len(tensors)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_every_bit_pattern_of_the_narrow_floats(dtype):
    patterns = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
    finite = patterns.view(dtype).float().isfinite()
    groups = [patterns[finite], *patterns[~finite].split(1)]
    scans = scan([Job.reading(Piece.whole("w", group.view(dtype))) for group in groups])
    assert [each.finite for each in scans] == [True] + [False] * (len(groups) - 1)


def test_integers_and_empty_tensors_are_finite():
    ones, empty = scan([Job.reading(Piece.whole("w", t)) for t in (torch.full([9], -1), torch.empty(0, 4))])
    assert ones.finite
    assert empty == (0, True)


@seeded
@given(cut_tensors(), st.integers(0, 70), st.sampled_from([64, 1 << 20]))
def test_padded_rows_are_copied_hashed_and_patched_around_their_padding(case, pad, limit):
    new, rectangles, pieces = case
    size, old, digests = new.element_size(), new.clone(), {"old": 0, "new": 0}
    old.view(torch.uint8).view(-1)[5 :: 37 * size] += 3
    blob, gain = delta.encode_and_hash("w", old.clone(), new)
    assume(blob)
    assert (tensor_digest("w", old) + gain) % MODULUS == tensor_digest("w", new)
    for (top, bottom), (left, right) in rectangles:
        before, after = (
            torch.nn.functional.pad(
                t.view(torch.uint8)[top:bottom, left * size : right * size], (0, pad * size), value=7
            )
            for t in (old, new)
        )
        stride, memory = new.shape[1] * size, torch.full_like(before, 7, memory_format=torch.contiguous_format)
        region = Region(top * stride + left * size, stride, bottom - top, (right - left) * size)
        job = Job("w", new.dtype, region, memory.untyped_storage(), 0, pad=pad * size)
        sources = [Piece("w", new.shape, low, old.view(-1)[low:high]) for low, high in pieces]
        digests["old"] += sum(each.digest for each in scan([job._replace(source=source) for source in sources]))
        assert torch.equal(memory, before)
        plan = PlanTable({"w": Spec.of(new)}, {"w": [Block(region, job.storage, 0, pad=job.pad)]})
        parts = list(patched(Patch("w", Spec.of(new), blob), plan, None, limit))
        rows = table.of([part.row for part in parts])
        rows[:, kernels.MEMORY] += memory.data_ptr()
        digests["new"] += sum(table.scan(rows, table.CPU)[0].tolist())
        assert torch.equal(memory, after)
    assert [each % MODULUS for each in digests.values()] == [tensor_digest("w", old), tensor_digest("w", new)]


def test_a_bit_a_place_or_a_name_changes_the_digest():
    tensor = random_bits((3, kernels.PAGE), torch.uint8, 0)
    others = [tensor, tensor.flip(0), tensor.roll(4), tensor.roll(8)]
    for at, bit in itertools.product([0, 3, 4, 7, 4095, 4096, 12287], range(8)):
        others.append(tensor.clone())
        others[-1].view(-1)[at] ^= 1 << bit
    digests = [tensor_digest("w", other) for other in others] + [tensor_digest("v", tensor)]
    assert len(set(digests)) == len(digests)


def test_strides_do_not_matter():
    tensor = random_bits((5, 7), torch.bfloat16, 0)
    assert tensor_digest("w", tensor.t().contiguous().t()) == tensor_digest("w", tensor)


def test_stored_digests_stay_valid():
    assert digest.total([tensor_digest("w", torch.arange(5000, dtype=torch.int32))]) == "a9ae632a1ec8d6fe"


@pytest.mark.parametrize("dtype", ONE_NAN, ids=str)
def test_every_bit_pattern_of_the_floats_with_one_nan(dtype):
    """In the partial words at both ends, in a whole cache line, and past a page's edge."""
    patterns, length = torch.arange(256, dtype=torch.uint8), kernels.PAGE + 200
    expected = patterns.view(dtype).float().isfinite().tolist()
    assert expected.count(False) == 1
    for at in (0, 70, kernels.PAGE + 9, length - 1):
        rows = torch.ones(256, length, dtype=torch.uint8).index_copy(1, torch.tensor([at]), patterns[:, None])
        floats, integers = (
            scan([Job.reading(Piece("w", (length + 3,), 3, row)) for row in rows.view(each)])
            for each in (dtype, torch.uint8)
        )
        assert [each.finite for each in floats] == expected
        assert [each.digest for each in floats] == [each.digest for each in integers]
