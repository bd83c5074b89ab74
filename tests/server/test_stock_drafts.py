"""A STANDALONE draft of another shape than its target. Its tokens are slow, so most checks read memory instead."""

import pytest

from tests.server.harness import DRAFT_CONFIG, NORM
from tests.server.senders import transaction
from tests.server.stock import BUCKETS, SENDERS, accepted, checksum, connect, differing, norm, refused


@pytest.fixture(scope="module")
def draft_b(make_version):
    return make_version("draft-b", "llama", 4, **DRAFT_CONFIG)


@pytest.fixture
def server(drafted, draft_a):
    yield drafted
    drafted.ok("/abort_weight_update")
    drafted.publish(draft_a, role="draft")


def assert_holds(server, target, draft):
    assert differing(server, target.tensors) == differing(server, draft.tensors, role="draft") == []
    assert server.http.get("/model_info").json()["weight_version"] == server.status()["version"] == target.label


def draft_label(server):
    return server.status()["models"]["draft"]["version"]


@pytest.mark.parametrize("route", SENDERS)
def test_each_role_is_updated_by_itself(server, route, a, b, draft_a, draft_b):
    with connect(server, route) as sender:
        accepted(sender.send(b.tensors, weight_version="b"))
        assert_holds(server, b, draft_a)
        with transaction(server.url, "draft"):
            accepted(sender.send(draft_b.tensors, weight_version="draft-b"))
        assert_holds(server, b, draft_b)
        with transaction(server.url):
            accepted(sender.send(a.tensors, weight_version="a"))
    assert_holds(server, a, draft_b)
    assert draft_label(server) == "draft-b"


@pytest.mark.parametrize("route", BUCKETS)
def test_a_bucket_can_select_the_draft(server, route, a, draft_a, draft_b):
    with connect(server, route) as sender:
        accepted(sender.send(draft_b.tensors, selector="draft", weight_version="draft-b"))
        assert_holds(server, a, draft_b)
        with transaction(server.url, "all"):
            accepted(sender.send(draft_a.tensors, selector="draft", weight_version="draft-a"))
            assert_holds(server, a, draft_b)
    assert_holds(server, a, draft_a)
    assert draft_label(server) == "draft-a"


def test_a_folder_reaches_the_draft_only_in_its_transaction(server, a, b, draft_a, draft_b):
    server.ok("/update_weights_from_disk", model_path=b.path, weight_version="b")
    refused(server.post("/update_weights_from_disk", model_path=draft_b.path), "expected shape")
    assert_holds(server, b, draft_a)
    with transaction(server.url, "draft"):
        server.ok("/update_weights_from_disk", model_path=draft_b.path, weight_version="draft-b")
    assert_holds(server, b, draft_b)
    assert server.http.get("/model_info").json()["model_path"] == b.path
    server.ok("/rollback_weights")
    assert_holds(server, b, draft_a)


@pytest.mark.parametrize("transport", ["shm", "broadcast"])
def test_a_publisher_reaches_the_draft(server, transport, a, draft_b):
    with server.publisher(transport=transport) as publisher:
        publisher.publish(draft_b.tensors, "draft-b", role="draft")
    assert_holds(server, a, draft_b)


@pytest.mark.parametrize("route", BUCKETS)
def test_each_role_is_checked_against_its_own_shapes(server, route, a, b, draft_a, draft_b):
    with connect(server, route) as sender:
        refused(sender.send(norm(b), selector="draft"), NORM, "expected shape (32,)")
        refused(sender.send(norm(draft_b)), NORM, "expected shape (64,)")
        for selector, first in (("target", None), ("all", norm(b))):
            server.ok("/begin_weight_update", selector=selector)
            if first:
                accepted(sender.send(first))
            refused(sender.send(norm(draft_b), selector="draft"), "its own begin and end")
            refused(server.post("/end_weight_update"))
    assert_holds(server, a, draft_a)


def test_the_checker_knows_each_role(server, a, draft_a, draft_b):
    (rank,) = server.ok("/weights_checker")["ranks"]
    assert {NORM, f"draft.{NORM}"} <= rank["checksums"].keys()
    assert [info["role"] for info in rank["parallelism_info"]] == ["target", "draft"]
    (rank,) = server.ok("/weights_checker", selector="draft")["ranks"]
    assert all(name.startswith("draft.") for name in rank["checksums"])

    target = checksum(server, selector="target")
    server.ok("/weights_checker", action="snapshot")
    server.ok("/weights_checker", action="reset_tensors", selector="draft")
    assert checksum(server, selector="target") == target
    refused(server.post("/weights_checker", action="compare", selector="draft"), "draft differs")
    accepted(connect(server, "tensor").send(draft_a.tensors, selector="draft"))
    server.ok("/weights_checker", action="compare")


def test_greedy_output_follows_the_target_whatever_the_draft(server, b, draft_b):
    def tokens():
        return [token for token, _ in server.output(3)]

    sender, before = connect(server, "tensor"), tokens()
    accepted(sender.send(draft_b.tensors, selector="draft"))
    assert tokens() == before
    accepted(sender.send(b.tensors))
    assert tokens() != before
