"""A pause as a transaction, owners, forks' fields and other configs, on real servers."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

from liveweights import Publisher, UpdateRefused
from tests.server.harness import CUSTOM_LOADER, NORM, Q, Server
from tests.server.senders import buckets
from tests.server.stock import BUCKETS, accepted, checksum, connect, differing, each_layout, each_tp, norm, refused
from tests.waiting import until

PAUSE, CONTINUE, BEGIN, END = "/pause_generation", "/continue_generation", "/begin_weight_update", "/end_weight_update"


@each_layout
@pytest.mark.parametrize("route", BUCKETS)
def test_a_paused_update_is_all_or_nothing(server, route, a, b):
    first, second = buckets(b.tensors, 2)
    with connect(server, route) as sender:
        for retries in (False, True):
            server.ok(PAUSE)
            accepted(sender.send(first, weight_version="b"))
            refused(sender.send([(name, tensor * torch.nan) for name, tensor in dict(second).items()]), "NaN")
            if retries:
                accepted(sender.send(second, weight_version="b"))
            assert server.post(CONTINUE).status_code == (200 if retries else 409)
            server.assert_serves(b if retries else a)
    server.ok("/rollback_weights")
    server.assert_serves(a)


def test_a_trainer_that_dies_under_its_pause_leaves_the_old_weights(tp1, a, b):
    tp1.ok(PAUSE)
    accepted(connect(tp1, "tensor").send(norm(b), weight_version="b"))
    until(lambda: tp1.status()["transaction"]["phase"] == "failed")
    refused(tp1.post(CONTINUE), "was dropped", "expired")
    tp1.assert_serves(a)


@pytest.mark.parametrize("check", ["/model_info", "/get_weight_version", "checksum", "/get_weights_by_name"])
def test_a_check_before_the_continue_sees_what_was_sent(tp1, check, b):
    before = checksum(tp1)
    tp1.ok(PAUSE)
    accepted(connect(tp1, "tensor").send(norm(b), weight_version="b"))
    if check == "checksum":
        assert checksum(tp1) != before
    elif check == "/get_weights_by_name":
        assert tp1.ok(check, name=NORM, truncate_size=64) == b.tensors[NORM].tolist()
    else:
        assert tp1.http.get(check).json()["weight_version"] == "b"
    tp1.ok(CONTINUE)


def test_a_custom_loader_under_a_pause_comes_after_the_buckets_before_it(tp1, a, b):
    tp1.ok(PAUSE)
    sender = connect(tp1, "tensor")
    accepted(sender.send({Q: b.tensors[Q], NORM: a.tensors[NORM]}))
    accepted(sender.send({f"half.{NORM}": b.tensors[NORM] / 2}, load_format=CUSTOM_LOADER))
    tp1.ok(CONTINUE)
    assert differing(tp1, a.tensors | {Q: b.tensors[Q]} | norm(b)) == []


@each_tp
def test_an_end_that_says_abort_commits_nothing(server, a, b):
    with connect(server, "broadcast") as sender:
        server.ok(BEGIN)
        accepted(sender.send(buckets(b.tensors, 2)[0], weight_version="b"))
        server.ok(END, abort=True)
        server.assert_serves(a)
        refused(sender.send(b.tensors, use_staging=True), "use_staging")
        refused(server.post("/update_weights_from_disk", model_path=b.path, selector="draft"), "no draft")
        server.ok(BEGIN)
        accepted(sender.send(b.tensors))
    server.ok(END, weight_version="b")
    server.assert_serves(b)


def test_a_folder_from_another_client_gets_a_409_that_names_the_holder(tp1, a, b):
    tp1.ok(BEGIN)
    reply = tp1.http.post("/update_weights_from_disk", json={"model_path": b.path}, headers={"User-Agent": "curl"})
    assert reply.status_code == 409
    refused(reply, tp1.status()["transaction"]["id"], "httpx")


def with_config(version, folder, **fields):
    file = Path(shutil.copytree(version.path, folder)) / "config.json"
    config = json.loads(file.read_text())
    config.pop("rope_parameters")
    file.write_text(json.dumps(config | fields))
    return str(folder)


def test_another_rope_is_refused_by_name_from_a_folder_and_from_a_module(tp1, a, b, tmp_path):
    theta = json.loads(Path(b.path, "config.json").read_text())["rope_parameters"]["rope_theta"]
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    for field, fields in {"rope_theta": {}, "rope_scaling": {"rope_theta": theta, "rope_scaling": yarn}}.items():
        folder = with_config(b, tmp_path / field, **{"rope_theta": 50.0} | fields)
        refused(tp1.post("/update_weights_from_disk", model_path=folder), field)
    model = b.model()
    model.config.rope_parameters["rope_theta"] = 50.0
    with tp1.publisher() as publisher:
        for call in (publisher.publish, publisher.verify):
            for weights in (model, tmp_path / "rope_theta"):
                with pytest.raises(UpdateRefused, match="rope_theta"):
                    call(weights)
    tp1.assert_serves(a)
    tp1.ok(
        "/update_weights_from_disk", model_path=with_config(b, tmp_path / "v4", rope_theta=theta), weight_version="b"
    )
    tp1.assert_serves(b)


@pytest.mark.slow
def test_a_server_with_another_rope_is_named_when_the_others_match_the_model(tp1, tp2, a, b, tmp_path):
    odd = copy.copy(a)
    odd.path = with_config(a, tmp_path / "a", rope_theta=50.0)
    with Server(odd) as server, Publisher([tp1.url, tp2.url, server.url]) as publisher:
        with pytest.raises(UpdateRefused, match=f"{server.url}.*rope_theta"):
            publisher.publish(b.path, b.label)
        tp1.assert_serves(a)


def test_an_override_is_let_through_and_a_lenient_server_only_warns(a, b, tmp_path):
    folder = with_config(b, tmp_path / "b", rope_theta=50.0, rms_norm_eps=0.25)
    with Server(a, '--json-model-override-args={"rms_norm_eps": 0.5}', env={"LIVEWEIGHTS_STRICT": "0"}) as server:
        server.ok("/update_weights_from_disk", model_path=folder)
        (warning,) = [line for line in server.process.log().splitlines() if "config differs" in line]
        assert "rope_theta" in warning and "rms_norm_eps" not in warning
