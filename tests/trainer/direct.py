"""What gloo ranks run to publish shards. A rank keeps its publisher from one call to the next."""

import functools
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from liveweights import LiveWeightsError, Publisher
from liveweights.gather import boxes
from liveweights.gather.holdings import Holdings
from liveweights.trainer.links import Links
from liveweights.transport.direct import Outbox
from tests import toy

PLACEMENTS = {"rows": Shard(0), "columns": Shard(-1), "copies": Replicate()}
PHASES = {
    "comparing": (Holdings, "compare_replicas"),
    "joining": (Links, "open"),
    "begun": (Outbox, "begin_phase"),
    "sending": (Outbox, "end_phase"),
    "finishing": (Outbox, "finish"),
}
publishers = []


def connect(urls, options):
    while publishers:
        publishers.pop().close()
    publishers.append(Publisher(urls, **{"transport": "direct", "timeout": 60, **options}))


@functools.cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape)


def sharded(weights, layout):
    """As DTensors, with one placement for each axis of the mesh."""
    mesh = mesh_of((dist.get_world_size(),) if len(layout) == 1 else (2, dist.get_world_size() // 2))
    placements = [PLACEMENTS[name] for name in layout]
    return {name: distribute_tensor(t, mesh, placements, src_data_rank=None) for name, t in weights.items()}


def attempt(weights, version, **options):
    """The receipt, or the error."""
    try:
        return publishers[0].publish(weights, version, **options)
    except LiveWeightsError as error:
        return error


def publish(weights, version, layout=("rows",), options=None):
    return attempt(sharded(weights, layout), version, **options or {})


def publish_boxes(weights, fault):
    """Each rank has some rows of each tensor, and rank 1 gets Q wrong."""
    shards, rank = [], dist.get_rank()
    for name, tensor in weights.items():
        rows = tensor.tensor_split(dist.get_world_size())
        start, data = sum(map(len, rows[:rank])), rows[rank]
        mine = [(start, data)]
        if (rank, name) == (1, toy.Q):
            mine = {
                None: mine,
                "missing": [],
                "twice": [*mine, (0, rows[0] + 1)],
                "overlapping": [(start - 1, data)],
                "outside": [(len(tensor), data)],
            }[fault]
        shards += [boxes.Shard(name, tensor.shape, (at, *[0] * (data.dim() - 1)), data) for at, data in mine]
    return attempt(boxes.Shards(shards), "boxes")


def publish_swapped(weights):
    """Each rank has all of each tensor, and rank 1 has mixed up Q and O."""
    other = toy.Q.replace("q_proj", "o_proj")
    held = weights | ({toy.Q: weights[other], other: weights[toy.Q]} if dist.get_rank() else {})
    return attempt(boxes.Shards([boxes.Shard(name, t.shape, (0,) * t.dim(), t) for name, t in held.items()]), "never")


def publish_with_fault(weights, phase, rank, pid, number):
    """At this phase, `rank` sends a signal to `pid`. A process that was stopped goes on when its owner says so."""
    owner, name = PHASES[phase]
    original = getattr(owner, name)

    def step(*arguments):
        setattr(owner, name, original)
        os.kill(pid, number)
        time.sleep(0.05 * (number == signal.SIGSTOP))  # The signal takes a moment to reach every thread.
        return original(*arguments)

    if dist.get_rank() == rank:
        setattr(owner, name, step)
    try:
        return publish(weights, "never")
    finally:
        setattr(owner, name, original)


def publish_tampered(weights, fault):
    """Rank 1 spoils what it sends of Q, after the routes have been checked."""
    original = Outbox.add

    def add(outbox, to, entry, values, dtype):
        if entry.name == toy.Q and fault == "misplaced":
            entry.region = entry.region._replace(offset=entry.region.offset + 2)
        if entry.name == toy.Q and fault == "twice":
            original(outbox, to, type(entry)(entry.name, entry.block, entry.region), torch.zeros_like(values), dtype)
        if entry.name != toy.Q or fault != "missing":
            original(outbox, to, entry, values, dtype)

    Outbox.add = add if dist.get_rank() == 1 else original
    try:
        return publish(weights, "never")
    finally:
        Outbox.add = original
