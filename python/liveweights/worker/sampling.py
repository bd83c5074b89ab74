"""How much of the weights an update changes, from a sample. Comparing them all would cost another pass over memory."""

import functools

import numpy as np
import torch

from liveweights.core import table
from liveweights.core.kernels import Array

_SAMPLES, _SAMPLE_BYTES = 1024, 64


def changed_share(old: Array, new: Array, sizes: Array, device: torch.device) -> float:
    """The share of 16-bit words in which two sets of storages differ, given their addresses and sizes."""
    runs = sizes // _SAMPLE_BYTES
    ends = np.cumsum(runs)
    if not (count := min(int(ends[-1]), _SAMPLES)):
        return 0.0
    picked = _picked(int(ends[-1]), count)
    storages = np.searchsorted(ends, picked, side="right")
    offsets = (picked - (ends - runs)[storages]) * _SAMPLE_BYTES
    samples = torch.empty(2, count * _SAMPLE_BYTES // 2, dtype=torch.int16, device=device)
    targets = samples.data_ptr() + np.arange(2 * count) * _SAMPLE_BYTES
    sources = np.concatenate([old[storages] + offsets, new[storages] + offsets])
    table.copy(table.copies(targets, sources, np.full(2 * count, _SAMPLE_BYTES)), device)
    return int(torch.count_nonzero(samples[0] != samples[1])) / samples.shape[1]


@functools.lru_cache(8)
def _picked(runs: int, count: int) -> Array:
    """At random, since an even stride could meet the same columns in every row."""
    return np.sort(np.random.default_rng(0).choice(runs, count, replace=False))
