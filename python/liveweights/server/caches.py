"""What SGLang keeps of the results of earlier weights, apart from prefixes. docs/caches.md has the whole list."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.managers import mm_schedule


class ModelCaches:
    """Empties or refills the caches that a model fills as it runs. It runs on the scheduler's thread, between steps."""

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        self._refreshers = [
            (refresh, module)
            for model in models
            for module in model.modules()
            for mark, refresh in _REFRESHERS.items()
            if mark in vars(module)
        ]

    def refresh(self) -> None:
        if mm_schedule.embedding_cache is not None:
            mm_schedule.embedding_cache.clear()
        with torch.inference_mode():
            for refresh, module in self._refreshers:
                refresh(module)


# These layers derive a tensor from a weight at their first forward step, and no loader updates it. Where a CUDA graph
# may hold its address, it is refilled in place.


def _position_grids(embeddings: Any) -> None:
    embeddings.cache_position_embedding.clear()
    embeddings.cache_position_count.clear()


def _router_bias(topk: Any) -> None:
    config = topk.topk_config
    if (cast := getattr(config, "_correction_bias_dtype_cache", None)) is not None:
        cast.copy_(config.correction_bias)


def _split_router(router: Any) -> None:
    if router._split2_key is not None:
        high, low, router._split2_key = router._split2_hi, router._split2_lo, None
        router._build_split2()
        router._split2_hi, router._split2_lo = high.copy_(router._split2_hi), low.copy_(router._split2_lo)


def _padded_mix(mixer: Any) -> None:
    if mixer._mix_up_weight_padded is not None:
        from sglang.kernels.ops.gemm.hc_mix_splitk import permute_pad_up_weight

        mixer._mix_up_weight_padded.copy_(permute_pad_up_weight(mixer.input_mix_weight_up.weight, mixer.hc_count))


_REFRESHERS: dict[str, Callable[[Any], None]] = {
    "cache_position_embedding": _position_grids,
    "topk_config": _router_bias,
    "_split2_key": _split_router,
    "_mix_up_weight_padded": _padded_mix,
}
"""By an attribute that marks such a layer."""
