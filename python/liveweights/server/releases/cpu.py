"""What the CPU platform does differently on older releases.

SGLang builds its platform from the middle of its own imports, so releases are told apart here by their source.
"""

import re
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.platforms.interface import SRTPlatform


def defines(target: str) -> bool:
    """Whether the module of `module:name`, below `sglang.srt`, defines a function of that name."""
    module, name = target.split(":")
    source = Path(sglang.__file__).parent.joinpath("srt", *module.split(".")).with_suffix(".py")
    return source.is_file() and re.search(rf"def {name.split('.')[-1]}\(".encode(), source.read_bytes()) is not None


def thread_binding() -> str:
    """The function that binds a scheduler's threads. In 0.5.15 it is a method of the model runner."""
    function, method = (
        "utils.numa_utils:init_threads_binding",
        "model_executor.model_runner:ModelRunner.init_threads_binding",
    )
    return method if not defines(function) and defines(method) else function


class NamesItsPools(SRTPlatform):
    """Up to 0.5.21, a platform from outside SGLang has to name the KV cache's classes."""

    def get_mha_kv_pool_cls(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

        return MHATokenToKVPool

    def get_mla_kv_pool_cls(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

        return lambda *args, index_head_dim=None, **kwargs: MLATokenToKVPool(*args, **kwargs)

    def get_paged_allocator_cls(self) -> Any:
        from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator

        def allocator(size: int, page_size: int, **more: Any) -> Any:
            if page_size == 1:
                return TokenToKVPoolAllocator(size, **more)
            return PagedTokenToKVPoolAllocator(size, page_size, **more)

        return allocator


Base: Any = SRTPlatform if hasattr(SRTPlatform, "get_kv_pool_cls") else NamesItsPools
