"""Reading checkpoint tensors back out of serving memory. Each rank reads its part, and any can join them."""

import functools
from dataclasses import replace
from typing import Any

import torch

from liveweights.core import digest
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Digests
from liveweights.worker.plan import Share
from liveweights.worker.served import Served

# They are answered as JSON, at about 20 bytes each.
MAX_VALUES = 1 << 26


def shares(served: Served) -> list[Share]:
    return served.survey.plan.read(list(served.survey.plan.blocks))


def combine(served: Served, ranks: list[list[Share]]) -> Digests:
    """Also brings the model's own digest up to date."""
    totals = map(Share.sum, zip(*ranks, strict=True))
    tensors = {
        name: None if total.skew else total.digest
        for name, total in zip(served.survey.plan.blocks, totals, strict=True)
    }
    required = [tensors.get(name) for name in served.survey.manifest.required]
    whole = served.readable and None not in required
    served.contents = replace(served.contents, digest=digest.total(filter(None, required)) if whole else None)
    return Digests(tensors=tensors)


def can_fetch(served: Served, name: str) -> bool:
    parts = served.survey.manifest.parts(name)
    return bool(parts) and all(part in served.survey.plan.blocks for part in parts)


def fetch(served: Served, name: str, rows: int) -> torch.Tensor:
    """The bytes of the first rows, with zeros for what other ranks hold."""
    manifest, spec = served.survey.manifest, served.survey.manifest.spec(name)
    assert spec is not None
    whole = torch.cat([served.survey.plan.fetch(part) for part in manifest.parts(name)])
    first = whole.view(spec.shape[0] if spec.shape else 1, -1)[:rows]
    if first.numel() > MAX_VALUES * spec.dtype.itemsize:
        raise UpdateRefused(
            f"{name}: at most {MAX_VALUES} values can be read at once. Lower truncate_size.", Kind.LIMIT
        )
    return first.clone()


def to_rows(served: Served, name: str, ranks: list[torch.Tensor]) -> list[Any]:
    spec = served.survey.manifest.spec(name)
    assert spec is not None
    values = functools.reduce(torch.bitwise_or, ranks).view(spec.dtype)
    return values.view(len(values), *spec.shape[1:]).float().tolist()
