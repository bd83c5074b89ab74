"""Extra memory on a trainer rank while a sharded model is gathered, on two gloo ranks.

    python -m benchmark.gather_memory

The figure is the peak resident memory during a gather, less what was resident before it, on the rank where that
is larger. Linux only. The consumer holds each tensor until it has the next, as a `for` loop does.
"""

import ctypes
import gc
import re
from pathlib import Path

import torch

from liveweights.gather import gather
from liveweights.transport.ring import SLOT_BYTES
from tests.gather import wrappers
from tests.gather.ranks import Ranks
from tests.models import make_model

MIB = 1 << 20
BUCKET_BYTES = SLOT_BYTES
WIDTH = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "vocab_size": 16384}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 1024}
WRAPPERS = {"FSDP2": wrappers.fsdp2, "FSDP1": wrappers.fsdp1, "ZeRO-3": wrappers.zero}
CASES = [(wrapper, "llama", layers) for wrapper in WRAPPERS for layers in (4, 16)]
CASES += [("FSDP2", "llama+lora", 4), ("FSDP2", "qwen3_moe", 4)]


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def consume(specs, tensors) -> tuple[int, int]:
    return sum(tensor.nbytes for _, tensor in tensors), max(spec.nbytes for spec in specs.values())


def measure(wrapper: str, kind: str, layers: int) -> tuple[int, int, int]:
    family, _, lora = kind.partition("+")
    config = WIDTH | (EXPERTS if family == "qwen3_moe" else {})
    model = make_model(family, 0, torch.float32, num_hidden_layers=layers, **config)
    if lora:
        model = wrappers.with_lora(model, target_modules=["embed_tokens", "q_proj", "up_proj", "down_proj"], r=16)
    model = WRAPPERS[wrapper](model)
    gather(model, consume)  # Code that is loaded on first use is no part of the figure.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident would hide new allocations.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    total, largest = gather(model, consume)
    return total, largest, resident("VmHWM") - before


def main() -> None:
    print("| Wrapper | Model | Size, MiB | Extra, MiB | Twice the largest tensor | Two buckets | Within target |")
    print("|---|---|---|---|---|---|---|")
    with Ranks() as ranks:
        for wrapper, kind, layers in CASES:
            total, largest, extra = max(ranks.run(measure, wrapper, kind, layers, seconds=600))
            sizes = " | ".join(f"{size / MIB:.0f}" for size in (total, extra, 2 * largest, 2 * BUCKET_BYTES))
            within = "yes" if extra <= 2 * max(largest, BUCKET_BYTES) else "no"
            print(f"| {wrapper} | {kind}, {layers} layers | {sizes} | {within} |", flush=True)


if __name__ == "__main__":
    main()
