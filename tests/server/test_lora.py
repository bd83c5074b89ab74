"""Swapping LoRA adapters on real servers, against PEFT's own log-probabilities."""

import base64
import hashlib
import os
import threading
import time

import pytest
import torch

from liveweights.core.digest import tensor_digest, total
from tests.server.harness import MSGPACK, NORM, OVERLAP, PROMPT, logprobs, on_demand
from tests.server.lora import ATTENTION, LINEAR, TOLERANCE, Adapter, LoraServer, error, spans
from tests.server.senders import regaining_its_memory, serialize
from tests.waiting import until

A = "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"
B = A.replace("lora_A", "lora_B")
LONG = 2000
"""Tokens of a request that is still running when a test ends it. Three fit in the KV cache."""
OVERLAP_FLAGS = ("--chunked-prefill-size=32", "--custom-weight-loader=slots.spoil")
slow = pytest.mark.slow
everywhere = pytest.mark.parametrize(
    "lora", ["overlap", pytest.param("tp2", marks=slow), pytest.param("dp2", marks=slow)], indirect=True
)


@pytest.fixture(scope="module")
def make_adapter(tmp_path_factory, a):
    return lambda label, seed, **config: Adapter(tmp_path_factory.mktemp("lora") / label, a, seed, **config)


@pytest.fixture(scope="module")
def one(make_adapter):
    return make_adapter("one", 1)


@pytest.fixture(scope="module")
def two(make_adapter):
    return make_adapter("two", 2)


@pytest.fixture(scope="module")
def lora_servers(a):
    recipes = {
        "overlap": lambda: LoraServer(a, "--max-loras-per-batch=3", *OVERLAP_FLAGS, env=OVERLAP),
        "tp2": lambda: LoraServer(a, "--max-loras-per-batch=3", "--tp-size=2", env=MSGPACK),
        "dp2": lambda: LoraServer(a, "--max-loras-per-batch=3", "--dp-size=2"),
    }
    with on_demand(recipes) as get:
        yield get


@pytest.fixture
def lora(request, lora_servers):
    """A server on `a`, with no adapter."""
    server = lora_servers(getattr(request, "param", "overlap")).clear()
    seen = os.path.getsize(server.process.log_path)
    yield server
    print(server.process.log_path.read_bytes()[seen:][-4000:].decode(errors="replace"))
    assert server.process.alive


def digests(server, name):
    return server.ok("/weight_digests", adapter=name)["tensors"]


def expected_digests(adapter):
    return {name: tensor_digest(name, tensor) for name, tensor in adapter.tensors.items() if "lora_" in name}


def finish(answer):
    return answer["meta_info"]["finish_reason"]["type"]


def load_tensors(server, name, tensors, config, by_value=True, **more):
    payload = base64.b64encode(serialize(tensors, by_value)).decode()
    body = {"config_dict": config, "serialized_named_tensors": [payload] * server.status()["tp_size"], **more}
    return server.post("/load_lora_adapter_from_tensors", lora_name=name, **body)


@everywhere
def test_an_adapter_is_created_replaced_rolled_back_and_removed(lora, one, two):
    base = lora.output()
    receipt = lora.swap("policy", one)
    assert (receipt["adapter"], receipt["digest"]) == ("policy", total(expected_digests(one).values()))
    assert digests(lora, "policy") == expected_digests(one)  # It has no slot yet.
    lora.assert_adapter("policy", one)
    lora.swap("policy", two)
    lora.assert_adapter("policy", two)
    assert error(one.model, logprobs(lora.generate(lora_path="policy"))) > 10 * TOLERANCE
    assert digests(lora, "policy") == expected_digests(two)
    status = lora.status()
    assert (status["version"], status["adapters"]["policy"]["version"], status["lora"]["max_rank"]) == ("a", "two", 8)

    assert lora.ok("/rollback_weights", adapter="policy")["version"] == "one"
    lora.assert_adapter("policy", one)
    assert lora.post("/rollback_weights", adapter="policy").status_code == 409
    lora.ok("/remove_adapter", adapter="policy")
    assert "not loaded" in lora.post("/generate", input_ids=PROMPT, lora_path="policy").text
    assert lora.post("/remove_adapter", adapter="policy").json()["kind"] == "adapter"
    assert lora.output() == base


def test_undoing_the_first_version_ends_its_requests_and_removes_it(lora, one):
    lora.swap("policy", one)
    last, _ = lora.stream(LONG, lora_path="policy")
    assert lora.ok("/rollback_weights", adapter="policy")["version"] is None
    assert finish(last.result(60)) == "abort"
    assert lora.status()["adapters"] == {}


@everywhere
def test_a_vote_serves_nothing_until_its_commit(lora, one, two):
    lora.swap("policy", one)
    lora.swap("policy", two, commit=False)
    assert lora.status()["transaction"]["adapter"] == "policy"
    lora.ok("/abort_weight_update")
    lora.assert_adapter("policy", one)
    voted = lora.swap("policy", two, commit=False)
    assert digests(lora, "policy") == expected_digests(one)
    assert lora.post("/remove_adapter", adapter="policy").status_code == 409
    lora.ok("/commit_weight_update", transaction=voted["transaction"])
    lora.assert_adapter("policy", two)


@everywhere
@pytest.mark.parametrize("policy", ["keep", "retract", "drain", "abort"])
def test_in_flight_reaches_only_the_adapters_requests(lora, one, two, policy):
    lora.swap("policy", one)
    lora.swap("other", one)
    others = [lora.stream(LONG, lora_path=name) for name in (None, "other")]
    last, chunks = lora.stream(60 if policy == "drain" else LONG, lora_path="policy")
    lora.swap("policy", two, in_flight=policy)
    if policy in ("keep", "retract"):
        until(lambda: spans(chunks[-1])[-1] == "two" and chunks[-1]["meta_info"]["weight_versions"][-1]["end"])
        seen = len(chunks)
        until(lambda: len(chunks) > seen + 2)
    assert not any(each.done() for each, _ in others)
    assert policy != "abort" or finish(last.result(60)) == "abort"
    lora.ok("/abort_request", abort_all=True)

    answer = last.result(60)
    output, versions = logprobs(answer), answer["meta_info"]["weight_versions"]
    assert spans(answer) == (["one", "two"] if policy in ("keep", "retract") else ["one"])
    assert error(one.model, output[: versions[0]["end"]]) < TOLERANCE
    assert answer["meta_info"].get("num_retractions", 0) == (policy == "retract")
    if policy == "retract":
        assert error(two.model, output, start=versions[1]["start"]) < TOLERANCE
    if policy == "keep":
        assert error(one.model, output[: versions[1]["start"] + 1]) > TOLERANCE
    if policy == "drain":
        assert finish(answer) == "length"
    for (each, _), label in zip(others, ("a", "one"), strict=True):
        assert (spans(each.result(60)), each.result()["meta_info"]["num_retractions"]) == ([label], 0)
    assert error(one.model, logprobs(others[1][0].result())) < TOLERANCE


@everywhere
def test_only_the_adapters_prefixes_are_fenced(lora, one, two):
    def cached():
        answers = [lora.generate(1, lora_path=name, routed_dp_rank=0) for name in (None, "other", "policy")]
        return [answer["meta_info"]["cached_tokens"] > 0 for answer in answers]

    lora.swap("policy", one)
    lora.swap("other", one)
    cached()
    assert cached() == [True, True, True]
    lora.swap("policy", two)
    assert cached() == [True, True, False]
    lora.ok("/rollback_weights", adapter="policy")
    assert cached() == [True, True, False]
    lora.ok("/remove_adapter", adapter="policy")
    lora.swap("policy", two)
    assert cached() == [True, True, False]


@everywhere
def test_evicted_and_pinned_adapters_are_swapped(lora, one, two):
    lora.swap("pinned", one, pinned=True)
    for name in ("policy", "second", "third"):
        lora.swap(name, one)
    for name in ("pinned", "policy", "second", "third"):  # The pool has three slots.
        lora.assert_adapter(name, one)
    for name in ("policy", "pinned"):
        lora.swap(name, two)
        assert digests(lora, name) == expected_digests(two)
        lora.assert_adapter(name, two)
    lora.assert_adapter("third", one)
    assert lora.status()["adapters"]["pinned"]["pinned"]
    lora.swap("second", one, pinned=True)
    assert "stay free" in lora.try_swap("third", two.path, pinned=True).text


def test_no_request_fails_while_swaps_go_on(lora, one, two):
    lora.swap("policy", one)
    stop = threading.Event()

    def ask():
        answers = []
        while not stop.is_set() or not answers:
            answers.append(lora.generate(2, lora_path="policy"))
        return answers

    askers = [lora.pool.submit(ask) for _ in range(3)]
    try:
        for step, policy in enumerate(["keep"] * 20 + ["retract", "drain"] * 4):
            lora.swap("policy", (two, one)[step % 2], in_flight=policy)
    finally:
        stop.set()
    for answer in (answer for asker in askers for answer in asker.result(60)):
        assert finish(answer) == "length"
        assert error({"one": one, "two": two}[spans(answer)[0]].model, logprobs(answer)[:1]) < TOLERANCE


@everywhere
@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True},
        {"r": 8, "lora_alpha": 3},
        {"r": 2, "target_modules": ["q_proj", "up_proj"]},
        {"target_modules": r".*\.1\..*\.(k|down)_proj"},
        {"target_modules": ATTENTION, "layers_to_transform": [0]},
    ],
    ids=["rsLoRA", "rank and alpha", "part of a fused module", "a pattern", "one layer"],
)
def test_a_new_version_may_have_another_config(lora, one, make_adapter, config):
    lora.swap("policy", one)
    lora.assert_adapter("policy", one)
    lora.swap("policy", new := make_adapter("new", 3, **config))
    lora.assert_adapter("policy", new)
    assert digests(lora, "policy") == expected_digests(new)


@everywhere
def test_bad_adapters_are_refused_by_name_on_our_routes_and_stocks(lora, one, make_adapter, tmp_path):
    good = one.tensors
    cases = [
        (make_adapter("wide", 4, r=16).tensors, {"r": 16}, "--max-lora-rank 8"),
        (make_adapter("head", 4, target_modules=["lm_head"]).tensors, {"target_modules": ["lm_head"]}, "lm_head"),
        ({name: tensor for name, tensor in good.items() if name != B}, {}, f"{A} came without its lora_B"),
        (good | {B: good[B] * torch.nan}, {}, f"{B}: holds NaN"),
        (good | {A: torch.ones(4, 96)}, {}, f"{A}: expected shape (4, 64), got (4, 96)"),
        (good | {A.replace(".1.", ".7."): good[A].clone(), B.replace(".1.", ".7."): good[B].clone()}, {}, "layers.7"),
        (good | {"base_model.model.model.norm.weight": torch.ones(64)}, {}, "model.norm.weight"),
        (good, {"use_dora": True}, "use_dora"),
        (good, {"modules_to_save": ["norm"]}, "modules_to_save"),
        (good, {"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        (good, {"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        (good, {"r": "four"}, "$.r"),
    ]
    lora.swap("policy", one)
    lora.assert_adapter("policy", one)
    for number, (tensors, config, words) in enumerate(cases):
        path = one.changed(tmp_path / str(number), tensors, **config)
        ours, stocks = lora.try_swap("policy", path), lora.post("/load_lora_adapter", lora_name="x", lora_path=path)
        assert (ours.status_code, stocks.status_code) == (400, 400), words
        assert words in ours.json()["message"] and words in stocks.json()["error_message"]
        assert 'still being served at version "one"' in ours.json()["message"]
    short = one.changed(tmp_path / "short", {name: t for name, t in good.items() if name not in (A, B)})
    assert lora.try_swap("policy", short).json()["kind"] == "incomplete"
    assert list(lora.status()["adapters"]) == ["policy"]
    assert digests(lora, "policy") == expected_digests(one)
    lora.assert_adapter("policy", one)


def test_digests_show_a_slot_that_was_written_to(lora, one):
    lora.swap("policy", one)
    lora.assert_adapter("policy", one)
    lora.send_tensors({NORM: lora.start.tensors[NORM]}, load_format="slots.spoil").raise_for_status()
    differing = [name for name, digest in digests(lora, "policy").items() if digest is None]
    assert differing == ["base_model.model.model.layers.1.self_attn.o_proj.lora_B.weight"]
    lora.swap("policy", one)
    assert digests(lora, "policy") == expected_digests(one)


@slow
def test_an_abort_spares_the_rest_of_a_batch_and_requests_with_a_longer_id(lora, one, two):
    lora.swap("policy", one)
    body = {"input_ids": [PROMPT] * 2, "lora_path": ["policy", None], "rid": ["r1", "r10"]}
    lengths = [{"max_new_tokens": tokens, "ignore_eos": True} for tokens in (LONG, 60)]
    for is_behind_a_pause in (False, True):
        if is_behind_a_pause:
            lora.ok("/pause_generation", mode="in_place")
        batch = lora.pool.submit(lora.ok, "/generate", **body, sampling_params=lengths)
        if is_behind_a_pause:  # Nothing shows that a request waits there.
            time.sleep(0.5)
        else:
            until(lambda: lora.http.get("/get_load").json()[0]["num_reqs"] == 2)
        lora.swap("policy", two, in_flight="abort")
        lora.ok("/continue_generation")
        assert list(map(finish, batch.result(60))) == ["abort", "length"]


@slow
@pytest.mark.parametrize("policy", ["keep", "retract"])
def test_a_prompt_that_a_swap_meets_half_way_is_computed_by_one_version(lora, one, two, policy):
    prompt = [3 + place % 290 for place in range(1200)]
    lora.swap("policy", one)
    voted = lora.swap("policy", two, in_flight=policy, commit=False)
    asked = lora.pool.submit(lora.generate, 2, prompt, lora_path="policy")
    until(lambda: asked.done() or lora.http.get("/get_load").json()[0]["num_tokens"] > 32)
    lora.ok("/commit_weight_update", transaction=voted["transaction"])
    answer = asked.result(60)
    assert error({"one": one, "two": two}[spans(answer)[0]].model, logprobs(answer)[:1], prompt) < TOLERANCE


def test_a_partial_update_keeps_the_other_tensors(lora, one, two, tmp_path):
    lora.swap("policy", one)
    path = one.changed(tmp_path / "part", {B: two.tensors[B]})
    lora.try_swap("policy", path, partial=True).raise_for_status()
    assert digests(lora, "policy") == expected_digests(one) | {B: expected_digests(two)[B]}


def test_openai_routes_take_the_adapter_as_their_model(lora, one):
    lora.swap("policy", one)
    expected = lora.generate(lora_path="policy")["text"]
    assert expected != lora.generate()["text"]
    assert "policy" in [model["id"] for model in lora.http.get("/v1/models").json()["data"]]
    for model in ("policy", "base:policy"):
        reply = lora.ok("/v1/completions", model=model, prompt=PROMPT, max_tokens=4, temperature=0, ignore_eos=True)
        assert (reply["choices"][0]["text"], reply["metadata"]["weight_version"]) == (expected, "one")


@everywhere
def test_adapters_outlive_a_base_update_and_a_sleep(lora, one, two, a, b):
    lora.swap("policy", one)
    lora.assert_adapter("policy", one)
    lora.publish(b)
    lora.assert_adapter("policy", one, model=one.on(b))
    lora.swap("policy", two)
    lora.ok("/rollback_weights")
    lora.assert_adapter("policy", two)
    lora.ok("/rollback_weights", adapter="policy")

    lora.ok("/release_memory_occupation")
    lora.ok("/resume_memory_occupation")
    lora.publish(b)
    lora.assert_adapter("policy", one, model=one.on(b))
    lora.ok("/release_memory_occupation", keep_weights=True)
    lora.swap("policy", two)
    lora.ok("/resume_memory_occupation")
    lora.assert_adapter("policy", two, model=two.on(b))
    assert digests(lora, "policy") == expected_digests(two)


@everywhere
def test_stocks_routes_load_unload_and_load_again(lora, one, two):
    reply = lora.ok("/load_lora_adapter", lora_name="v1", lora_path=one.path)
    assert reply["loaded_adapters"] == {"v1": one.path}
    lora.assert_adapter("v1", one, label="a")
    assert "already loaded" in lora.post("/load_lora_adapter", lora_name="v1", lora_path=two.path).text
    assert lora.ok("/unload_lora_adapter", lora_name="v1")["loaded_adapters"] == {}
    assert lora.status()["adapters"] == {}
    assert lora.post("/unload_lora_adapter", lora_name="v1").status_code == 400
    lora.assert_adapter("v1", one, label="a")  # A request loads it from its folder again.

    tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in two.tensors.items()}
    sums = {name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for name, tensor in tensors.items()}
    wrong = load_tensors(lora, "v2", tensors, two.config, expected_checksums=sums | {min(sums): "0"})
    assert wrong.status_code == 400 and min(sums) in wrong.text
    load_tensors(lora, "v2", tensors, two.config, expected_checksums=sums).raise_for_status()
    lora.assert_adapter("v2", two, label="a")


def test_stocks_load_gives_the_memory_of_a_refused_adapter_back_to_the_sender(lora, one):
    lora.swap("taken", one)
    lora.swap("voted", one, commit=False)
    for name, cause in {"": "empty", "taken": "already loaded", "voted": "is held by"}.items():
        with regaining_its_memory():
            assert cause in load_tensors(lora, name, {A: one.tensors[A].clone()}, one.config, by_value=False).text


def test_stocks_load_leaves_an_open_update_of_the_base_alone(lora, one, b, tmp_path):
    lora.ok("/begin_weight_update")
    lora.send_tensors(b.tensors, weight_version="b").raise_for_status()
    lora.ok("/load_lora_adapter", lora_name="x", lora_path=one.path)
    for number, bad in enumerate([{"use_dora": True}, {"r": 2}]):
        path = one.changed(tmp_path / str(number), **bad)
        assert lora.post("/load_lora_adapter", lora_name="y", lora_path=path).status_code == 400
    lora.assert_adapter("x", one, label="a")
    lora.ok("/end_weight_update")
    lora.assert_adapter("x", one, label="b", model=one.on(b))


@everywhere
@pytest.mark.parametrize("mode", ["retract", pytest.param("in_place", marks=slow), pytest.param("abort", marks=slow)])
def test_an_unload_under_a_pause_returns_and_loses_no_request(lora, one, two, mode):
    for name in ("same", "old"):
        load_tensors(lora, name, one.tensors, one.config).raise_for_status()
    running = [lora.stream(LONG, lora_path=name) for name in ("same", "old")]
    lora.ok("/pause_generation", mode=mode)
    for name in ("same", "old"):
        lora.ok("/unload_lora_adapter", lora_name=name)
    assert load_tensors(lora, "same", two.tensors, two.config).json()["loaded_adapters"] == {"same": "__tensor__"}
    lora.ok("/continue_generation")
    for last, chunks in running if mode != "abort" else ():
        until(lambda chunks=chunks, seen=len(chunks): len(chunks) > seen + 3)  # noqa: B008
        assert not last.done()
    lora.ok("/abort_request", abort_all=True)
    assert error(one.model, logprobs(running[1][0].result(60))) < TOLERANCE
    until(lambda: list(lora.status()["adapters"]) == ["same"])
    lora.assert_adapter("same", two, label="a")


@everywhere
@pytest.mark.parametrize("mode", ["in_place", pytest.param("retract", marks=slow), pytest.param("abort", marks=slow)])
def test_under_a_pause_every_policy_answers(lora, one, two, mode):
    lora.swap("policy", one)
    (last, _), (base, chunks) = lora.stream(LONG, lora_path="policy"), lora.stream(LONG, lora_path=None)
    lora.ok("/pause_generation", mode=mode)
    assert lora.try_swap("policy", one.path, in_flight="drain").status_code == (200 if mode == "abort" else 409)
    for policy in ("keep", "retract"):
        lora.swap("policy", two, in_flight=policy)
        lora.ok("/rollback_weights", adapter="policy", in_flight=policy)
    assert last.done() == (mode == "abort")
    lora.swap("policy", two, in_flight="abort")
    assert (finish(last.result(60)), spans(last.result())) == ("abort", ["one"])
    assert digests(lora, "policy") == expected_digests(two)
    lora.ok("/continue_generation")
    lora.assert_adapter("policy", two)
    if mode != "abort":
        until(lambda seen=len(chunks): len(chunks) > seen + 2)  # noqa: B008
        assert not base.done()


def test_under_a_pause_a_removal_aborts_or_is_refused(lora, one):
    lora.swap("policy", one)
    lora.swap("policy2", one)
    (last, _), (other, chunks) = lora.stream(LONG, lora_path="policy"), lora.stream(LONG, lora_path="policy2")
    lora.ok("/pause_generation", mode="in_place")
    assert lora.post("/remove_adapter", adapter="policy").status_code == 409
    lora.ok("/remove_adapter", adapter="policy", in_flight="abort")
    assert finish(last.result(60)) == "abort"
    lora.ok("/continue_generation")
    until(lambda seen=len(chunks): len(chunks) > seen + 3)  # noqa: B008
    lora.ok("/abort_request", abort_all=True)
    assert error(one.model, logprobs(other.result(60))) < TOLERANCE
    assert other.result()["meta_info"]["num_retractions"] == 0


@slow
def test_start_up_adapters_embeddings_and_the_limit_on_loaded_ones(a, one, two, make_adapter):
    scaled = make_adapter("scaled", 5, use_rslora=True)
    flags = ["--lora-paths", f"first={scaled.path}", "--max-loaded-loras=2", "--max-loras-per-batch=2"]
    with LoraServer(a, *flags, modules=[*LINEAR, "embed_tokens", "lm_head"]) as server:
        server.assert_adapter("first", scaled, label="a")
        assert digests(server, "first") == expected_digests(scaled)
        for seed, modules in enumerate([["embed_tokens", "lm_head", "o_proj"], ["embed_tokens"], ["q_proj"]]):
            server.swap("first", new := make_adapter("new", seed, target_modules=modules))
            server.assert_adapter("first", new)
            assert digests(server, "first") == expected_digests(new)
        for name, adapter in (("v1", one), ("v2", two)):
            server.ok("/load_lora_adapter", lora_name=name, lora_path=adapter.path)
        assert set(server.status()["adapters"]) == {"first", "v2"}
        server.assert_adapter("v1", one, label="a")
        assert set(server.status()["adapters"]) == {"first", "v1"}
        server.ok("/generate", input_ids=[PROMPT] * 2, lora_path=["v1", "v2"], sampling_params={"max_new_tokens": 1})


def test_a_server_without_lora_says_how_to_start_one(tp1, one):
    reply = tp1.post("/publish_weights", source={"type": "disk", "path": one.path}, adapter="policy")
    assert (reply.json()["kind"], tp1.status()["lora"]) == ("mode", None)
    assert "--enable-lora" in reply.json()["message"]
    assert "not enabled" in tp1.post("/load_lora_adapter", lora_name="x", lora_path=one.path).text
