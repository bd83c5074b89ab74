"""Every generation route says which version made its tokens, in each chunk of a stream too."""

import json

import pytest

from tests.waiting import until

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"max_tokens": 1500, "temperature": 0, "ignore_eos": True}
OPENAI = {"/v1/chat/completions": {"messages": HELLO}, "/v1/completions": {"prompt": "Hello"}}
OTHERS = {
    "/v1/responses": {"input": "Hello", "max_output_tokens": 20, "temperature": 0},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4, "temperature": 0},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 4, "temperature": 0}},
    "/api/generate": {"prompt": "Hello", "options": {"num_predict": 4, "temperature": 0}},
}


def served_name(server):
    """An update from disk changes it."""
    return server.http.get("/v1/models").json()["data"][0]["id"]


def stream(server, route, body):
    """A future of the stream's end, and its chunks so far."""
    chunks, body = [], body | {"model": served_name(server), "stream": True}

    def read():
        with server.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            lines = (line.removeprefix("data: ") for line in response.iter_lines())
            chunks.extend(json.loads(line) for line in lines if line.startswith("{"))

    return server.pool.submit(read), chunks


@pytest.mark.parametrize(("server", "n"), [("tp1", 2), ("guarded", 1)], indirect=["server"])
@pytest.mark.parametrize("route", OPENAI)
def test_each_chunk_has_its_version_across_a_commit(server, n, route, b):
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    end, chunks = stream(server, route, OPENAI[route] | LONG | usage | {"n": n})
    until(lambda: end.done() or len(chunks) > 8)
    server.publish(b)
    seen = len(chunks)
    until(lambda: end.done() or len(chunks) > seen + 30)
    server.ok("/abort_request", abort_all=True)
    end.result()

    assert all(chunk["metadata"]["weight_version"] in "ab" for chunk in chunks)
    for index in range(n):
        own = [chunk for chunk in chunks if chunk["choices"] and chunk["choices"][0]["index"] == index]
        old, new = own[-1]["metadata"]["weight_versions"]
        assert (old["version"], old["start"], new["version"], new["start"]) == ("a", 0, "b", old["end"])
        counted = [(chunk["usage"]["completion_tokens"], chunk["metadata"]) for chunk in own if chunk.get("usage")]
        assert {label["weight_version"] for _, label in counted} == {"a", "b"}
        for count, label in counted:
            spans = [old | {"end": count}] if count <= old["end"] else [old, new | {"end": count}]
            assert label == {"weight_version": spans[-1]["version"], "weight_versions": spans}


@pytest.mark.parametrize("route", OPENAI)
def test_a_whole_reply_has_the_version_of_each_choice(tp1, route):
    label = {"weight_version": "a", "weight_versions": [{"version": "a", "start": 0, "end": 3}]}
    body = OPENAI[route] | LONG | {"model": "any", "max_tokens": 3}
    assert tp1.ok(route, **body)["metadata"] == label
    reply = tp1.ok(route, **body, n=2)
    assert [reply["metadata"], *(choice["metadata"] for choice in reply["choices"])] == [label] * 3
    assert tp1.post(route, **body | {"max_tokens": 10**6}).status_code == 400


@pytest.mark.parametrize("route", OTHERS)
def test_the_other_routes_have_it_at_the_top_level(tp1, route, b):
    assert tp1.ok(route, **OTHERS[route], model=served_name(tp1), stream=False)["weight_version"] == "a"
    tp1.publish(b)
    end, chunks = stream(tp1, route, OTHERS[route])
    end.result()
    # These two are sent before any token is.
    later = [chunk for chunk in chunks if chunk.get("type") not in ("response.created", "response.in_progress")]
    assert {(chunk["weight_version"], chunk["weight_versions"][0]["version"]) for chunk in later} == {("b", "b")}
