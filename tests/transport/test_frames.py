import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from liveweights.core.digest import tensor_digest
from liveweights.core.manifest import Manifest
from liveweights.core.resident import Resident
from liveweights.core.tensors import Patch, Piece, Spec
from liveweights.errors import UpdateRefused
from liveweights.protocol import MAX_NAME
from liveweights.transport.frames import (
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    FrameEntry,
    Header,
    Outgoing,
    Packer,
    decode_header,
    unpack,
    whole,
)

DTYPES = st.sampled_from([torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.bool])


class Frames(list):
    """A `Sink` that keeps what it is sent, and passes each header through its wire form."""

    def __init__(self, slot_bytes=256):
        self.slot_bytes = slot_bytes

    def slot(self):
        self.current = torch.full([self.slot_bytes], 0xFF, dtype=torch.uint8)
        return self.current

    def send(self, header):
        encoded = msgspec.msgpack.encode(header)
        assert len(encoded) <= MAX_HEADER_BYTES
        self.append((decode_header(encoded), self.current[: header.nbytes]))


def joined(feed):
    """Whole tensors and patches, by name."""
    items = {}
    for bucket in feed.buckets:
        for item in bucket:
            if isinstance(item, Piece):
                whole = items.setdefault(item.name, item.data.new_zeros(item.shape))
                whole.view(-1)[item.start : item.start + len(item.data)] = item.data
            else:
                items[item.name] = item
    return items


@st.composite
def items(draw):
    if draw(st.booleans()):
        return Patch("", Spec((1000,), torch.bfloat16), draw(st.binary(max_size=20)) * draw(st.integers(0, 50)))
    shape = draw(st.lists(st.integers(0, 12), max_size=3))
    tensor = (9 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).to(draw(DTYPES))
    return Outgoing("", tensor.permute(draw(st.permutations(range(len(shape))))), draw(DTYPES))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(items(), max_size=6), st.sampled_from([64, 192, 4096]))
def test_anything_comes_out_as_it_went_in(sent, slot_bytes):
    sent = [item._replace(name=f"ü/{index}") for index, item in enumerate(sent)]
    packer = Packer(frames := Frames(slot_bytes))
    for item in sent:
        packer.add(item)
    packer.finish("claim")
    received = joined(feed := unpack(frames))
    assert (list(received), feed.digest) == ([item.name for item in sent], "claim")
    assert [header.last for header, _ in frames] == [False] * (len(frames) - 1) + [True]
    for item in sent:
        if isinstance(item, Patch):
            assert received[item.name] == item
        else:
            torch.testing.assert_close(received[item.name], item.tensor.to(item.dtype), rtol=0, atol=0)


def test_the_most_entries_with_the_longest_names_fit_a_header():
    packer = Packer(frames := Frames(1 << 20))
    for index in range(MAX_ENTRIES + 1):
        packer.add(Outgoing(f"{index:0{MAX_NAME}}", torch.ones(1), torch.float32))
    packer.finish(None)
    assert len(frames) == 2
    assert len(joined(unpack(frames))) == MAX_ENTRIES + 1


def test_a_sender_that_gives_up_says_why():
    packer = Packer(frames := Frames())
    packer.add(Outgoing("w", torch.ones(100), torch.float32))
    packer.give_up("out of memory" + "!" * 10**7)
    with pytest.raises(UpdateRefused, match="The sender gave up: out of memory"):
        joined(unpack(frames))


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04N.", msgspec.msgpack.encode(Header([FrameEntry("w", "int8", (1,), -1, 1, 0)]))]
)
def test_a_damaged_header_is_refused(data):
    with pytest.raises(UpdateRefused, match="header is damaged"):
        decode_header(data)


def test_the_deltas_of_large_tensors_do_not_wait_for_a_full_frame():
    sent = [Patch(str(index), Spec((5 << 20,), torch.bfloat16), b"delta") for index in range(5)]
    packer = Packer(frames := Frames(4096))
    for patch in sent:
        packer.add(patch)
    packer.finish(None)
    assert list(unpack(frames).buckets) == [sent[:2], sent[2:4], sent[4:]]


FLOATS = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.lists(st.integers(1, 12), max_size=2), FLOATS, FLOATS), min_size=1, max_size=12))
def test_tensors_packed_by_one_call_arrive_as_torch_casts_them(kinds):
    generator, frames = torch.Generator().manual_seed(0), Frames()
    tensors = {f"t{n}": torch.randn(shape, generator=generator).to(own) for n, (shape, own, _) in enumerate(kinds)}
    expected = {name: tensor.to(kind[2]) for (name, tensor), kind in zip(tensors.items(), kinds, strict=True)}
    packer, resident = Packer(frames), Resident.of(tensors)
    for item in whole(resident, Manifest(specs={name: Spec.of(tensor) for name, tensor in expected.items()})):
        packer.add(item)
    packer.finish(None)
    torch.testing.assert_close(joined(unpack(frames)), expected, rtol=0, atol=0)
    assert resident.digests() == [tensor_digest(*pair) for pair in tensors.items()]


@pytest.mark.parametrize("odd", [torch.ones(2, 3).T, torch.ones(4)[2:2], torch.ones(2, device="meta")])
def test_a_tensor_that_is_not_one_run_of_memory_is_never_read_by_its_address(odd):
    assert Resident.of({"plain": torch.ones(2), "odd": odd}) is None
