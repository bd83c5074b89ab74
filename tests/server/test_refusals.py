"""Bad updates by disk and shared memory: a 4xx that names the cause, and the old weights go on serving."""

import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import save_file

from liveweights import Conflict, UpdateRefused
from tests.server.harness import NORM, Q
from tests.waiting import until

both = pytest.mark.parametrize("server", ["tp1", "tp2"], indirect=True)


def with_nan(tensors, name, index):
    tensors[name].view(-1)[index] = float("nan")
    return tensors


FAULTS = {
    "short norm": (lambda t: t | {NORM: t[NORM][:7].clone()}, [NORM, "(64,)", "(7,)"]),
    "no layer": (lambda t: {n: v for n, v in t.items() if ".layers.1." not in n}, ["missing", "model.layers.1."]),
    "prefixed": (lambda t: {f"policy.{n}" if "norm" in n else n: v for n, v in t.items()}, ["policy.", "nearest"]),
    "tall q": (lambda t: t | {Q: torch.cat([t[Q], t[Q]])}, [Q, "(64, 64)", "(128, 64)"]),
    "integers": (lambda t: t | {NORM: t[NORM].to(torch.int8)}, [NORM, "int8"]),
    "nan on rank 0": (lambda t: with_nan(t, Q, 0), [Q, "NaN"]),
    "nan on the last rank": (lambda t: with_nan(t, Q, -1), [Q, "NaN"]),
    "nan in the last tensor": (lambda t: with_nan(t, NORM, -1), [NORM, "NaN"]),
    "too large for bfloat16": (lambda t: t | {Q: t[Q].double() * 1e300}, [Q, "infinity"]),
}


def assert_refused_from_disk(server, path, *words):
    response = server.post("/update_weights_from_disk", model_path=str(path), weight_version="bad")
    assert response.status_code == 400
    assert all(word in response.json()["message"] for word in words), response.text


@both
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_tensors(server, fault, a, b, tmp_path):
    damage, words = FAULTS[fault]
    tensors = damage(b.tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_refused_from_disk(server, tmp_path, *words, 'Version "a" is still being served')
    with server.publisher() as publisher:
        # An iterator cannot be checked before it is sent.
        for weights in (tensors, iter(tensors.items())):
            with pytest.raises(UpdateRefused) as refusal:
                publisher.publish(weights, "bad")
            assert all(word in str(refusal.value) for word in words), refusal.value
        server.assert_serves(a)
        publisher.publish(b.tensors, "b")
    server.assert_serves(b)


@both
def test_bad_files(server, a, b, tmp_path):
    assert_refused_from_disk(server, tmp_path / "nowhere", "nowhere")
    assert_refused_from_disk(server, tmp_path, "holds no")

    cut = shutil.copytree(b.path, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", os.path.getsize(cut / "model.safetensors") // 2)
    assert_refused_from_disk(server, cut, "model.safetensors", "cut short")

    b.model().save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    shard = sorted((tmp_path / "sharded").glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused_from_disk(server, tmp_path / "sharded", shard.name)
    server.assert_serves(a)


@both
def test_every_layout_of_a_checkpoint(server, a, b, tmp_path):
    b.model().float().save_pretrained(tmp_path / "in shards", max_shard_size="50KB")
    (tmp_path / "bin").mkdir()
    torch.save(b.tensors, tmp_path / "bin/pytorch_model.bin")
    for folder in ("in shards", "bin"):
        server.publish(a)
        server.ok("/update_weights_from_disk", model_path=str(tmp_path / folder), weight_version="b")
        server.assert_serves(b)
        assert server.http.get("/model_info").json()["model_path"] == str(tmp_path / folder)


HALF_A_SENDER = """
import os, signal, sys
from safetensors.torch import load_file
from liveweights import Publisher
from liveweights.transport import frames

def half():
    yield from list(load_file(sys.argv[2]).items())[:12]
    os.kill(os.getpid(), signal.SIGKILL)

frames.MAX_ENTRIES = 2  # so that this small model takes many frames
Publisher(sys.argv[1]).publish(half(), "half")
"""


def test_a_sender_killed_half_way(tp2, a, b):
    tp2.publish(a)
    sender = subprocess.run([sys.executable, "-c", HALF_A_SENDER, tp2.url, f"{b.path}/model.safetensors"])
    assert sender.returncode == -9
    until(lambda: tp2.status()["transaction"] is None)
    *_, refusal = tp2.ok("/weight_history")
    assert (refusal["error"], refusal["version"]) == ("sender", "half") and tp2.status()["can_rollback"]
    tp2.assert_serves(a)
    tp2.publish(b)
    tp2.assert_serves(b)


@pytest.mark.parametrize("server", ["tp1", "dp2"], indirect=True)
def test_a_second_publisher_is_told_who_is_first(server, a, b, c):
    go_on = threading.Event()

    def slowly():
        first, *rest = b.tensors.items()
        yield first
        go_on.wait(60)
        yield from rest

    with server.publisher() as publisher:
        first = server.pool.submit(publisher.publish, slowly(), "b")
        until(lambda: server.status()["transaction"])
        with pytest.raises(Conflict, match=f"held by the publisher .* in process {os.getpid()}"):
            server.publish(c)
        assert server.generate(1)["meta_info"]["weight_version"] == "a"
        go_on.set()
        assert first.result().version == "b"
    server.assert_serves(b)


def stage_only(server, version, transaction):
    source = {"type": "disk", "path": version.path}
    server.ok("/publish_weights", source=source, version=version.label, commit=False, transaction=transaction)


def test_abort_and_expiry_clear_a_transaction(tp2, a, b):
    stage_only(tp2, b, "aborted")
    tp2.assert_serves(a)
    tp2.ok("/abort_weight_update")
    assert tp2.post("/commit_weight_update", transaction="aborted").status_code == 409

    stage_only(tp2, b, "expired")
    until(lambda: tp2.status()["transaction"] is None)
    assert tp2.post("/commit_weight_update", transaction="expired").status_code == 409
    tp2.assert_serves(a)

    stage_only(tp2, b, "committed")
    assert tp2.ok("/commit_weight_update", transaction="committed") == tp2.ok(
        "/commit_weight_update", transaction="committed"
    )
    tp2.assert_serves(b)


@both
def test_rollback_undoes_one_update_until_staging_writes(server, a, b):
    server.publish(b)
    assert server.status()["can_rollback"]
    assert server.ok("/rollback_weights")["version"] == "a"
    assert server.post("/rollback_weights").status_code == 409
    server.assert_serves(a)

    server.publish(b)
    stage_only(server, a, "staged")
    server.ok("/abort_weight_update")
    assert not server.status()["can_rollback"]
    assert server.post("/rollback_weights").status_code == 409
    server.assert_serves(b)


@both
def test_a_partial_update_keeps_the_rest_of_a_fused_tensor(server, a, b):
    with server.publisher() as publisher:
        publisher.publish(b.tensors)
        publisher.publish(a.tensors)
        publisher.publish({Q: b.tensors[Q]}, partial=True)
        assert publisher.verify(a.tensors) == [Q]
        assert publisher.verify(a.tensors | {Q: b.tensors[Q]}) == []


def test_the_digest_is_the_same_at_any_tp_size(tp1, tp2, b):
    before = tp1.status()["digest"]
    assert tp1.publish(b).digest == tp2.publish(b).digest == tp2.status()["digest"] != before


def test_verify_reads_serving_memory(tp2, a):
    tp2.ok("/weights_checker", action="reset_tensors")
    assert tp2.status()["digest"] is None
    with tp2.publisher() as publisher:
        assert sorted(publisher.verify(a.tensors)) == sorted(a.tensors)


def test_a_number_that_the_wire_cannot_carry(tp2, b):
    response = tp2.post("/update_weights_from_distributed", names=[Q], dtypes=["bfloat16"], shapes=[[2**64]])
    assert response.status_code == 400
    tp2.publish(b)
