"""Fused experts for the families whose published checkpoints have them, and whose trainers may not.

transformers saves Qwen3.5's experts one by one unless it loaded them fused. It transposes those of Qwen3-VL as it
loads them, and never back.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec

_INPUTS_FIRST = {"qwen3_5_moe": False, "qwen3_5_moe_text": False, "qwen3_vl_moe": True}
"""By model type, whether an expert's matrix in a fused tensor is the transpose of a linear layer's."""
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,5})\.(gate|up|down)_proj\.weight", re.ASCII)
FUSED = (".experts.gate_up_proj", ".experts.down_proj")


def applies_to(manifest: Manifest) -> bool:
    """The other functions here take only a manifest for which this holds."""
    return manifest.config.get("model_type") in _INPUTS_FIRST


def needs_fusing(manifest: Manifest, name: str, shape: tuple[int, ...]) -> bool:
    return _is_transposed(manifest, name, shape) or _place(manifest, name, shape) is not None


def fuse(manifest: Manifest, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Experts as the manifest has them. One that comes by itself is copied, and waits for the rest of its tensor."""
    waiting: dict[str, dict[tuple[int, bool], tuple[str, torch.Tensor]]] = defaultdict(dict)
    for name, tensor in tensors:
        if place := _place(manifest, name, tensor.shape):
            fused, index = place
            waiting[fused][index] = name, tensor.clone()  # It is valid only until the next is asked for.
            spec = manifest.specs[fused]
            if len(waiting[fused]) * tensor.numel() == spec.numel:
                yield fused, _stack(manifest, spec, [part for _, (_, part) in sorted(waiting.pop(fused).items())])
        else:
            yield name, tensor.mT if _is_transposed(manifest, name, tensor.shape) else tensor
        del tensor
    for parts in waiting.values():  # The rest of their tensor never came, so the check refuses them by name.
        yield from parts.values()


def _stack(manifest: Manifest, spec: Spec, parts: list[torch.Tensor]) -> torch.Tensor:
    whole = torch.unflatten(torch.cat(parts), 0, (spec.shape[0], -1))
    return whole.mT if _INPUTS_FIRST[manifest.config["model_type"]] else whole


def _is_transposed(manifest: Manifest, name: str, shape: tuple[int, ...]) -> bool:
    """Only the shape tells, so square experts are taken to be in the server's layout, as transformers takes them."""
    if not (name.endswith(FUSED) and name in manifest.specs and _INPUTS_FIRST[manifest.config["model_type"]]):
        return False
    served = manifest.specs[name].shape
    return shape != served and shape == (served[0], *served[:0:-1])


def _place(manifest: Manifest, name: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, bool]] | None:
    """The served tensor that holds this matrix of one expert, and the matrix's place in its order."""
    if name in manifest.specs or not (match := _ONE_EXPERT.fullmatch(name)):
        return None
    prefix, expert, projection = match.groups()
    fused, halves = (f"{prefix}.down_proj", 1) if projection == "down" else (f"{prefix}.gate_up_proj", 2)
    if fused not in manifest.specs:
        return None
    experts, *matrix = manifest.specs[fused].shape
    outputs, inputs = reversed(matrix) if _INPUTS_FIRST[manifest.config["model_type"]] else matrix
    fits = int(expert) < experts and shape == (outputs // halves, inputs)
    return (fused, (int(expert), projection == "up")) if fits else None
