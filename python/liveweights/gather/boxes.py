"""A rank's part of a checkpoint tensor, as boxes: a place in the tensor and a view of the trainer's memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Shard(NamedTuple):
    """The box of the checkpoint tensor `name` that begins at the index `start`, and is as large as `data`."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: tuple[int, ...]
    data: torch.Tensor
    """With as many axes as the tensor, and any strides."""


@dataclass(frozen=True)
class Shards:
    """Weights that every rank of the default process group publishes, each with the boxes that it holds.

    A rank may hold any number of boxes of a tensor, or none. Two boxes are either apart or the same box, and then
    they are replicas, whose values must be equal.
    """

    shards: Sequence[Shard]
    config: Mapping[str, Any] = field(default_factory=dict)
    """The model's config.json, to be checked against the server's."""
