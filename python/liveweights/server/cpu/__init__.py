"""Entry point of the CPU platform. SGLang calls it on every host, while it is itself half imported."""

import importlib
import logging
import os

import torch

logger = logging.getLogger(__name__)

PLATFORM_MODULE = "liveweights.server.cpu.platform"


def activate() -> str | None:
    """Name the platform class, unless SGLang has a device of its own to run on, or the platform does not fit it."""
    if not is_needed():
        return None
    if missing := problems():
        logger.warning("liveweights' CPU platform is off, because in this SGLang %s.", "; ".join(missing))
        return None
    return f"{PLATFORM_MODULE}:PlainCpuPlatform"


def is_needed() -> bool:
    # `torch.accelerator` covers CUDA, ROCm, XPU, MPS and the vendors' plugins.
    return os.environ.get("SGLANG_USE_CPU_ENGINE") != "1" and not torch.accelerator.is_available()


def problems() -> list[str]:
    """What the platform lacks in this SGLang. An error from a platform that was named would end SGLang's import."""
    try:
        platform = importlib.import_module(PLATFORM_MODULE)
    except (ImportError, AttributeError, TypeError) as error:
        return [f"the platform cannot be built ({error})"]
    lacking = [target for _, target, _ in platform.HOOKS if not platform.release.defines(target)]
    return [f"sglang.srt.{target.replace(':', '.')} is missing" for target in lacking]
