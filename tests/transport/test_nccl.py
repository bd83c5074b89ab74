"""What is done for NCCL's sake, as far as it shows without a GPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import torch
import torch.distributed as dist

from liveweights.core import cuda
from liveweights.protocol import Gpu, Join
from liveweights.trainer import remote
from liveweights.transport.broadcast import receive_bucket
from liveweights.transport.groups import Group, GroupBroken, form_group, form_own

JOIN = Join(group="g", address="127.0.0.1", port=1, rank_offset=1, world_size=2, backend="nccl")
VARIABLE = "TORCH_NCCL_BLOCKING_WAIT"


def over_gloo(join, *arguments):
    return form_own(msgspec.structs.replace(join, backend="gloo"), *arguments)


def both_ends(join, form=over_gloo):
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: form_group(join, store, rank, 60, form), range(2)))


def never_connecting(backend):
    """As NCCL's first collective while a peer stays away: the call itself blocks."""
    return lambda join, store, *_: Group(
        name=join.group,
        backend=SimpleNamespace(broadcast=lambda *_: backend.wait(60), abort=backend.set),
        store=store,
        device=torch.device("cpu"),
        release=lambda backend: backend.abort(),
    )


@pytest.mark.parametrize("before", [None, "0"])
def test_only_our_group_is_made_without_a_watchdog(before, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False) if before is None else monkeypatch.setenv(VARIABLE, before)
    group = form_group(JOIN, None, 0, 60, lambda *_: SimpleNamespace(seen=os.environ[VARIABLE]))
    assert (group.seen, os.environ.get(VARIABLE)) == ("1", before)


def test_a_group_that_cannot_connect_fails_as_it_forms_and_is_closed():
    aborted = threading.Event()
    with pytest.raises(TimeoutError):
        form_group(msgspec.structs.replace(JOIN, connect=True), None, 1, 0.1, never_connecting(aborted))
    assert aborted.is_set()


@pytest.mark.parametrize(("timeout", "cancelled", "words"), [(0.1, False, "silent for 0.1"), (60, True, "aborted")])
def test_a_stock_senders_first_bucket_connects_within_the_deadline(timeout, cancelled, words):
    group = form_group(JOIN, None, 1, timeout, never_connecting(threading.Event()))
    with pytest.raises(GroupBroken, match=words):
        receive_bucket(group, ["w"], ["int8"], [[1]], None, timeout, cancelled=lambda: cancelled)
    group.close()


def test_connecting_leaves_the_ends_in_step():
    sender, receiver = both_ends(msgspec.structs.replace(JOIN, backend="gloo", connect=True))
    receiver.connect_within, work = 60, sender.broadcast(torch.tensor([7], dtype=torch.int8))
    ((piece,),) = receive_bucket(receiver, ["w"], ["int8"], [[1]], None, 60).buckets
    work.wait()
    assert (piece.data.tolist(), receiver.connect_within) == ([7], None)
    sender.close()
    receiver.close()


def test_an_older_server_is_sent_no_field_that_it_would_refuse():
    assert b"connect" not in msgspec.json.encode(JOIN)


def gpu(uuid, node="a", cumem=False):
    return Gpu(uuid=uuid, node=node, nccl_cumem=cumem)


@pytest.mark.parametrize(
    ("servers", "words"),
    [
        ([[gpu("1"), gpu("2", "b")]], None),
        ([[gpu("1", "b", True)]], None),
        ([[]], None),
        ([[gpu("0"), gpu("2", "b")]], "GPU 0 is used by more than one"),
        ([[gpu("1", "b")], [gpu("1", "b")]], "GPU 1 is used by more than one"),
        ([[gpu("1", "a", True), gpu("2", "b", True)]], "NCCL_CUMEM_ENABLE differs"),
    ],
    ids=["apart", "cumem on another node", "older", "the trainer's GPU", "two servers on a GPU", "cumem"],
)
def test_nccl_is_used_only_where_it_can_work(servers, words, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(cuda, "describe", lambda _: [gpu("0")])
    remote.warn_once.cache_clear()
    targets = {index: SimpleNamespace(device="cuda", gpus=gpus) for index, gpus in enumerate(servers)}
    assert remote.uses_nccl(targets) == (words is None)
    assert words in caplog.text if words else not caplog.text
