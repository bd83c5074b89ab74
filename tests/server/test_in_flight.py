"""What a commit means for running requests, for their version spans and for the prefix cache."""

import threading

import pytest

from liveweights import Conflict
from tests.server.harness import PROMPT, logprobs
from tests.waiting import until

LONG = 1500
"""Tokens: enough to outlast an update on a busy machine. Tests that can, end the request early."""
loops = pytest.mark.parametrize("server", ["tp2", "guarded"], indirect=True)


def tokens_of(answer):
    return [token for token, _ in logprobs(answer)]


def interrupted(server, version, in_flight):
    """An answer that had a commit in its middle, and the index of its first new token."""
    last, chunks = server.stream(LONG)
    server.publish(version, in_flight=in_flight)
    until(lambda: [chunk["meta_info"]["weight_version"] for chunk in chunks].count(version.label) >= 3)
    server.ok("/abort_request", abort_all=True)
    answer = last.result()
    old, new = answer["meta_info"]["weight_versions"]
    assert (old["version"], old["start"], old["end"]) == ("a", 0, new["start"])
    assert (new["version"], new["end"]) == (version.label, len(tokens_of(answer)))
    for chunk in chunks:
        meta = chunk["meta_info"]
        assert meta["weight_version"] == ("a" if meta["completion_tokens"] <= new["start"] else version.label)
    return answer, new["start"]


@loops
@pytest.mark.parametrize("in_flight", ["keep", "retract"])
def test_spans_are_exact_and_only_retract_recomputes(server, in_flight, a, b):
    answer, switch = interrupted(server, b, in_flight)
    token, logprob = logprobs(answer)[switch]
    afresh = logprobs(server.generate(1, PROMPT + tokens_of(answer)[:switch], extra_key="afresh"))[0]
    assert (afresh == (token, pytest.approx(logprob, abs=0.02))) == (in_flight == "retract")

    server.publish(a)
    unbroken = server.output(switch + 1)
    assert logprobs(answer)[:switch] == unbroken[:switch]
    assert logprobs(answer)[switch] != unbroken[switch]


@loops
def test_drain_lets_running_requests_finish_on_the_old_weights(server, b):
    expected = server.output(150)
    last, _ = server.stream(150)
    server.publish(b, in_flight="drain")
    assert logprobs(last.result()) == expected
    assert last.result()["meta_info"]["weight_versions"] == [{"version": "a", "start": 0, "end": 150}]
    server.assert_serves(b)


@loops
def test_abort_ends_running_requests_before_the_commit(server, b):
    last, _ = server.stream(LONG)
    server.publish(b, in_flight="abort")
    meta = last.result()["meta_info"]
    assert meta["finish_reason"]["type"] == "abort"
    assert [span["version"] for span in meta["weight_versions"]] == ["a"]
    server.assert_serves(b)


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_under_a_pause_drain_is_refused_and_keep_commits(tp1, mode, b):
    last, chunks = tp1.stream(LONG)
    tp1.ok("/pause_generation", mode=mode)
    with pytest.raises(Conflict, match="under a pause"):
        tp1.publish(b, in_flight="drain")
    assert tp1.status()["version"] == "a"
    tp1.publish(b)
    tp1.ok("/continue_generation")
    until(lambda: chunks[-1]["meta_info"]["weight_version"] == "b")
    tp1.ok("/abort_request", abort_all=True)
    assert [span["version"] for span in last.result()["meta_info"]["weight_versions"]] == ["a", "b"]


@loops
def test_no_prefix_is_reused_across_a_commit(server, a, b):
    prompt = list(range(3, 70))

    def cached():
        return server.generate(2, prompt)["meta_info"]["cached_tokens"]

    assert (cached(), cached()) == (0, len(prompt) - 1)
    # It keeps the cache from being flushed, and leaves its own old prefix there when it ends.
    last, _ = server.stream(LONG, prompt)
    with server.publisher() as publisher:
        publisher.publish(b.tensors, version="a")
        server.ok("/abort_request", abort_all=True)
        last.result()
        assert (cached(), cached()) == (0, len(prompt) - 1)
        publisher.rollback()
        assert cached() == 0


@pytest.mark.parametrize("server", ["tp2", "dp2", "guarded"], indirect=True)
def test_under_load_every_answer_is_the_version_that_it_says(server, a, b):
    expected = {"a": server.output(3)}
    server.publish(b)
    expected["b"] = server.output(3)
    answers, done = [], threading.Event()

    def ask():
        while not done.is_set():
            answers.append(server.generate(3))

    askers = [server.pool.submit(ask) for _ in range(3)]
    with server.publisher() as publisher:
        try:
            for version in [a, b] * 5:
                publisher.publish(version.tensors, version.label)
                count = len(answers)
                until(lambda count=count: len(answers) >= count + 4)
        finally:
            done.set()
    for asker in askers:
        asker.result()

    for answer in answers:
        first = answer["meta_info"]["weight_versions"][0]
        wanted = expected[first["version"]][: first["end"]]
        # A batch of several requests rounds differently.
        assert logprobs(answer)[: first["end"]] == [(token, pytest.approx(p, abs=0.1)) for token, p in wanted]
    assert {answer["meta_info"]["weight_version"] for answer in answers} == {"a", "b"}
