"""A fleet's servers get its adapters before they get a request."""

import pytest

from liveweights import Store
from tests import toy, toy_lora
from tests.fleet.tools import ask, replaced, token, urls

CONFIG = toy_lora.config()


def assert_serve(fleet, size, seed, base):
    statuses = fleet.statuses().values()
    assert [{name: each.version for name, each in s.adapters.items()} for s in statuses] == [
        {"policy": str(seed)}
    ] * size
    for _ in range(size):
        expected = token(base) + toy_lora.token(toy_lora.weights(seed), CONFIG)
        assert ask(fleet, lora_path="policy") == (str(seed), expected)


def test_new_and_restarted_servers_get_the_adapters(start, hatchery):
    hatchery.arguments["lora"] = True
    fleet = start(1)
    fleet.publish(toy.weights(5), "base")
    for seed, name in enumerate(["gone", "policy", "policy"]):
        fleet.publish(toy_lora.weights(seed), seed, adapter=name, config=CONFIG)
    fleet.remove_adapter("gone")
    fleet.scale(2)
    assert_serve(fleet, 2, 2, base=5)

    fleet.rollback(adapter="policy")  # The new server never had version 1.
    replaced(fleet)
    assert_serve(fleet, 2, 1, base=5)
    hatchery.servers[dead := urls(fleet)[0]].stop()
    replaced(fleet, dead)
    assert_serve(fleet, 2, 1, base=5)


@pytest.mark.slow
def test_a_fleet_starts_on_the_adapters_of_its_store(start, hatchery, tmp_path):
    hatchery.arguments["lora"] = True
    for seed in (1, 2):
        Store(tmp_path).publish(toy_lora.weights(seed), seed, adapter="policy", config=CONFIG)
    fleet = start(1, store=tmp_path)
    assert_serve(fleet, 1, 2, base=0)
    fleet.pull("1", adapter="policy")
    fleet.scale(2)
    assert_serve(fleet, 2, 1, base=0)
