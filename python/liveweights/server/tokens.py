"""Keeps what a request reports about each token true to the weights that sampled it, when the request is retracted.

A retracted request computes its tokens again, maybe with newer weights. SGLang keeps the first logprobs. But it reads
routed experts and indexer choices from the KV slots when the request ends, and adds every recomputed hidden state to
the reply. These hooks run on the scheduler's thread.
"""

from typing import Any

import torch
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer


def save_records(*, req: Any, req_to_token_pool: Any, **kwargs: Any) -> None:
    """Before a retraction frees the KV slots, copy the rows that led to the tokens sampled so far."""
    # With input embeddings, SGLang drops the sampled tokens and starts again.
    if not req.output_ids or req.input_embeds is not None:
        return
    records = {
        "routed_experts": (req.return_routed_experts and get_global_experts_capturer(), req.routed_experts_start_len),
        "indexer_topk": (req.return_indexer_topk and get_global_indexer_capturer(), 0),
    }
    length = len(req.origin_input_ids) + len(req.output_ids)
    for name, (capturer, start) in records.items():
        if capturer:
            saved = vars(req).setdefault("saved_records", {}).setdefault(name, [])
            rows = capturer.get_topk(req.kv.req_pool_idx, length, req_to_token_pool, start + sum(map(len, saved)))
            saved.append(rows)


def restore_routed_experts(_: None, processor: Any, req: Any) -> None:
    _restore(req, "routed_experts")


def restore_indexer_topk(_: None, processor: Any, req: Any) -> None:
    _restore(req, "indexer_topk")


def _restore(req: Any, name: str) -> None:
    if saved := vars(req).get("saved_records", {}).get(name):
        rows, sampled_with = getattr(req, name), torch.cat(saved)
        rows[: len(sampled_with)] = sampled_with[: len(rows)]


def drop_recomputed_hidden_states(_: int, processor: Any, *, req: Any, **kwargs: Any) -> None:
    """After the prompt's block, the reply has one state for each token. A second prefill adds only its last one."""
    states = req.hidden_states
    if req.retraction_count and req.output_ids and len(states) > 1 and isinstance(states[-1][0], list):
        states[-1] = states[-1][-1]
