"""A LoRA adapter's folder, as PEFT saves it, on disk or on the hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from liveweights.core.peft import CONFIG_FILE, WEIGHT_FILES
from liveweights.errors import Kind, UpdateRefused
from liveweights.transport.disk import file_errors, local_or_from_hub

_TOKENS_FILE = "added_tokens.json"


class AdapterFolder(NamedTuple):
    """`weights` is a path for `disk.receive`. `config` is None if there is no such file."""

    weights: str
    config: dict[str, Any] | None
    added_tokens: dict[str, int]


def describe(path: str) -> AdapterFolder:
    """`path` may also be the file of tensors. Nothing of those is read."""
    with file_errors():
        place = local_or_from_hub(path, "adapter", [[*WEIGHT_FILES, CONFIG_FILE, _TOKENS_FILE]])
        folder = place.parent if place.is_file() else place
        weights = next((place / name for name in WEIGHT_FILES if (place / name).is_file()), place)
    tokens = _read(folder / _TOKENS_FILE) or {}
    ids = {token: id for token, id in tokens.items() if isinstance(id, int)}
    return AdapterFolder(str(weights), _read(folder / CONFIG_FILE), ids)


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
