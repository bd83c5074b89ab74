import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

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
