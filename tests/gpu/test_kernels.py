"""The Triton kernels against the CPU's, bit for bit, on seeded random tables."""

import os
import random

import numpy as np
import pytest
import torch

from liveweights.core import table
from liveweights.core.digest import key_of
from liveweights.core.kernels import CAST, MEMORY, PITCH, ROWS, RUN, SOURCE, SOURCE_PITCH
from tests.gpu.places import DEVICE, GPU, GPU_OR_INTERPRETER, INTERPRETED

device = pytest.importorskip("liveweights.core.device")
pytestmark = GPU_OR_INTERPRETER

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FLOATS += [torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float4_e2m1fn_x2]
SEEDS = range(int(os.environ.get("SEEDS", 1 if INTERPRETED else 20)))
PROGRAM_BYTES = 64 << 10


@pytest.fixture(autouse=True)
def alignment(monkeypatch):
    """A GPU faults on an address that is not a multiple of what it moves. The interpreter would let it pass."""

    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpreterBuilder

    def load(builder, pointers, mask, *rest, unchecked=InterpreterBuilder.create_masked_load):
        addresses, taken = pointers.data, np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        assert not (addresses[taken] % (pointers.get_element_ty().primitive_bitwidth // 8)).any()
        assert addresses.shape[1:] != (8,) or not (addresses[:, 0][taken[:, 0]] % 16).any()
        return unchecked(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", load)


class Layout:
    """Rectangles in one arena of bytes, with a table whose addresses count from the arena's start."""

    def __init__(self, seed):
        self.random, self.bits = random.Random(seed), np.random.default_rng(seed)
        self.rows, self.arena = [], np.zeros(64, np.uint8)

    def add(self, dtype, rows, run, grain, *, cast=False, source=True, changed=1.0, values=None):
        """All its places are multiples of `grain`. `changed` is the share of its bytes that a copy would change."""
        step, scale = max(grain, dtype.itemsize), 2 if cast else 1
        if values is None:
            # With a bit of every exponent cleared and a low bit set, they are finite in each dtype.
            values = self.bits.integers(0, 256, (rows, run * scale), np.uint8) & 0xBF | 0x01
        served = torch.from_numpy(values).view(torch.float32).bfloat16().view(torch.uint8).numpy() if cast else values
        memory = self._place(served ^ (self.bits.random(served.shape) < changed) if source else values, grain)
        origin = self._place(values, grain) if source else (0, 0)
        offset, stride = step * self.random.randrange(1 << 33), run + step * self.random.randrange(700)
        stride += rows == 1 and dtype.itemsize * 2  # It means nothing then, so it need not be aligned.
        self.rows.append((*memory, *origin, offset, stride, rows, run, *key_of(f"w{len(self.rows)}", dtype), cast))

    def add_random(self, dtype, **options):
        grain = self.random.choice([1, 2, 16, 16])
        run = max(grain, dtype.itemsize) * self.random.choice([1, 3, self.random.randrange(1, 90)])
        self.add(dtype, self.random.choice([1, 2, 5]), run, grain, **options)

    def on(self, place):
        """A copy of the arena, and the table for it."""
        arena, rows = torch.from_numpy(self.arena).to(place, copy=True), table.of(self.rows)
        rows[:, MEMORY] += arena.data_ptr()
        rows[rows[:, SOURCE] != 0, SOURCE] += arena.data_ptr()
        return arena, rows

    def _place(self, values, grain):
        (rows, run), start = values.shape, len(self.arena)
        lead, pitch = grain * self.random.randrange(9), run + grain * self.random.randrange(3)
        room = self.bits.integers(0, 256, (lead + rows * pitch + 127) // 64 * 64, np.uint8)
        room[lead : lead + rows * pitch].reshape(rows, pitch)[:, :run] = values
        self.arena = np.concatenate([self.arena, room])
        return start + lead, pitch


def scanned(layout):
    """Asserts that both give the same, and leave the same bytes everywhere. Returns the arena and `finite`."""
    (theirs, their_rows), (ours, our_rows) = layout.on("cpu"), layout.on(DEVICE)
    expected, found = table.scan(their_rows, table.CPU), device.scan(our_rows, DEVICE)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]
    assert torch.equal(ours.cpu(), theirs)
    return theirs, found[1].tolist()


def compared(layout, room=1 << 30):
    """Asserts that both give the same, and write nothing. Returns our arena, the counts and the entries."""
    (theirs, their_rows), (ours, rows) = layout.on("cpu"), layout.on(DEVICE)
    expected, found = table.compare(their_rows, table.CPU, room), table.Compared(*device.compare(rows, DEVICE, room))
    sparse = expected.counts != table.DENSE
    assert found.counts.tolist() == expected.counts.tolist()
    assert found.digests[sparse].tolist() == expected.digests[sparse].tolist()
    assert found.finite[sparse].tolist() == expected.finite[sparse].tolist()
    assert torch.equal(found.entries.cpu() - (ours.data_ptr() << 16), expected.entries - (theirs.data_ptr() << 16))
    assert np.array_equal(ours.cpu(), layout.arena)
    return ours, found.counts.tolist(), found.entries


def rectangle(arena, row, address, pitch):
    return arena.as_strided((row[ROWS], row[RUN]), (row[pitch], 1), row[address])


@pytest.mark.parametrize("seed", SEEDS)
def test_staging_and_the_digest_in_every_dtype(seed):
    layout = Layout(seed)
    for dtype in DTYPES:
        layout.add_random(dtype, source=layout.random.random() < 0.7)
    for grain in (1, 4, 16):
        layout.add(torch.bfloat16, 3, 48, grain, cast=True)
        layout.add(torch.int8, *layout.random.choice([(0, 16), (4, 0)]), grain)
    layout.add(torch.bfloat16, 3, (PROGRAM_BYTES + 5000) // 48 * 16, 16)
    layout.add(torch.int8, 3, 2999, 1)
    arena, finite = scanned(layout)
    assert all(finite)
    for row in table.of(layout.rows):
        if row[SOURCE] and not row[CAST]:
            assert torch.equal(rectangle(arena, row, MEMORY, PITCH), rectangle(arena, row, SOURCE, SOURCE_PITCH))


@pytest.mark.parametrize("seed", SEEDS)
def test_one_nan_or_infinity_is_found_in_its_own_row(seed):
    layout, expected = Layout(seed), []
    for dtype in FLOATS:
        for grain in (1, 16):
            for value in (layout.random.choice([torch.nan, torch.inf, -torch.inf]), torch.finfo(dtype).max):
                values = torch.ones(2, 32 // dtype.itemsize, dtype=torch.float64)
                values.view(-1)[layout.random.randrange(values.numel())] = value
                layout.add(dtype, 2, 32, grain, values=values.to(dtype).view(torch.uint8).numpy())
                expected.append(bool(values.to(dtype).double().isfinite().all()))
    assert scanned(layout)[1] == expected


def test_the_cast_rounds_as_torch_does():
    """Every bfloat16, with the lower half of a float32 at and around a tie."""
    upper = np.arange(0, 1 << 16, 127 if INTERPRETED else 1, dtype=np.uint32)
    upper = np.concatenate([upper, np.array([0x7F7F, 0x7F80, 0xFF7F, 0xFF80, 0x7FFF, 0xFFFF, 0x8000], np.uint32)])
    bits = upper[:, None] << 16 | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF, 0x4000, 0xC000], np.uint32)
    layout = Layout(0)
    layout.add(torch.bfloat16, len(bits), 16, 16, cast=True, values=bits.view(np.uint8))
    arena, finite = scanned(layout)
    staged = rectangle(arena, layout.rows[0], MEMORY, PITCH).contiguous().view(torch.bfloat16)
    expected = torch.from_numpy(bits.view(np.float32)).bfloat16()
    torch.testing.assert_close(staged, expected, rtol=0, atol=0, equal_nan=True)
    assert finite == [False]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_journal_makes_what_a_copy_would_and_a_second_exchange_undoes_it(seed):
    layout = Layout(seed)
    for dtype in DTYPES[seed % 2 :: 2]:
        layout.add_random(dtype, changed=layout.random.choice([0, 0.05, 1]))
    for grain in (4, 16):
        layout.add(torch.bfloat16, 3, 480, grain, cast=True, changed=0.1)
    layout.add(torch.bfloat16, 0, 16, 16)
    layout.add(torch.bfloat16, 2, PROGRAM_BYTES // 2 + 4096, 16, changed=0.062)
    arena, counts, entries = compared(layout)
    assert counts[-1] > 4096  # More than one program of the exchange takes.
    expected, their_rows = layout.on("cpu")
    table.scan(their_rows[np.array(counts) != table.DENSE], table.CPU)
    cut = layout.random.randrange(20)
    chunks = [entries[:cut].clone(), entries[:0], torch.cat([entries.new_zeros(3), entries[cut:]])]
    device.exchange(chunks)
    assert torch.equal(arena.cpu(), expected)
    device.exchange(chunks)
    assert np.array_equal(arena.cpu(), layout.arena)
    assert torch.equal(torch.cat([chunks[0], chunks[2][3:]]), entries)


@pytest.mark.parametrize(("room", "expected"), [(1000, [512, -1, 40, -1, 8]), (530, [512, -1, -1, -1, 8])])
def test_a_row_is_dense_past_its_limit_past_the_room_or_at_an_odd_length(room, expected):
    layout = Layout(0)
    for run, grain in ((1024, 16), (1026, 2), (80, 16), (7, 1), (16, 16)):
        layout.add(torch.int8, 1, run, grain)
    assert compared(layout, room)[1] == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_swap_exchanges_a_shadow_with_live_memory(seed):
    layout = Layout(seed)
    for dtype in DTYPES[::4]:
        layout.add_random(dtype)
    layout.add(torch.int8, 1, PROGRAM_BYTES + 16, 16)
    (arena, rows), before, expected = layout.on(DEVICE), torch.from_numpy(layout.arena), torch.tensor(layout.arena)
    for row in layout.rows:
        rectangle(expected, row, MEMORY, PITCH).copy_(rectangle(before, row, SOURCE, SOURCE_PITCH))
        rectangle(expected, row, SOURCE, SOURCE_PITCH).copy_(rectangle(before, row, MEMORY, PITCH))
    device.swap(rows, DEVICE)
    assert torch.equal(arena.cpu(), expected)


def test_an_empty_table_launches_nothing():
    assert [len(each) for each in (*device.scan(table.of([]), DEVICE), *device.compare(table.of([]), DEVICE, 9))] == [
        0
    ] * 6
    device.exchange([])


@pytest.mark.parametrize("nbytes", [pytest.param((4 << 30) + 4096, marks=GPU)])
def test_places_past_four_gibibytes(nbytes):
    """Zeros add nothing to a digest, so the CPU needs only the last bytes."""
    live, new = (torch.zeros(nbytes, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    new[-64:], tail = 7, torch.full((64,), 7, dtype=torch.uint8)
    key = key_of("w", torch.uint8)
    rows = table.of([(live.data_ptr(), nbytes, new.data_ptr(), nbytes, 0, nbytes, 1, nbytes, *key, 0)])
    expected = table.scan(table.of([(tail.data_ptr(), 64, 0, 0, nbytes - 64, 64, 1, 64, *key, 0)]), table.CPU)[0]
    digests, _, counts, entries = device.compare(rows, DEVICE, 100)
    device.exchange([entries])
    assert (digests.tolist(), counts.tolist()) == (expected.tolist(), [32])
    assert torch.equal(live, new)
