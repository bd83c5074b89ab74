import itertools
import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import blake3
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import xxhash
import zstandard

from liveweights.errors import UpdateRefused
from liveweights.store.slime import pull
from liveweights.transport.disk import Checkpoint
from tests.store.kill import killed_at
from tests.store.weights import raw, weights

INDEX = "model.safetensors.index.json"
SHARD = "model-00000-of-00001.safetensors"
CHECKSUMS = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


class Run:
    """The folders of a slime run."""

    def __init__(self, root):
        self.source, self.local, self.base = root / "source", root / "local", root / "base"
        self.write_full(self.base, weights(0), shards=2)

    def folder(self, version):
        return self.source / f"weight_v{version:06d}"

    def write_full(self, folder, state, shards=1):
        folder.mkdir(parents=True)
        weight_map = {name: f"part-{index % shards}-{shards}.safetensors" for index, name in enumerate(state)}
        for file in set(weight_map.values()):
            safetensors.torch.save_file(
                {name: state[name] for name in state if weight_map[name] == file}, folder / file
            )
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        (folder / "config.json").write_text("{}")

    def write_delta(self, version, steps=None, encoding="xor", checksum="xxh3-128", edit=lambda data: data):
        old, new = (raw(weights(step)) for step in steps or (version - 1, version))
        frames, digests = {}, {}
        for name in (name for name in new if new[name] != old[name]):
            before, after = (np.frombuffer(state[name][2], np.uint8) for state in (old, new))
            where = np.flatnonzero(before != after)
            listed = np.array([len(where), *where], "<u4").tobytes() + after[where].tobytes()
            data = edit((before ^ after).tobytes() if encoding == "xor" else listed)
            frames[name] = np.frombuffer(zstandard.compress(data, 1), np.uint8)
            digests[name] = CHECKSUMS[checksum](after.tobytes())
        folder = self.folder(version)
        folder.mkdir(parents=True, exist_ok=True)
        if frames:
            safetensors.numpy.save_file(frames, folder / SHARD, digests)
        metadata = {
            "version": f"{version:06d}",
            "base_version": f"{version - 1:06d}",
            "delta_encoding": encoding,
            "compression_format": "zstd",
            "checksum_format": checksum,
        }
        (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": dict.fromkeys(frames, SHARD)}))

    def pull(self, version):
        pull(str(self.source), str(self.local), version, self.base)
        return self.held()

    def held(self):
        state = Checkpoint(self.local).tensors
        assert raw(state) == raw(weights(int(state["step"])))
        return int(state["step"])


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
@pytest.mark.parametrize("checksum", CHECKSUMS)
def test_pull_follows_the_chain(run, encoding, checksum):
    assert run.pull(0) == 0
    for version in (1, 2, 3):
        run.write_delta(version, encoding=encoding, checksum=checksum)
    run.write_delta(4, steps=(3, 3))
    assert [run.pull(version) for version in (1, 1, 4, 2)] == [1, 1, 3, 2]
    assert json.loads((run.local / ".weight_sync/state.json").read_text())["version"] == "000002"
    assert (run.local / "config.json").exists() and raw(Checkpoint(run.base).tensors) == raw(weights(0))


def test_a_full_version_restarts_the_chain_and_may_be_deleted(run):
    run.pull(0)
    run.write_full(run.folder(5), weights(5))
    run.write_delta(6)
    assert run.pull(6) == 6 and len(list(run.local.glob("*.safetensors"))) == 1
    shutil.rmtree(run.source)
    run.write_delta(7)
    assert run.pull(7) == 7


def test_a_new_run_does_not_get_the_last_runs_weights(run):
    run.write_delta(1)
    run.pull(1)
    shutil.rmtree(run.source)
    run.write_delta(1, steps=(0, 9))
    assert run.pull(1) == 9 and run.pull(0) == 0


def test_pulls_at_once_apply_a_delta_once(run):
    run.write_delta(1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run.pull, [1] * 4)) == [1] * 4


def rewrite(file, edit):
    file.write_bytes(edit(file.read_bytes()))


def swap(old, new):
    return lambda run: rewrite(run.folder(2) / INDEX, lambda data: data.replace(old, new))


FAULTS = {
    "another base": lambda run: run.write_delta(2, steps=(7, 8)),
    "missing link": lambda run: shutil.rmtree(run.folder(2)),
    "missing file": lambda run: (run.folder(2) / SHARD).unlink(),
    "no index yet": lambda run: (run.folder(2) / INDEX).unlink(),
    "short file": lambda run: rewrite(run.folder(2) / SHARD, lambda data: data[:-9]),
    "short index": lambda run: rewrite(run.folder(2) / INDEX, lambda data: data[:-9]),
    "flipped bit": lambda run: rewrite(run.folder(2) / SHARD, lambda d: d[:-99] + bytes([d[-99] ^ 4]) + d[-98:]),
    "too long": lambda run: run.write_delta(2, edit=lambda data: data * 50),
    "too short": lambda run: run.write_delta(2, edit=lambda data: data[:1]),
    "false count": lambda run: run.write_delta(2, encoding="overwrite", edit=lambda data: b"\xff" * 4 + data[4:]),
    "outside": lambda run: run.write_delta(2, encoding="overwrite", edit=lambda d: d[:4] + b"\xff" * 4 + d[8:]),
    "out of order": swap(b'"000001"', b'"000000"'),
    "unknown encoding": swap(b"xor", b"new"),
    "unknown tensor": swap(b"layer.0", b"layer.9"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_refused_pull_leaves_the_last_version(run, fault):
    for version in (1, 2, 3):
        run.write_delta(version)
    run.pull(1)
    FAULTS[fault](run)
    with pytest.raises(UpdateRefused, match="weight_v000002"):
        run.pull(3)
    assert run.held() == 1
    run.write_delta(2)
    assert run.pull(3) == 3


def test_a_killed_pull_leaves_old_or_new_weights_or_none_that_load(tmp_path):
    outcomes = set()
    for point in itertools.count():
        run = Run(tmp_path / str(point))
        run.write_delta(1)
        run.pull(0)
        if not killed_at(point, pull, run.source, run.local, 1, run.base):
            break
        try:
            outcomes.add(run.held())
        except UpdateRefused:
            outcomes.add(None)
        assert run.pull(1) == 1
    assert outcomes == {0, None, 1}


def test_a_folder_of_other_files_is_never_overwritten(run):
    run.local.mkdir()
    (run.local / "notes.txt").write_text("mine")
    for local in (run.local, run.base):
        with pytest.raises(UpdateRefused, match="holds other files"):
            pull(run.source, local, 0, run.base)
    assert [file.name for file in run.local.iterdir()] == ["notes.txt"]
    with pytest.raises(UpdateRefused, match="target_version"):
        run.pull(-1)
