"""Schemathesis on our routes: no 500, and no dead server."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from liveweights.server.routes import ROUTES

PATHS = [*ROUTES, "/post_process_weights", "/pull_weights"]


def confine(body, folder):
    """Whatever names a place is pointed into the test's own folder, and no group is formed with anyone."""
    if not isinstance(body, dict):
        return body
    for key, value in body.items():
        if key in ("path", "url", "store", "source_dir", "local_checkpoint_dir") and isinstance(value, str) and value:
            body[key] = str(folder)
        elif key == "world_size":
            body["address"], body["rank_offset"] = "127.0.0.1", value
        else:
            confine(value, folder)
    return body


@pytest.mark.parametrize("path", PATHS)
def test_no_request_breaks_the_server(tp2, a, path, tmp_path):
    operation = schemathesis.openapi.from_dict(tp2.http.get("/openapi.json").json())[path]["POST"]

    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
    @settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    def send(case):
        confine(case.body, tmp_path)
        response = case.call(base_url=tp2.url, timeout=120)
        assert response.status_code < 500, response.text
        assert '"internal"' not in response.text

    send()
    tp2.reset().assert_serves(a)
