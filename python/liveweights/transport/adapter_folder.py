"""A LoRA adapter's folder, as PEFT saves it, on disk or on the hub."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from liveweights.core.peft import CONFIG_FILE
from liveweights.errors import Kind, UpdateRefused

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENS_FILE = "added_tokens.json"


class AdapterFolder(NamedTuple):
    """`weights` is a path for `disk.receive`. `config` is None if there is no such file."""

    weights: str
    config: dict[str, Any] | None
    added_tokens: dict[str, int]


def describe(path: str) -> AdapterFolder:
    """`path` may also be the file of tensors. Nothing of those is read."""
    place = _locate(path)
    folder = place.parent if place.is_file() else place
    weights = next((place / name for name in _WEIGHT_FILES if (place / name).is_file()), place)
    tokens = _read(folder / _TOKENS_FILE) or {}
    ids = {token: id for token, id in tokens.items() if isinstance(id, int)}
    return AdapterFolder(str(weights), _read(folder / CONFIG_FILE), ids)


def _locate(path: str) -> Path:
    if path and os.path.exists(local := os.path.expanduser(path)):
        return Path(local)
    if path.count("/") > 1 or not path[:1].isalnum():  # No name on the hub looks like that.
        raise UpdateRefused(f"{path:.300}: no such folder or file.", Kind.FILE)
    try:
        wanted = [*_WEIGHT_FILES, CONFIG_FILE, _TOKENS_FILE]
        return Path(huggingface_hub.snapshot_download(path, allow_patterns=wanted))
    except Exception as error:  # The hub client raises its own, httpx's and the system's errors.
        reason = str(error).strip().partition("\n")[0]
        message = f"{path:.300}: no such folder, and no such adapter on the hub ({reason})"
        raise UpdateRefused(message, Kind.FILE) from error


def _read(file: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise UpdateRefused(f"{file}: expected JSON ({error!s:.200}).", Kind.FILE) from error
    if not isinstance(content, dict):
        raise UpdateRefused(f"{file}: expected a JSON object.", Kind.FILE)
    return content
