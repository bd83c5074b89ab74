"""Runs the published SGLang wheel, which has no CPU kernels, on plain torch.

It does not need the plugin, so SGLang's own weight updates run on it too. SGLang loads this module
from the middle of its own imports: anything beyond its platform and plugin packages is imported where it is used.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from liveweights.server.cpu import families, lora
from liveweights.server.releases import cpu as release

# Left alone, SGLang gives the KV cache most of the host's memory.
DEFAULT_TOTAL_TOKENS = 8192


class PlainCpuPlatform(CpuDeviceMixin, release.Base):
    """SGLang's platform object on a host with no accelerator. Each of its processes makes one, and it holds nothing."""

    _enum = PlatformEnum.OOT

    def __init__(self) -> None:
        # Every SGLang process applies registered hooks as it starts, whether or not a general plugin is loaded.
        for kind, target, hook in HOOKS:
            HookRegistry.register(f"sglang.srt.{target.replace(':', '.')}", hook, kind)

    def get_device(self, device_id: int | None = 0) -> str:
        return "cpu"  # SGLang takes this as the default of --device, and wants text

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("STANDALONE", "EAGLE")  # SGLang runs MTP layers as EAGLE

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == "triton"

    def get_quantization_config(self, quantization: str) -> None:
        """SGLang asks before it builds a quantized model. It keeps its own classes, with torch for their kernels."""
        from liveweights.server.cpu import quantized

        quantized.replace_kernels()

    def post_load_model(self, model: torch.nn.Module) -> None:
        families.adapt_to(model)

    def empty_cache(self) -> None:
        """There is no allocator cache. The inherited garbage collection would only slow every flush."""

    def apply_server_args_defaults(self, server_args: Any) -> None:
        drafts = server_args.speculative_algorithm is not None
        if server_args.attention_backend == "intel_amx":  # what SGLang has just chosen for any x86 CPU
            server_args.attention_backend = "triton" if drafts else "torch_native"
        families.apply_defaults(server_args)
        if server_args.max_total_tokens is None:
            server_args.max_total_tokens = DEFAULT_TOTAL_TOKENS
        if server_args.max_mamba_cache_size is None:  # Linear attention's states would take half of the host's memory.
            server_args.max_mamba_cache_size = 256
        # With no device to overlap with, that loop gains nothing. It is here for tests of its ordering.
        if os.environ.get("LIVEWEIGHTS_CPU_OVERLAP") != "1":
            server_args.disable_overlap_schedule = True
        server_args.sleep_on_idle = True
        lora.choose_backend(server_args)
        if drafts:
            # Only SGLang's Triton kernels can verify a draft. The schedulers inherit this before they import Triton.
            os.environ["TRITON_INTERPRET"] = "1"
            if server_args.dtype == "auto":
                server_args.dtype = "float32"  # the interpreter computes with numpy, which has no bfloat16


def _no_memory_saver(enable: bool) -> tuple[tuple[()], dict[str, bool]]:
    """The real adapter preloads a CUDA library into the schedulers."""
    return (), {"enable": False}


def _block_when_idle(controller: Any) -> None:
    """The DP controller spins on its socket, which would take a whole core from the model."""
    from sglang.srt.managers import data_parallel_controller

    receive = data_parallel_controller.sock_recv

    def wait_and_receive(socket: Any, flags: int = 0) -> Any:
        socket.poll(1000)
        return receive(socket, flags)

    data_parallel_controller.sock_recv = wait_and_receive


def _no_nccl(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Some releases open NCCL for any group of several ranks."""
    return args, kwargs | {"use_pynccl": False}


def _start_scheduler(runner: Any = None, *, numa_index: int = 0, world_size: int = 1) -> None:
    """Stands in for SGLang's thread binding, which wants a NUMA node a rank and runs only in a scheduler."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // (runner.tp_size if runner else world_size)))
    # Compiling SGLang's few small helpers needs a C++ compiler, and takes longer than the rest of start-up.
    torch.compiler.set_stance("force_eager")
    # A CUDA build of torch answers `torch.cuda` even with no driver, which ends stock's release of memory.
    device_module = torch.get_device_module
    torch.get_device_module = lambda device=None: device_module(device or "cpu")  # type: ignore[assignment]
    _avoid_gpu_kernels()


def _avoid_gpu_kernels() -> None:
    """Most layers have a torch form that SGLang picks by itself. These are the places where it does not."""
    from sglang.srt.layers import logits_processor
    from sglang.srt.mem_cache.pool_host import common as host_pools
    from sglang.srt.models.deepseek_common import attention_backend_handler as deepseek

    # The weight checker moves whatever it compares to the GPU, and some releases wait for one.
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    torch.cuda.synchronize = lambda device=None: None
    # The record of routed experts pins its host buffer, which needs a GPU driver.
    host_pools._cuda_host_register = lambda *_: None
    # Gemma 2 caps its logits.
    logits_processor.fused_softcap = lambda logits, cap: logits.div_(cap).tanh_().mul_(cap)
    # This backend reads keys and values back from the cache, which holds DeepSeek's only in their latent form.
    deepseek.AttentionBackendRegistry.register("torch_native", lambda *_: deepseek.AttnForwardMethod.MLA)

    if os.environ.get("TRITON_INTERPRET") == "1":
        from sglang.kernels.ops.speculative import cache_locs, spec_tree
        from sglang.srt.speculative import eagle_utils

        # Their XPU branches are plain Triton. As on SGLang's own CPU engine, a draft is verified greedily.
        cache_locs._is_xpu = spec_tree._is_xpu = eagle_utils._is_xpu = True


HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (HookType.BEFORE, "utils.torch_memory_saver_adapter:TorchMemorySaverAdapter.create", _no_memory_saver),
    (HookType.BEFORE, "managers.data_parallel_controller:DataParallelController.event_loop", _block_when_idle),
    (HookType.BEFORE, "distributed.parallel_state:GroupCoordinator.__init__", _no_nccl),
    (HookType.BEFORE, "model_executor.model_runner:ModelRunner.init_lora_manager", lora.avoid_pinned_memory),
    (HookType.REPLACE, release.thread_binding(), _start_scheduler),
]
