"""Frees the memory of a tag: through SGLang's memory saver on a GPU, and page by page on a CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_exec

from liveweights.core import pages
from liveweights.protocol import CUDA_GRAPH, KV_CACHE, WEIGHTS
from liveweights.worker.model import all_storages, storages_of

# A disaggregated server's queues hold registrations of the KV cache.
_QUEUES = ("disagg_decode_transfer_queue", "disagg_decode_prealloc_queue", "disagg_prefill_bootstrap_queue")


class SchedulerSaver:
    """Frees and restores a scheduler's weights, KV cache and CUDA graphs, on its main thread.

    It holds no state of its own: the manager knows which tags are released.
    """

    def __init__(self, scheduler: Any, runners: Sequence[Any], device: torch.device) -> None:
        self._scheduler, self._runners, self._on_cpu = scheduler, runners, device.type == "cpu"
        self._adapter = scheduler.memory_saver_adapter
        asked_for_backup = get_exec().features.enable_weights_cpu_backup
        self.always_keeps = self._on_cpu and asked_for_backup
        self.backs_up = asked_for_backup and not self._on_cpu
        self.frees = frozenset([WEIGHTS, KV_CACHE] if self._on_cpu or self._adapter.enabled else [])
        if self._adapter.enabled and envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH.get():
            self.frees |= {CUDA_GRAPH}

    def pause(self, tag: str) -> None:
        if tag == KV_CACHE:
            for queue in self._queues():
                queue.release_memory_occupation()
        if not self._on_cpu:
            self._adapter.pause(tag)
            current_platform.empty_cache()
            current_platform.synchronize()
        elif tag == WEIGHTS:
            pages.give_back(all_storages([runner.model for runner in self._runners]))
        elif tag == KV_CACHE:
            pages.give_back(storages_of(t for runner in self._runners for t in _buffers(runner.token_to_kv_pool)))

    def resume(self, tag: str) -> None:
        if not self._on_cpu:
            self._adapter.resume(tag)
        if tag == KV_CACHE:
            if not self._on_cpu and self._adapter.enabled:
                # CUDA graphs pad a batch with row 0, and resumed memory holds anything.
                with torch.inference_mode():
                    for runner in self._runners:
                        runner.req_to_token_pool.req_to_token[0].zero_()
            for queue in self._queues():
                queue.resume_memory_occupation()

    def _queues(self) -> list[Any]:
        queues = [getattr(self._scheduler, name, None) for name in _QUEUES]
        return [queue for queue in queues if hasattr(queue, "release_memory_occupation")]


def _buffers(pool: Any) -> Iterator[torch.Tensor]:
    """The keys and values of a pool and of the pools inside it, and none of their index tables."""
    for name, value in vars(pool).items():
        if name.endswith("kv_pool") and value is not None:
            yield from _buffers(value)
        elif name in ("k_buffer", "v_buffer", "kv_buffer") and value is not None:
            yield from value
