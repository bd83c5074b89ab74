"""The two servers that a soak runs on in turn, each with its weights and transformers' models of them."""

import copy
from typing import NamedTuple

import torch
from peft import PeftModel
from safetensors.torch import save_file

from tests.quantized import QuantizedVersion
from tests.server.harness import Version
from tests.server.lora import Adapter, LoraServer


class Leg(NamedTuple):
    """Versions 0 and 2 are unrelated, and 1 and 3 their variants, which a delta reaches and a journal holds."""

    server: LoraServer
    versions: list
    adapters: list[Adapter]
    models: dict
    """By the index of a version and that of an adapter, or None."""
    tolerance: float


def float32_in_a_shadow(folder):
    versions = [Version(folder / str(index), "llama", index // 2, dtype=torch.float32) for index in range(4)]
    return _leg(folder, versions, 2e-3)


def fp8_in_the_journal(folder):
    versions = [QuantizedVersion(folder / str(index), "qwen3", index // 2, "fp8-block") for index in range(4)]
    # Where oneDNN does bf16, it compiles and keeps a kernel for each size of batch, which would look like a leak.
    env = {"LIVEWEIGHTS_SHADOW": "journal", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    return _leg(folder, versions, 0.25, "--dtype=bfloat16", env=env)


def _leg(folder, versions, tolerance, *flags, env=None):
    bases = [version.model() for version in versions]
    for version, model in list(zip(versions, bases, strict=True))[1::2]:
        tensors = version.tensors
        for name, parameter in model.named_parameters():
            parameter.data.view(-1)[::50] *= -1
            if name in tensors:  # The sign is the top bit of the last byte, also in FP8.
                tensors[name].view(-1, 1).view(torch.uint8)[::50, -1] ^= 0x80
        save_file(tensors, f"{version.path}/model.safetensors", {"format": "pt"})
    adapters = [Adapter(folder / f"adapter-{seed}", versions[0], seed) for seed in range(2)]
    models = {}
    for index, base in enumerate(bases):
        models[index, None] = base
        for number, adapter in enumerate(adapters):
            models[index, number] = PeftModel.from_pretrained(copy.deepcopy(base), adapter.path).merge_and_unload()
    return Leg(LoraServer(versions[0], "--tp-size=2", *flags, env=env), versions, adapters, models, tolerance)


LEGS = [float32_in_a_shadow, fp8_in_the_journal]
