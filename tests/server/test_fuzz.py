"""Schemathesis on our routes: no 500, and no dead server."""

import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from liveweights.control.routes import ROUTES

PATHS = [*ROUTES, "/post_process_weights", "/pull_weights"]
PLACES = ("path", "url", "store", "source_dir", "local_checkpoint_dir")


@pytest.fixture
def port():
    """One that this test holds, where nobody listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def confine(body, folder, port):
    """Whatever names a place is pointed at the test's own folder or port."""
    if not isinstance(body, dict):
        return
    body |= {key: str(folder) for key in PLACES if isinstance(body.get(key), str)}
    if "port" in body:
        body |= {"address": "127.0.0.1", "port": port}
    if "world_size" in body:  # Refused at once, where a group would wait for its peer.
        body["rank_offset"] = body["world_size"]
    confine(body.get("source"), folder, port)


@pytest.mark.parametrize("path", PATHS)
def test_no_request_breaks_the_server(tp2, a, path, tmp_path, port):
    operation = schemathesis.openapi.from_dict(tp2.http.get("/openapi.json").json())[path]["POST"]

    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
    @settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    def send(case):
        confine(case.body, tmp_path, port)
        response = case.call(base_url=tp2.url, timeout=120)
        assert response.status_code < 500, response.text
        assert '"internal"' not in response.text

    send()
    tp2.reset().assert_serves(a)
