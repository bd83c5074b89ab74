"""Each way to wrap a model on CPU ranks, and what gathering it should give."""

import copy
import functools
import logging
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from liveweights.core.tensors import Spec
from liveweights.gather import gather
from liveweights.transport.disk import Checkpoint

TOKENS = torch.arange(3, 27).view(2, 12)


def collect(specs, tensors):
    found = [(name, Spec.of(tensor), tensor.clone(), tensor.requires_grad) for name, tensor in tensors]
    assert specs is None or [(name, spec) for name, spec, *_ in found] == list(specs.items())
    assert not any(grad or type(tensor) is not torch.Tensor for *_, tensor, grad in found)
    return {name: tensor for name, _, tensor, _ in found}


def gathered(weights, **options):
    return gather(weights, collect, **options)


def saved(model):
    """The checkpoint that transformers and PEFT themselves write for an unwrapped model."""
    model = copy.deepcopy(model)
    if hasattr(model, "merge_and_unload"):
        model = model.merge_and_unload()
    with tempfile.TemporaryDirectory() as folder:
        # Every rank writes its own.
        model.should_save_on_this_rank = lambda *_, **__: True
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in Checkpoint(folder)}


def assert_same(found, expected, atol=0.0):
    assert sorted(found) == sorted(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)


def with_lora(model, **config):
    """A PEFT model whose adapter and saved modules are all away from their starting values."""
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 7, **config}))
    return nudge(model)


def nudge(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def is_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=is_layer)
    return model


def fsdp1(model, unit=is_layer, **options):
    policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=unit)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def fsdp2(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*filter(is_layer, model.modules()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh=None):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh or init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return model


def import_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes 90 s to compile.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def zero_config(stage=3, **zero):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 100,
            "reduce_bucket_size": 1 << 20,
            **zero,
        },
    }


def zero(model, **options):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return import_deepspeed().initialize(model=model, model_parameters=trained, config=zero_config(**options))[0]
