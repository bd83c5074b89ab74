"""Releasing and resuming memory, in right orders and wrong ones."""

import pytest

from liveweights import Conflict
from tests.server.harness import CUSTOM_LOADER, NORM, PROMPT, logprobs
from tests.waiting import until

RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
everywhere = pytest.mark.parametrize("server", ["tp1", "tp2", "dp2", "guarded"], indirect=True)


def assert_unavailable(server, *words):
    response = server.post("/generate", input_ids=PROMPT)
    assert response.status_code == 503
    assert all(word in response.json()["error"]["message"] for word in words), response.text


@everywhere
def test_a_cycle_with_a_staged_wake(server, b):
    server.ok(RELEASE)
    assert set(server.status()["memory"].values()) == {"released"}
    assert_unavailable(server, "weights", "kv_cache", "wake()")
    with pytest.raises(Conflict, match=r"Publisher\.wake\(\)"):
        server.publish(b)

    server.ok(RESUME, tags=["weights"])
    server.ok("/pause_generation")
    assert server.http.get("/flush_cache").status_code == 200
    assert server.publish(b).staging == "in_place"
    server.ok("/weights_checker", action="checksum")
    server.ok("/continue_generation")
    assert_unavailable(server, "kv_cache")

    server.ok(RESUME, tags=["kv_cache", "cuda_graph"])
    woken = server.output()
    assert server.publish(b).staging == "plan"
    assert server.output() == woken
    server.assert_serves(b)


@pytest.mark.parametrize("server", ["tp1", "tp2"], indirect=True)
def test_serving_resumes_with_the_last_tensor(server, a):
    server.ok(RELEASE)
    server.ok(RESUME)
    tensors = a.tensors
    last = {NORM: tensors.pop(NORM)}
    assert_unavailable(server, "not reloaded", "lm_head.weight", "publish")
    for name, tensor in tensors.items():
        server.send_tensors({name: tensor}).raise_for_status()
    assert_unavailable(server, f"Unwritten: {NORM}.")
    assert server.status()["unwritten"] == [NORM]
    with server.publisher() as publisher:
        publisher.publish(last, "a", partial=True)
    server.assert_serves(a)


@everywhere
def test_kept_weights_need_no_reload(server, a, b):
    with server.publisher() as publisher:
        publisher.publish(b.tensors, "b")
        before = server.output()
        for _ in range(3):
            publisher.sleep(keep_weights=True)
            assert_unavailable(server, "weights")
            publisher.wake()
            assert server.output() == before
        server.assert_serves(b)
        with pytest.raises(Conflict, match="nothing to roll back"):
            publisher.rollback()


def test_repeats_and_unknown_tags_change_nothing(tp2, a):
    before = tp2.status()
    tp2.ok(RESUME, tags=["weights"])
    for route in (RELEASE, RESUME):
        response = tp2.post(route, tags=["kv_cache", "weight"])
        assert response.status_code == 400
        assert "'weight'; expected any of weights, kv_cache, cuda_graph" in response.text
    assert tp2.status() == before

    for route in (RELEASE, RELEASE, RESUME, RESUME):
        tp2.ok(route, keep_weights=True)
    tp2.assert_serves(a)


def test_released_weights_are_not_touched(tp2, a):
    tp2.ok(RELEASE, tags=["weights"])
    for response in (
        tp2.post("/update_weights_from_disk", model_path=a.path),
        tp2.send_tensors(a.tensors),
        tp2.post("/begin_weight_update"),
        tp2.post("/weights_checker", action="checksum"),
        tp2.post("/get_weights_by_name", name=NORM),
        tp2.post("/weight_digests"),
    ):
        assert 400 <= response.status_code < 500
        assert "released" in response.text


def test_every_kind_of_generation_gets_a_503_and_health_a_200(tp1):
    tp1.ok(RELEASE, tags=["kv_cache"])
    messages = [{"role": "user", "content": "hi"}]
    for stream in (False, True):
        for path, body in {
            "/generate": {"text": "hi"},
            "/v1/completions": {"model": "m", "prompt": "hi"},
            "/v1/chat/completions": {"model": "m", "messages": messages},
        }.items():
            response = tp1.post(path, **body, stream=stream)
            assert (response.status_code, "kv_cache" in response.text) == (503, True), (path, response.text)
    assert tp1.http.get("/health").status_code == 200
    metrics = tp1.http.get("/metrics", follow_redirects=True).text
    assert 'liveweights_memory_released{tag="kv_cache"} 1.0' in metrics
    assert 'liveweights_memory_released{tag="weights"} 0.0' in metrics


@pytest.mark.parametrize("server", ["tp2", "guarded"], indirect=True)
def test_a_release_waits_for_running_requests_and_admits_no_more(server, a):
    expected = server.output(200)
    last, _ = server.stream(200)
    release = server.pool.submit(server.ok, RELEASE, tags=["kv_cache"])
    until(lambda: server.status()["unavailable"])
    assert_unavailable(server, "eleased")
    release.result()
    assert logprobs(last.result()) == expected
    server.ok(RESUME)
    server.assert_serves(a)


def test_a_paused_request_outlasts_a_sleep(tp1, b):
    last, chunks = tp1.stream(1500)
    tp1.ok("/pause_generation", mode="in_place")
    tp1.ok(RELEASE)
    tp1.ok(RESUME)
    tp1.publish(b)
    tp1.ok("/continue_generation")
    until(lambda: chunks[-1]["meta_info"]["weight_version"] == "b")
    tp1.ok("/abort_request", abort_all=True)
    switch, answer = last.result()["meta_info"]["weight_versions"][1]["start"], logprobs(last.result())
    ((token, logprob),) = logprobs(tp1.generate(1, PROMPT + [token for token, _ in answer[:switch]], extra_key="new"))
    assert answer[switch] == (token, pytest.approx(logprob, abs=0.02))


def test_a_release_drops_an_open_transaction(tp2, a, b):
    tp2.ok("/begin_weight_update")
    tp2.send_tensors(b.tensors).raise_for_status()
    tp2.ok(RELEASE, keep_weights=True)
    tp2.ok(RESUME)
    assert "Memory was released" in tp2.post("/end_weight_update").text
    tp2.assert_serves(a)


def test_a_bad_reload_leaves_the_server_waiting_for_a_good_one(tp2, a):
    tp2.ok(RELEASE)
    tp2.ok(RESUME)
    broken = a.tensors
    broken[NORM][0] = float("inf")
    with tp2.publisher() as publisher, pytest.raises(Exception, match=NORM):
        publisher.publish(broken)
    assert_unavailable(tp2, "Unwritten")
    tp2.publish(a)
    tp2.assert_serves(a)


def test_a_draft_comes_back_by_itself(drafted, a):
    before = drafted.ok("/weights_checker", action="checksum")
    drafted.ok(RELEASE)
    drafted.ok(RESUME)
    drafted.publish(a)
    assert drafted.ok("/weights_checker", action="checksum") == before
    drafted.assert_serves(a)


def test_a_request_that_waited_under_a_pause_gets_the_503(tp1):
    tp1.ok("/pause_generation", mode="in_place")
    waiting = tp1.pool.submit(tp1.post, "/v1/completions", model="m", prompt="hi", stream=True)
    tp1.ok(RELEASE)
    tp1.ok("/continue_generation")
    assert waiting.result().status_code == 503


def test_paused_requests_end_when_they_find_the_model_damaged(tp1, a):
    last, _ = tp1.stream(1500)
    tp1.ok("/pause_generation", mode="in_place")
    assert tp1.send_tensors({"fail": a.tensors[NORM]}, load_format=CUSTOM_LOADER).status_code == 400
    assert tp1.http.get("/health").status_code == 503
    tp1.ok("/continue_generation")
    assert "damaged" in str(last.result())


def test_post_processing_does_not_count_as_a_reload(guarded):
    guarded.ok(RELEASE)
    guarded.ok(RESUME)
    guarded.ok("/post_process_weights", post_process_quantization=True)
    assert_unavailable(guarded, "not reloaded")
