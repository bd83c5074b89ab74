import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from liveweights.core.digest import tensor_digest, total
from liveweights.core.tensors import Patch, Spec
from liveweights.errors import Conflict, UpdateRefused
from liveweights.store import Store, writer
from liveweights.store.backend import Backend
from tests.store.weights import fill, follow, holds, labels, raw, weights


def test_versions_come_back_bit_for_bit(open_store):
    assert open_store().versions() == []
    fill(open_store(keyframe_every=3), range(2))
    store = fill(open_store(keyframe_every=3), range(2, 5))
    assert holds(open_store(), range(5))
    versions = store.versions()
    assert [version.keyframe for version in versions] == [True, False, False, True, False]
    assert versions[0].changed == 1 and 0.008 < versions[1].changed < 0.012
    assert versions[1].size < versions[0].size / 50
    assert pickle.loads(pickle.dumps(versions)) == versions
    assert store.specs("4") == {name: Spec.of(tensor) for name, tensor in weights(4).items()}
    assert store.digests("4") == {name: tensor_digest(name, tensor) for name, tensor in weights(4).items()}
    assert versions[4].digest == total(store.digests("4").values())


def test_changes_lead_through_keyframes(open_store):
    store = fill(open_store(keyframe_every=2), range(4))
    for base, target in [(0, 1), (1, 2), (0, 3), (2, 2)]:
        assert raw(follow(weights(base), store.changes(str(base), str(target)))) == raw(weights(target))
    kinds = {change.name: isinstance(change, Patch) for change in store.changes("1", "2")}
    assert kinds == {"layer.0.weight": True, "layer.2.weight": True, "step": False}
    assert store.changes("3", "1") is None and store.changes("unknown", "1") is None


def test_prune_keeps_the_last_and_the_pinned(open_store):
    store = fill(open_store(keyframe_every=3), range(8))
    store.pin("1")
    assert store.prune(keep=1) == ["0", "2", "3", "4", "5", "6"]
    assert holds(open_store(), [1, 7])
    assert [version.pinned for version in store.versions()] == [True, False]
    assert raw(follow(weights(6), store.changes("6", "7"))) == raw(weights(7))
    with pytest.raises(UpdateRefused, match="no version '6'"):
        store.load("6")
    store.unpin("1")
    fill(store, [8, 9, 3]).prune(keep=2)
    assert holds(open_store(), [9, 3])
    assert len([name for name in store._backend.names("data") if store._backend.names(f"data/{name}")]) == 2


def test_labels_are_only_text(open_store, tmp_path):
    odd = ["9", "10", "../x", "step 7/a", "/", ".", "a\nb\0", "[bold]*", "é雪", "A", "a", "x" * 256]
    store = open_store()
    for step, label in enumerate(odd):
        store.publish({"step": torch.tensor(step)}, label)
    assert labels(open_store()) == odd
    assert [store.load(label)["step"].item() for label in odd] == list(range(len(odd)))
    assert {path.name for path in tmp_path.iterdir()} <= {"run [1]"}


@pytest.mark.parametrize("same_label", [True, False])
def test_two_writers(open_store, same_label, monkeypatch):
    fill(open_store(), [0])
    # Both have chosen the same number before either writes its record.
    barrier, create = Barrier(2, timeout=30), Backend.create

    def together(self, path, *rest):
        if path.endswith("2.json"):
            barrier.wait()
        return create(self, path, *rest)

    monkeypatch.setattr(Backend, "create", together)
    with ThreadPoolExecutor(2) as pool:
        tries = {step: pool.submit(open_store().publish, weights(step), "x" if same_label else step) for step in (1, 2)}
    store = open_store()
    winners = [step for step, attempt in tries.items() if not isinstance(attempt.exception(), Conflict)]
    for step in winners:
        assert raw(store.load(tries[step].result().label)) == raw(weights(step))
    assert len(winners) == len(store.versions()) - 1 == (1 if same_label else 2)
    assert store.verify() == []


@settings(deadline=None, derandomize=True, database=None, max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(["publish", "publish", "pin", "prune"]), st.integers(1, 4)), max_size=16))
def test_no_history_breaks_a_kept_version(tmp_path_factory, history):
    store = fill(Store(tmp_path_factory.mktemp("store"), keyframe_every=3), [0])
    kept, pinned = [0], set()
    for action, number in history:
        if action == "publish":
            kept.append(kept[-1] + 1)
            fill(store, kept[-1:])
        elif action == "pin":
            pinned.add(step := kept[number % len(kept)])
            store.pin(str(step))
        else:
            store.prune(number)
            kept = sorted({*kept[-number:], *pinned})
    assert holds(store, kept)


def test_25_versions_take_under_4_copies_and_keyframes_are_safetensors(tmp_path):
    fill(Store(tmp_path), range(25))
    model = sum(tensor.nbytes for tensor in weights(0).values())
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 4 * model
    folder = json.loads((tmp_path / "log/0000000021.json").read_text())["body"]["folder"]
    assert raw(safetensors.torch.load_file(tmp_path / "data" / folder / "model.safetensors")) == raw(weights(20))


def test_another_layout_or_a_large_change_makes_a_keyframe(tmp_path):
    store, first = Store(tmp_path), weights(0)
    states = [
        first,
        first | {"more": torch.ones(3)},
        first,
        first | {"mask": torch.ones(8)},
        first,
        {name: tensor * 2 if "layer" in name else tensor for name, tensor in first.items()},
    ]
    for label, state in enumerate(states):
        assert store.publish(state, label).keyframe
        assert raw(store.load(label)) == raw(state)
    assert all(store.changes(str(label), str(label + 1)) is None for label in range(4))
    assert raw(follow(weights(0), store.changes("4", "5"))) == raw(states[5])
    assert store.verify() == []


def test_the_trainers_tensors_are_neither_kept_nor_written(tmp_path):
    store, master = Store(tmp_path), torch.randn(64, 64).t()
    for label in "ab":
        master[0, 0] += 1
        before = master.clone()
        version = store.publish(iter([("w", master), ("n", torch.tensor(3))]), label, dtype=torch.bfloat16)
        assert torch.equal(master, before)
        assert raw(store.load(label)) == raw({"w": master.bfloat16(), "n": torch.tensor(3)})
    assert not version.keyframe


def test_polling_reads_only_what_is_new_and_sees_a_store_begun_again(tmp_path, monkeypatch):
    follower = Store(tmp_path / "s")
    fill(Store(tmp_path / "s"), range(6))
    follower.versions()
    reads, read_many = [], Backend.read_many
    monkeypatch.setattr(Backend, "read_many", lambda self, paths: reads.extend(paths) or read_many(self, paths))
    assert len(follower.versions()) == 6 and len(reads) == 1
    shutil.rmtree(tmp_path / "s")
    fill(Store(tmp_path / "s"), [7, 8])
    assert labels(follower) == ["7", "8"]


def test_export_loads_in_transformers(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.models import make_checkpoint, make_model

    monkeypatch.setattr(writer, "SHARD_BYTES", 60_000)
    source = make_checkpoint(tmp_path / "source", "qwen3", seed=0)
    (source / "trainer_state.json").write_text("{}")
    store, model = Store(tmp_path / "store"), make_model("qwen3", seed=1, dtype=torch.float32)
    store.publish(source, "0")
    store.publish(model, "1", dtype=torch.bfloat16)
    folder = store.export("1", tmp_path / "out")
    assert (folder / "model.safetensors.index.json").exists() and not (folder / "trainer_state.json").exists()
    assert raw(AutoModelForCausalLM.from_pretrained(folder).state_dict()) == raw(model.bfloat16().state_dict())
    assert AutoTokenizer.from_pretrained(folder).encode("hi") == AutoTokenizer.from_pretrained(source).encode("hi")
    with pytest.raises(UpdateRefused, match="not an empty folder"):
        store.export("0", folder)


@pytest.mark.filterwarnings("ignore:.*single process")
def test_import_dcp(tmp_path):
    store, state, moments = Store(tmp_path / "store"), weights(1), {"state": {"w": {"exp_avg": torch.ones(2)}}}
    layouts = [state, {"app": {"model": state, "optim": moments}}, state | {"optimizer": moments, "epoch": 3}]
    for label, layout in enumerate(layouts):
        dcp.save(layout, checkpoint_id=tmp_path / str(label), no_dist=True)
        store.import_dcp(tmp_path / str(label), label)
        assert raw(store.load(label)) == raw(state)
    dcp.save({"actor": state, "critic": weights(0)}, checkpoint_id=tmp_path / "two", no_dist=True)
    with pytest.raises(UpdateRefused, match=r"'actor\.', 'critic\.'"):
        store.import_dcp(tmp_path / "two", "x")
    store.import_dcp(tmp_path / "two", "actor", prefix="actor")
    assert raw(store.load("actor")) == raw(state)
    next((tmp_path / "two").glob("*.distcp")).write_bytes(b"short")
    with pytest.raises(UpdateRefused, match="damaged or incomplete"):
        store.import_dcp(tmp_path / "two", "x", prefix="actor")
    with pytest.raises(UpdateRefused, match="not a torch distributed checkpoint"):
        store.import_dcp(tmp_path, "x")


def test_one_tensor_under_two_names_keeps_both_unless_it_is_a_tied_head(tmp_path):
    tensor, store = torch.ones(4), Store(tmp_path)
    store.publish({"a": tensor, "b": tensor, "lm_head.weight": tensor}, version="1")
    assert list(store.load("1")) == ["a", "b"]
