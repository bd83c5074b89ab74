"""Whatever goes wrong on one of three ranks, all get the same answer and can go on."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from liveweights.errors import Conflict
from liveweights.gather import Replicated, gather, shards
from tests.gather.ranks import Ranks

WHOLE = {str(index): torch.arange(2.0 * index).view(index, 2) for index in range(1, 5)}  # Some shards are empty.


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as ranks:
        yield ranks


def sharded():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weights = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in WHOLE.items()}
    dist.barrier()
    return weights | {"tied": weights["1"]}


def read_all(_, tensors):
    return {name: tensor.tolist() for name, tensor in tensors}


def attempt(weights, deliver=read_all, **options):
    try:
        return gather(weights, deliver, **options)
    except BaseException as error:
        return type(error).__name__, getattr(error, "kind", None), str(error)


def assert_sound():
    assert attempt(sharded(), timeout=60) == read_all(None, WHOLE.items())


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


ENDINGS = {
    "returns": (lambda: "done", "done"),
    "ours": (mock.Mock(side_effect=Conflict("busy", "open")), ("Conflict", "open", "busy")),
    "theirs": (mock.Mock(side_effect=OSError("full")), ("OSError", None, "full")),
    "odd error": (
        mock.Mock(side_effect=Unpicklable(1, 2)),
        ("LiveWeightsError", "internal", "raised Unpicklable: 1 2"),
    ),
    "odd result": (lambda: lambda: None, ("LiveWeightsError", "internal", "cannot be sent")),
    "huge result": (lambda: bytes(9 << 20), ("LiveWeightsError", "internal", "the limit is")),
}


def deliver_ends(ending, after):
    def deliver(_, tensors):
        for _ in range(after):
            next(tensors, None)
        return ENDINGS[ending][0]()

    results = [attempt(weights, deliver) for weights in (sharded(), Replicated(torch.nn.Linear(2, 2)))]
    assert_sound()
    return results


def assert_all(results, expected):
    assert all(result == results[0] for result in results)
    assert results[0][:2] == expected[:2] and expected[2] in results[0][2]


@pytest.mark.parametrize("after", [0, 2, 4, 5])
@pytest.mark.parametrize("ending", ENDINGS)
def test_deliver_ends_at_any_point(ranks, ending, after):
    assert_all([result for results in ranks.run(deliver_ends, ending, after) for result in results], ENDINGS[ending][1])


def naming_fails(culprit, how):
    weights, mine = sharded(), dist.get_rank() == culprit
    time.sleep(0.3 * (not mine))  # The error is there before the others are.
    options = {"raises": {"rename": {}.__getitem__}, "differs": {"keep": lambda name: name != "2"}}[how]
    result = attempt(weights, lambda *_: "delivered", **options if mine else {})
    assert_sound()
    return result


@pytest.mark.parametrize("culprit", [0, 2])
def test_naming_fails_on_one_rank(ranks, culprit):
    assert_all(ranks.run(naming_fails, culprit, "raises"), ("KeyError", None, "'1'"))
    assert_all(ranks.run(naming_fails, culprit, "differs"), ("UpdateRefused", "sharding", "ranks differ"))


def sharding_differs(culprit):
    weights = sharded()
    result = attempt(weights | {"2": WHOLE["2"]} if dist.get_rank() == culprit else weights, timeout=60)
    assert_sound()
    return result


@pytest.mark.parametrize("culprit", [0, 2])
def test_no_collective_starts_for_a_tensor_that_one_rank_holds_whole(ranks, culprit):
    assert_all(ranks.run(sharding_differs, culprit), ("UpdateRefused", "sharding", "differ in which"))


def read_fails(name, error, before=False):
    """Rank 1 fails just after, or just before, the collective for one tensor."""
    weights, concatenate, errors = sharded(), shards._concatenate, []

    def failing(local, share, spec, *rest):
        hit = dist.get_rank() == 1 and spec.shape == WHOLE[name].shape
        whole = None if hit and before else concatenate(local, share, spec, *rest)
        if hit:
            raise error
        return whole

    def deliver(_, tensors):
        for _ in range(7):
            try:
                next(tensors)
            except Exception as seen:
                errors.append(seen)
        return "swallowed"

    with mock.patch.object(shards, "_concatenate", failing):
        result = attempt(weights, deliver, timeout=3 if before else 60)
    assert (dist.get_rank() > 0 or errors) and not any(isinstance(seen, StopIteration) for seen in errors)
    if not before:
        assert_sound()
    return result


@pytest.mark.parametrize("name", ["2", "4"])
def test_the_stream_never_ends_cleanly_after_another_rank_failed(ranks, name):
    assert_all(ranks.run(read_fails, name, MemoryError("none left")), ("MemoryError", None, "none left"))


def test_an_interrupt_reaches_the_others_as_an_error(ranks):
    first, second, third = ranks.run(read_fails, "2", KeyboardInterrupt())
    assert second[0] == "KeyboardInterrupt"
    assert_all([first, third], ("LiveWeightsError", "ranks", "rank 1 was stopped by KeyboardInterrupt"))


def absent(culprit):
    weights = sharded()
    result = None if dist.get_rank() == culprit else attempt(weights, timeout=1.5)
    assert_sound()
    return result


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_never_calls_and_the_next_call_works(ranks, culprit):
    results = [result for result in ranks.run(absent, culprit) if result]
    assert_all(results, ("LiveWeightsError", "ranks", f"for trainer rank {culprit},"))


def deliver_stalls():
    result = attempt(sharded(), lambda _, tensors: (next(tensors), time.sleep(3), list(tensors)), timeout=1.5)
    assert_sound()
    return result


def test_a_stalled_delivery_runs_out_of_time_everywhere(ranks):
    assert_all(ranks.run(deliver_stalls), ("LiveWeightsError", "ranks", "for trainer rank 0,"))


def alone():
    if dist.get_rank() == 1:
        model = torch.nn.Linear(2, 2)
        return [list(attempt(weights, timeout=1)) for weights in (model, model.state_dict())]


def test_plain_weights_need_no_other_rank(ranks):
    assert ranks.run(alone) == [None, [["weight", "bias"]] * 2, None]


def keys_left():
    counts = []
    for _ in range(2):
        for _ in range(5):
            assert_sound()
        dist.barrier()
        counts.append(sum("liveweights" in key for key in dist.distributed_c10d._get_default_store().list_keys()))
    return counts


def test_the_store_does_not_grow(ranks):
    first, second = ranks.run(keys_left)[0]
    assert 0 < second <= first


def dies(culprit):
    weights = sharded()
    options = {"keep": lambda _: os._exit(1)} if dist.get_rank() == culprit else {}
    return attempt(weights, timeout=3, **options)


@pytest.mark.parametrize(("culprit", "message"), [(0, "hosts it has died"), (1, "for trainer rank 1,")])
def test_a_rank_dies(culprit, message):
    with Ranks() as ranks:
        results = ranks.run(dies, culprit)
    assert results.pop(culprit) == "died"
    assert_all(results, ("LiveWeightsError", "ranks", message))


def fails_before_the_collective():
    start = time.monotonic()
    result = read_fails("2", MemoryError("none left"), before=True)
    assert time.monotonic() - start < 80, "waited for the process group's own timeout"
    return result


def test_a_rank_fails_between_a_vote_and_its_collective():
    with Ranks() as ranks:
        assert_all(ranks.run(fails_before_the_collective), ("MemoryError", None, "none left"))
