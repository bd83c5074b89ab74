"""Real servers in a fleet are killed or frozen, and a real publisher is killed, at each point of an update."""

import contextlib
import os
import signal
import sys

import pytest
from safetensors.torch import load_file

from liveweights import Publisher, ServerUnavailable, Status
from liveweights.trainer import client
from liveweights.trainer.decision import Rolling
from tests.server.harness import Server, run_with_sglang
from tests.waiting import until

PATIENCE = 6
"""A freeze costs this much, and a sound server on a loaded machine must answer within it."""
# No transaction expires by itself while a test runs.
PATIENT = {"LIVEWEIGHTS_TIMEOUT": "300"}


class Hooked(client.Server):
    """Runs `act` once, before or after its first call to `path`."""

    def __init__(self, url, when=None, path=None, act=None):
        super().__init__(url)
        self.hooks = {(when, path): act}

    def call(self, path, *arguments, **options):
        self.hooks.pop(("before", path), bool)()
        answer = super().call(path, *arguments, **options)
        self.hooks.pop(("after", path), bool)()
        return answer


def interrupted(tensors, urls, act):
    """The tensors as pairs, with a call to `act` half way, once every server has opened the transaction."""
    for index, pair in enumerate(tensors.items()):
        if index == len(tensors) // 2:
            with Publisher(urls) as watcher:
                until(lambda: all(status.transaction for status in watcher.statuses().values()))
            act()
        yield pair


@contextlib.contextmanager
def freezer(server):
    """Gives a function that stops all the server's processes. They go on afterwards."""
    try:
        yield lambda: os.killpg(server.process.pid, signal.SIGSTOP)
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def started(a):
    with Server(a, env=PATIENT) as first, Server(a, "--tp-size=2", env=PATIENT) as second:
        yield first, second


@pytest.fixture
def pair(started):
    """One at TP 1 and one at TP 2, on `a`."""
    return [server.reset() for server in started]


def test_a_server_killed_while_staging_is_named_and_none_commits(pair, a, b):
    with Server(a) as victim:
        urls = [victim.url, *(server.url for server in pair)]
        with Publisher(urls) as publisher, pytest.raises(ServerUnavailable, match=victim.url):
            publisher.publish(interrupted(b.tensors, urls, victim.process.stop), "b")
    until(lambda: not any(server.status()["transaction"] for server in pair))
    for server in pair:
        server.assert_serves(a)

    with Publisher(urls, min_servers=2) as publisher:
        assert list(publisher.publish(b.tensors, "b").failed) == [victim.url]
        assert [isinstance(status, Status) for status in publisher.statuses().values()] == [False, True, True]
    for server in pair:
        server.assert_serves(b)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", "broadcast"])
def test_the_rest_go_on_without_a_server_killed_while_staging(pair, a, b, transport):
    with Server(a) as victim:
        urls = [victim.url, *(server.url for server in pair)]
        with Publisher(urls, transport, min_servers=2, patience=20) as publisher:
            receipt = publisher.publish(interrupted(b.tensors, urls, victim.process.stop), "b")
            assert list(receipt.failed) == [victim.url]
    for server in pair:
        server.assert_serves(b)


def test_a_server_frozen_while_staging_is_named_and_none_commits(pair, a, b):
    (sound, victim), urls = pair, [server.url for server in pair]
    with Publisher(urls, patience=PATIENCE) as publisher:
        with freezer(victim) as freeze:
            with pytest.raises(ServerUnavailable, match=victim.url):
                publisher.publish(interrupted(b.tensors, urls, freeze), "b")
            sound.assert_serves(a)
        victim.assert_serves(a)
        until(lambda: not any(server.status()["transaction"] for server in pair))
        assert publisher.publish(b.tensors, "b").failed == {}
    for server in pair:
        server.assert_serves(b)


def test_a_server_frozen_after_its_vote_is_reported_and_catches_up(pair, b):
    sound, victim = pair
    with freezer(victim) as freeze:
        servers = [Hooked(victim.url, "after", "/publish_weights", freeze), sound.url]
        with Publisher(servers, patience=PATIENCE) as publisher:
            assert list(publisher.publish(b.tensors, "b").failed) == [victim.url]
        sound.assert_serves(b)
    with Publisher([victim.url, sound.url]) as successor:
        leveling = successor.level(b.tensors)
    assert (leveling.version, leveling.behind) == ("b", {})
    victim.assert_serves(b)


@pytest.mark.parametrize(
    ("point", "label", "committed", "aborted"),
    [("staging", "a", 0, None), ("voted", "a", 0, 2), ("committing", "b", 1, 0), ("checking", "a", 0, 1)],
)
def test_a_new_publisher_finishes_what_a_killed_one_left(pair, a, b, c, point, label, committed, aborted):
    urls = [server.url for server in pair]
    killed = run_with_sglang("-m", "tests.server.test_fleet_failures", point, b.path, *urls)
    assert killed.returncode == -signal.SIGKILL, killed.stdout[-5000:]
    with Publisher(urls) as successor:
        leveling = successor.level()
        assert (leveling.version, leveling.behind) == (label, {})
        assert len(leveling.committed) == committed and aborted in (None, len(leveling.aborted))
        for server in pair:
            server.assert_serves({"a": a, "b": b}[label])
        assert successor.publish(c.tensors, "c").failed == {}
    for server in pair:
        server.assert_serves(c)


def publish_and_die(point, folder, *urls):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    weights, servers = load_file(f"{folder}/model.safetensors"), list(urls)
    if point == "staging":
        weights = interrupted(weights, urls, die)
    elif point != "checking":
        index = ["voted", "committing"].index(point)
        servers[index] = Hooked(urls[index], "before", "/commit_weight_update", die)
    Publisher(servers).publish(weights, "b", rolling=Rolling(check=die if point == "checking" else None))


if __name__ == "__main__":
    publish_and_die(*sys.argv[1:])
