"""The routes that read weights and load, those that SGLang has dropped, and /metrics."""

import hashlib

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import NORM, Q, run_with_sglang
from tests.server.senders import buckets, transaction
from tests.server.stock import (
    ENDLESS,
    TRANSPORTS,
    accepted,
    checksum,
    connect,
    each_layout,
    each_tp,
    norm,
    ranks,
    refused,
)
from tests.waiting import until

CHECKER, BY_NAME, POST_PROCESS = "/weights_checker", "/get_weights_by_name", "/post_process_weights"


@each_layout
def test_checksums_come_from_every_rank_in_stocks_shape(server, b):
    # In a process of its own, since importing SGLang patches transformers for every later test.
    program = "from sglang.srt.managers.io_struct import ChecksumInfo; print(*ChecksumInfo.__struct_fields__)"
    fields = set(run_with_sglang("-c", program).stdout.splitlines()[-1].split())
    reply = server.http.get(CHECKER).json()
    assert reply.keys() == {"success", "message", "ranks", "per_engine_checksum"}
    assert all(rank.keys() == fields for rank in reply["ranks"])
    places = {(info["dp_rank"], info["tp_rank"]) for rank in reply["ranks"] for info in rank["parallelism_info"]}
    assert len(places) == len(reply["ranks"]) == ranks(server)
    joined = "".join(rank["per_gpu_checksum"] for rank in reply["ranks"])
    assert reply["per_engine_checksum"] == hashlib.sha256(joined.encode()).hexdigest()

    without_norms = checksum(server, skip_tensor_list=["norm"])
    accepted(connect(server, "tensor").send(norm(b)))
    for old, new in zip(reply["ranks"], server.ok(CHECKER)["ranks"], strict=True):
        assert [name for name, value in old["checksums"].items() if new["checksums"][name] != value] == [NORM]
    assert checksum(server, skip_tensor_list=["norm"]) == without_norms


@each_tp
@pytest.mark.parametrize("route", [*TRANSPORTS, "publisher"])
def test_snapshot_reset_sync_and_compare(server, route, a):
    """slime's check of its first sync."""
    server.ok(CHECKER, action="snapshot")
    server.ok(CHECKER, action="reset_tensors")
    assert (server.status()["digest"], server.status()["can_rollback"]) == (None, False)
    refused(server.post(CHECKER, action="compare"), "differs from its snapshot", NORM)
    if route == "publisher":
        server.publish(a)
    else:
        with connect(server, route) as sender:
            accepted(sender.send(a.tensors))
    server.ok(CHECKER, action="compare", allow_quant_error=True)
    server.assert_serves(a)


def test_compare_sees_a_difference_on_the_second_rank_only(tp2, b):
    tp2.ok(CHECKER, action="snapshot")
    accepted(connect(tp2, "tensor").send_per_rank([{}, norm(b)]))
    refused(tp2.post(CHECKER, action="compare", allow_quant_error=True), NORM)
    tp2.ok(CHECKER, action="snapshot")
    tp2.ok(CHECKER, action="compare")
    refused(tp2.post(CHECKER, action="compare"), "snapshot first")
    refused(tp2.post(CHECKER, action="sum"), "'sum'", "checksum")


@each_tp
def test_get_weights_by_name(server, b):
    server.publish(b)
    tensors = b.tensors
    tensors[Q.replace("q_proj", "qkv_proj")] = torch.cat([tensors[Q.replace("q_", f"{part}_")] for part in "qkv"])
    for name, tensor in tensors.items():
        assert server.ok(BY_NAME, name=name, truncate_size=2**63) == tensor.float().tolist(), name
    for size in (3, 0, -2):
        assert server.ok(BY_NAME, name=Q, truncate_size=size) == tensors[Q][:size].float().tolist()
    assert len(server.ok(BY_NAME, name="lm_head.weight")) == 100
    refused(server.post(BY_NAME, name=f"policy.{Q}"), f"policy.{Q}")


def test_get_weights_by_name_answers_for_each_replica(dp2, a):
    assert dp2.ok(BY_NAME, name=NORM) == [a.tensors[NORM].float().tolist()] * 2


@each_layout
def test_get_load_falls_to_zero_under_a_retracting_pause(server):
    def total(field):
        loads = server.http.get("/get_load").json()
        assert len(loads) == server.status()["dp_size"]
        return sum(load[field] for load in loads)

    until(lambda: total("num_reqs") == 0)
    server.stream(ENDLESS)
    until(lambda: total("num_running_reqs") == 1)
    server.ok("/pause_generation", mode="retract")
    until(lambda: total("num_running_reqs") == 0)
    assert total("num_waiting_reqs") == total("num_reqs") == 1


@each_layout
def test_the_label_is_the_same_wherever_it_is_read(server, a):
    label = 'step "7"\n\\ ✓'
    assert server.ok("/update_weight_version", new_version=label)["new_version"] == label
    for route in ("/get_weight_version", "/model_info"):
        assert server.http.get(route).json()["weight_version"] == label
    server.assert_serves(a, label=label)


@each_tp
def test_post_process_weights_stands_around_buckets_as_begin_and_end_do(server, a, b):
    sender = connect(server, "flat-tensor")
    for _ in range(2):
        server.ok(POST_PROCESS, restore_weights_before_load=True, post_process_quantization=False)
    for bucket in buckets(b.tensors, 2):
        accepted(sender.send(bucket, weight_version="b", flush_cache=False))
    server.assert_serves(a)
    for _ in range(2):
        server.ok(POST_PROCESS, restore_weights_before_load=False, post_process_quantization=True)
        server.assert_serves(b)


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def values(name, **labels):
        return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]

    return values


def test_metrics(tp1, a, b):
    before, label = scrape(tp1), 'step "7"\n\\ ✓'
    tp1.ok("/update_weights_from_disk", model_path=a.path)
    for route in TRANSPORTS:
        with connect(tp1, route) as sender:
            refused(sender.send({NORM: torch.ones(7)}), NORM)
            accepted(sender.send(b.tensors))
    with transaction(tp1.url):
        accepted(sender.send(b.tensors, weight_version=label))
    after = scrape(tp1)

    def growth(name, **labels):
        return sum(after(name, **labels)) - sum(before(name, **labels))

    for source in ("disk", "tensor", "distributed", "ipc"):
        assert min(after("sglang:weight_load_duration_seconds", source=source)) > 0
    assert growth("liveweights_staging_seconds_count") == growth("liveweights_pause_seconds_count") == 5
    assert growth("liveweights_staging_seconds_sum") > 0 and growth("liveweights_pause_seconds_sum") > 0
    assert growth("liveweights_received_bytes_total") == 5 * sum(tensor.nbytes for tensor in b.tensors.values())
    assert growth("liveweights_refusals_total") == growth("liveweights_refusals_total", kind="shape") == 3
    served = {"role": "target", "version": label, "digest": tp1.status()["digest"]}
    assert after("liveweights_version_info") == after("liveweights_version_info", **served) == [1]
    assert after("liveweights_serving") == [1]

    tp1.ok("/release_memory_occupation", tags=["kv_cache"])
    asleep = scrape(tp1)
    assert (asleep("liveweights_serving"), asleep("liveweights_memory_released", tag="kv_cache")) == ([0], [1])
