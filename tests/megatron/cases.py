"""What the tests run on `MegatronRanks`. Tensors go back as arrays, which need no shared memory."""

import time

import torch
import torch.distributed as dist

from liveweights import LiveWeightsError, Publisher
from liveweights.errors import UpdateRefused
from liveweights.gather import gather
from liveweights.gather.megatron import with_config
from tests.megatron import models


def _arrays(pairs):
    return {name: tensor.detach().float().numpy().copy() for name, tensor in pairs}


def _gathered(weights, config, **options):
    return gather(with_config(weights, config), lambda _, stream: _arrays(stream), **{"timeout": 60} | options)


def _error(call):
    """Afterwards the ranks must still be in step."""
    try:
        call()
    except LiveWeightsError as error:
        dist.barrier()
        return error.kind, str(error)


def three_accounts(config, layout, has_export, settings):
    """The gathered weights, Megatron's logits, and mbridge's export."""
    chunks = models.build(config, layout, **settings)
    memory = {parameter.untyped_storage().data_ptr() for chunk in chunks for parameter in chunk.parameters()}
    assert {box.data.untyped_storage().data_ptr() for box in with_config(chunks, config).shards} <= memory
    logits = models.logits(chunks)
    exported = _arrays(models.export(chunks, config, layout)) if has_export else None
    return _gathered(chunks, config), None if logits is None else logits.numpy(), exported


def wrapped(config, layout):
    from megatron.core.distributed.data_parallel_base import _BaseDataParallel
    from megatron.core.transformer.module import Float16Module

    (chunk,) = models.build(config, layout, dtype=torch.bfloat16, bf16=True)
    outer = _BaseDataParallel(chunk.config, Float16Module(chunk.config, chunk))
    return _gathered(outer, config.to_dict()), _arrays(models.export([chunk], config, layout))


def with_value_head(config, layout, keep):
    chunks = models.build(config, layout)
    if chunks[-1].post_process:
        chunks[-1].value_head = torch.nn.Linear(config.hidden_size, 1, bias=False)
        torch.nn.init.ones_(chunks[-1].value_head.weight)
    return list(_gathered(chunks, config, keep=None if keep else lambda name: "value_head" not in name))


def refusal(config, layout, claimed, settings):
    chunks = models.build(config, layout, **settings)
    return _error(lambda: _gathered(chunks, claimed and config.to_dict() | claimed))


def refusal_on_one_rank(config, layout):
    class Float8Tensor(torch.Tensor):
        pass

    chunks = models.build(config, layout)
    if dist.get_rank() == dist.get_world_size() - 1:
        layer = chunks[0].decoder.layers[0].mlp.linear_fc2
        layer._parameters["weight"] = layer.weight.detach().as_subclass(Float8Tensor)
    return _error(lambda: _gathered(chunks, config))


def drifted(config, layout, name):
    chunks = models.build(config, layout)
    if dist.get_rank() == dist.get_world_size() - 1:
        chunks[-1].get_parameter(name).data.view(-1)[3] += 1
    return _error(lambda: _gathered(chunks, config))


def through_export(config, layout):
    chunks = models.build(config, layout)
    return _gathered(models.export(chunks, config, layout), config), _gathered(chunks, config)


def drifted_export(config, layout):
    chunks = models.build(config, layout)
    if chunks[-1].post_process:
        chunks[-1].output_layer.weight.data[0, 0] += 1
    return _error(lambda: _gathered(models.export(chunks, config, layout), config))


def export_refused(config, layout, after):
    """The error, and whether this rank's iterator was left untouched, left halfway or drained."""
    state = ["untouched"]

    def pairs():
        state[0] = "halfway"
        yield from models.export(models.build(config, layout), config, layout)
        state[0] = "drained"

    def deliver(_, stream):
        for _ in range(after):
            next(stream)
        raise UpdateRefused("No.")

    return _error(lambda: gather(with_config(pairs(), config), deliver, timeout=60)), state[0]


def export_on_rank_0_only(fails_on):
    def pairs():
        for index in range(3):
            dist.all_reduce(total := torch.ones(2))
            if dist.get_rank() == 0:
                yield f"w{index}", total
        if dist.get_rank() == fails_on:
            raise UpdateRefused("The bridge broke.")

    found = {}
    error = _error(lambda: gather(with_config(pairs(), {}), lambda _, stream: found.update(_arrays(stream), end=1)))
    return error, list(found)


def export_left_by_a_rank():
    group = dist.new_group()

    def pairs():
        if dist.get_rank() == 1:
            raise UpdateRefused("The bridge broke.")
        dist.all_reduce(total := torch.ones(2), group=group)
        yield "w", total

    dist.barrier()
    began = time.monotonic()
    return _error(lambda: _gathered(pairs(), {}, timeout=3)), time.monotonic() - began


def publish(url, config, layout, seed, transport, how):
    """The receipt, what `verify` finds afterwards, and Megatron's own logits for those weights."""
    chunks = models.build(config, layout, seed)

    def weights():
        return models.export(chunks, config, layout) if how == "export" else chunks

    with Publisher(url, transport=transport, timeout=120) as publisher:
        before = publisher.verify(weights(), config=config)
        if how == "async":
            receipt = publisher.publish_async(weights(), str(seed), config=config).result()
        else:
            receipt = publisher.publish(weights(), str(seed), config=config)
        after = publisher.verify(weights(), config=config)
    logits = models.logits(chunks)
    return receipt, before, after, None if logits is None else logits.numpy()
