"""Buckets under a pause, and who owns a transaction, on the real `control` and `worker`."""

import logging
import socket

import pytest
import torch
from safetensors.torch import save_file

from liveweights import Publisher
from liveweights.worker.shadow import Shadow
from tests import toy
from tests.standin import StandIn
from tests.waiting import until

A, B, C = (toy.weights(seed) for seed in range(3))
PAUSE, CONTINUE, ABORT = "/pause_generation", "/continue_generation", "/abort_weight_update"
BEGIN, END, DISK = "/begin_weight_update", "/end_weight_update", "/update_weights_from_disk"
O = toy.Q.replace("q_proj", "o_proj")  # noqa: E741


@pytest.fixture(scope="module", params=[{"tp": 2}, {"replicas": 2, "kind": "packed for good"}], ids=["tp2", "dp2 twin"])
def running(request):
    with StandIn(timeout=300, **request.param) as server:
        yield server


@pytest.fixture
def server(running):
    for path, body in ((END, {"abort": True}), (ABORT, {}), (CONTINUE, {})):
        ok(running.post(path, body))
    with Publisher(running.url) as publisher:
        publisher.publish(A, "a")
    return running


@pytest.fixture
def folder(tmp_path):
    save_file(C, tmp_path / "model.safetensors")
    return {"model_path": str(tmp_path), "weight_version": "c"}


def ok(reply):
    assert reply.status_code == 200, reply.text


def refused(reply, status_code, *words):
    assert reply.status_code == status_code and all(word in reply.text for word in words), reply.text


def serves(server, label, weights):
    assert server.serving() == {(label, toy.token(weights, server.ranks[0].model.kind, server.tp))}


def halves(weights):
    return dict(list(weights.items())[:5]), dict(list(weights.items())[5:])


def with_nan(bucket, name):
    """In the last rank's part alone."""
    tensor = bucket[name].clone()
    tensor.view(-1)[-1] = torch.nan
    return bucket | {name: tensor}


def send_under_pause(server, *buckets):
    ok(server.post(PAUSE))
    for bucket in buckets:
        ok(server.send(bucket, weight_version="b"))


def test_it_is_served_at_the_continue_and_can_be_rolled_back(server):
    send_under_pause(server, *halves(B))
    serves(server, "a", A)
    ok(server.post(CONTINUE))
    serves(server, "b", B)
    ok(server.post("/rollback_weights"))
    serves(server, "a", A)


def test_a_partial_set_commits_and_the_status_says_so(server):
    send_under_pause(server, halves(B)[0])
    assert server.status()["transaction"]["phase"] == "open"
    ok(server.post(CONTINUE))
    serves(server, "b", A | halves(B)[0])
    assert server.status()["models"]["target"]["not_rewritten"] == len(halves(B)[1])


@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.parametrize("fault", ["NaN", "shape", "label", "payload", "format"])
def test_a_refused_bucket_drops_it_unless_it_comes_again(server, fault, retried):
    first, second = halves(B)
    send_under_pause(server, first)
    bucket = {"NaN": with_nan(second, O.replace("0", "1")), "shape": second | {toy.NORM: torch.ones(3)}}.get(
        fault, second
    )
    fields = {
        "label": {"weight_version": "v" * 300},
        "payload": {"serialized_named_tensors": ["AAAA"] * server.tp},
        "format": {"load_format": "flat"},
    }
    refused(server.send(bucket, **fields.get(fault, {})), 400)
    if retried:
        ok(server.send(second))
        ok(server.post(CONTINUE))
    else:
        refused(server.post(CONTINUE), 409, "was dropped", "never came again", "Generation goes on")
    assert server.token() == toy.token(B if retried else A, server.ranks[0].model.kind, server.tp)
    serves(server, *(("b", B) if retried else ("a", A)))
    ok(server.post(CONTINUE))


def test_a_partial_set_with_a_retried_bucket_commits(server):
    send_under_pause(server, {toy.Q: B[toy.Q]})
    refused(server.send(with_nan({O: B[O]}, O)), 400, O)
    ok(server.send({O: B[O]}))
    ok(server.post(CONTINUE))
    serves(server, "b", A | {toy.Q: B[toy.Q], O: B[O]})


def test_a_bad_copy_of_a_tensor_does_not_spoil_a_complete_update(server):
    send_under_pause(server, B)
    refused(server.send(with_nan({O: C[O]}, O)), 400, O)
    ok(server.post(CONTINUE))
    serves(server, "b", B)


def test_a_refused_first_bucket_costs_neither_the_rollback_nor_the_continue(server):
    with Publisher(server.url) as publisher:
        publisher.publish(C, "c")
    send_under_pause(server)
    refused(server.send(with_nan(B, O)), 400, O)
    ok(server.post(CONTINUE))
    ok(server.post("/rollback_weights"))
    serves(server, "a", A)


@pytest.mark.parametrize("late_bucket", [False, True])
def test_silence_drops_an_incomplete_one_and_one_reply_says_so(server, late_bucket):
    send_under_pause(server, halves(B)[0])
    server.fall_silent()
    if late_bucket:
        refused(server.send(halves(B)[1]), 400, "expired", PAUSE)
    else:
        refused(server.post(CONTINUE), 409, "version", "was dropped", "expired")
    ok(server.post(CONTINUE))
    serves(server, "a", A)


def test_a_complete_one_outlives_any_silence_even_with_a_bucket_sent_twice(server):
    send_under_pause(server, *halves(B), halves(B)[0])
    server.fall_silent()
    ok(server.post(CONTINUE))
    serves(server, "b", B)


def test_half_of_a_second_version_does_not_count_as_complete(server):
    send_under_pause(server, *halves(B), halves(C)[0])
    server.fall_silent()
    refused(server.post(CONTINUE), 409, "expired")
    serves(server, "a", A)


def test_two_versions_under_one_pause_may_each_send_the_tied_head(server):
    send_under_pause(server, *(bucket for each in (C, B) for bucket in (each, {toy.HEAD: each[toy.EMBEDDING]})))
    ok(server.post(CONTINUE))
    serves(server, "b", B)


@pytest.mark.parametrize("path", ["/weight_digests", "/release_memory_occupation"])
def test_a_call_that_reads_or_releases_decides_first(server, path):
    send_under_pause(server, halves(B)[0])
    ok(server.post(path, {"tags": ["kv_cache"]} if "release" in path else {}))
    serves(server, "b", A | halves(B)[0])
    ok(server.post("/resume_memory_occupation"))
    ok(server.post(CONTINUE))


def test_a_trainer_hears_of_an_operators_abort_at_its_continue(server):
    send_under_pause(server, B)
    ok(server.post(ABORT, client="an operator"))
    refused(server.post(CONTINUE), 409, "aborted")
    serves(server, "a", A)


def test_an_operators_continue_drops_a_half_and_its_late_buckets_stay_refused(server):
    send_under_pause(server, halves(B)[0])
    refused(server.post(CONTINUE, client="an operator"), 409, "another client continued")
    refused(server.send(halves(B)[1]), 400, "is over")
    ok(server.post(CONTINUE))
    serves(server, "a", A)


def test_a_bucket_that_is_refused_before_any_other_has_come_counts_too(server):
    send_under_pause(server)
    refused(server.send(halves(B)[0], weight_version="v" * 300), 400)
    ok(server.send(halves(B)[1]))
    refused(server.post(CONTINUE), 409, "never came again")
    serves(server, "a", A)


def test_a_dead_trainers_half_does_not_complete_its_successors_update(server):
    send_under_pause(server, halves(B)[0])
    send_under_pause(server)
    refused(server.send(with_nan(halves(C)[0], O)), 400)
    ok(server.send(halves(C)[1]))
    refused(server.post(CONTINUE), 409, "never came again")
    serves(server, "a", A)


@pytest.mark.parametrize("finishes", [False, True])
def test_a_label_that_comes_before_the_buckets_goes_with_them(server, finishes):
    send_under_pause(server)
    ok(server.post("/update_weight_version", {"new_version": "b"}))
    ok(server.send(B if finishes else halves(B)[0]))
    server.fall_silent()
    server.post(CONTINUE)
    serves(server, *(("b", B) if finishes else ("a", A)))


def test_a_folder_waits_for_a_sender_that_is_at_work_but_not_for_one_that_was_refused(server, folder):
    send_under_pause(server, halves(B)[0])
    refused(server.post(DISK, folder), 409, "is held by", "a test")
    refused(server.send({toy.NORM: torch.ones(3)}), 400)
    ok(server.post(DISK, folder))
    serves(server, "c", C)


def test_without_room_for_a_shadow_buckets_go_in_place(server, monkeypatch):
    monkeypatch.setattr(Shadow, "cover", lambda *_: 1 / 0)
    send_under_pause(server, *halves(B))
    serves(server, "b", B)
    ok(server.post(CONTINUE))


@pytest.mark.parametrize("closing", [END, BEGIN, PAUSE])
def test_buckets_and_labels_after_an_operators_abort_are_refused(server, closing):
    ok(server.post(BEGIN))
    ok(server.send(halves(B)[0]))
    ok(server.post(ABORT))
    refused(server.send(halves(B)[1]), 400, "aborted", END, BEGIN, PAUSE)
    refused(server.post("/update_weight_version", {"new_version": "b"}), 409, "aborted")
    serves(server, "a", A)
    server.post(closing)
    ok(server.send(B))


def test_a_folder_from_another_client_is_refused_or_served(server, folder):
    ok(server.post(BEGIN))
    refused(server.post(DISK, folder, client="another"), 409, "is held by", "a test")
    ok(server.post(DISK, folder))  # Nothing tells this one from the owner.
    serves(server, "a", A)
    server.fall_silent()
    serves(server, "c", C)
    refused(server.send(halves(B)[0]), 400, "expired")
    ok(server.post(BEGIN))
    ok(server.send(halves(B)[0]))
    refused(server.post(DISK, folder), 409, "is held by")
    ok(server.post(ABORT))
    ok(server.post(DISK, folder))


@pytest.mark.parametrize("commits", [False, True])
def test_a_label_waits_for_the_commit_of_a_vote(server, folder, commits):
    source, id = {"type": "disk", "path": folder["model_path"]}, f"label-{commits}"
    ok(server.post("/publish_weights", {"source": source, "commit": False, "transaction": id}))
    ok(server.post("/update_weight_version", {"new_version": "c"}))
    serves(server, "a", A)
    refused(server.post("/publish_weights", {"source": source}), 409, "level()")
    ok(server.post("/commit_weight_update" if commits else ABORT, {"transaction": id}))
    serves(server, *(("c", C) if commits else ("a", A)))


def test_a_forks_fields_are_implemented_or_refused_and_others_warned_of_once(server, caplog):
    ok(server.post(BEGIN, {"sync_base": True}))
    ok(server.send(halves(B)[0], weight_version="b"))
    refused(server.post(END, {"expected_lora_checksums": {"x": 1}}), 400, "expected_lora_checksums")
    refused(server.post(END, {"abort": "no"}), 400, "abort: expected bool")
    ok(server.post(END, {"abort": True}))
    serves(server, "a", A)
    refused(server.post(BEGIN, {"sync_base": False}), 400, "sync_base")
    refused(server.send(B, use_staging=True), 400, "use_staging")
    refused(server.post("/release_memory_occupation", {"selector": "draft"}), 400, "selector")
    ok(server.post(BEGIN))
    with caplog.at_level(logging.WARNING):
        for half in halves(B):
            ok(server.send(half, **{f"colour{server.tp}": "red"}))
    assert caplog.text.count("colour") == 1
    ok(server.post(END, {"weight_version": "b"}))
    serves(server, "b", B)


def test_a_client_that_hangs_up_in_its_body_leaves_no_traceback(server, caplog):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(b"POST /publish_weights HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{")
        until(lambda: server._server.server_state.tasks)
    until(lambda: not server._server.server_state.tasks)
    assert not caplog.text
