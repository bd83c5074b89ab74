"""The end-to-end core on one release of SGLang after another, with two servers each. `make versions` runs it."""

import importlib.metadata
import os
from unittest import mock

import httpx
import pytest
import torch
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from liveweights import Conflict, Store, UpdateRefused
from liveweights.control.framework_routes import FRAMEWORK_ROUTES
from liveweights.control.routes import ROUTES
from tests.server import senders
from tests.server.harness import NORM, OVERLAP, PROMPT, Q, Server, Version, logprobs
from tests.server.lora import Adapter, LoraServer, spans
from tests.server.stock import ENDLESS, SENDERS, accepted, checksum, connect, norm, refused
from tests.versions.releases import search_path
from tests.waiting import until

pytestmark = pytest.mark.slow

RELEASES = os.environ.get("TEST_SGLANG_RELEASES", importlib.metadata.version("sglang")).split()
KEY = "secret"
CHECKER = "/weights_checker"


def row(title):
    """The row of the printed table that a test counts toward."""
    return lambda test: setattr(test, "row", title) or test


@pytest.fixture(scope="module")
def a(tmp_path_factory):
    return Version(tmp_path_factory.mktemp("llama") / "a", "llama", 0)


@pytest.fixture(scope="module")
def b(tmp_path_factory):
    return Version(tmp_path_factory.mktemp("llama") / "b", "llama", 1)


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def servers(release, a):
    """One rank that overlaps its steps as on a GPU, and two ranks. They start side by side."""
    env = {"PYTHONPATH": search_path(release), "LIVEWEIGHTS_TIMEOUT": "60"}
    one = Server(
        a, "--enable-metrics", "--enable-memory-saver", "--chunked-prefill-size=32", key=KEY, env=env | OVERLAP
    )
    two = Server(a, "--tp-size=2", key=KEY, env=env)
    keyed = httpx.Client(headers=one.http.headers, timeout=senders.TIMEOUT, trust_env=False)
    try:
        with one, two, keyed, mock.patch.object(senders, "_http", keyed):
            yield one, two
    finally:
        two.process.stop()


def _serving_a(server):
    seen = len(server.process.log())
    yield server.reset()
    print(server.process.log()[seen:][-5000:])
    assert server.process.alive


@pytest.fixture
def server(servers):
    yield from _serving_a(servers[0])


@pytest.fixture
def tp2(servers):
    yield from _serving_a(servers[1])


def distance(answer, version):
    """The largest difference between an answer's log-probabilities and transformers' for the same tokens."""
    tokens, served = zip(*logprobs(answer), strict=True)
    with torch.no_grad():
        logits = version.model().float()(torch.tensor([[*PROMPT, *tokens]])).logits[0, len(PROMPT) - 1 : -1]
    return (logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(served)).abs().max()


def assert_serves(server, version):
    """With the prefix cache on, so a prefix of other weights would show."""
    answer = server.generate()
    assert distance(answer, version) < 0.1
    assert answer["meta_info"]["weight_versions"] == [{"version": version.label, "start": 0, "end": 4}]
    assert answer["meta_info"]["weight_version"] == server.status()["version"] == version.label
    with server.publisher() as publisher:
        assert publisher.verify(version.tensors) == []


@row("Generation, against transformers")
def test_generation(server, release, a, b):
    assert server.http.get("/server_info").json()["version"] == release
    assert "untested" not in server.process.log()
    assert_serves(server, a)
    assert distance(server.generate(), b) > 0.2
    chat = server.ok("/v1/chat/completions", model="a", messages=[{"role": "user", "content": "hi"}], max_tokens=2)
    spans = [{"version": "a", "start": 0, "end": chat["usage"]["completion_tokens"]}]
    assert chat["metadata"] == {"weight_version": "a", "weight_versions": spans}


@row("Publish: shared memory, broadcast, delta, store")
@pytest.mark.parametrize("transport", ["shm", "broadcast"])
def test_transports(server, transport, b):
    with server.publisher(transport=transport, delta=True) as publisher:
        whole = publisher.publish(b.tensors, "whole")
        publisher.publish(b.tensors | {NORM: b.tensors[NORM] * 2}, "changed")
        assert publisher.verify(b.tensors) == [NORM]
        assert publisher.publish(b.tensors, "b").bytes_sent < whole.bytes_sent / 4
    assert_serves(server, b)
    assert not server.status()["groups"]


@row("Publish: shared memory, broadcast, delta, store")
def test_a_store(server, b, tmp_path):
    Store(tmp_path).publish(b.tensors, "b")
    with server.publisher() as publisher:
        publisher.pull("b", str(tmp_path))
    assert_serves(server, b)


@row("Stock updates: disk, tensor, broadcast, IPC")
@pytest.mark.parametrize("route", SENDERS)
def test_stock_senders(server, route, b):
    with connect(server, route) as sender:
        accepted(sender.send(b.tensors, weight_version="b"))
    assert_serves(server, b)


@row("Stock updates: disk, tensor, broadcast, IPC")
def test_stock_disk_update_and_label(server, b):
    accepted(server.post("/update_weights_from_disk", model_path=b.path, weight_version="other"))
    assert server.http.get("/model_info").json()["model_path"] == b.path
    accepted(server.post("/update_weight_version", new_version="b"))
    assert server.http.get("/get_weight_version").json() == {"weight_version": "b"}
    assert_serves(server, b)


@row("Begin and end")
def test_begin_and_end(server, a, b):
    refused(server.post("/end_weight_update"))
    with senders.transaction(server.url), connect(server, "tensor") as sender:
        for bucket in senders.buckets(b.tensors, 3):
            accepted(sender.send(bucket, weight_version="b"))
            assert distance(server.generate(), a) < 0.1
    assert_serves(server, b)


@row("Checker, reading a tensor, load")
def test_the_checker(server, a, b):
    whole, without_norms = checksum(server), checksum(server, skip_tensor_list=["norm"])
    server.ok(CHECKER, action="snapshot")
    accepted(server.send_tensors(norm(b)))
    assert checksum(server) != whole
    assert checksum(server, skip_tensor_list=["norm"]) == without_norms
    refused(server.post(CHECKER, action="compare"), NORM)
    server.ok(CHECKER, action="reset_tensors")
    server.publish(a)
    server.ok(CHECKER, action="compare")
    assert server.http.get(CHECKER).json()["per_engine_checksum"] == whole


@row("Checker, reading a tensor, load")
def test_reading(server, a):
    assert server.ok("/get_weights_by_name", name=Q, truncate_size=2) == a.tensors[Q][:2].float().tolist()
    assert server.http.get("/get_load").json()[0]["num_running_reqs"] == 0
    assert server.post("/flush_cache").status_code == 200


@row("Fields and routes that only some releases have")
def test_a_selector_is_never_dropped(server, a, b):
    refused(server.send_tensors(norm(b), selector="draft"), "draft")
    refused(server.post(CHECKER, selector="draft"), "draft")
    with connect(server, "broadcast") as sender:
        refused(sender.send(norm(b), selector="draft"), "draft")
    assert_serves(server, a)
    accepted(server.send_tensors(b.tensors, disable_draft_model=True, weight_version="b"))
    assert_serves(server, b)


@row("Fields and routes that only some releases have")
def test_what_is_new_in_1_0(server, release, a):
    reply = server.post(CHECKER, action="raw_checksum", names=[NORM])
    if release.startswith("0."):
        refused(reply, "names")
        refused(server.post(CHECKER, action="raw_checksum"), "raw_checksum")
        return
    assert list(reply.json()["ranks"][0]["checksums"]) == [NORM]
    refused(server.post(CHECKER, action="raw_checksum", names=["no.such.weight"]), "no.such.weight")
    refused(server.post(CHECKER, action="checksum", names=[NORM]), "names")
    refused(server.post("/plugin_weight_update", handler="any"), "does not support")
    refused(server.post("/checkpoint/prepare"), "does not support")
    assert_serves(server, a)


@row("A refusal, and rollback")
def test_a_refusal_and_rollback(server, a, b):
    with server.publisher() as publisher:
        with pytest.raises(UpdateRefused, match=Q):
            publisher.publish(b.tensors | {Q: b.tensors[Q] * torch.nan}, "bad")
        refused(server.send_tensors({Q: b.tensors[Q][:3]}), Q, "shape")
        assert_serves(server, a)
        publisher.publish(b.tensors, "b")
        assert_serves(server, b)
        publisher.rollback()
        with pytest.raises(Conflict):
            publisher.rollback()
    assert_serves(server, a)


@row("Sleep and wake")
def test_sleep(server, b):
    with server.publisher() as publisher:
        publisher.sleep()
        assert server.post("/generate", input_ids=PROMPT).status_code == 503
        publisher.wake()
        assert server.post("/generate", input_ids=PROMPT).status_code == 503
        publisher.publish(b.tensors, "b")
        publisher.sleep(keep_weights=True)
        publisher.wake()
    assert_serves(server, b)


@row("Version spans")
@pytest.mark.parametrize("in_flight", ["keep", "retract"])
def test_spans(server, in_flight, a, b):
    last, chunks = server.stream(ENDLESS)
    server.publish(b, in_flight=in_flight)
    until(lambda: [chunk["meta_info"]["weight_version"] for chunk in chunks].count("b") >= 3)
    server.ok("/abort_request", abort_all=True)
    answer = logprobs(last.result())
    old, new = last.result()["meta_info"]["weight_versions"]
    switch = new["start"]
    assert (old, new["version"], new["end"]) == ({"version": "a", "start": 0, "end": switch}, "b", len(answer))
    for meta in (chunk["meta_info"] for chunk in chunks):
        assert meta["weight_version"] == ("a" if meta["completion_tokens"] <= switch else "b")
    server.publish(a)
    unbroken = server.output(switch + 1)
    assert answer[:switch] == unbroken[:switch] and answer[switch] != unbroken[switch]


@row("Version spans")
def test_a_commit_in_the_middle_of_a_prompt(server, b):
    prompt = PROMPT * 480
    answer = server.pool.submit(server.generate, 1, prompt)
    until(lambda: server.http.get("/get_load").json()[0]["num_tokens"] > 0)
    server.ok("/pause_generation", mode="in_place")
    server.publish(b)
    server.ok("/continue_generation")
    meta = answer.result()["meta_info"]
    assert (meta["weight_versions"], meta["num_retractions"]) == ([{"version": "b", "start": 0, "end": 1}], 1)


@row("An update under a pause")
@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_paused_update(server, mode, b):
    last, chunks = server.stream(ENDLESS)
    server.ok("/pause_generation", mode=mode)
    with connect(server, "tensor") as sender:
        for bucket in senders.buckets(b.tensors, 3):
            accepted(sender.send(bucket, weight_version="b", flush_cache=False))
    server.ok("/continue_generation")
    if mode != "abort":
        until(lambda: chunks[-1]["meta_info"]["weight_version"] == "b")
        server.ok("/abort_request", abort_all=True)
    versions = [span["version"] for span in last.result()["meta_info"]["weight_versions"]]
    assert versions == (["a"] if mode == "abort" else ["a", "b"])
    assert_serves(server, b)


@row("TP 2")
def test_two_ranks(tp2, a, b):
    assert_serves(tp2, a)
    with tp2.publisher(transport="broadcast") as publisher:
        publisher.publish(b.tensors, "b")
        assert_serves(tp2, b)
        publisher.rollback()
        assert_serves(tp2, a)
        publisher.sleep(keep_weights=True)
        publisher.wake()
    with senders.transaction(tp2.url), connect(tp2, "tensor") as sender:
        accepted(sender.send(b.tensors, weight_version="b"))
    assert_serves(tp2, b)
    assert len(tp2.ok(CHECKER)["ranks"]) == 2


@row("The admin key on every route")
def test_access(server, a):
    calls = [(method, path) for path, route in (ROUTES | FRAMEWORK_ROUTES).items() for method in route.methods]
    added = ["/begin_weight_update", "/end_weight_update", "/update_weight_version", CHECKER]
    added += ["/update_weights_from_tensor", "/update_weights_from_distributed", "/destroy_weights_update_group"]
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as anonymous:
            for method, path in [*calls, *(("POST", path) for path in added)]:
                is_open = path in ("/get_load", "/get_weight_version")
                assert anonymous.request(method, path).status_code == (200 if is_open else 401), path
            assert anonymous.post("/generate", json={"input_ids": PROMPT}).status_code == 200
    assert_serves(server, a)


@row("Metrics")
@pytest.mark.parametrize(
    ("accept", "parse"),
    [
        ("text/plain", text_string_to_metric_families),
        ("application/openmetrics-text; version=1.0.0", openmetrics.text_string_to_metric_families),
    ],
    ids=["text", "openmetrics"],
)
def test_metrics(server, accept, parse, b):
    server.publish(b)
    server.generate()
    text = server.http.get("/metrics", headers={"Accept": accept}, follow_redirects=True).text
    families = {family.name: family for family in parse(text)}
    assert [sample.labels["version"] for sample in families["liveweights_version_info"].samples] == ["b"]
    assert any(name.startswith("sglang") for name in families)


def answers_in_turn(server, adapter):
    return [len(server.generate(3, lora_path=adapter)["output_ids"]) for _ in range(8)]


@row("LoRA adapters, or on 0.5.15.post1 their refusal")
def test_an_adapter_is_swapped_or_refused_with_the_reason(release, a, b, tmp_path):
    one, two = (Adapter(tmp_path / label, a, seed) for seed, label in enumerate(("one", "two")))
    with LoraServer(a, env={"PYTHONPATH": search_path(release)} | OVERLAP, key=KEY) as server:
        server.ok("/load_lora_adapter", lora_name="stock", lora_path=two.path)
        server.publish(b)
        server.assert_adapter("stock", two, label="b", model=two.on(b))
        server.ok("/unload_lora_adapter", lora_name="stock")
        server.publish(a)
        if release == "0.5.15.post1":
            assert "cannot be swapped" in server.try_swap("policy", one.path).text
            return
        server.swap("policy", one)
        (last, chunks), (base, _) = server.stream(2000, lora_path="policy"), server.stream(2000, lora_path=None)
        server.swap("policy", two, in_flight="retract")
        until(lambda: spans(chunks[-1]) == ["one", "two"])
        server.assert_adapter("policy", two)
        # Some of these swaps meet a prefill that has not yet joined the running batch.
        short = [server.pool.submit(answers_in_turn, server, name) for name in ("policy", None)]
        while not all(each.done() for each in short):
            server.swap("policy", two, in_flight="retract")
        assert [each.result() for each in short] == [[3] * 8] * 2
        assert None not in server.ok("/weight_digests", adapter="policy")["tensors"].values()
        server.ok("/remove_adapter", adapter="policy", in_flight="abort")
        assert last.result(60)["meta_info"]["finish_reason"]["type"] == "abort" and not base.done()
        server.ok("/abort_request", abort_all=True)
