"""`frozen=`: an update that is complete except under some prefixes, such as a vision tower's.

The trainer checks that, and the servers take the update as a partial one.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.protocol import Role, Status
from liveweights.trainer.client import Server

logger = logging.getLogger(__name__)

Frozen = str | Sequence[str] | None


def parse_frozen(frozen: Frozen, partial: bool = False) -> tuple[str, ...]:
    if frozen is None:
        return ()
    prefixes = tuple(frozen) if isinstance(frozen, Iterable) and not isinstance(frozen, str) else (frozen,)
    if not all(isinstance(prefix, str) and prefix for prefix in prefixes):
        raise UpdateRefused(f'frozen: expected prefixes of names, such as ["model.visual."], got {prefixes!r:.200}.')
    if prefixes and partial:
        raise UpdateRefused("Give either `partial`, which takes any subset, or `frozen`, which needs all the rest.")
    return prefixes


def with_frozen(manifest: Manifest, prefixes: tuple[str, ...]) -> Manifest:
    """The manifest in which the tensors under these prefixes are optional."""
    if not prefixes:
        return manifest
    known = [*manifest.specs, *manifest.aliases, *manifest.ignored]
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in known):
            starts = sorted({".".join(name.split(".")[:-1][:2]) + "." for name in known})
            message = f"frozen: no tensor of the server's begins with {prefix!r:.200}. They begin with {some(starts)}"
            raise UpdateRefused(message, Kind.NAME)
    return replace(manifest, optional=manifest.optional | {n for n in manifest.specs if n.startswith(prefixes)})


def complete_at_the_end(manifest: Manifest, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """For an iterator. It raises before the stream ends, so the servers drop the update."""
    names = []
    for name, tensor in tensors:
        names.append(name)
        yield name, tensor
    manifest.check_complete(names)


def leaves_out(manifest: Manifest, names: Collection[str] | None) -> bool:
    """Whether a frozen tensor is missing, or may be. If none is, the update is a whole one."""
    return names is None or not manifest.required <= {part for name in names for part in manifest.parts(name)}


def warn_if_never_loaded(targets: Mapping[Server, Status], role: Role) -> None:
    """It is no refusal, since the frozen tensors may come in an update of their own."""
    if empty := [s.url for s, status in targets.items() if status.models[role].dummy or status.weights != "ready"]:
        logger.warning(
            "The frozen tensors are not sent, and %s may lack them, after a dummy start, a sleep without "
            "keep_weights or a failed write. Publish the whole model once.",
            some(empty),
        )
