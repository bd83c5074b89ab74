"""Files as users have them, read by a publisher and by the server itself."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from liveweights import Publisher, UpdateRefused
from liveweights.core.tensors import Spec
from liveweights.errors import from_status
from liveweights.transport import disk
from liveweights.transport.disk import Checkpoint
from tests import toy
from tests.standin import StandIn

A, B = toy.weights(0), toy.weights(1)
SINGLE, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "model-00002-of-00003.safetensors"
BIN = "pytorch_model.bin"


@pytest.fixture(scope="module")
def standin():
    with StandIn() as server, Publisher(server.url) as publisher:
        yield server, publisher


@pytest.fixture(params=["publisher", "server"])
def load(request, standin):
    """Returns the token that is served afterwards. A refusal must leave the old one."""
    server, publisher = standin
    publisher.publish(A)

    def load(path):
        try:
            if request.param == "publisher":
                publisher.publish(path)
            elif (reply := server.post("/publish_weights", {"source": {"type": "disk", "path": str(path)}})).is_error:
                raise from_status(reply.status_code, reply.json()["message"], reply.json()["kind"])
        except UpdateRefused as error:
            assert (server.token(), error.kind != "internal") == (toy.token(A), True)
            raise
        return server.token()

    return load


@pytest.fixture
def folder(tmp_path):
    """In three shards, in a folder with an awkward name."""
    folder = tmp_path / "my run [lr=1e-6] é" / "checkpoint-500"
    folder.mkdir(parents=True)
    return shard(folder)


def shard(folder, stem="model", suffix="safetensors", save=save_file, weights=B, count=3, indexed=True):
    files = {name: f"{stem}-0000{index % count + 1}-of-0000{count}.{suffix}" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save({name: weights[name] for name in weights if files[name] == file}, folder / file)
    if indexed:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return folder


def emptied(folder):
    for file in folder.iterdir():
        file.unlink()
    return folder


def as_a_trainer_leaves_it(folder):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "optimizer.bin"):
        torch.save({"state": {0: {"exp_avg": torch.ones(2)}}}, folder / name)


def in_the_hub_cache(folder):
    snapshot = folder / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    (folder / "blobs").mkdir()
    for index, file in enumerate(sorted(folder.glob("model*"))):
        file.rename(folder / "blobs" / str(index))
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    return snapshot


def saved_on_windows(encoding):
    def change(folder):
        (folder / INDEX).write_text((folder / INDEX).read_text(), encoding, newline="\r\n")

    return change


def copied_from_a_mac_without_its_index(folder):
    (folder / INDEX).unlink()
    (folder / f"._{SHARD}").write_bytes(b"\0\5\26\7")


def saved_again_as_one_file(folder):
    for file in folder.glob("*.safetensors"):
        file.unlink()
    save_file(B, folder / SINGLE)


def beside_an_old_single_file(folder):
    save_file(A, folder / SINGLE)


def a_bin(weights):
    return lambda folder: torch.save(weights, folder / BIN)


def an_adapter(b=1.0):
    factors = {
        f"base_model.{toy.Q}.lora_A.weight": torch.ones(2),
        f"base_model.{toy.Q}.lora_B.weight": torch.ones(2) * b,
    }
    return lambda folder: save_file(factors, folder / "adapter_model.safetensors")


def two_shards(weights):
    return lambda folder: shard(folder, weights=weights, count=2, indexed=False)


def dated(save, seconds):
    """A second save, so many seconds after what the folder holds."""

    def change(folder):
        before = set(folder.iterdir())
        save(folder)
        for file in folder.iterdir():
            os.utime(file, (0, 1e9 + seconds * (file not in before)))
        return folder

    return change


GOOD = {
    "beside an older bin": dated(a_bin(A), -60),
    "beside older shards": dated(two_shards(A), -60),
    "merged after its adapter": dated(an_adapter(), -60),
    "beside an untrained adapter": dated(an_adapter(b=0.0), 60),
    "the same as a bin": dated(a_bin(B | {toy.HEAD: B[toy.EMBEDDING]}), 60),
    "the same as a bin in fp32": dated(a_bin({n: t.float() * (1 + 2**-10) for n, t in B.items()}), 60),
    "the same as a bin in fp16": dated(a_bin({n: (t.float() * (1 + 2**-9.1)).half() for n, t in B.items()}), 60),
    "the same in other shards": dated(two_shards(B), 60),
    "beside a bin that git did not fetch": dated(lambda f: (f / BIN).write_text("version https://git-lfs"), 60),
    "beside a variant": dated(lambda f: save_file(A, f / "model.fp16.safetensors"), 60),
    "the older save by name": lambda folder: dated(a_bin(A), 60)(folder) / INDEX,
    "the newer save by name": lambda folder: dated(a_bin(B), 60)(shard(folder, weights=A)) / BIN,
    "shards": lambda folder: None,
    "a trailing slash": lambda folder: f"{folder}/",
    "a relative path": os.path.relpath,
    "a trainer's folder": as_a_trainer_leaves_it,
    "the hub cache": in_the_hub_cache,
    "BOM and CRLF": saved_on_windows("utf-8-sig"),
    "UTF-16": saved_on_windows("utf-16"),
    "a Mac's copy": copied_from_a_mac_without_its_index,
    "an old index": saved_again_as_one_file,
    "the index by name": lambda folder: beside_an_old_single_file(folder) or folder / INDEX,
    "the file by name": lambda folder: saved_again_as_one_file(folder) or folder / SINGLE,
    "beside an adapter": lambda folder: save_file({"lora_A": torch.ones(1)}, folder / "adapter_model.safetensors"),
    "beside a consolidated copy": lambda folder: save_file(A, folder / "consolidated.safetensors"),
    "bin shards": lambda folder: shard(emptied(folder), "pytorch_model", "bin", torch.save),
    "a bin with its tied head": lambda folder: torch.save(
        B | {toy.HEAD: B[toy.EMBEDDING]}, emptied(folder) / "pytorch_model.bin"
    ),
}


@pytest.mark.parametrize("change", GOOD.values(), ids=GOOD)
def test_these_work(load, folder, change):
    assert load(change(folder) or folder) == toy.token(B)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_any_float_is_served_in_the_models_dtype(load, tmp_path, dtype):
    save_file(stored := toy.weights(1, dtype=dtype), tmp_path / SINGLE)
    assert load(tmp_path) == toy.token({name: tensor.bfloat16() for name, tensor in stored.items()})


def does(action):
    """For a change that leaves the path as it is."""
    return lambda folder: (action(folder), folder)[1]


ONE_STEP = B | {toy.Q: B[toy.Q].flatten().index_fill(0, torch.tensor(77), 9.0).view_as(B[toy.Q])}
TWO_SAVES = {
    "an adapter": (an_adapter(), "adapter_model.safetensors"),
    "a bin": (a_bin(A), BIN),
    "a bin with one other value": (a_bin(ONE_STEP), BIN),
    "a bin with another shape": (a_bin(B | {toy.Q: B[toy.Q][1:]}), BIN),
    "a bin from DDP in fp32": (a_bin({f"module.{name}": tensor.float() for name, tensor in A.items()}), BIN),
    "bin shards": (lambda f: shard(f, "pytorch_model", "bin", torch.save, A), "pytorch_model-00001-of-00003.bin"),
    "shards with no index": (two_shards(A), "model-00001-of-00002.safetensors"),
    "a save that stopped": (lambda f: save_file({toy.Q: A[toy.Q]}, f / "model-1-of-9.safetensors"), "model-1-of-9"),
}


@pytest.mark.parametrize("seconds", [0, 60], ids=["as old", "newer"])
@pytest.mark.parametrize("first", [INDEX, SINGLE])
@pytest.mark.parametrize(("save", "second"), TWO_SAVES.values(), ids=TWO_SAVES)
def test_a_folder_with_two_saves_is_refused_with_both_named(load, folder, save, second, first, seconds):
    if first == SINGLE:
        save_file(B, emptied(folder) / SINGLE)
    with pytest.raises(UpdateRefused) as raised:
        load(dated(save, seconds)(folder))
    assert raised.value.kind == "file" and f"{first} " in str(raised.value) and second in str(raised.value)
    assert disk.read_specs(folder) == {name: Spec.of(tensor) for name, tensor in B.items()}


def test_large_saves_are_compared_by_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_COMPARED_ELEMENTS", 0)
    old = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_file({"w": old}, tmp_path / SINGLE)
    assert torch.equal(Checkpoint(dated(a_bin({"w": old}), 60)(tmp_path)).tensors["w"], old)
    new = old.clone()
    new.view(-1)[50::101] += 1  # As in an RL step, 1% of the values change.
    torch.save({"w": new}, tmp_path / BIN)
    with pytest.raises(UpdateRefused, match="two ways"):
        Checkpoint(tmp_path)


BAD = {
    "a mistyped path": (lambda folder: folder / "nowhere", "nowhere: no such folder"),
    "the run's folder": (lambda folder: folder.parent, "These folders in it do: checkpoint-500."),
    "the hub cache's top": (does(in_the_hub_cache), "These folders in it do: snapshots/0123abc."),
    "an empty folder": (emptied, "holds no *.safetensors"),
    "only an adapter": (does(lambda f: (emptied(f) / "adapter_model.safetensors").touch()), "merge_and_unload()"),
    "two saves": (does(beside_an_old_single_file), "holds both model.safetensors and shards"),
    "a missing shard": (does(lambda f: (f / SHARD).unlink()), f"shards that are missing: {SHARD}"),
    "a missing shard and index": (does(lambda f: [(f / n).unlink() for n in (SHARD, INDEX)]), "tensors are missing"),
    "a shard cut short": (does(lambda f: os.truncate(f / SHARD, 5000)), f"{SHARD} is cut short"),
    "an empty shard": (does(lambda f: os.truncate(f / SHARD, 0)), f"{SHARD} is cut short"),
    "a shard copied twice": (
        does(lambda f: (shutil.copy(f / SHARD, f / f"copy of {SHARD}"), (f / INDEX).unlink())),
        "another file in the folder also holds",
    ),
    "a broken link": (does(lambda f: (emptied(f) / SINGLE).symlink_to("blob")), "blob, which is gone"),
    "an index cut short": (does(lambda f: os.truncate(f / INDEX, 100)), f"{INDEX}: expected JSON"),
    "an empty index": (does(lambda f: (f / INDEX).write_text('{"weight_map": {}}')), "weight_map is empty"),
    "a pickled object": (
        does(lambda f: torch.save({toy.Q: shutil.which}, emptied(f) / "pytorch_model.bin")),
        "not a file of plain tensors",
    ),
}


@pytest.mark.parametrize(("change", "words"), BAD.values(), ids=BAD)
def test_these_are_refused_with_their_cause(load, folder, change, words):
    with pytest.raises(UpdateRefused) as raised:
        load(change(folder))
    assert words in str(raised.value)


@pytest.mark.parametrize("spelling", ["{}", "http://{}/", "http://{}/v1", "{}/v1/", " http://{}\n"])
def test_urls_as_they_are_typed(standin, spelling):
    server, _ = standin
    with Publisher(spelling.format(server.url.removeprefix("http://"))) as publisher:
        publisher.publish(B, spelling)
    assert server.status()["version"] == spelling


@pytest.mark.parametrize("size", ["1KB", "100KB", "5GB"])
def test_what_save_pretrained_writes_over_an_earlier_save(tmp_path, size):
    from tests.models import make_model

    make_model("llama", 0).save_pretrained(tmp_path, max_shard_size="30KB")
    model = make_model("llama", 1)
    model.save_pretrained(tmp_path, max_shard_size=size)
    torch.testing.assert_close(Checkpoint(tmp_path).tensors, dict(model.state_dict()), rtol=0, atol=0)
