"""Calls from SGLang's tokenizer manager to the schedulers, matched to their replies by id."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any

from sglang.srt.managers.io_struct import BaseReq
from sglang.srt.runtime_context import get_device, get_parallel
from sglang.srt.utils import normalize_serialized_named_tensor_payloads

from liveweights.ops import AnyOp, Outcome


class LiveWeightsReqInput(BaseReq, kw_only=True):  # type: ignore[call-arg]
    """Our request on SGLang's ZMQ sockets."""

    ops: list[AnyOp]


class LiveWeightsReqOutput(BaseReq, kw_only=True):  # type: ignore[call-arg]
    """One replica's reply."""

    outcome: Outcome


def replica_count() -> int:
    """How many copies of the model are served. DP attention splits one, though some releases count it in dp_size."""
    parallel = get_parallel()
    return 1 if parallel.attn_dp_size > 1 else int(parallel.dp_size)


class TokenizerLink:
    """Owns the calls that wait for the schedulers' replies. It runs on the tokenizer manager's event loop.

    Unlike SGLang's communicators, it keeps many calls in flight, and a late reply reaches no other call.
    """

    def __init__(self, tokenizer: Any) -> None:
        parallel = get_parallel()
        self.count: int = replica_count() * parallel.attn_dp_size
        self.tp_size: int = parallel.tp_size
        self.dp_size: int = replica_count()
        self.single_host: bool = parallel.nnodes == 1
        self.quantization: str | None = tokenizer.model_config.quantization
        self.device: str = get_device().device
        self.started_from: tuple[str, str | None] = tokenizer.model_path, tokenizer.model_config.revision
        self._tokenizer = tokenizer
        self._calls: dict[str, asyncio.Queue[Outcome]] = {}

    @property
    def paused(self) -> bool:
        return bool(self._tokenizer.is_pause)

    @property
    def origin(self) -> tuple[str, str]:
        return self._tokenizer.model_path, self._tokenizer.config_value("load_format")

    async def call(self, requested: Sequence[AnyOp]) -> list[Outcome]:
        self._tokenizer.auto_create_handle_loop()
        id = uuid.uuid4().hex
        replies = self._calls[id] = asyncio.Queue()
        try:
            self._tokenizer._dispatch_to_scheduler(LiveWeightsReqInput(rid=id, ops=list(requested)))
            return [await replies.get() for _ in range(self.count)]
        finally:
            del self._calls[id]

    def receive(self, reply: LiveWeightsReqOutput) -> None:
        if reply.rid in self._calls:
            self._calls[reply.rid].put_nowait(reply.outcome)

    def payloads(self, serialized: Any) -> list[bytes]:
        return list(normalize_serialized_named_tensor_payloads(serialized))

    def abort_all(self) -> None:
        self._tokenizer.abort_request(abort_all=True)

    def abort_unsent(self, adapter: str) -> None:
        self._tokenizer.is_pause_cond.abort_adapter(adapter)

    def switched(self, version: str | None, origin: tuple[str, str] | None) -> None:
        tokenizer = self._tokenizer
        if version != tokenizer.config_value("weight_version"):
            tokenizer._update_weight_version_if_provided(version)
        if origin:
            tokenizer._update_model_path_info(*origin)
        if tokenizer.mm_processor is not None:
            tokenizer.mm_processor.clear_preprocess_cache()
