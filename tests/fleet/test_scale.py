"""Servers come and go, and each new one reaches the fleet's version before it gets a request."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch

from liveweights import Conflict, ServerUnavailable, Store, UpdateRefused
from liveweights.adapters.generator import Generator
from liveweights.trainer.decision import Rolling
from tests import toy
from tests.fleet.tools import ask, assert_serves, replaced, states, token, until, urls


def test_requests_spread_and_a_fleet_grows_and_shrinks(start, hatchery):
    fleet = start(2)
    assert ask(fleet) == ask(fleet) == ("default", token(0))
    assert [member.requests for member in fleet.members()] == [1, 1]
    assert fleet.publish(toy.weights(1), 1).failed == {}
    fleet.scale(3)
    assert_serves(fleet, 3, "1", toy.weights(1))
    assert [each.token_ids for each in fleet.generate([[1], [2], [3]])] == [[token(1)]] * 3
    assert [member.requests for member in fleet.members()] == [2, 2, 1]
    until(lambda: ray.available_resources().get("room") == 1)

    first, *others = urls(fleet)
    fleet.scale(1)
    assert urls(fleet) == [first]
    until(lambda: ray.available_resources().get("room") == 3)
    until(lambda: not any(hatchery.servers[url].alive for url in others))

    fleet.scale(0)
    with pytest.raises(ServerUnavailable, match="has no servers"):
        ask(fleet)
    with pytest.raises(ServerUnavailable, match="has no servers"):
        fleet.publish(toy.weights(2), 2)
    fleet.scale(1)
    assert_serves(fleet, 1, "1", toy.weights(1))

    fleet.close()
    fleet.close()
    assert ray.is_initialized()
    until(lambda: ray.available_resources().get("room") == 4)
    with pytest.raises(Conflict, match="closed"):
        fleet.scale(1)


def test_no_request_fails_or_goes_back_in_time_while_it_scales_and_publishes(start):
    fleet, done, step = start(1), threading.Event(), 1
    fleet.publish(toy.weights(step), step)

    def generate():
        count = 0
        while not done.is_set():
            published = int(fleet.last.version)
            label, said = ask(fleet, 5)
            assert int(label) >= published and said == token(int(label))
            count += 1
        return count

    with ThreadPoolExecutor(2) as pool:
        generating = [pool.submit(generate) for _ in range(2)]
        try:
            for size in (3, 1):
                fleet.scale(size, wait=False)
                while (step := step + 1) and fleet.publish(toy.weights(step), step) and len(fleet.servers) != size:
                    done.wait(0.3)
        finally:
            done.set()
        assert all(each.result() for each in generating)
    assert_serves(fleet, 1, str(step), toy.weights(step))


def test_a_server_that_leaves_finishes_the_requests_of_other_clients(start, hatchery):
    fleet = start(1)
    server = hatchery.servers[urls(fleet)[0]]
    server.post("/pause_generation")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.generate, 500)
        # A drain is refused only while a request waits under the pause.
        until(lambda: _cannot_drain(fleet))
        server.post("/continue_generation")
        fleet.scale(0)
        assert len(reply.result().json()["output_ids"]) == 500


def _cannot_drain(fleet):
    try:
        fleet.publish(toy.weights(0), "default", in_flight="drain")
    except Conflict:
        return True
    return False


def test_a_newcomer_gets_what_was_committed_and_not_what_the_trainer_has_since_done(start):
    fleet, weights = start(1), toy.weights(1, dtype=torch.float32)
    for step in (1, 2):  # So that the copies' memory is in use again.
        fleet.publish(toy.weights(5 + step), -step)
    with torch.inference_mode():
        fleet.publish_async(iter(weights.items()), 1)
    expected = {name: tensor.bfloat16() for name, tensor in weights.items()}
    for tensor in weights.values():
        tensor.zero_()
    expected[toy.Q] = toy.weights(2)[toy.Q]
    fleet.publish({toy.Q: expected[toy.Q]}, 2, partial=True)
    with pytest.raises(UpdateRefused, match="norm"):
        fleet.publish(toy.weights(3) | {toy.NORM: torch.full((64,), torch.nan)}, 3)
    with pytest.raises(UpdateRefused, match="failed its check"):
        fleet.publish(toy.weights(4), 4, rolling=Rolling(check=lambda urls: False))
    fleet.scale(2)
    assert_serves(fleet, 2, "2", expected)


def test_a_rollback_takes_newcomers_to_the_version_before_and_not_to_their_checkpoint(start):
    fleet = start(1)
    with pytest.raises(Conflict, match="nothing to roll back"):
        fleet.rollback()
    for step in (1, 2):
        fleet.publish(toy.weights(step), step)
    fleet.scale(2)
    assert fleet.rollback().version == "1"
    assert {ask(fleet) for _ in range(4)} == {("1", token(1))}
    replaced(fleet)
    assert_serves(fleet, 2, "1", toy.weights(1))


@pytest.mark.slow
def test_a_newcomer_goes_back_to_the_checkpoint_by_a_restart(start):
    fleet, change = start(1), {toy.NORM: toy.weights(1)[toy.NORM]}
    fleet.publish(change, 1, partial=True)
    fleet.scale(2)
    assert_serves(fleet, 2, "1", toy.weights(0) | change)
    newcomer = urls(fleet)[1]
    assert fleet.rollback().version == "default"
    replaced(fleet, newcomer)
    assert_serves(fleet, 2, "default", toy.weights(0))


def test_newcomers_read_the_version_being_served_from_a_store(start, tmp_path):
    store = Store(tmp_path)
    store.publish(toy.weights(1), 1)
    fleet = start(1, store=tmp_path)
    assert_serves(fleet, 1, "1", toy.weights(1))
    for step in (2, 3):
        store.publish(toy.weights(step), step)
    fleet.publish(toy.weights(2), 2)
    fleet.scale(2)
    assert_serves(fleet, 2, "2", toy.weights(2))
    assert fleet.pull().version == "3"
    assert_serves(fleet, 2, "3", toy.weights(3))


@pytest.mark.parametrize(("stored", "why"), [(None, "'?\"?7"), (8, "other weights under that label")])
def test_one_that_a_store_cannot_bring_level_waits_for_the_next_update(start, tmp_path, stored, why):
    fleet = start(1, store=tmp_path)
    fleet.publish(toy.weights(7), 7)
    Store(tmp_path).publish(toy.weights(stored or 6), 7 if stored else 6)
    with pytest.raises(ServerUnavailable, match=rf"1 of 2 servers are in service.*\(joining\).*{why}"):
        fleet.scale(2)
    assert states(fleet) == ["joining", "serving"]
    assert {ask(fleet) for _ in range(4)} == {("7", token(7))}
    fleet.publish(toy.weights(9), 9)
    replaced(fleet)
    assert_serves(fleet, 2, "9", toy.weights(9))


@pytest.mark.parametrize("keep_weights", [True, False])
def test_a_server_that_joins_a_sleeping_fleet_sleeps_too(start, keep_weights):
    fleet = start(1)
    fleet.publish(toy.weights(1), 1)
    fleet.sleep(keep_weights=keep_weights)
    fleet.scale(2)
    assert [status.weights for status in fleet.statuses().values()] == ["released"] * 2
    with pytest.raises(ServerUnavailable, match="Released: weights"):
        ask(fleet)
    fleet.wake(["weights"])
    if not keep_weights:
        fleet.publish(toy.weights(1), 1)
    fleet.wake(["kv_cache", "cuda_graph"])
    assert_serves(fleet, 2, "1", toy.weights(1))


def test_the_adapters_follow_a_fleet(start):
    from liveweights.adapters.torchrl import Engine

    fleet = start(1)
    engine = Engine(fleet)
    engine.update_weights(iter(toy.weights(1).items()))
    fleet.scale(2)
    assert engine.get_dp_size() == 2
    assert [(each.versions, each.token_ids) for each in engine.generate([[1], [2]])] == [(["1"], [token(1)])] * 2

    async def use():
        generator = Generator(fleet)
        await generator.update_weights(toy.weights(2), 2)
        for size in (0, 1):
            await asyncio.to_thread(fleet.scale, size)
        (completion,) = await generator.generate([1])
        await generator.stop()
        return completion

    assert asyncio.run(use()).token_ids == engine.generate([[1]])[0].token_ids == [token(2)]
    engine.close()
    assert ask(fleet) == ("2", token(2))


def test_bad_arguments_are_refused_by_name(start):
    for options, name in [
        ({"size": -1}, "size"),
        ({"size": 1.5}, "size"),
        ({"size": 1, "resources": {}}, "resources"),
        ({"size": 1, "resources": {"GPU": 0}}, "GPU"),
        ({"size": 1, "silence": float("nan")}, "silence"),
    ]:
        with pytest.raises(UpdateRefused, match=name):
            start(**options)
    fleet = start(0)
    for call, name in [
        (lambda: fleet.generate([[1]], max_lag=-1), "max_lag"),
        (lambda: fleet.generate("text"), "prompts"),
        (lambda: fleet.generate([]), "prompts"),
        (fleet.pull, "store"),
    ]:
        with pytest.raises(UpdateRefused, match=name):
            call()
