"""The stock methods of `sglang.Engine`, and its saves. One engine runs in a process of its own, for all these tests."""

import contextlib
import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import redis
import safetensors.torch
import torch

from liveweights.transport.ports import reserve_port
from tests.server.harness import DRAFT_CONFIG, NORM, Server, run_with_sglang, standalone_draft
from tests.server.senders import HOST
from tests.server.stock import accepted, connect, differing
from tests.waiting import until


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    reservation = reserve_port()
    port = reservation.getsockname()[1]
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--loglevel", "warning"]
    folder = tmp_path_factory.mktemp("redis")
    with reservation, subprocess.Popen(command, cwd=folder) as process, redis.Redis(HOST, port) as client:

        def answers():
            assert process.poll() is None
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()

        try:
            until(answers)
            yield SimpleNamespace(url=f"redis://{HOST}:{port}", client=client)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def run(a, b, draft_a, make_version, database, tmp_path_factory):
    draft_b, out = make_version("draft-b", "llama", 4, **DRAFT_CONFIG), tmp_path_factory.mktemp("engine")
    arguments = [a.path, b.path, draft_a.path, draft_b.path, out, database.url]
    env = {"TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = run_with_sglang("-m", "tests.server.drive_engine", *arguments, env=env)
    assert result.returncode == 0, result.stdout[-6000:]
    return SimpleNamespace(**json.loads((out / "seen.json").read_text()), out=out, draft=draft_b)


@pytest.mark.parametrize("way", ["plain", "wrapped", "flattened", "transaction", "broadcast", "ipc", "disk", "draft"])
def test_each_method_updates_the_weights(run, way):
    assert run.updates[way] == [True, []]


def test_refusals_and_reading(run, b):
    success, message = run.bad_tensor
    assert not success and NORM in message
    assert "policy.norm" in run.bad_name
    assert run.norm == b.tensors[NORM][:5].float().tolist()


def test_a_save_that_would_lose_weights_is_refused(run):
    assert len(run.bad_saves) == 5
    for word, message in run.bad_saves.items():
        assert word in message
    assert not (run.out / "garbage").exists()


@pytest.mark.parametrize(("role", "folder"), [("target", "sharded"), ("draft", "sharded/draft")])
def test_both_saves_hold_the_same_tensors(run, database, role, folder):
    """So the one server below, which loads each role from another of them, speaks for all four."""
    files = list((run.out / folder).glob("*.safetensors"))
    on_disk = {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}
    prefix = f"{role}/keys/rank_0/"
    in_redis = {
        key.decode().removeprefix(prefix): safetensors.torch.load(database.client.get(key))["tensor_bytes"]
        for key in database.client.keys(f"{prefix}*")
    }
    assert NORM in on_disk and (len(files) > 1) == (role == "target")
    torch.testing.assert_close(on_disk, in_redis, rtol=0, atol=0)
    assert database.client.exists(f"{role}/files/config.json")


def test_what_was_saved_loads_and_is_backed_up_over_a_release(run, database, a, b):
    draft = run.out / "sharded/draft"
    shutil.copy(f"{run.draft.path}/config.json", draft)
    flags = [*standalone_draft(draft), "--speculative-draft-load-format=sharded_state", "--skip-server-warmup"]
    flags.append("--served-model-name=saved")  # By default it is the path, and SGLang allows no colon in it.
    flags.append("--enable-weights-cpu-backup")
    with Server(SimpleNamespace(path=f"{database.url}/target", label="b"), *flags) as server:
        assert server.ok("/weights_checker")["ranks"][0]["checksums"] == run.checksums
        server.ok("/release_memory_occupation")
        server.ok("/resume_memory_occupation")
        assert server.status()["weights"] == "ready"
        assert server.ok("/weights_checker")["ranks"][0]["checksums"] == run.checksums
        assert differing(server, b.tensors) == differing(server, run.draft.tensors, role="draft") == []
        accepted(connect(server, "tensor").send(a.tensors))
        assert differing(server, a.tensors) == []
