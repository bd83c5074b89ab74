"""Servers, actors and nodes die or freeze. Every server in service stays wholly on one version."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import ray

from liveweights import Publisher, ServerUnavailable, Store, UpdateRefused
from liveweights.trainer.decision import Rolling
from tests import toy
from tests.fleet.tools import add_node, ask, assert_serves, replaced, states, token, until, urls
from tests.trainer.tools import interrupted


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def running(fleet):
    return [fleet._router._picker.running[url] for url in urls(fleet)]


@pytest.mark.parametrize(("victim", "why"), [("server_pid", "last words"), ("actor_pid", "Ray lost its actor")])
def test_a_request_outlives_its_server_which_comes_back_on_the_current_version(start, hatchery, victim, why):
    fleet = start(2)
    fleet.publish(toy.weights(1), 1)
    place = fleet.members()[0].place
    hatchery.open.clear()
    hatchery.servers[place.url].post("/pause_generation")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, fleet)
        until(lambda: running(fleet) == [1, 0])
        kill(getattr(place, victim))
        assert reply.result() == ("1", token(1))
    until(lambda: states(fleet) == ["serving", "starting"])
    assert fleet.publish(toy.weights(2), 2).failed == {}
    hatchery.open.set()
    replaced(fleet, place.url)
    assert_serves(fleet, 2, "2", toy.weights(2))
    member = fleet.members()[0]
    assert (member.restarts, member.place.actor_pid != place.actor_pid) == (1, victim == "actor_pid")
    assert why in member.error


def test_an_actor_dies_while_an_update_is_staged(start, hatchery):
    fleet = start(2)
    place = fleet.members()[0].place

    def kill_it():
        kill(place.actor_pid)
        until(lambda: not hatchery.servers[place.url].alive)

    assert list(fleet.publish(interrupted(toy.weights(1), kill_it), 1).failed) == [place.url]
    replaced(fleet, place.url)
    assert_serves(fleet, 2, "1", toy.weights(1))


def test_calls_wait_when_every_server_has_died(start, hatchery):
    fleet = start(1)
    fleet.publish(toy.weights(1), 1)
    kill(fleet.members()[0].place.server_pid)
    assert ask(fleet) == ("1", token(1))

    expected = toy.weights(1) | {toy.Q: toy.weights(2)[toy.Q]}
    for step, (weights, partial) in enumerate([({toy.Q: expected[toy.Q]}, True), (expected, False)], 2):
        hatchery.open.clear()
        kill(fleet.members()[0].place.server_pid)
        until(lambda: not fleet.servers)
        with ThreadPoolExecutor(1) as pool:
            receipt = pool.submit(fleet.publish, weights, step, partial)
            hatchery.open.set()
            assert receipt.result().version == str(step)
        assert ask(fleet) == (str(step), toy.token(expected))


@pytest.mark.slow
def test_a_node_dies_and_its_server_moves_to_another(start, cluster, loopback):
    node = add_node(cluster, loopback, resources={"seat": 1})
    fleet = start(2, resources={"seat": 1})
    fleet.publish(toy.weights(1), 1)
    kept, lost = sorted((member.place for member in fleet.members()), key=lambda place: place.node == node.node_id)
    assert (kept.node, lost.node) == (cluster.head_node.node_id, node.node_id)

    cluster.remove_node(node, allow_graceful=False)
    assert {ask(fleet) for _ in range(4)} == {("1", token(1))}
    until(lambda: urls(fleet) == [kept.url])
    fleet.publish(toy.weights(2), 2)
    assert states(fleet) == ["serving", "starting"]

    spare = add_node(cluster, loopback, resources={"seat": 1})
    replaced(fleet, lost.url)
    assert {member.place.node for member in fleet.members()} == {spare.node_id, kept.node}
    assert_serves(fleet, 2, "2", toy.weights(2))


@pytest.mark.slow
def test_a_frozen_server_is_restarted_and_its_request_goes_elsewhere(start, hatchery):
    fleet = start(2, silence=10)
    fleet.publish(toy.weights(1), 1)
    frozen = urls(fleet)[0]
    hatchery.servers[frozen].freeze()
    assert [each.token_ids for each in fleet.generate([[1], [2]])] == [[token(1)]] * 2
    replaced(fleet, frozen)
    assert "did not answer for 10 seconds" in fleet.members()[0].error
    assert_serves(fleet, 2, "1", toy.weights(1))


def test_max_lag_passes_over_a_server_that_is_behind(start, hatchery, tmp_path):
    # The store is empty, so the server that misses an update stays behind.
    fleet = start(2, store=tmp_path)
    fleet.publish(toy.weights(1), 1)
    late, prompt = (hatchery.servers[url] for url in urls(fleet))
    for step in (2, 3):
        with fleet.exclusive():  # Or the fleet would abort the transaction that keeps it busy.
            late.post("/begin_weight_update").raise_for_status()
            assert list(fleet.publish(toy.weights(step), step).failed) == [late.url]
        until(lambda: late.status()["transaction"] is None)
    assert [member.lag for member in fleet.members()] == [2, 0]
    for max_lag, steps in [(None, {1, 3}), (2, {1, 3}), (1, {3}), (0, {3})]:
        assert {ask(fleet, max_lag=max_lag) for _ in range(4)} == {(str(step), token(step)) for step in steps}

    hatchery.open.clear()
    prompt.stop()
    assert ask(fleet) == ("1", token(1))
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, fleet, max_lag=0)
        Store(tmp_path).publish(toy.weights(3), 3)
        assert reply.result() == ("3", token(3))
    assert urls(fleet) == [late.url]


def test_a_server_that_misses_an_update_catches_up_before_a_partial_one(start, hatchery):
    fleet, change = start(2), {toy.NORM: toy.weights(2)[toy.NORM]}
    fleet.publish(toy.weights(3), 0)
    late = hatchery.servers[urls(fleet)[0]]
    with fleet.exclusive():
        late.post("/begin_weight_update").raise_for_status()
        assert list(fleet.publish(toy.weights(1), 1).failed) == [late.url]
        assert fleet.publish(change, 2, partial=True).failed == {}
    assert_serves(fleet, 2, "2", toy.weights(1) | change)


def test_a_server_that_a_failed_update_leaves_astray_is_brought_back(start):
    fleet = start(2)
    fleet.publish(toy.weights(1), 1)

    def spoil_the_rollback(tried):
        with Publisher(tried) as other:
            other.publish(toy.weights(3), 3)
        return False

    with pytest.raises(UpdateRefused, match="failed its check"):
        fleet.publish(toy.weights(2), 2, rolling=Rolling(check=spoil_the_rollback))
    until(lambda: {status.version for status in fleet.statuses().values()} == {"1"})
    assert_serves(fleet, 2, "1", toy.weights(1))


@pytest.mark.slow
def test_servers_end_with_the_process_that_made_their_fleet(cluster, loopback, hatchery):
    code = f"""
from liveweights.fleet import Fleet
from tests.fleet.launch import Toy
fleet = Fleet({hatchery.path!r}, address={cluster.address!r}, resources=dict(room=1), launch=Toy)
print("Serving.", flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with loopback.applied():
        owner = subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True, **pipes)
    with owner:
        assert "Serving.\n" in owner.stdout
        (server,) = hatchery.servers.values()
        owner.kill()
    until(lambda: not server.alive and ray.available_resources().get("room") == 4)


@pytest.mark.slow
def test_a_server_that_cannot_start_is_reported_and_not_tried_for_ever(start, hatchery):
    hatchery.broken = True
    with pytest.raises(ServerUnavailable, match="The toy is broken"):
        start(2)
    until(lambda: ray.available_resources().get("room") == 4)

    hatchery.broken = False
    fleet = start(1)
    fleet.publish(toy.weights(1), 1)
    hatchery.broken = True
    kill(fleet.members()[0].place.server_pid)
    with pytest.raises(ServerUnavailable, match=r"\(failed\) The toy is broken"):
        ask(fleet)
    until(lambda: ray.available_resources().get("room") == 4)

    hatchery.broken = False
    fleet.scale(1)
    assert_serves(fleet, 1, "1", toy.weights(1))


def test_a_server_that_ray_cannot_place_is_reported_at_the_deadline(start):
    with pytest.raises(ServerUnavailable, match="no room"):
        start(1, resources={"unicorn": 1}, timeout=1.0)
    until(lambda: all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()))


def test_a_request_that_kills_servers_is_given_up(start, hatchery):
    fleet = start(1)

    def fatal(request):
        hatchery.servers[f"http://{request.url.netloc.decode()}"].stop()
        raise httpx.ReadError("The connection was reset.")

    fleet._router._http.event_hooks["request"].append(fatal)
    with pytest.raises(ServerUnavailable, match="3 servers died with this request"):
        ask(fleet)
    assert len(hatchery.servers) >= 3
