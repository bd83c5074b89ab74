import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from liveweights.core import delta
from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused

DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.complex64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
quick = settings(deadline=None, derandomize=True, database=None, max_examples=200)


def bits(tensor):
    return tensor.view(-1).view(torch.uint8).numpy().view(f"u{min(tensor.itemsize, 8)}")


def round_trip(old, new):
    """Check every promise of the codec, and give the blob."""
    base, wanted = old.clone(), bits(new).copy()
    blob = delta.encode(base, new)
    assert np.array_equal(bits(base), wanted) and np.array_equal(bits(new), wanted)
    if blob is not None:
        indices, steps = delta.decode(blob, Spec.of(old))
        assert indices.dtype == np.int64 and steps.dtype == wanted.dtype
        assert np.array_equal(indices, np.flatnonzero(bits(old) != wanted))
        assert np.array_equal(bits(old)[indices] + steps, wanted[indices])
        assert delta.changed(blob) == len(indices)
        patched = old.clone()
        delta.apply(patched, blob)
        assert np.array_equal(bits(patched), wanted)
    return blob


def sparse_pair(numel=20_000, share=0.01):
    rng = np.random.default_rng(0)
    old = torch.from_numpy(rng.integers(0, 2**16, numel, np.uint16)).view(torch.bfloat16)
    new = old.clone()
    where = rng.choice(numel, int(numel * share), replace=False)
    bits(new)[where] += rng.choice([1, -1, 2, -2], len(where), p=[0.4, 0.4, 0.1, 0.1]).astype(np.uint16)
    return old, new


def sealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def forged(gaps, steps, low=b""):
    frames = zstandard.compress(gaps), zstandard.compress(steps)
    return sealed(struct.pack("<QQ", *map(len, frames)) + b"".join(frames) + low)


@quick
@given(st.sampled_from(DTYPES), st.integers(1, 20_000), st.sampled_from([0, 0.001, 0.05, 0.24, 0.3, 1]), st.data())
def test_any_bits_survive(dtype, numel, share, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    old = torch.from_numpy(rng.integers(0, 256, numel * dtype.itemsize, np.uint8)).view(dtype)
    new = old.clone()
    where = rng.random(numel) < share
    noise = rng.integers(0, 2**64, where.sum(), np.uint64) >> rng.integers(0, 64, where.sum(), np.uint64)
    bits(new)[where] += noise.astype(bits(new).dtype)
    for index, value in data.draw(st.lists(st.tuples(st.integers(0, numel - 1), st.integers(0, 2**64 - 1)))):
        bits(new)[index] = value % 256**dtype.itemsize
    blob = round_trip(old, new)
    assert blob is not None or numel < 2000 or share > 0.05


def test_every_bf16_pattern_and_every_step():
    patterns = np.arange(2**16, dtype=np.uint16)
    old, new = (torch.zeros(8 << 16, dtype=torch.bfloat16) for _ in range(2))
    for before, after in [(patterns, patterns + 1), (patterns, 0), (0x7FC0, patterns), (patterns, patterns ^ 0x8000)]:
        bits(old)[::8], bits(new)[::8] = before, after
        assert round_trip(old, new)


def test_every_pair_of_bytes():
    old, new = (torch.zeros(8 << 16, dtype=torch.uint8) for _ in range(2))
    bits(old)[::8], bits(new)[::8] = np.divmod(np.arange(2**16), 256)
    assert round_trip(old, new)


def test_widest_steps_and_a_dense_run():
    old = torch.zeros(40_000, dtype=torch.int64)
    new = old.clone()
    new[8000:17000] = torch.tensor([-(2**63), 2**63 - 1, -1]).repeat(3000)
    assert round_trip(old, new)


@pytest.mark.parametrize("tensor", [torch.zeros(0, 3), torch.tensor(float("nan")), torch.ones(9, dtype=torch.bool)])
def test_no_change_is_an_empty_blob(tensor):
    base = tensor.clone()
    assert delta.encode(base, tensor) == b""
    assert len(delta.decode(b"", Spec.of(tensor))[0]) == 0


def test_a_large_change_goes_whole():
    assert round_trip(*sparse_pair(share=0.26)) is None
    assert round_trip(*sparse_pair(share=0.9)) is None
    old = torch.zeros(1000, dtype=torch.complex128)
    assert round_trip(old, old.index_fill(0, torch.tensor([5]), 1j)) is None


def test_one_percent_is_140_times_smaller():
    old, new = sparse_pair(576 * 192)
    assert old.nbytes / len(round_trip(old, new)) > 140


def test_tensors_must_be_alike():
    with pytest.raises(UpdateRefused, match="alike"):
        delta.encode(torch.zeros(4), torch.zeros(400))


def test_every_flipped_bit_and_every_cut_is_refused():
    old, new = sparse_pair(5000)
    blob, tensor = round_trip(old, new), old.clone()
    flips = [(int.from_bytes(blob) ^ 1 << bit).to_bytes(len(blob)) for bit in range(8 * len(blob))]
    for damaged in [*flips, *(blob[:length] for length in range(1, len(blob))), blob + b"\0"]:
        with pytest.raises(UpdateRefused) as refusal:
            delta.apply(tensor, damaged)
        assert refusal.value.kind == "delta"
    assert np.array_equal(bits(tensor), bits(old))


@pytest.mark.parametrize(
    "blob",
    [
        forged(bytes(30_000_000), b""),
        forged(b"\1", bytes(30_000_000)),
        forged(bytes(1001), b""),
        forged(bytes([2 * 22]), b"", bytes(2)),  # Past the end.
        forged(bytes([2 * 127]), b"", b"\xff" * 8),  # As far past the end as a number goes.
        forged(b"\1", bytes([255]), bytes(8)),  # No such token.
        forged(b"\1", bytes([30]), bytes(2)),  # A step wider than the element.
        forged(b"\1", b""),  # A large step with no size.
        forged(b"\0", b"\0"),  # A size with no large step.
        forged(bytes([2 * 12] * 9), b""),  # No low bits.
        forged(b"\0", b"", bytes(9)),  # Low bits to spare.
    ],
    ids=range(11),
)
def test_false_claims_are_refused_before_memory_is_taken(blob):
    spec = Spec((1000,), torch.bfloat16)
    # The example in docs/store-format.md.
    indices, steps = delta.decode(forged(bytes([4, 13]), bytes([1]), bytes([3])), spec)
    assert indices.tolist() == [1, 7] and steps.view(np.int16).tolist() == [1, -3]
    tracemalloc.start()
    try:
        with pytest.raises(UpdateRefused):
            delta.decode(blob, spec)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@quick
@given(st.data())
def test_damage_under_a_good_checksum_never_leaves_the_tensor(data):
    old, new = sparse_pair(5000)
    body = bytearray(delta.encode(old, new)[:-4])
    for index, value in data.draw(st.lists(st.tuples(st.integers(0, len(body) - 1), st.integers(0, 255)), max_size=3)):
        body[index] = value
    try:
        indices, _ = delta.decode(sealed(bytes(body)), Spec.of(old))
    except UpdateRefused:
        return
    assert (np.diff(indices, prepend=-1, append=5000) > 0).all()
