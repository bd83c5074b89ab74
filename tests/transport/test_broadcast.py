"""Over a real gloo group of a sender and two receivers, with a thread for each."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from liveweights.errors import UpdateRefused
from liveweights.protocol import MAX_BUCKET_BYTES, MAX_TENSORS, Join
from liveweights.transport.broadcast import SLOT_BYTES, SLOTS, StreamSender, receive_bucket, receive_stream
from liveweights.transport.frames import Outgoing, Packer
from liveweights.transport.groups import GroupBroken, form_own
from tests.transport.test_frames import joined

LARGE = torch.arange((SLOTS + 2) * SLOT_BYTES["cpu"] // 4 + 5, dtype=torch.int32)
# The odd number of bytes in the first leaves the others unaligned in a flattened bucket.
BUCKET = {"a": torch.arange(3, dtype=torch.int8), "b": torch.arange(6.0).view(2, 3), "c": torch.tensor(7.0).bfloat16()}
LISTS = list(BUCKET), [str(t.dtype) for t in BUCKET.values()], [list(t.shape) for t in BUCKET.values()]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture
def groups(pool):
    join = Join(group="g", address="127.0.0.1", port=1, rank_offset=1, world_size=3, backend="gloo")
    store = dist.HashStore()
    groups = list(pool.map(lambda rank: form_own(join, store, rank, 60), range(3)))
    yield groups
    for group in groups:
        group.close()


def send(group, tensor):
    packer = Packer(StreamSender(group, 60))
    packer.add(Outgoing("w", tensor, tensor.dtype))
    packer.finish("claim")


def read(group):
    with receive_stream(group, 60) as feed:
        return joined(feed)["w"], feed.digest


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_a_refused_stream_is_received_to_its_end_and_the_group_goes_on(groups, pool, taken):
    def refuse():
        with receive_stream(groups[2], 60) as feed:
            for _ in range(taken):
                next(feed.buckets)
            raise UpdateRefused("No.")

    reading, refusing = pool.submit(read, groups[1]), pool.submit(refuse)
    send(groups[0], LARGE)
    assert torch.equal(reading.result()[0], LARGE)
    assert str(refusing.exception()) == "No."
    again = pool.map(read, groups[1:])
    send(groups[0], LARGE[5:8])
    assert [(tensor.tolist(), claim) for tensor, claim in again] == [([5, 6, 7], "claim")] * 2


def send_bucket(group, flattened):
    tensors = list(BUCKET.values())
    for tensor in [torch.cat([t.view(-1).view(torch.uint8) for t in tensors])] if flattened else tensors:
        group.wait(group.broadcast(tensor), 60)


@pytest.mark.parametrize("load_format", [None, "flattened_bucket"])
def test_stocks_bucket_arrives_even_where_it_is_then_refused(groups, pool, load_format):
    good = pool.submit(receive_bucket, groups[1], *LISTS, load_format, 60)
    bad = pool.submit(receive_bucket, groups[2], ["a"], *LISTS[1:], load_format, 60)
    send_bucket(groups[0], load_format)
    torch.testing.assert_close(joined(good.result()), BUCKET, rtol=0, atol=0)
    with pytest.raises(UpdateRefused, match="differ in length: 1, 3 and 3"):
        bad.result()


@pytest.mark.parametrize(
    ("dtypes", "shapes", "load_format", "words"),
    [
        (["int8"], [], None, "differ in length"),
        (["int9"], [[1]], None, "'int9' is not a dtype"),
        (["int8"], [[-1]], None, "negative"),
        (["int8"], [[1]], "flat", "Unknown load_format 'flat'"),
        (["int8"], [[MAX_BUCKET_BYTES + 1]], None, f"{MAX_BUCKET_BYTES} bytes"),
        (["int8"], [[2**62, 2**62]], None, f"{MAX_BUCKET_BYTES} bytes"),
    ],
)
def test_a_bucket_of_no_possible_size_breaks_the_group_before_any_collective(dtypes, shapes, load_format, words):
    with pytest.raises(GroupBroken, match=words):
        receive_bucket(None, ["w"], dtypes, shapes, load_format, 60)


def test_the_limit_on_a_buckets_tensors():
    count = MAX_TENSORS + 1
    with pytest.raises(GroupBroken, match=f"at most {MAX_TENSORS} tensors"):
        receive_bucket(None, ["w"] * count, ["int8"] * count, [()] * count, None, 60)


def test_a_sender_that_never_sends_does_not_hang_a_receiver(groups, pool):
    with pytest.raises(GroupBroken, match="never came"), receive_stream(groups[1], 0.2) as feed:
        joined(feed)
    # The collective is still waiting, and would hold up the end of the test.
    for group in (groups[0], groups[2]):
        group.broadcast(torch.zeros(2, dtype=torch.int64))
