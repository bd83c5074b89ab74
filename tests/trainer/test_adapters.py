"""Adapters from a publisher to stand-in servers: all or none of them commit, and late ones catch up."""

import pytest
import torch

from liveweights import Conflict, LiveWeightsError, Publisher, Store, UpdateRefused
from liveweights.trainer.decision import Rolling
from tests import toy, toy_lora
from tests.standin import StandIn
from tests.trainer.tools import Watched
from tests.waiting import until

A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
CONFIG = toy_lora.config()


@pytest.fixture
def start(stack):
    def start(count=1, lora=True, **arguments):
        return [stack.enter_context(StandIn(lora=lora, **arguments)) for _ in range(count)]

    return start


def publish(to, seed, name="policy", config=CONFIG, **options):
    return to.publish(toy_lora.weights(seed), seed, adapter=name, config=config, **options)


def assert_serve(servers, seed, name="policy", base=0, config=CONFIG):
    token = toy.token(toy.weights(base)) + toy_lora.token(toy_lora.weights(seed), config)
    for server in servers:
        assert (server.status()["adapters"][name]["version"], server.token(name)) == (str(seed), token)


def test_a_refusal_does_not_speak_of_the_bases_lost_rollback(start, connect):
    publisher = connect(start())
    publish(publisher, 1)
    publisher.publish(toy.weights(1))
    with pytest.raises(UpdateRefused, match="cannot be rolled back"):
        publisher.publish(toy.weights(2) | {toy.NORM: toy.weights(2)[toy.NORM] * torch.nan})
    with pytest.raises(UpdateRefused, match="NaN") as raised:
        tensors = toy_lora.weights(2)
        publisher.publish(tensors | {A: tensors[A] * torch.nan}, adapter="policy", config=CONFIG)
    assert "rolled back" not in str(raised.value)


@pytest.mark.parametrize(("count", "transport"), [(1, "auto"), (2, "auto"), (2, "broadcast")])
def test_publish_verify_roll_back_and_remove(start, connect, count, transport):
    publisher = connect(servers := start(count), transport=transport)
    publisher.publish(toy.weights(5), "base")
    receipt = publish(publisher, 1)
    assert receipt.adapter == "policy" and publisher.last.version == "base"
    assert publisher.publish_async(toy_lora.weights(2), 2, adapter="policy", config=CONFIG).result(60).version == "2"
    assert_serve(servers, 2, base=5)

    def verify(tensors, **config):
        return publisher.verify(tensors, adapter="policy", config=CONFIG | config)

    two = toy_lora.weights(2)
    assert verify(two) == []
    assert (verify(two | {A: two[A] + 1}), verify(two, lora_alpha=9)) == ([A], ["lora_alpha"])
    publisher.rollback()
    assert publisher.rollback(adapter="policy").version == "1"
    assert_serve(servers, 1)
    publisher.remove_adapter("policy")
    assert [server.status()["adapters"] for server in servers] == [{}] * count and publisher.adapters() == []
    for call in (publisher.remove_adapter, lambda name: publisher.rollback(adapter=name), lambda _: verify(two)):
        with pytest.raises(LiveWeightsError, match="policy"):
            call("policy")


def test_one_refusal_keeps_the_old_adapter_everywhere(start, connect):
    publisher = connect(servers := start(2))
    publish(publisher, 1)
    two = toy_lora.weights(2)
    for tensors, config, words in [
        (two | {A: two[A] * torch.nan}, CONFIG, "NaN"),
        ({name: tensor for name, tensor in two.items() if name != A}, CONFIG, "q_proj.lora_A"),
        (toy_lora.weights(2, hidden=96), CONFIG, "expected shape"),
        (toy_lora.weights(2, r=16), toy_lora.config(16), "max-lora-rank"),
    ]:
        with pytest.raises(UpdateRefused, match=words):
            publisher.publish(tensors, adapter="policy", config=config)
    with pytest.raises(UpdateRefused, match="failed its check"):
        publish(publisher, 2, rolling=Rolling(1, check=lambda urls: False))
    with pytest.raises(LiveWeightsError, match="--enable-lora"):
        publish(connect([*servers, *start(lora=False)]), 2)
    servers[1].ranks[0].pool.prepare = lambda *arguments: 1 / 0
    with pytest.raises(LiveWeightsError):
        publish(publisher, 2)
    assert_serve(servers, 1)


def test_level_brings_a_late_server_the_adapters_and_a_missed_removal(start, connect):
    first, second, third = start(3)
    publisher = connect([first, second], min_servers=1)
    for seed, name in enumerate(["policy", "ref", "gone"]):
        publish(publisher, seed, name)
    away = publisher.servers.pop()
    publish(publisher, 1, "ref", config := toy_lora.config(lora_alpha=3))  # Only the scale is new.
    publisher.servers += [away, Watched(third.url)]
    found = publisher.level()
    assert (set(found.caught_up), found.behind) == ({second.url, third.url}, {})
    assert_serve([first, second, third], 0)
    assert_serve([first, second, third], 1, "ref", config=config)

    third.post("/remove_adapter", {"adapter": "policy"}).raise_for_status()
    stranger = connect([first, second, third])
    assert "lacks the adapter 'policy'" in stranger.level().behind[third.url]
    with pytest.raises(Conflict, match="lora_alpha"):
        stranger.level(toy_lora.weights(0), adapter="policy", config=config)
    assert stranger.level(toy_lora.weights(0), adapter="policy", config=CONFIG).caught_up == [third.url]
    assert_serve([third], 0)

    publisher.servers[2].before["/remove_adapter"] = lambda: (_ for _ in ()).throw(Conflict("Not now."))
    publisher.remove_adapter("gone")
    assert publisher.level().caught_up == [third.url] and "gone" not in third.status()["adapters"]


def test_a_server_follows_and_pulls_the_adapters_of_a_store(start, tmp_path):
    store = Store(tmp_path)
    publish(store, 1)
    (server,) = start(follow=str(tmp_path), follow_seconds=0.02)
    assert_serve([server], 1)
    with Publisher(server.url) as publisher:
        store.publish(toy.weights(5), "base")
        store.publish(toy_lora.weights(0, r=16), "wide", adapter="bad", config=toy_lora.config(16))
        publish(store, 2)
        until(lambda: publisher.status().adapters["policy"].version == "2" and publisher.status().version == "base")
        assert_serve([server], 2, base=5)
        bad = until(lambda: (each := publisher.status().following.adapters.get("bad")) and each.error)
        assert "max-lora-rank" in bad and publisher.status().following.error is None

        publisher.pull("1", adapter="policy")
        publish(store, 3, "ref")
        until(lambda: "ref" in publisher.status().adapters)
        assert_serve([server], 1, base=5)
        with pytest.raises(UpdateRefused, match=r"no adapter 'polcy'\. It has 'bad', 'policy', 'ref'"):
            publisher.pull(adapter="polcy")
