"""What gloo ranks run to publish wrapped transformers models shard to shard."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from liveweights import Publisher
from tests.gather import wrappers
from tests.models import make_model
from tests.server.sharded import _adapted


def _two_by_two(names):
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=names)


def _fsdp2_around_tp(model):
    mesh = _two_by_two(("dp", "tp"))
    return wrappers.fsdp2(wrappers.tensor_parallel(model, mesh["tp"]), mesh["dp"])


WRAPPERS = {
    "fsdp2": wrappers.fsdp2,
    "state dict": lambda model: wrappers.fsdp2(model).state_dict(),
    "fsdp1": wrappers.fsdp1,
    "ddp": wrappers.ddp,
    "zero3": lambda model: wrappers.zero(model.float()),
    "hsdp": lambda model: wrappers.fsdp2(model, _two_by_two(("replicate", "shard"))),
    "fsdp2 with tp": _fsdp2_around_tp,
}


def publish(url, wrapper, label, family, seed, config):
    model = WRAPPERS[wrapper](make_model(family, seed, torch.bfloat16, **config))
    with Publisher(url, "direct", timeout=120) as publisher:
        return publisher.publish(model, label)


def publish_merged(url):
    """The receipt, and PEFT's own merge of the same model before it was sharded."""
    merged = wrappers.saved(model := _adapted())
    with Publisher(url, "direct", timeout=120) as publisher:
        return publisher.publish(wrappers.fsdp2(model), "merged"), merged
