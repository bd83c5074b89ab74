"""Servers that start as a user's do, with nothing imported beforehand, and whose launcher spawns some workers."""

import pytest

from tests.server.harness import Server, standalone_draft


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["two replicas", "a draft"])
def test_spawned_workers_load_the_plugin(layout, a, b, draft_a):
    flags = ["--dp-size=2"] if layout == "two replicas" else standalone_draft(draft_a.path)
    with Server(a, *flags, "--skip-server-warmup", forked=False) as server:
        server.publish(b)
        server.assert_serves(b)
        server.ok("/rollback_weights")
        server.assert_serves(a)
