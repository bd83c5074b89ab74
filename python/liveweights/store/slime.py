"""Follow the version folders that slime's disk weight sync writes, as its `/pull_weights` call asks.

A pull builds the new checkpoint beside the local one and checks it there. The local one is replaced last, in an order
that leaves it old, new or visibly short of files, and never a mix.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import blake3
import filelock
import msgspec
import numpy as np
import numpy.typing as npt
import torch
import xxhash
import zstandard

from liveweights.errors import Conflict, Kind, UpdateRefused
from liveweights.store.format import checksum, safetensors_spans
from liveweights.transport.disk import read_specs

Bytes = npt.NDArray[np.uint8]

_SYNC = ".weight_sync"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = (".safetensors", ".bin")
_LOCK_SECONDS = 600
_CHECKSUMS: dict[str, Callable[[memoryview], str]] = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


class _Metadata(msgspec.Struct):
    """How a delta folder is encoded, and which versions it leads between."""

    version: int
    base_version: int
    delta_encoding: Literal["xor", "overwrite"]
    compression_format: Literal["zstd"]
    checksum_format: Literal["xxh3-128", "blake3", "adler32"]


class _Delta(msgspec.Struct):
    """The index file of a delta folder."""

    metadata: _Metadata
    weight_map: dict[str, str]


class _State(msgspec.Struct):
    """slime's state.json, plus file stamps that tell this run's version from an earlier run's of the same number."""

    version: str
    origin: str
    origin_stamp: str
    local_stamp: str


def pull(
    source_dir: str | os.PathLike[str],
    local_checkpoint_dir: str | os.PathLike[str],
    target_version: int,
    base_checkpoint: Path,
) -> None:
    """Make `local_checkpoint_dir` the full checkpoint of `target_version`. Version 0 is `base_checkpoint`."""
    if target_version < 0:
        raise UpdateRefused(f"target_version: expected 0 or more, got {target_version}.", Kind.STORE)
    try:
        source, local, base = (Path(path).resolve() for path in (source_dir, local_checkpoint_dir, base_checkpoint))
        # A pull deletes files there, so it must be a folder that pulls have made.
        foreign = local.exists() and any(local.iterdir()) and not (local / _SYNC).is_dir()
        if foreign or local == base:
            raise UpdateRefused(f"local_checkpoint_dir: {local} holds other files; give a new folder.", Kind.STORE)
        (local / _SYNC).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(local / _SYNC / "lock", timeout=_LOCK_SECONDS):
            _pull(lambda version: source / f"weight_v{version:06d}" if version else base, local, target_version)
    except filelock.Timeout as error:
        raise Conflict(f"Another pull has held {local_checkpoint_dir} for {_LOCK_SECONDS} s.", Kind.STORE) from error
    except (OSError, ValueError) as error:
        raise UpdateRefused(f"Cannot pull version {target_version}: {error}.", Kind.STORE) from error


def _pull(folder_of: Callable[[int], Path], local: Path, target: int) -> None:
    held = _held(local, folder_of)
    if held == target:
        return
    start = target
    deltas: list[tuple[Path, _Delta]] = []
    while start not in (0, held) and (delta := _read_index(folder_of(start), start)):
        deltas.append((folder_of(start), delta))
        start -= 1

    build = local / _SYNC / "draft"
    shutil.rmtree(build, ignore_errors=True)
    try:
        build.mkdir()
        seed = local if start == held else folder_of(start)
        _check_full(seed)
        for file in _files(seed):
            shutil.copyfile(file, build / file.name)
        for folder, delta in reversed(deltas):
            _apply(folder, delta, _map_tensors(build))
        _replace(local, build)
        state = _State(f"{target:06d}", str(folder_of(target)), _stamp(folder_of(target)), _stamp(local))
        (build / "state.json").write_bytes(msgspec.json.encode(state))
        (build / "state.json").replace(local / _SYNC / "state.json")
    finally:
        shutil.rmtree(build, ignore_errors=True)


def _held(local: Path, folder_of: Callable[[int], Path]) -> int | None:
    """The version in the local folder, or None if it has to be built anew."""
    try:
        state = msgspec.json.decode((local / _SYNC / "state.json").read_bytes(), type=_State)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    origin = folder_of(int(state.version))
    # Trainers delete versions that every server has pulled.
    same_origin = state.origin == str(origin) and (not origin.exists() or state.origin_stamp == _stamp(origin))
    return int(state.version) if same_origin and state.local_stamp == _stamp(local) else None


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file())


def _stamp(folder: Path) -> str:
    return checksum(
        repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _files(folder)]).encode()
    )


def _read_index(folder: Path, version: int) -> _Delta | None:
    """None for a full checkpoint."""
    if not folder.is_dir():
        raise UpdateRefused(f"Version {version} is missing: there is no {folder}.", Kind.STORE)
    if not (folder / _INDEX).exists():
        return None
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if "delta_encoding" not in (index.get("metadata") or {}):
            return None
        index["metadata"] |= {key: int(index["metadata"][key]) for key in ("version", "base_version")}
        delta = msgspec.convert(index, _Delta)
    except (ValueError, KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise UpdateRefused(f"{folder / _INDEX} is not an index that can be read: {error}.", Kind.STORE) from error
    if (delta.metadata.base_version, delta.metadata.version) != (version - 1, version):
        raise UpdateRefused(
            f"{folder} leads from version {delta.metadata.base_version} to {delta.metadata.version}; "
            f"expected {version - 1} to {version}.",
            Kind.STORE,
        )
    return delta


def _check_full(folder: Path) -> None:
    if not folder.is_dir():
        raise UpdateRefused(f"The checkpoint to start from, {folder}, is not a folder.", Kind.STORE)
    # slime writes a delta's index last. Until then its files would pass for a checkpoint.
    if all(spec.dtype == torch.uint8 and len(spec.shape) == 1 for spec in read_specs(folder).values()):
        raise UpdateRefused(f"{folder} holds deltas but no {_INDEX}: its writer has not finished.", Kind.STORE)


def _map_tensors(folder: Path) -> dict[str, Bytes]:
    tensors: dict[str, Bytes] = {}
    for file in folder.glob("*.safetensors"):
        data = np.memmap(file, np.uint8, "r+")
        for name, span in safetensors_spans(data.data)[1].items():
            if name in tensors:
                raise UpdateRefused(f"{name} is in {file.name} and in another file of the checkpoint.", Kind.STORE)
            tensors[name] = data[span]
    return tensors


def _apply(folder: Path, delta: _Delta, tensors: dict[str, Bytes]) -> None:
    patch = _xor if delta.metadata.delta_encoding == "xor" else _overwrite
    digest = _CHECKSUMS[delta.metadata.checksum_format]
    for file in sorted(set(delta.weight_map.values())):
        where = str(folder / file)
        try:
            data = memoryview((folder / file).read_bytes())  # A mapping would end the server if the file were cut.
            header, spans = safetensors_spans(data)
            expected = json.loads(bytes(data[8:header])).get("__metadata__") or {}
            for name in sorted({*spans, *(key for key in delta.weight_map if delta.weight_map[key] == file)}):
                where = f"{folder / file}, {name}"
                if name not in tensors:
                    raise ValueError("the checkpoint's safetensors files have no such tensor")
                if name not in spans or spans[name].stop > len(data):
                    raise ValueError("the file is cut short, or does not hold that tensor")
                patch(tensors[name], bytes(data[spans[name]]))
                if digest(tensors[name].data) != expected.get(name):
                    raise ValueError("the result fails its checksum, so the delta is damaged or has another base")
        except (OSError, ValueError, TypeError, KeyError, AttributeError, zstandard.ZstdError) as error:
            raise UpdateRefused(f"{where}: {error}.", Kind.STORE) from error


def _inflate(frame: bytes, limit: int) -> Bytes:
    if (size := zstandard.frame_content_size(frame)) > limit:
        raise ValueError(f"the delta declares {size} bytes, more than its tensor can take")
    return np.frombuffer(zstandard.ZstdDecompressor().decompress(frame, max_output_size=limit), np.uint8)


def _xor(tensor: Bytes, frame: bytes) -> None:
    mask = _inflate(frame, tensor.size)
    if mask.size != tensor.size:
        raise ValueError(f"the delta has {mask.size} bytes and its tensor {tensor.size}")
    tensor ^= mask


def _overwrite(tensor: Bytes, frame: bytes) -> None:
    data = _inflate(frame, 4 + 5 * tensor.size)
    count = int.from_bytes(data[:4].tobytes(), "little")
    if data.size != 4 + 5 * count:
        raise ValueError(f"the delta declares {count} changes in {data.size} bytes")
    positions = data[4 : 4 + 4 * count].view("<u4")
    if count and positions.max() >= tensor.size:
        raise ValueError(f"the delta writes to byte {positions.max()} of a tensor of {tensor.size}")
    tensor[positions] = data[4 + 4 * count :]


def _replace(local: Path, build: Path) -> None:
    for file in _files(build):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    (local / _SYNC / "state.json").unlink(missing_ok=True)
    # The index is removed last and put back first, so that a loader notices any shard that is missing.
    for file in sorted(_files(local), key=lambda file: file.suffix not in _WEIGHTS):
        file.unlink()
    for file in sorted(_files(build), key=lambda file: file.suffix in _WEIGHTS):
        file.rename(local / file.name)
