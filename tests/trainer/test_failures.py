"""A server or the publisher dies or freezes at each point of an update."""

import psutil
import pytest

from liveweights import LiveWeightsError, ServerUnavailable, Status
from tests.trainer.tools import HIDDEN, assert_serve, big, interrupted
from tests.waiting import until

PATIENCE = 5.0
"""A freeze costs this much, and a sound server on a loaded machine must answer within it."""
# The servers' own timeout is far longer, so a test that waited for that would fail.
pytestmark = pytest.mark.timeout(110, func_only=True)

CHANNELS = {"shm": ("auto", None), "relay": ("auto", "b"), "broadcast": ("broadcast", None)}


@pytest.fixture
def fleet(start, connect):
    def fleet(channel="shm", fault="stop", **options):
        transport, node = CHANNELS[channel]
        servers = start(3, hidden=HIDDEN, node=node)
        patience = PATIENCE if fault == "freeze" else 60
        return servers, connect(servers, transport=transport, patience=patience, **{"delta": False} | options)

    return fleet


def assert_idle(servers):
    until(lambda: not any(server.status()["transaction"] for server in servers))


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_server_killed_while_staging_is_named_and_none_commits(fleet, channel):
    (victim, *rest), publisher = fleet(channel)
    with pytest.raises(ServerUnavailable, match=f"1 of 3 servers failed.*\n.*{victim.url}"):
        publisher.publish(interrupted(big(1), victim.stop), "1")
    assert_idle(rest)
    assert_serve(rest, big(0), "default")
    assert [isinstance(status, Status) for status in publisher.statuses().values()] == [False, True, True]
    del publisher.servers[0]
    publisher.publish(big(1), "1")
    assert_serve(rest, big(1), "1")


def test_a_server_frozen_while_staging_is_named_and_none_commits(fleet):
    (victim, *rest), publisher = fleet(fault="freeze")
    with pytest.raises(ServerUnavailable, match=f"1 of 3 servers failed.*\n.*{victim.url}"):
        publisher.publish(interrupted(big(1), victim.freeze), "1")
    assert_serve(rest, big(0), "default")
    victim.thaw()
    assert_idle([victim, *rest])
    assert_serve([victim], big(0), "default")


@pytest.mark.parametrize(
    ("channel", "fault"), [*((channel, "stop") for channel in CHANNELS), ("relay", "freeze"), ("broadcast", "freeze")]
)
def test_the_rest_go_on_without_a_server_that_fails_while_staging(fleet, channel, fault):
    """On another node the victim is the relay."""
    (victim, *rest), publisher = fleet(channel, fault, min_servers=2)
    receipt = publisher.publish(interrupted(big(1), getattr(victim, fault)), "1")
    assert list(receipt.failed) == [victim.url]
    assert_serve(rest, big(1), "1")


@pytest.mark.parametrize("channel", CHANNELS)
def test_the_rest_go_on_without_a_server_that_dies_after_its_status(fleet, channel):
    (*rest, victim), publisher = fleet(channel, min_servers=2)
    publisher.servers.reverse()
    publisher.servers[0].after["/weight_manifest"] = victim.stop
    assert list(publisher.publish(big(1), "1").failed) == [victim.url]
    assert_serve(rest, big(1), "1")


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_a_server_that_fails_after_its_vote_is_reported(fleet, fault):
    (victim, *rest), publisher = fleet(fault=fault)
    publisher.servers[0].after["/publish_weights"] = getattr(victim, fault)
    receipt = publisher.publish(big(1), "1")
    assert list(receipt.failed) == [victim.url]
    assert_serve(rest, big(1), "1")
    if fault == "freeze":
        victim.thaw()
        assert publisher.level(big(1)).behind == {}
        assert_serve([victim], big(1), "1")


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_a_server_that_fails_after_its_commit_shows_in_status(fleet, fault):
    (victim, *rest), publisher = fleet(fault=fault)
    publisher.servers[0].after["/commit_weight_update"] = getattr(victim, fault)
    assert publisher.publish(big(1), "1").failed == {}
    lost, *found = publisher.statuses().values()
    assert isinstance(lost, LiveWeightsError) and victim.url in str(lost)
    assert [status.version for status in found] == ["1", "1"]
    assert_serve(rest, big(1), "1")


@pytest.mark.parametrize("keeps_copy", [False, True])
def test_a_server_that_loses_its_vote_is_brought_level_or_reported(fleet, keeps_copy):
    (victim, *rest), publisher = fleet(delta=keeps_copy)
    publisher.servers[0].before["/commit_weight_update"] = lambda: victim.post("/abort_weight_update")
    receipt = publisher.publish(big(1), "1")
    assert (receipt.caught_up, list(receipt.failed)) == (([victim.url], []) if keeps_copy else ([], [victim.url]))
    assert_serve([victim], *((big(1), "1") if keeps_copy else (big(0), "default")))
    assert_serve(rest, big(1), "1")


def test_a_vote_that_never_heard_the_decision_does_not_block_the_next_update(fleet):
    servers, publisher = fleet()

    def lose():
        raise ServerUnavailable("Lost on the way.", "timeout")

    publisher.servers[0].before["/commit_weight_update"] = lose
    assert list(publisher.publish(big(1), "1").failed) == [servers[0].url]
    assert servers[0].status()["transaction"]["phase"] == "voted"
    assert publisher.publish(big(0), "2").failed == {}
    assert_serve(servers, big(0), "2")


@pytest.mark.parametrize(
    ("channel", "point", "stands", "committed", "aborted"),
    [
        *((channel, "staging", False, 0, None) for channel in CHANNELS),
        ("shm", "voted", False, 0, 3),
        ("shm", "committing", True, 2, 0),
        ("shm", "committed", True, 0, 0),
        ("shm", "checking", False, 0, 2),
        ("shm", "checked", True, 1, 0),
    ],
)
def test_a_new_publisher_levels_what_a_killed_one_left(fleet, nursery, channel, point, stands, committed, aborted):
    servers, successor = fleet(channel)
    doomed = nursery.fork("publisher", urls=[s.url for s in servers], point=point, transport=CHANNELS[channel][0])
    until(lambda: doomed.process.status() == psutil.STATUS_STOPPED)
    doomed.stop()
    leveling = successor.level()
    assert (leveling.version, leveling.behind) == ("1" if stands else "default", {})
    assert len(leveling.committed) == committed and aborted in (None, len(leveling.aborted))
    assert_serve(servers, big(int(stands)), leveling.version)
    assert successor.publish(big(1), "2").failed == {}
