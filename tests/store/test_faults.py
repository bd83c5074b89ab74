import itertools
import json
import os
import re
import resource
import shutil
import signal

import pytest
import torch

from liveweights.errors import Conflict, UpdateRefused
from liveweights.store import Store, writer
from liveweights.store.backend import Backend
from tests.store.kill import killed_at
from tests.store.weights import fill, follow, holds, labels, raw, weights

HARMS = {
    "flip first": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "flip middle": lambda data: (int.from_bytes(data) ^ 1 << 4 * len(data)).to_bytes(len(data)),
    "flip last": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "short": lambda data: data[:-1],
    "empty": lambda data: b"",
}


def folder_of(root, number):
    return root / "data" / json.loads((root / f"log/{number:010d}.json").read_text())["body"]["folder"]


@pytest.mark.parametrize("harm", [*HARMS, "missing"])
def test_damage_to_any_file_is_refused_by_name(tmp_path, harm):
    root = tmp_path / "store"
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    store = Store(root)
    for step in range(3):
        store.publish(weights(step) | {"step": torch.tensor(0)}, step, files=tmp_path)
    files = [file for file in root.rglob("*") if file.is_file()]
    assert len(files) == 10
    for file in files:
        if harm == "missing" and file.name == "0000000003.json":
            continue  # That is a store of two versions.
        data = file.read_bytes()
        file.unlink() if harm == "missing" else file.write_bytes(HARMS[harm](data))
        with pytest.raises(UpdateRefused, match=re.escape(str(file))) as refusal:
            Store(root).export("2", tmp_path / "out")
        assert refusal.value.kind == "store"
        assert str(file) in "".join(store.verify())
        assert {path.name for path in tmp_path.iterdir()} == {"store", "config.json"}
        file.write_bytes(data)
    assert store.verify() == []


def test_a_damaged_delta_spares_other_chains_and_the_next_publish(tmp_path):
    store = fill(Store(tmp_path), range(3))
    (folder_of(tmp_path, 2) / "deltas.bin").write_bytes(b"short")
    with pytest.raises(UpdateRefused, match=r"deltas\.bin, of version '1'"):
        list(store.changes("0", "2"))
    assert Store(tmp_path).publish(weights(3), "3").keyframe
    assert [problem[:11] for problem in store.verify()] == ["Version '1'", "Version '2'"]
    assert raw(store.load("0")) == raw(weights(0)) and store.verify("3") == []


def test_verify_reads_both_forms_of_a_keyframe(tmp_path):
    store = fill(Store(tmp_path, keyframe_every=1), range(2))
    for name in ("deltas.bin", "model.safetensors"):
        file = folder_of(tmp_path, 2) / name
        data = file.read_bytes()
        file.write_bytes(HARMS["flip middle"](data))
        assert str(file) in store.verify()[0] and str(file) in store.verify("1")[0]
        file.write_bytes(data)


def test_a_damaged_record_is_told_and_can_be_left_behind(tmp_path):
    store = fill(Store(tmp_path), range(3))
    (tmp_path / "log/0000000003.json").write_bytes(b"{")
    with pytest.raises(UpdateRefused, match=r"0000000003\.json is damaged"):
        store.versions()
    assert labels(fill(store, [3])) == ["0", "1", "3"]
    store.prune(keep=1, abandoned_after=0)
    assert holds(store, [3]) and len(list(tmp_path.glob("data/*"))) == 3


def test_prune_leaves_a_broken_chain_alone(tmp_path):
    store = fill(Store(tmp_path), range(4))
    (tmp_path / "log/0000000002.json").rename(tmp_path / "aside")
    with pytest.raises(UpdateRefused, match="lacks a link"):
        store.prune(keep=1, abandoned_after=0)
    (tmp_path / "aside").rename(tmp_path / "log/0000000002.json")
    assert holds(store, range(4))


def test_a_newer_format_stops_readers_and_writers(tmp_path):
    store = fill(Store(tmp_path), [0])
    (tmp_path / "log/0000000002.json").write_text('{"format": 2, "unheard": "of"}')
    for call in (store.versions, store.verify, lambda: store.prune(1), lambda: fill(store, [1])):
        with pytest.raises(UpdateRefused, match=r"0000000002\.json has store format 2"):
            call()


@pytest.mark.parametrize("keyframe_every", [1, 20])
def test_a_writer_killed_at_any_point(tmp_path, keyframe_every):
    outcomes = set()
    for point in itertools.count():
        root = tmp_path / str(point)
        store, state = fill(Store(root, keyframe_every=keyframe_every), range(2)), weights(2)
        if not killed_at(point, store.publish, state, "2"):
            break
        store = Store(root)
        outcomes.add(count := len(store.versions()))
        assert holds(fill(store, range(count, 4)), range(4))
        store.prune(keep=4)
        assert len(list(root.glob("data/*"))) >= 4
        store.prune(keep=4, abandoned_after=0)
        assert holds(store, range(4)) and len(list(root.glob("data/*"))) == 4
    assert outcomes == {2, 3}


def test_a_prune_killed_at_any_point(tmp_path):
    for point in itertools.count():
        store = fill(Store(tmp_path / str(point), keyframe_every=2), range(4))
        if not killed_at(point, store.prune, 1):
            break
        assert store.verify() == [] and labels(store)[-1] == "3"
        store.prune(1)
        assert holds(store, [3]) and len(list(tmp_path.glob(f"{point}/data/*"))) == 2
    assert point > 6


def test_a_write_that_runs_out_of_room(tmp_path):
    store = fill(Store(tmp_path), range(2))
    before, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UpdateRefused, match=r"model\.safetensors.*too large"):
            store.publish(weights(2), "2", keyframe=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.rglob("*")) == before
    assert holds(fill(store, [3]), [0, 1, 3])


def test_a_disk_that_fills_at_any_point(tmp_path, monkeypatch):
    for point in itertools.count():
        store, calls = fill(Store(tmp_path / str(point)), range(2)), itertools.count(-point)

        def fsync(descriptor, calls=calls):
            if next(calls) >= 0:
                raise OSError(28, os.strerror(28))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                fill(store, [2])
                break
            except UpdateRefused as error:
                assert "No space left" in str(error)
        count = len(store.versions())
        assert len(list(tmp_path.glob(f"{point}/data/*"))) == count
        assert holds(fill(store, [3]), [*range(count), 3])
    assert point > 4


def test_a_source_that_fails_half_way_does_not_spoil_the_next_delta(tmp_path):
    def failing():
        yield "layer.0.weight", weights(5)["layer.0.weight"]
        raise RuntimeError("out of memory")

    store = fill(Store(tmp_path), [0])
    with pytest.raises(RuntimeError, match="out of memory"):
        store.publish(failing(), "1")
    assert holds(fill(store, [1]), [0, 1])


def cut_in(monkeypatch, owner, method, action):
    """Run `action` just before the next call of a method."""
    original = getattr(owner, method)

    def once(*arguments):
        monkeypatch.setattr(owner, method, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, method, once)


@pytest.mark.parametrize(("owner", "method"), [(writer.Writer, "commit"), (Backend, "create")])
def test_a_writer_whose_base_is_pruned_is_told(tmp_path, monkeypatch, owner, method):
    slow, other = fill(Store(tmp_path), [0]), Store(tmp_path, keyframe_every=1)
    cut_in(monkeypatch, owner, method, lambda: fill(other, [5, 6]).prune(1))
    with pytest.raises(Conflict, match="pruned"):
        fill(slow, [1])
    assert holds(fill(slow, [1]), [6, 1])


def begin_again(root, steps):
    shutil.rmtree(root)
    return fill(Store(root), steps)


def test_deltas_never_start_from_a_version_of_a_store_that_was_begun_again(tmp_path, monkeypatch):
    slow = fill(Store(tmp_path), [0])
    cut_in(monkeypatch, writer.Writer, "commit", lambda: begin_again(tmp_path, [5]))
    with pytest.raises(Conflict, match="pruned"):
        fill(slow, [1])
    cut_in(monkeypatch, writer.Writer, "commit", lambda: begin_again(tmp_path, [7]))
    slow.publish(weights(1), "1", keyframe=True)
    assert slow.changes("7", "1") is None and holds(slow, [7, 1])
    assert raw(follow(weights(1), fill(slow, [2]).changes("1", "2"))) == raw(weights(2))


def test_a_reader_never_keeps_records_of_two_stores(tmp_path, monkeypatch):
    reader = fill(Store(tmp_path), [0])
    fill(Store(tmp_path), [1])
    read_many = Backend.read_many

    def then_begin_again(self, paths):
        monkeypatch.setattr(Backend, "read_many", read_many)
        contents = read_many(self, paths)
        begin_again(tmp_path, [5, 6])
        return contents

    monkeypatch.setattr(Backend, "read_many", then_begin_again)
    reader.versions()
    assert labels(reader) == ["5", "6"]


def test_a_pin_does_not_pass_to_a_store_that_was_begun_again(tmp_path, monkeypatch):
    store = fill(Store(tmp_path), [0])
    cut_in(monkeypatch, Backend, "write", lambda: begin_again(tmp_path, [5]))
    with pytest.raises(Conflict, match="pruned"):
        store.pin("0")
    assert [version.pinned for version in store.versions()] == [False]


def test_a_pin_that_crosses_a_prune_holds_or_is_told(tmp_path, monkeypatch):
    store = fill(Store(tmp_path, keyframe_every=1), range(3))
    cut_in(monkeypatch, Backend, "write", lambda: Store(tmp_path).prune(2))
    with pytest.raises(Conflict, match="pruned"):
        store.pin("0")
    cut_in(monkeypatch, Backend, "write", lambda: Store(tmp_path).pin("1"))
    assert store.prune(1) == [] and holds(store, [1, 2])


@pytest.mark.parametrize(
    ("state", "label", "options", "message"),
    [
        (weights(1), "0", {}, "already has a version '0'"),
        *[(weights(1), label, {}, "A label is text") for label in ("", "x" * 257, "\ud800", None)],
        (weights(1), "1", {"dtype": torch.int8}, "float dtype"),
        (weights(1), "1", {"dtype": "bfloat16"}, "float dtype"),
        ({}, "1", {}, "no tensors"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "1", {}, "safetensors cannot hold"),
        ({"__metadata__": torch.ones(2)}, "1", {}, "reserves"),
    ],
)
def test_a_refused_publish_leaves_nothing(tmp_path, state, label, options, message):
    store = fill(Store(tmp_path), [0])
    with pytest.raises(UpdateRefused, match=message):
        store.publish(state, label, **options)
    assert holds(store, [0]) and len(list(tmp_path.glob("data/*"))) == 1


def test_places_that_are_no_store(tmp_path, s3_options):
    (tmp_path / "file").touch()
    for place in [("",), ("nonsense://x",), (tmp_path / "file",), ("s3://weights/x", s3_options | {"secret": "no"})]:
        with pytest.raises(UpdateRefused):
            Store(*place).versions()
