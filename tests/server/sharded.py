"""What two gloo ranks with FSDP2 and LoRA run against a real server."""

import os
import signal

import torch
import torch.distributed as dist

from liveweights import LiveWeightsError, Publisher
from tests.gather import wrappers
from tests.models import make_model


def base():
    return make_model("llama", 5, torch.float32)


def _adapted():
    model = wrappers.with_lora(
        base(), lora_alpha=6, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"]
    )
    # With few bits in the factors their product is exact, so the order of a sum cannot change a rounding.
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (parameter.data * 64).round() / 64
    return model


def publish(url):
    """The receipt, and PEFT's own merge of the same model before it was sharded."""
    model = _adapted()
    merged = wrappers.saved(model)
    with Publisher(url) as publisher:
        return publisher.publish(wrappers.fsdp2(model), "merged"), merged


def publish_while_the_server_dies(url, key, pids):
    """The error. Afterwards the ranks can still run a collective."""

    def kill(size):
        while pids:
            os.kill(pids.pop(), signal.SIGKILL)

    with Publisher(url, api_key=key) as publisher:
        try:
            publisher.publish(wrappers.fsdp2(_adapted()), "never", progress=kill)
        except LiveWeightsError as error:
            dist.barrier()
            return type(error), str(error)


def check_and_compare(url, prompts):
    model = wrappers.fsdp2(make_model("llama", 0))
    with Publisher(url, "direct") as publisher:
        return publisher.check(model), publisher.mismatch(model, prompts, new_tokens=2)
