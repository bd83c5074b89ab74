"""Entry point of the CPU platform. SGLang calls it on every host, while it is itself half imported."""

import os

import torch


def activate() -> str | None:
    """Name the platform class, unless SGLang has a device of its own to run on."""
    # `torch.accelerator` covers CUDA, ROCm, XPU, MPS and the vendors' plugins.
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1" or torch.accelerator.is_available():
        return None
    return "liveweights.server.cpu.platform:PlainCpuPlatform"
