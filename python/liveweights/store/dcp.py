"""Read the model out of a torch distributed checkpoint, in one process."""

import os
import warnings
from collections.abc import Iterator

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.store.writer import shards


def read(path: str | os.PathLike[str], prefix: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors whose keys start with `prefix`, without it, whole and a batch at a time."""
    try:
        metadata = FileSystemReader(path).read_metadata()
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise UpdateRefused(f"{path} is not a torch distributed checkpoint ({error!r}).", Kind.STORE) from error
    specs = {
        key: Spec(tuple(item.size), item.properties.dtype)
        for key, item in metadata.state_dict_metadata.items()
        if isinstance(item, TensorStorageMetadata)
    }
    # DCP flattens nested dicts, and records the nesting of each key.
    nesting = metadata.planner_data or {}
    parents = {key: "".join(f"{part}." for part in nesting.get(key, (key,))[:-1]) for key in specs}
    if prefix is None:
        models = {parent for parent in parents.values() if f".{parent}".endswith(".model.")} or {""}
        prefix = min(models)
        keys = [key for key in specs if parents[key] == prefix and len(models) == 1]
    else:
        prefix = prefix and prefix.removesuffix(".") + "."
        keys = [key for key in specs if key.startswith(prefix)]
    if not keys:
        choices = some(map(repr, sorted(set(parents.values()), key=len)))
        raise UpdateRefused(f"{path}: cannot tell which tensors are the model. Give a prefix: {choices}.", Kind.STORE)
    return _load(path, {key: specs[key] for key in keys}, prefix)


def _load(path: str | os.PathLike[str], specs: dict[str, Spec], prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for _, keys in shards(specs):
        batch = {key: torch.empty(specs[key].shape, dtype=specs[key].dtype) for key in keys}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*single process")
                load(batch, storage_reader=FileSystemReader(path), no_dist=True)
        except CheckpointException as error:
            reasons = some(repr(failure) for failure, _ in error.failures.values())
            raise UpdateRefused(f"{path} is damaged or incomplete: {reasons}.", Kind.STORE) from error
        yield from ((key.removeprefix(prefix), tensor) for key, tensor in batch.items())
