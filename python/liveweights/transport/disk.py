"""Checkpoints on disk: safetensors or `pytorch_model.bin`, sharded or not, in a folder or on the hub."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused, some

# In order of preference. A Trainer's optimizer.pt and training_args.bin match none of them.
_LAYOUTS = (("model.safetensors", "*.safetensors"), ("pytorch_model.bin", "pytorch_model*.bin"))
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Checkpoint:
    """The tensors of a checkpoint, mapped and not yet read. Opening it checks that every file is whole."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        try:
            files = _weight_files(locate(os.fspath(path), revision))
        except OSError as error:
            raise UpdateRefused(f"{error.filename}: {error.strerror}.", Kind.FILE) from error
        for file in files:
            tensors = _map(file)
            if twice := tensors.keys() & self.tensors.keys():
                raise UpdateRefused(f"{file}: another file in the folder also holds {some(sorted(twice))}.", Kind.FILE)
            self.tensors |= tensors

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: Spec.of(tensor) for name, tensor in self.tensors.items()}

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.tensors.items())


def locate(path: str, revision: str | None = None) -> Path:
    local = Path(os.path.expanduser(path))
    if path and local.exists():
        return local
    if path.count("/") > 1 or not path[:1].isalnum():  # No name on the hub looks like that.
        raise UpdateRefused(f"{path}: no such folder or file.", Kind.FILE)
    try:
        for main, pattern in _LAYOUTS:
            wanted = [pattern, f"{main}.index.json"]
            folder = Path(huggingface_hub.snapshot_download(path, revision=revision, allow_patterns=wanted))
            if any(folder.glob(pattern)):
                break
    except Exception as error:  # The hub client raises its own, httpx's and the system's errors.
        reason = str(error).strip().partition("\n")[0]
        raise UpdateRefused(f"{path}: no such folder, and no such model on the hub ({reason})", Kind.FILE) from error
    return folder


def _weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return _shards(folder) if folder.suffix == ".json" else [folder]
    for main, pattern in _LAYOUTS:
        single, index = folder / main, folder / f"{main}.index.json"
        # macOS leaves a hidden "._" file beside each one that it copies.
        files = sorted(f for f in folder.glob(pattern) if f.name not in _ADAPTER_FILES and not f.name.startswith("."))
        # Saving again with another shard size removes the old shards, but neither an old index nor an old single file.
        if single in files and index.exists() and any("-of-" in file.name for file in files):
            raise UpdateRefused(
                f"{folder} holds both {main} and shards, so one is left from an earlier save. "
                f"Remove that, or give the path of {main} or of {index.name}.",
                Kind.FILE,
            )
        if single in files:
            return [single]
        if index.exists():
            return _shards(index)
        if files:
            return files
    if any((folder / name).exists() for name in _ADAPTER_FILES):
        raise UpdateRefused(
            f"{folder} holds only a LoRA adapter. Load it with PEFT and publish that model, which sends it merged, "
            "or save the result of merge_and_unload().",
            Kind.FILE,
        )
    inner = {
        file.parent for _, pattern in _LAYOUTS for up in ("*", "snapshots/*") for file in folder.glob(f"{up}/{pattern}")
    }
    hint = f" These folders in it do: {some(sorted(str(each.relative_to(folder)) for each in inner))}." if inner else ""
    raise UpdateRefused(f"{folder} holds no *.safetensors and no pytorch_model*.bin.{hint}", Kind.FILE)


def _shards(index: Path) -> list[Path]:
    try:
        files = [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UpdateRefused(f"{index}: expected JSON with a weight_map ({error!s:.200}).", Kind.FILE) from error
    if not files:
        raise UpdateRefused(f"{index}: its weight_map is empty.", Kind.FILE)
    if missing := [file.name for file in files if not file.exists()]:
        raise UpdateRefused(f"{index} lists shards that are missing: {some(missing)}.", Kind.FILE)
    return files


def _map(file: Path) -> dict[str, torch.Tensor]:
    if not file.exists():
        raise UpdateRefused(f"{file} is a link to {file.resolve()}, which is gone.", Kind.FILE)
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return {name: tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # Each format has error types of its own for a damaged file.
        reason = str(error).strip().partition("\n")[0]
        raise UpdateRefused(f"{file} is cut short or is not a file of plain tensors ({reason}).", Kind.FILE) from error
