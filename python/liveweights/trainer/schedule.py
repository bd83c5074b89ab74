"""When to sync: every N steps, once a step, and not if nothing changed."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

import torch

from liveweights.core.digest import tensor_digest
from liveweights.gather import ModuleTensors, ranks
from liveweights.gather.adapter import AdapterTensors
from liveweights.gather.lora import LoraWeight, ModelTensor

R = TypeVar("R", covariant=True)


class Publishes(Protocol[R]):
    """A `Publisher` or a `Store`."""

    def publish(self, weights: Any, /, *, version: str) -> R: ...


class Schedule(Generic[R]):
    """Publishes a model under the `label` of its step, by default its number. `options` go to `publish`.

    Call `step` on the ranks that would call `publish`. All of them come to the same decision, and `timeout`
    bounds the wait for it.
    """

    def __init__(
        self,
        publisher: Publishes[R],
        every: int = 1,
        *,
        label: Callable[[int], str] = str,
        skip_unchanged: bool = True,
        timeout: float = 600.0,
        **options: Any,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every: expected a whole number of steps, 1 or more, got {every!r}.")
        self._publisher, self._every, self._options = publisher, every, options
        self._label, self._skip_unchanged, self._timeout = label, skip_unchanged, timeout
        self._step: int | None = None
        self._published: Hashable = None

    def step(self, model: torch.nn.Module, step: int, *, now: bool = False) -> R | None:
        """Publish on every `every`-th step, or if `now`, and return the receipt. A failed step can be tried again."""
        if step == self._step or (step % self._every and not now):
            return None
        changed, state = self._compare(model) if self._skip_unchanged else (True, None)
        receipt = self._publisher.publish(model, version=self._label(step), **self._options) if changed else None
        self._step, self._published = step, state
        return receipt

    def _compare(self, model: torch.nn.Module) -> tuple[bool, Hashable]:
        # With an adapter the base is not sent, so it is not hashed either.
        adapter = self._options.get("adapter")
        module = ModuleTensors(model) if adapter is None else AdapterTensors(model, adapter)
        state = None

        def differs() -> bool:
            nonlocal state
            module.check()
            tensors, config = module.of_model(model) if isinstance(module, AdapterTensors) else (module.tensors, None)
            distinct = {source.identity: (name, source) for name, source in tensors.items()}
            state = repr(config), *((name, _state(source)) for name, source in distinct.values())
            return state != self._published

        if not (module.collective and ranks.initialized()):
            return differs(), state
        group = ranks.JointCall(self._timeout)
        return group.run(lambda: group.vote(differs()) > 0), state


def _state(source: ModelTensor) -> Hashable:
    """A hash of the values that this rank holds. Torch's version counters would miss writes through `.data`."""
    if isinstance(source, LoraWeight):
        return _state(source.base), *((delta.scale, *map(_state, delta.factors)) for delta in source.deltas)
    if not source.resident:
        return object()
    return tensor_digest("", source.local.detach())
