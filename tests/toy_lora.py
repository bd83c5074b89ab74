"""LoRA adapters of the toy model, and what stands in for SGLang's pool of them."""

import torch
import xxhash

from liveweights.core.peft import AdapterConfig
from tests import toy

MODULES = ("q_proj", "k_proj", "v_proj", "o_proj")
MAX_RANK = 8


def config(r=4, **more):
    return {"peft_type": "LORA", "r": r, "lora_alpha": 8, "target_modules": list(MODULES), **more}


def weights(seed, r=4, hidden=64):
    """An adapter's tensors under PEFT's names, each of which depends on `seed`."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in toy.weights(0, hidden).items():
        if (module := name.removesuffix(".weight")).endswith(MODULES):
            for factor, shape in (("A", (r, weight.shape[1])), ("B", (weight.shape[0], r))):
                values = torch.randn(shape, generator=generator).bfloat16()
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    return tensors


def token(tensors, config):
    """What this adapter adds to the base's token. A factor that is all zeros counts as absent."""
    return _token(tensors, AdapterConfig.parse(config).scale)


def _token(tensors, scale):
    state = xxhash.xxh32(repr(scale).encode())
    for name in sorted(name for name in tensors if tensors[name].any()):
        state.update(name.encode() + tensors[name].bfloat16().view(torch.uint8).numpy().tobytes())
    return state.intdigest()


class Pool:
    """A `worker.collaborators.AdapterPool`, in which every adapter has a slot with a copy of its tensors."""

    max_rank, dtype, vocabulary, layers = MAX_RANK, torch.bfloat16, toy.VOCABULARY, toy.LAYERS

    def __init__(self):
        self.slots = {}

    def token(self, name):
        return _token(*self.slots[name]) if name else 0

    def adapts(self, module):
        return module.endswith(MODULES)

    def shape(self, module):
        return None

    def pins(self, name, asked):
        return asked

    def prepare(self, name, tensors, config):
        return tensors, config.scale

    def serve(self, name, prepared, pinned):
        self.slots[name] = {key: tensor.clone() for key, tensor in prepared[0].items()}, prepared[1]

    def drop(self, name):
        self.slots.pop(name, None)

    def copy_served(self, name):
        return self.slots[name]

    def differences(self, served, tensors, config):
        return {
            name for name in tensors if served[1] != config.scale or not torch.equal(tensors[name], served[0][name])
        }
