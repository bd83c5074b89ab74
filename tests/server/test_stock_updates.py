"""Good input, on every stock route."""

import pytest
import torch

from tests.server.harness import CUSTOM_LOADER, NORM, PROMPT, Q, logprobs
from tests.server.senders import TensorSender, buckets, post_later, transaction
from tests.server.stock import (
    BUCKETS,
    ENDLESS,
    SENDERS,
    TRANSPORTS,
    accepted,
    checksum,
    connect,
    differing,
    each_layout,
    each_tp,
    norm,
    ranks,
    refused,
)
from tests.waiting import until

QKV = Q.replace("q_proj", "qkv_proj")


@each_layout
@pytest.mark.parametrize("route", SENDERS)
def test_a_model_arrives_with_or_without_begin(server, route, a, b):
    at_start = checksum(server)
    with connect(server, route) as sender:
        accepted(sender.send(b.tensors, weight_version="b"))
        server.assert_serves(b)
        with transaction(server.url):
            for bucket in buckets(a.tensors, 3):
                accepted(sender.send(bucket, weight_version="a"))
    server.assert_serves(a)
    assert checksum(server) == at_start
    assert server.status()["can_rollback"]


@each_layout
@pytest.mark.parametrize("route", BUCKETS)
def test_buckets_outside_a_transaction_show_how_far_they_are(server, route, b):
    first, rest = buckets(b.tensors, 2)
    with connect(server, route) as sender:
        accepted(sender.send(first, flush_cache=False))
        status = server.status()
        assert status["models"]["target"]["not_rewritten"] == len(rest)
        assert (status["version"], status["digest"], status["can_rollback"]) == ("a", None, False)
        assert sorted(differing(server, b.tensors)) == sorted(dict(rest))
        accepted(sender.send(rest, weight_version="b", torch_empty_cache=True))
    assert server.status()["models"]["target"]["not_rewritten"] == 0
    assert server.post("/rollback_weights").status_code == 409
    server.assert_serves(b)


@each_tp
@pytest.mark.parametrize("route", [*TRANSPORTS, "flat-tensor", "flat-broadcast"])
def test_other_dtypes_strides_and_fused_names_give_the_same_model(server, route, b):
    tensors = b.tensors
    tensors[QKV] = torch.cat([tensors.pop(Q.replace("q_proj", f"{part}_proj")) for part in "qkv"])
    for (name, tensor), dtype in zip(list(tensors.items()), [torch.float32, torch.float64, None] * 9, strict=False):
        tensors[name] = tensor.to(dtype).t().contiguous().t()
    tensors[NORM] = b.tensors[NORM].repeat_interleave(2)[1::2]
    with connect(server, route) as sender:
        accepted(sender.send(tensors, weight_version="b"))
    server.assert_serves(b)


@each_layout
def test_tensors_may_come_by_value(server, b):
    # Such a payload opens any number of times, so the replicas can share those of one.
    sender = TensorSender(server.url, server.status()["tp_size"], by_value=True)
    accepted(sender.send(b.tensors, weight_version="b"))
    server.assert_serves(b)


@each_tp
@pytest.mark.parametrize("route", ["tensor", "flat-tensor", "broadcast"])
def test_an_empty_bucket_changes_only_the_label(server, route, a):
    with connect(server, route) as sender:
        accepted(sender.send({}, weight_version="later"))
    server.assert_serves(a, label="later")


@pytest.mark.parametrize("route", ["tensor", "flat-tensor"])
def test_each_rank_takes_its_own_payload(tp2, route, a, b):
    sender, half = connect(tp2, route), len(a.tensors[Q]) // 2
    accepted(sender.send_per_rank([{}, {Q: b.tensors[Q]}]))
    assert differing(tp2, a.tensors | {Q: torch.cat([a.tensors[Q][:half], b.tensors[Q][half:]])}) == []
    with transaction(tp2.url):
        accepted(sender.send_per_rank([{Q: b.tensors[Q]}, {}]))
    assert differing(tp2, a.tensors | {Q: b.tensors[Q]}) == []


@each_tp
def test_direct_takes_each_ranks_own_parameters(server, a, b):
    sender, size = connect(server, "tensor"), ranks(server)
    parts = [Q.replace("q_proj", f"{part}_proj") for part in "qkv"]

    def shards(version):
        fused = [torch.cat([version.tensors[part].chunk(size)[rank] for part in parts]) for rank in range(size)]
        return [{QKV: shard} | norm(version) for shard in fused]

    accepted(sender.send_per_rank(shards(b), load_format="direct"))
    assert differing(server, a.tensors | {name: b.tensors[name] for name in (*parts, NORM)}) == []
    with transaction(server.url):
        accepted(sender.send_per_rank(shards(a), load_format="direct"))
        assert sorted(differing(server, a.tensors)) == sorted([*parts, NORM])
    refused(sender.send({Q: b.tensors[Q]}, load_format="direct"), Q, QKV)
    refused(sender.send({NORM: torch.ones(7)}, load_format="direct"), NORM, "(7,)")
    refused(sender.send({NORM: b.tensors[NORM] / 0}, load_format="direct"), NORM, "NaN")
    server.assert_serves(a)


def halved(version):
    return {f"half.{name}": tensor / 2 for name, tensor in version.tensors.items()}


@each_tp
def test_a_custom_loader_takes_names_of_its_own(server, a, b):
    sender = connect(server, "tensor")
    accepted(sender.send(halved(b), load_format=CUSTOM_LOADER, weight_version="b"))
    server.assert_serves(b)
    with transaction(server.url):
        for bucket in buckets(halved(a), 2):
            accepted(sender.send(bucket, load_format=CUSTOM_LOADER, weight_version="a"))
    assert (server.status()["last"]["staging"], server.status()["can_rollback"]) == ("in_place", False)
    server.assert_serves(a)


@each_tp
def test_a_custom_loader_that_fails_half_way_stops_generation(server, b):
    sender = connect(server, "tensor")
    reply = sender.send([*halved(b).items(), ("fail", torch.ones(1))], load_format=CUSTOM_LOADER)
    refused(reply, "told to fail", "damaged")
    assert server.post("/generate", input_ids=PROMPT).status_code == 503
    accepted(sender.send(b.tensors, weight_version="b"))
    server.assert_serves(b)


@pytest.mark.parametrize("route", TRANSPORTS)
def test_running_requests_end_on_the_old_weights(tp1, route, b):
    expected = tp1.output(60)
    with connect(tp1, route) as sender:
        last, _ = tp1.stream(60)
        accepted(sender.send(b.tensors, weight_version="b"))
    assert [span["version"] for span in last.result()["meta_info"]["weight_versions"]] == ["a"]
    assert [token for token, _ in logprobs(last.result())] == [token for token, _ in expected]
    tp1.assert_serves(b)


@each_layout
@pytest.mark.parametrize("route", BUCKETS)
def test_abort_all_requests(server, route, b):
    with connect(server, route) as sender:
        last, _ = server.stream(ENDLESS)
        accepted(sender.send(b.tensors, weight_version="b", abort_all_requests=True))
    assert last.result()["meta_info"]["finish_reason"]["type"] == "abort"
    server.assert_serves(b)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
@pytest.mark.parametrize("route", TRANSPORTS)
def test_a_paused_request_goes_on_with_the_new_weights(tp1, route, mode, b):
    with connect(tp1, route) as sender:
        last, chunks = tp1.stream(ENDLESS)
        tp1.ok("/pause_generation", mode=mode)
        accepted(sender.send(b.tensors, weight_version="b"))
    tp1.ok("/continue_generation")
    until(lambda: chunks[-1]["meta_info"]["weight_version"] == "b")
    tp1.ok("/abort_request", abort_all=True)
    assert [span["version"] for span in last.result()["meta_info"]["weight_versions"]] == ["a", "b"]


def test_a_pause_frees_an_update_that_waits_for_running_requests(tp1, b):
    last, _ = tp1.stream(ENDLESS)
    reply = post_later(tp1.url, "/update_weights_from_disk", model_path=b.path, weight_version="b")
    until(lambda: tp1.status()["transaction"])
    tp1.ok("/pause_generation", mode="in_place")
    accepted(reply.result())
    assert not last.done() and differing(tp1, b.tensors) == []


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_an_old_prefix_is_not_reused_even_without_a_flush(server, route, b):
    server.generate()
    assert server.generate()["meta_info"]["cached_tokens"] > 0
    with connect(server, route) as sender:
        accepted(sender.send(b.tensors, flush_cache=False))
    answer = server.generate()
    assert answer["meta_info"]["cached_tokens"] == 0
    assert logprobs(answer) == server.output()


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_the_sender_cannot_change_what_it_has_sent(server, route, b):
    tensors = b.tensors
    with connect(server, route) as sender, transaction(server.url):
        accepted(sender.send(tensors, weight_version="b"))
        for tensor in tensors.values():
            tensor.zero_()
    server.assert_serves(b)


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_each_route_refills_resumed_weights(server, route, b):
    with connect(server, route) as sender:
        server.ok("/release_memory_occupation")
        if route in BUCKETS:
            refused(sender.send(b.tensors), "released", "/resume_memory_occupation")
        server.ok("/resume_memory_occupation", tags=["weights"])
        for bucket in buckets(b.tensors, 3 if route in BUCKETS else 1):
            assert server.status()["weights"] == "unwritten"
            accepted(sender.send(bucket, weight_version="b"))
    server.ok("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    server.assert_serves(b)


@each_layout
def test_a_disk_update_keeps_stocks_reply_and_bookkeeping(server, a, b):
    reply = server.ok("/update_weights_from_disk", model_path=b.path, weight_version="b")
    assert reply.keys() == {"success", "message", "num_paused_requests"}
    info = server.http.get("/model_info").json()
    assert (info["model_path"], info["weight_version"]) == (b.path, "b")
    server.assert_serves(b)
    server.ok("/update_weights_from_disk", model_path=a.path)
