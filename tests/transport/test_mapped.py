"""Files that change while they are read."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from liveweights import Store, UpdateRefused
from liveweights.core.digest import tensor_digest
from liveweights.gather import gather
from liveweights.transport import disk
from liveweights.transport.mapped import MappedFile

OLD, NEW = ({name: torch.full([1 << 18], value) for name in "abc"} for value in (1.0, 2.0))


def write(file, tensors):
    """In place, as `torch.save` and `cp` do."""
    (save_file if file.suffix == ".safetensors" else torch.save)(tensors, file.with_name("draft"))
    file.write_bytes(file.with_name("draft").read_bytes())


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def file(request, tmp_path):
    write(file := tmp_path / request.param, OLD)
    os.utime(file, (0, 1e9))
    return file


CHANGES = {
    "emptied": (lambda file: os.truncate(file, 0), "was cut short"),
    "halved": (lambda file: os.truncate(file, file.stat().st_size // 2), "was cut short"),
    "rewritten": (lambda file: write(file, NEW), "was written to"),
}
changes = pytest.mark.parametrize(("change", "words"), CHANGES.values(), ids=CHANGES)


@changes
def test_a_ranks_buckets_end_in_a_refusal(file, change, words):
    feed = disk.receive(file.parent)
    with pytest.raises(UpdateRefused, match=f"{file.name} {words}"):
        for bucket in feed.buckets:
            change(file)
            assert len([tensor_digest("", piece.data) for piece in bucket]) == 3


@changes
def test_a_change_after_the_last_bucket_is_found_by_confirm(file, change, words):
    feed = disk.receive(file.parent)
    (bucket,) = feed.buckets
    feed.confirm()
    change(file)
    assert sum(piece.data.sum() for piece in bucket) != 3 << 18
    with pytest.raises(UpdateRefused, match=f"{file.name} {words}"):
        feed.confirm()


@changes
def test_a_trainer_commits_nothing(file, change, words):
    def deliver(_, tensors):
        change(file)
        assert len([tensor.sum() for _, tensor in tensors]) == 3
        pytest.fail("the stream ended cleanly")

    with pytest.raises(UpdateRefused, match=f"{file.name} {words}"):
        gather(file.parent, deliver)


def test_a_store_gains_no_version(file, tmp_path):
    store = Store(tmp_path / "store")
    with pytest.raises(UpdateRefused, match=f"{file.name} was cut short"):
        store.publish(file.parent, "1", keep=lambda _: not os.truncate(file, 0))
    assert store.versions() == []


def test_a_failed_read_is_refused_though_the_file_looks_the_same(file):
    mapped, size = MappedFile(file), file.stat().st_size
    os.truncate(file, 0)
    assert not mapped.tensors["c"].any()
    os.truncate(file, size)
    os.utime(file, (0, 1e9))
    with pytest.raises(UpdateRefused, match="or its disk failed"):
        mapped.confirm()


def test_a_file_may_be_deleted_or_replaced_and_nothing_stays_open(file):
    before = set(os.listdir("/proc/self/fd"))
    checkpoint = disk.Checkpoint(file.parent)
    write(other := file.with_stem("other"), NEW)
    other.rename(file)
    torch.testing.assert_close(checkpoint.tensors, OLD, rtol=0, atol=0)
    checkpoint.confirm()
    del checkpoint
    assert set(os.listdir("/proc/self/fd")) <= before


OTHER_SIGBUS = """
import faulthandler, mmap, os, pathlib, signal, sys
from liveweights.transport.mapped import MappedFile

def child(how):
    watched = MappedFile(pathlib.Path(sys.argv[1]))
    if "faulthandler" in how:  # As a scheduler does. It takes the handler's place, and hands back to it.
        faulthandler.enable()
        again = MappedFile(watched.path)
    if "kill" in how:
        signal.raise_signal(signal.SIGBUS)
    else:
        os.ftruncate(memory := os.memfd_create("other"), 4096)
        other = mmap.mmap(memory, 4096)
        os.ftruncate(memory, 0)
        other[0]

for how in ("fault", "kill", "fault faulthandler", "kill faulthandler"):
    if not os.fork():
        signal.alarm(60)
        child(how)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_any_other_sigbus_still_ends_the_process(tmp_path):
    save_file(OLD, file := tmp_path / "model.safetensors")
    ended = subprocess.run([sys.executable, "-c", OTHER_SIGBUS, file], capture_output=True, text=True, timeout=240)
    assert ended.stdout.split() == [str(-signal.SIGBUS)] * 4, ended.stderr
    assert ended.stderr.count("Fatal Python error: Bus error") == 2


def test_safetensors_are_read_as_the_library_reads_them(tmp_path):
    dtypes = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    dtypes += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    bits = torch.randint(2, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in dtypes.split()}
    tensors |= {"scalar é": torch.tensor(3.0), "empty": torch.empty(0, 4)}
    save_file(tensors, file := tmp_path / "model.safetensors", {"format": "pt"})
    ours, theirs = (
        {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for name, t in loaded.items()}
        for loaded in (MappedFile(file).tensors, load_file(file))
    )
    assert ours == theirs


def by_hand(file, header, data):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + 1)  # Early writers did not align the data.
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return file


def test_unaligned_data(tmp_path):
    values, header = torch.arange(100.0), {"w": {"dtype": "F32", "shape": [100], "data_offsets": [0, 400]}}
    found = MappedFile(by_hand(tmp_path / "a.safetensors", header, values.numpy().tobytes())).tensors["w"]
    assert torch.equal(found, values) and tensor_digest("w", found) == tensor_digest("w", values)


@pytest.mark.parametrize(
    "wrong",
    [
        {"shape": [3]},
        {"shape": [-2, -1]},
        {"shape": [2**62, 2**62]},
        {"shape": [1], "data_offsets": [0, 4]},
        {"shape": [1], "data_offsets": [4, 8]},
        {"shape": [3], "data_offsets": [0, 12]},
        {"dtype": "F31"},
        {"data_offsets": None},
    ],
    ids=str,
)
def test_a_header_that_does_not_fit_its_data_is_refused(tmp_path, wrong):
    header = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | wrong}
    with pytest.raises(UpdateRefused, match=r"a\.safetensors is cut short or is not"):
        MappedFile(by_hand(tmp_path / "a.safetensors", header, bytes(8)))
