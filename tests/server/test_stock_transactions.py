"""Begin and end, the calls between them, and calls that come twice or in any order."""

import itertools
import json
import random
import socket

import pytest
import torch
from safetensors.torch import save_file

from tests.server.harness import CUSTOM_LOADER, NORM, PROMPT, Q
from tests.server.senders import HOST, buckets, post, transaction
from tests.server.stock import (
    BUCKETS,
    ENDLESS,
    TRANSPORTS,
    accepted,
    connect,
    differing,
    each_layout,
    each_tp,
    norm,
    refused,
    side_by_side,
)
from tests.waiting import until

BEGIN, END, ABORT = "/begin_weight_update", "/end_weight_update", "/abort_weight_update"


@each_layout
def test_nothing_changes_before_the_end(server, a, b):
    server.generate()
    with transaction(server.url):
        for route, bucket in zip(TRANSPORTS, buckets(b.tensors, 3), strict=True):
            with connect(server, route) as sender:
                accepted(sender.send(bucket, weight_version="not yet"))
        server.ok("/update_weight_version", new_version="b", abort_all_requests=False)
        server.assert_serves(a)
        assert server.http.get("/model_info").json()["weight_version"] == "a"
        # Each bucket asked for a flush. One of two requests reaches the replica that has the prefix.
        assert any(server.generate()["meta_info"]["cached_tokens"] for _ in range(2))
    server.assert_serves(b)
    assert server.http.get("/model_info").json()["weight_version"] == "b"
    server.ok("/rollback_weights")
    server.assert_serves(a)


@each_tp
def test_buckets_are_staged_beside_a_running_request(server, b):
    last, _ = server.stream(ENDLESS)
    with connect(server, "broadcast") as sender, transaction(server.url):
        accepted(sender.send(b.tensors, weight_version="b", abort_all_requests=True))
        assert not last.done()
    assert last.result()["meta_info"]["finish_reason"]["type"] == "abort"
    server.assert_serves(b)


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_a_partial_transaction_keeps_the_rest_of_a_fused_tensor(server, route, a, b, c):
    # The shadow now holds other values than the model.
    server.publish(c)
    server.publish(a)
    with connect(server, route) as sender, transaction(server.url):
        accepted(sender.send({Q: b.tensors[Q]}))
    assert differing(server, a.tensors | {Q: b.tensors[Q]}) == []


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
@pytest.mark.parametrize("closing", [END, ABORT, BEGIN])
def test_after_a_refused_bucket_every_later_one_is_refused(server, route, closing, a, b):
    with connect(server, route) as sender:
        server.ok(BEGIN)
        refused(sender.send({NORM: torch.ones(7)}), NORM)
        refused(sender.send(b.tensors), NORM, BEGIN)
        refused(server.post("/update_weight_version", new_version="b"), NORM)
        assert server.post(closing).status_code == (400 if closing == END else 200)
        server.assert_serves(a)
        if closing == ABORT:  # It may be an operator's, and the sender has not heard of it.
            refused(sender.send(b.tensors if route in BUCKETS else norm(b)), END if route in BUCKETS else "missing")
            refused(server.post(END), BEGIN)
        accepted(sender.send(b.tensors, weight_version="b"))
    assert server.post(END).is_success == (closing == BEGIN)
    server.assert_serves(b)


@each_tp
def test_a_folder_in_a_transaction_must_be_whole(server, a, b, tmp_path):
    save_file(norm(b), tmp_path / "model.safetensors")
    for fields, word in [
        ({"model_path": str(tmp_path)}, "missing"),
        ({"model_path": b.path, "load_format": "flat"}, "'flat'"),
        ({"model_path": ""}, "path"),
    ]:
        server.ok(BEGIN)
        accepted(connect(server, "tensor").send(norm(b)))
        refused(server.post("/update_weights_from_disk", **fields), word)
        refused(server.post(END), word)
    with transaction(server.url):
        server.ok("/update_weights_from_disk", model_path=b.path, weight_version="b")
        server.assert_serves(a)
    server.assert_serves(b)


def test_a_trainer_that_is_gone_after_one_bucket(tp1, tp2, a, b):
    def check(server):
        sender = connect(server, "tensor")
        server.ok(BEGIN)
        accepted(sender.send(norm(b), weight_version="b"))
        server.ok(ABORT)
        refused(server.post(END), BEGIN)
        server.ok(BEGIN)
        accepted(sender.send(norm(b), weight_version="b"))
        refused(server.post(BEGIN), ABORT)
        until(lambda: server.status()["transaction"]["phase"] == "failed")
        refused(sender.send(b.tensors), "expired")
        refused(server.post(END), "expired")
        assert server.status()["transaction"] is None
        server.assert_serves(a)

    side_by_side(check, tp1, tp2)


@each_tp
def test_a_write_in_place_holds_generation_and_an_abort_leaves_damage(server, b):
    server.ok(BEGIN)
    accepted(connect(server, "tensor").send(norm(b), load_format=CUSTOM_LOADER))
    held = server.pool.submit(server.post, "/generate", input_ids=PROMPT)
    until(lambda: server.http.get("/get_load").json()[0]["num_reqs"])
    server.ok(ABORT)
    assert held.result().status_code == 503
    assert server.status()["weights"] == "damaged"


@each_tp
def test_an_end_with_no_buckets_fences_and_drops_the_rollback(server, a):
    server.publish(a)
    server.generate()
    assert server.status()["can_rollback"]
    with transaction(server.url):
        server.ok("/update_weight_version", new_version="written directly")
    assert not server.status()["can_rollback"]
    assert server.generate()["meta_info"]["cached_tokens"] == 0
    server.assert_serves(a, label="written directly")


def send_and_hang_up(server, route, fields, meanwhile=lambda: None):
    """As a client whose call times out, here while a running request keeps the update from its commit."""
    body = json.dumps(fields).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((HOST, server.process.port)) as connection:
        connection.sendall(head.encode() + body)
        meanwhile()
        until(lambda: (server.status()["transaction"] or {}).get("phase") == "staging")


@each_tp
@pytest.mark.parametrize("route", BUCKETS)
@pytest.mark.parametrize("first_is_done", [False, True])
def test_a_bucket_that_is_sent_again_after_a_timeout(server, route, first_is_done, a, b):
    tensors = b.tensors
    with connect(server, route) as sender:
        server.stream(ENDLESS)
        request = sender.request(tensors) | {"weight_version": "b"}
        send_and_hang_up(server, sender.route, request, lambda: route == "broadcast" and sender.broadcast(tensors))
        if first_is_done:
            server.ok("/abort_request", abort_all=True)
            until(lambda: server.status()["version"] == "b")
        again = server.pool.submit(server.post, sender.route, **request)
        server.ok("/abort_request", abort_all=True)
        accepted(again.result())
        server.assert_serves(b)
        # An equal request that follows an answered one is a new update.
        accepted(sender.send(a.tensors, weight_version="b"))
    server.assert_serves(a, label="b")


@each_tp
def test_an_end_that_is_sent_again_after_a_timeout(server, b):
    server.stream(ENDLESS)
    server.ok(BEGIN)
    accepted(connect(server, "tensor").send(b.tensors, weight_version="b"))
    send_and_hang_up(server, END, {})
    server.ok("/abort_request", abort_all=True)
    accepted(server.post(END))
    refused(server.post(END), BEGIN)
    server.assert_serves(b)


def test_a_missed_answer_does_not_outlive_its_weights(tp1, a, b):
    sender = connect(tp1, "tensor", by_value=True)
    request = sender.request(b.tensors) | {"weight_version": "b"}
    tp1.stream(ENDLESS)
    send_and_hang_up(tp1, sender.route, request)
    tp1.ok("/abort_request", abort_all=True)
    until(lambda: tp1.status()["version"] == "b")
    tp1.publish(a)
    accepted(tp1.post(sender.route, **request))
    tp1.assert_serves(b)


CONTROLS = ("/pause_generation", "/flush_cache", ABORT, BEGIN, END, "/continue_generation")
MODES = ("abort", "retract", "in_place")
ORDERS = list(itertools.permutations(CONTROLS))


@pytest.mark.parametrize(
    "orders",
    [
        pytest.param(random.Random(0).sample(ORDERS, 40), id="some"),
        pytest.param(ORDERS, id="all", marks=pytest.mark.slow),
    ],
)
def test_every_order_of_control_calls_is_answered(tp1, a, orders):
    is_open = False
    for order, mode in zip(orders, itertools.cycle(MODES), strict=False):
        for route in order:
            expected = {BEGIN: not is_open, END: is_open}.get(route, True)
            reply = post(tp1.url, route, **({"mode": mode} if route == "/pause_generation" else {}))
            assert reply.status_code == (200 if expected else 400), (order, route, reply.text)
            is_open = {BEGIN: True, END: False, ABORT: False}.get(route, is_open)
    tp1.ok(ABORT)
    tp1.ok("/continue_generation")
    tp1.assert_serves(a)


@each_layout
@pytest.mark.parametrize("together", [False, True])
def test_control_calls_in_any_order_around_a_running_request(server, together, a, b):
    seeded, sender = random.Random(f"{server.status()['tp_size']} {together}"), connect(server, "tensor")

    def call(route, mode, version):
        if route == "bucket":
            return sender.send(version.tensors, weight_version=version.label)
        return server.post(
            route, **{"/pause_generation": {"mode": mode}, "/abort_request": {"abort_all": True}}.get(route, {})
        )

    for mode, version in zip(MODES * 2, (b, a) * 3, strict=True):
        last, _ = server.stream(20)
        order = seeded.sample([*CONTROLS, "bucket", "/abort_request"], 8)
        replies = list((server.pool.map if together else map)(call, order, [mode] * 8, [version] * 8))
        assert all(reply.status_code in (200, 400) for reply in replies), (order, [each.text for each in replies])
        server.ok(ABORT)
        server.ok("/continue_generation")
        server.post(END)
        assert last.result(120)["meta_info"]["finish_reason"]
        server.assert_serves({"a": a, "b": b}[server.status()["version"]])
