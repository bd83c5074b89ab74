"""Checkpoints on disk: safetensors or `pytorch_model.bin`, sharded or not, in a folder or on the hub."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused, some

# In order of preference. A Trainer's optimizer.pt and training_args.bin match none of them.
_LAYOUTS = (("model.safetensors", "*.safetensors"), ("pytorch_model.bin", "pytorch_model*.bin"))
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Checkpoint:
    """The tensors of a checkpoint, mapped and not yet read. Opening it checks that every file is whole."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        for file in _weight_files(locate(os.fspath(path), revision)):
            tensors = _map(file)
            if twice := tensors.keys() & self.tensors.keys():
                raise UpdateRefused(f"{file}: another file in the folder also holds {some(sorted(twice))}.", "file")
            self.tensors |= tensors

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: Spec.of(tensor) for name, tensor in self.tensors.items()}

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.tensors.items())


def locate(path: str, revision: str | None = None) -> Path:
    local = Path(path).expanduser()
    if path and local.exists():
        return local
    try:
        for main, pattern in _LAYOUTS:
            wanted = [pattern, f"{main}.index.json"]
            folder = Path(huggingface_hub.snapshot_download(path, revision=revision, allow_patterns=wanted))
            if any(folder.glob(pattern)):
                break
    except Exception as error:  # The hub client raises its own, httpx's and the system's errors.
        reason = str(error).strip().partition("\n")[0]
        raise UpdateRefused(f"{path}: no such folder, and no such model on the hub ({reason})", "file") from error
    return folder


def _weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    for main, pattern in _LAYOUTS:
        # As in transformers, a single file wins over an index that an earlier save left behind.
        if (folder / main).exists():
            return [folder / main]
        if (index := folder / f"{main}.index.json").exists():
            return _shards(index)
        if files := sorted(file for file in folder.glob(pattern) if file.name not in _ADAPTER_FILES):
            return files
    if any((folder / name).exists() for name in _ADAPTER_FILES):
        raise UpdateRefused(
            f"{folder} holds only a LoRA adapter. Load it with PEFT and publish that model, which sends it merged, "
            "or save the result of merge_and_unload().",
            "file",
        )
    raise UpdateRefused(f"{folder} holds no *.safetensors and no pytorch_model*.bin.", "file")


def _shards(index: Path) -> list[Path]:
    try:
        files = [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UpdateRefused(f"{index}: expected JSON with a weight_map ({error!r}).", "file") from error
    if missing := [file.name for file in files if not file.exists()]:
        raise UpdateRefused(f"{index} lists shards that are missing: {some(missing)}.", "file")
    return files


def _map(file: Path) -> dict[str, torch.Tensor]:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return {name: tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # Each format has error types of its own for a damaged file.
        reason = str(error).strip().partition("\n")[0]
        raise UpdateRefused(f"{file} is cut short or is not a file of plain tensors ({reason}).", "file") from error
