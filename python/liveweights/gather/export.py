"""A bridge's export: an iterator of whole tensors that runs collectives as it goes, so every rank must drain it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from liveweights.core.digest import tensor_digest
from liveweights.gather import ranks, shards
from liveweights.gather.selection import Selection, TensorStream

T = TypeVar("T")


class Export:
    """Owns one trainer rank's iterator for one call, on the thread that makes it. Rank 0's tensors are the ones sent.

    The ranks do not vote between tensors, since a bridge may yield on some of them only. So once they have begun, all
    go to the end whatever becomes of the update, which leaves no rank waiting in a collective.
    """

    def __init__(self, pairs: Iterator[Any], config: Mapping[str, Any]) -> None:
        self._pairs, self._config = pairs, config
        self._is_begun = False

    def run(self, selection: Selection, deliver: Callable[[TensorStream], T], timeout: float) -> tuple[T, bool]:
        """What `deliver` returned on rank 0, and whether there are ranks that took part."""

        def send(pairs: Iterator[Any]) -> T:
            return deliver(TensorStream(selection.read_lazily(_without_tied_copy(pairs)), {}, self._config))

        if not ranks.initialized():
            return send(self._pairs), False
        call = ranks.JointCall(timeout)
        return call.run(lambda: self._on_each_rank(call, send)), True

    def _on_each_rank(self, call: ranks.JointCall, send: Callable[[Iterator[Any]], T]) -> T:
        # Which groups the bridge uses is its own affair, so the deadline is put on them all.
        with shards.deadline(list(dist.distributed_c10d._world.pg_map), call.timeout):
            if call.rank:
                deque(self._in_step(call), maxlen=0)
                return cast(T, None)  # Only rank 0's result counts.
            try:
                result = send(self._in_step(call))
            except Exception:
                self._finish()
                raise
            self._finish()
            return result

    def _in_step(self, call: ranks.JointCall) -> Iterator[Any]:
        call.vote()  # An update that is refused before its first tensor starts no collective.
        self._is_begun = True
        for pair in self._pairs:  # noqa: UP028 (`yield from` would close the bridge's iterator along with this one)
            yield pair
        call.vote()  # The stream ends cleanly only if every rank got this far.

    def _finish(self) -> None:
        if self._is_begun:
            deque(self._pairs, maxlen=0)


def _without_tied_copy(pairs: Iterator[Any]) -> Iterator[Any]:
    """A tied embedding may come again from the last pipeline stage. If that copy differs it stays, and is refused."""
    seen = set()
    for pair in pairs:
        match pair:
            case str(name), torch.Tensor() as tensor if "embed" in name and not shards.is_sharded(tensor):
                if (key := (name, tensor_digest(name, tensor.detach()))) in seen:
                    continue
                seen.add(key)
        yield pair
