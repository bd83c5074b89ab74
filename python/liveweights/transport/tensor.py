"""Stock's serialized tensors: a pickle for each rank, with handles to the sender's memory or the bytes."""

from collections.abc import Callable
from typing import Any

import torch

from liveweights.core import cuda
from liveweights.core.tensors import Spec, as_tensor
from liveweights.errors import Kind, UpdateRefused
from liveweights.transport.threads import never, within

Loads = Callable[[bytes], Any]
"""SGLang's unpickler, with its allow-list."""
Pick = Callable[[list[bytes]], bytes]
"""Takes this rank's payload out of a list."""


def receive(
    payloads: list[bytes],
    flattened: bool,
    loads: Loads,
    pick: Pick,
    timeout: float,
    *,
    cancelled: Callable[[], bool] = never,
) -> list[tuple[str, torch.Tensor]]:
    def open_payload() -> list[tuple[str, torch.Tensor]]:
        payload = loads(pick(payloads))
        tensors = _unwrap(_unflatten(payload) if flattened else payload, loads, pick)
        # Only the stream that opened a handle waits for the sender's writes, and staging reads on another.
        for device in {tensor.device for _, tensor in tensors if tensor.is_cuda}:
            cuda.synchronize(device)
        return tensors

    try:
        # Opening a handle talks to the sender.
        return within(timeout, open_payload, cancelled)
    except UpdateRefused:
        raise
    except Exception as error:  # Unpickling can raise anything.
        expected = "a flattened bucket" if flattened else "a list of (name, tensor) pairs"
        raise UpdateRefused(
            f"serialized_named_tensors: expected {expected}, serialized ({error!r}).", Kind.PAYLOAD
        ) from error


def _unwrap(pairs: Any, loads: Loads, pick: Pick) -> list[tuple[str, torch.Tensor]]:
    # verl wraps each tensor once more, in a LocalSerializedTensor with a handle for each rank.
    tensors = [(name, value if isinstance(value, torch.Tensor) else loads(pick(value.values))) for name, value in pairs]
    for name, tensor in tensors:
        if not isinstance(name, str) or tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(f"{name!r} is not the name of a dense tensor with values")
    return tensors


def _unflatten(bucket: Any) -> list[tuple[str, torch.Tensor]]:
    flat = bucket["flattened_tensor"]
    return [
        (
            each.name,
            as_tensor(flat[each.start_idx : each.end_idx].view(torch.uint8), Spec(tuple(each.shape), each.dtype)),
        )
        for each in bucket["metadata"]
    ]
