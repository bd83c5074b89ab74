"""Checkpoints on disk: safetensors or `pytorch_model.bin`, sharded or not, in a folder or on the hub."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from liveweights.core.peft import WEIGHT_FILES
from liveweights.core.tensors import Bucket, Feed, Spec, buckets_of
from liveweights.errors import Kind, UpdateRefused, first_line, some
from liveweights.transport.mapped import MappedFile

logger = logging.getLogger(__name__)

# In order of preference. A Trainer's optimizer.pt and training_args.bin match none of them.
_LAYOUTS = (("model.safetensors", "*.safetensors"), ("pytorch_model.bin", "pytorch_model*.bin"))
# What a save of the whole model writes. Variants such as model.fp16.safetensors are other models on purpose.
_SAVED_FILE = re.compile(r"(pytorch_)?model(\.safetensors)?([-_]\d+([-_]of[-_]\d+)?)?\.(safetensors|bin)")
# Two saves are compared whole up to this size, and past it by evenly spaced runs of each tensor.
_COMPARED_ELEMENTS = 1 << 24
_RUNS, _SHORTEST_RUN = 4, 1024


class Checkpoint:
    """The tensors of a checkpoint, mapped and not yet read, in a trainer or on a server rank's helper thread.

    Opening it checks that every file is whole, and that a folder can be read in only one way. Keep it for as long as
    its tensors are read, and then call `confirm`: a file that is cut short meanwhile reads as zeros.
    """

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        with file_errors():
            place = locate(os.fspath(path), revision)
            self._files = [MappedFile(file) for file in _weight_files(place)]
            self.tensors = _joined(self._files)
            if place.is_dir():
                _refuse_a_second_save(place, self._files, self.tensors)
            self.config = _config_of(place)

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: Spec.of(tensor) for name, tensor in self.tensors.items()}

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.tensors.items())

    def confirm(self) -> None:
        """Raises, naming the file, if one has changed since it was opened."""
        for file in self._files:
            file.confirm()


def receive(path: str | os.PathLike[str]) -> Feed:
    """A server rank's end. The buckets end cleanly only if no file changed until then."""
    checkpoint = Checkpoint(path)

    def buckets() -> Iterator[Bucket]:
        yield from buckets_of(checkpoint)
        checkpoint.confirm()

    return Feed(buckets=buckets(), specs=checkpoint.specs, config=checkpoint.config, confirm=checkpoint.confirm)


def read_specs(path: str | os.PathLike[str]) -> dict[str, Spec]:
    """Only names, shapes and dtypes. A second save in the folder is no obstacle: the preferred one is described."""
    with file_errors():
        files = [MappedFile(file) for file in _weight_files(locate(os.fspath(path)))]
    return {name: Spec.of(tensor) for name, tensor in _joined(files).items()}


def locate(path: str, revision: str | None = None) -> Path:
    choices = [[pattern, f"{main}.index.json", "config.json"] for main, pattern in _LAYOUTS]
    return local_or_from_hub(path, "model", choices, revision)


def local_or_from_hub(path: str, what: str, choices: list[list[str]], revision: str | None = None) -> Path:
    """Each choice lists the files to download. The next is tried if its first pattern matches nothing."""
    local = Path(os.path.expanduser(path))
    if path and local.exists():
        return local
    if path.count("/") > 1 or not path[:1].isalnum():  # No name on the hub looks like that.
        raise UpdateRefused(f"{path:.1000}: no such folder or file.", Kind.FILE)
    try:
        for patterns in choices:
            folder = Path(huggingface_hub.snapshot_download(path, revision=revision, allow_patterns=patterns))
            if any(folder.glob(patterns[0])):
                break
    except Exception as error:  # The hub client raises its own, httpx's and the system's errors.
        message = f"{path:.1000}: no such folder, and no such {what} on the hub ({first_line(error)})"
        raise UpdateRefused(message, Kind.FILE) from error
    return folder


def _weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return _shards(folder) if folder.suffix == ".json" else [folder]
    for main, pattern in _LAYOUTS:
        single, index = folder / main, folder / f"{main}.index.json"
        # macOS leaves a hidden "._" file beside each one that it copies.
        files = sorted(f for f in folder.glob(pattern) if f.name not in WEIGHT_FILES and not f.name.startswith("."))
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
    if any((folder / name).exists() for name in WEIGHT_FILES):
        raise UpdateRefused(
            f"{folder} holds only a LoRA adapter. To serve it as one, give it a name with `adapter` or --adapter. "
            "Load it with PEFT and publish that model, which sends it merged, "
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


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UpdateRefused(f"{error.filename}: {error.strerror}.", Kind.FILE) from error


def _config_of(place: Path) -> dict[str, Any]:
    """Empty without a readable config.json, and for a file with a name of its own, which may just lie beside one."""
    if place.is_file() and not _SAVED_FILE.fullmatch(place.name.removesuffix(".index.json")):
        return {}
    try:
        config = json.loads(((place.parent if place.is_file() else place) / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _joined(files: list[MappedFile]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        if twice := file.tensors.keys() & tensors.keys():
            raise UpdateRefused(f"{file.path}: another file in the folder also holds {some(sorted(twice))}.", Kind.FILE)
        tensors |= file.tensors
    return tensors


def _refuse_a_second_save(folder: Path, read: list[MappedFile], tensors: dict[str, torch.Tensor]) -> None:
    """A file that is not read does no harm if it is older than those that are, or holds the same weights."""
    newest, first = max(file.modified for file in read), read[0].path
    if len(read) > 1 or "-of-" in first.name:
        main = _LAYOUTS[first.suffix == ".bin"][0]
        first = index if (index := folder / f"{main}.index.json").exists() else first
    for path in sorted(set(folder.iterdir()) - {file.path for file in read}):
        if not (path.name in WEIGHT_FILES or _SAVED_FILE.fullmatch(path.name)):
            continue
        try:
            if path.stat().st_mtime_ns < newest:
                if path.name in WEIGHT_FILES:  # The weights may be its merge, or a copy may have changed the times.
                    logger.warning("%s is read without %s, which is older.", first, path.name)
                continue
            other = MappedFile(path)
        except (OSError, UpdateRefused):  # Such as a pointer that Git LFS has not fetched, which nobody could read.
            continue
        if path.name in WEIGHT_FILES:
            if _is_trained(other.tensors):
                raise UpdateRefused(
                    f"{folder} can be read in two ways: as the base weights in {first.name} alone, or with the adapter "
                    f"in {path.name}. For the adapter, load it with PEFT and publish that model, or save the result of "
                    f"merge_and_unload(). For the weights alone, remove the adapter{_or_name(first, len(read))}.",
                    Kind.FILE,
                )
        elif name := _first_difference(tensors, other.tensors):
            raise UpdateRefused(
                f"{folder} can be read in two ways: {first.name} and {path.name} differ in {name}, and the second is "
                "not older. Remove the files of the save that is not meant, or give the path of the other's index "
                "or single file.",
                Kind.FILE,
            )


def _or_name(first: Path, files: int) -> str:
    return f", or give the path {first}" if files == 1 or first.suffix == ".json" else ""


def _is_trained(adapter: dict[str, torch.Tensor]) -> bool:
    """PEFT starts one factor of each LoRA pair at zero, and until that moves the adapter changes nothing."""
    nonzero_at_start = ("lora_A", "lora_embedding_B")
    return any(tensor.any() for name, tensor in adapter.items() if not any(part in name for part in nonzero_at_start))


def _first_difference(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> str | None:
    run = max(_COMPARED_ELEMENTS // max(len(ours), 1) // _RUNS, _SHORTEST_RUN)
    is_small = sum(tensor.numel() for tensor in ours.values()) <= _COMPARED_ELEMENTS
    for saved_as, other in theirs.items():
        name = saved_as.removeprefix("module.").removeprefix("_orig_mod.")  # As DDP and torch.compile save it.
        if (tensor := ours.get(name)) is None:
            continue
        if tensor.shape != other.shape:
            return name
        pair = [each.reshape(-1) for each in (tensor, other)]
        if not is_small and tensor.numel() > _RUNS * run:
            pair = [each.unfold(0, run, (len(each) - run) // (_RUNS - 1)) for each in pair]
        if not _same_values(*pair):
            return name
    return None


def _same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Two dtypes hold the same values if they differ by no more than their rounding."""
    if one.dtype == other.dtype:
        return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))
    if not all(each.is_floating_point() and each.element_size() > 1 for each in (one, other)):
        return True  # One is quantized, so its values mean something only beside its scales.
    formats = [torch.finfo(each.dtype) for each in (one, other)]
    rtol, atol = sum(each.eps for each in formats) / 2, max(each.tiny * each.eps for each in formats)
    return torch.allclose(one.float(), other.float(), rtol * 1.01, atol, equal_nan=True)
