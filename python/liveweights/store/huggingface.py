"""Hugging Face folders: the files that go with the weights, and export."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import huggingface_hub
import torch

from liveweights.core.peft import WEIGHT_FILES
from liveweights.core.tensors import Spec, dtype_name
from liveweights.errors import Kind, UpdateRefused, first_line
from liveweights.store.writer import serialize, shards

# Named one by one, since a Trainer's checkpoint folder also holds state that grows with every step.
_PATTERNS = [
    *("config.json", "*_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*"),
    *(
        "merges.txt",
        "*.model",
        "*.tiktoken",
        "chat_template.*",
        "configuration_*.py",
        "modeling_*.py",
        "tokenization_*.py",
    ),
]


def side_files(source: object) -> dict[str, bytes]:
    """The config and tokenizer files of a folder or a model on the hub, or the config of a transformers model."""
    if isinstance(source, torch.nn.Module):
        return _config_of(source)
    if not isinstance(source, str | os.PathLike):
        return {}
    try:
        folder = Path(source).expanduser()
        if not folder.exists():
            folder = Path(huggingface_hub.snapshot_download(os.fspath(source), allow_patterns=_PATTERNS))
        files = (file for pattern in _PATTERNS for file in folder.glob(pattern))
        return {file.name: file.read_bytes() for file in files if file.is_file() and not file.name.startswith(".")}
    except Exception as error:  # The hub client raises its own, httpx's and the system's errors.
        raise UpdateRefused(
            f"{source}: cannot read it as a folder or a model on the hub ({first_line(error)})", Kind.FILE
        ) from error


def _config_of(wrapped: torch.nn.Module) -> dict[str, bytes]:
    for model in wrapped.modules():
        # Wrappers forward attributes; the model itself is the first to own a config.
        if hasattr(vars(model).get("config"), "to_json_string"):
            config = json.loads(vars(model)["config"].to_json_string())
            config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
            files = {"config.json": json.dumps(config, indent=2).encode()}
            if generation := vars(model).get("generation_config"):
                files["generation_config.json"] = generation.to_json_string().encode()
            return files
    return {}


def export(
    folder: Path,
    specs: Mapping[str, Spec],
    tensors: Iterator[tuple[str, torch.Tensor]],
    files: dict[str, bytes],
    is_adapter: bool = False,
) -> None:
    """Write a folder that appears whole or not at all. `tensors` come in the order of `specs`."""
    build = folder.parent / f".export-{uuid.uuid4().hex}"
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UpdateRefused(f"{folder} exists and is not an empty folder.", Kind.STORE)
        build.mkdir(parents=True)
        weight_map: dict[str, str] = {}
        for file, names in [(WEIGHT_FILES[0], list(specs))] if is_adapter else shards(specs):
            (build / file).write_bytes(serialize(dict(islice(tensors, len(names)))))
            weight_map |= dict.fromkeys(names, file)
        if len(set(weight_map.values())) > 1:
            index = {"metadata": {"total_size": sum(spec.nbytes for spec in specs.values())}, "weight_map": weight_map}
            (build / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        for name, data in files.items():
            (build / name).write_bytes(_with_dtype(data, specs) if name == "config.json" else data)
        build.rename(folder)
    except (OSError, json.JSONDecodeError) as error:
        raise UpdateRefused(f"Cannot export to {folder}: {error}.", Kind.STORE) from error
    finally:
        shutil.rmtree(build, ignore_errors=True)


def _with_dtype(data: bytes, specs: Mapping[str, Spec]) -> bytes:
    """Loaders cast to the config's dtype, which is the trainer's, and not always the one that was stored."""
    floats = {dtype_name(spec.dtype) for spec in specs.values() if spec.dtype.is_floating_point}
    config = json.loads(data)
    stale = [key for key in ("dtype", "torch_dtype") if key in config and config[key] not in floats]
    if len(floats) != 1 or not stale:
        return data
    return json.dumps(config | dict.fromkeys(stale, floats.pop()), indent=2).encode()
