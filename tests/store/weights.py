"""A small model that drifts as one does in RL."""

import torch

from liveweights.core import delta
from liveweights.core.tensors import Patch


def weights(step):
    generator = torch.Generator().manual_seed(0)
    state = {f"layer.{index}.weight": torch.randn(128, 256, generator=generator).bfloat16() for index in range(3)}
    for _ in range(step):
        for name in ("layer.0.weight", "layer.2.weight"):
            state[name].view(torch.int16).add_(torch.rand(128, 256, generator=generator) < 0.015)
    return state | {"step": torch.tensor(step), "empty": torch.zeros(0, 4), "mask": torch.arange(7) > 2}


def raw(state):
    return {
        name: (tensor.dtype, tensor.shape, tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in state.items()
    }


def fill(store, steps):
    for step in steps:
        store.publish(weights(step), str(step))
    return store


def labels(store):
    return [version.label for version in store.versions()]


def holds(store, steps):
    """Whether the store has just these steps, each bit for bit."""
    intact = all(raw(store.load(str(step))) == raw(weights(step)) for step in steps)
    return intact and labels(store) == list(map(str, steps)) and store.verify() == []


def follow(state, changes):
    for change in changes:
        if isinstance(change, Patch):
            delta.apply(state[change.name], change.blob)
        else:
            state[change.name] = change.data.view(change.shape)
    return state
