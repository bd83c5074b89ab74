"""Who may call our routes, and what any request may do to the server."""

import httpx
import pytest

from liveweights import Publisher, ServerUnavailable
from tests.server.harness import PROMPT

OPEN = {"/get_load", "/get_weight_version"}


def our_routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return [
        (method, path)
        for path, methods in paths.items()
        for method, operation in methods.items()
        if "liveweights" in operation.get("tags", ())
    ]


def test_with_an_admin_key_our_routes_need_it(guarded, a, b):
    routes = our_routes(guarded)
    assert ("post", "/publish_weights") in routes
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        with httpx.Client(base_url=guarded.url, headers=headers, trust_env=False, timeout=60) as stranger:
            for method, path in routes:
                assert stranger.request(method, path).status_code == (200 if path in OPEN else 401), path
            assert stranger.post("/generate", json={"input_ids": PROMPT}).status_code == 200
    with Publisher(guarded.url, api_key="wrong") as publisher, pytest.raises(ServerUnavailable, match="key"):
        publisher.publish(b.tensors)
    guarded.assert_serves(a)


def test_a_label_is_only_text(tp1, b):
    label = 'step 7/../"é" {x}\\\n%s'
    with tp1.publisher() as publisher:
        assert publisher.publish(b.tensors, label).version == label
    tp1.assert_serves(b, label)
    assert 'step 7/../\\"é\\" {x}\\\\\\n%s' in tp1.http.get("/metrics", follow_redirects=True).text
