"""Adapters from a trainer, a store and the commands to a real server, against PEFT's own log-probabilities."""

import peft
import pytest
import transformers
from typer.testing import CliRunner

from liveweights import Publisher, Store, UpdateRefused
from liveweights.cli import app
from tests.gather.ranks import Ranks
from tests.gather.test_sharded import WRAPPERS
from tests.gather.wrappers import with_lora
from tests.models import make_model
from tests.server.lora import Adapter, LoraServer
from tests.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def running(a, followed):
    with LoraServer(a, env={"LIVEWEIGHTS_FOLLOW": str(followed), "LIVEWEIGHTS_FOLLOW_SECONDS": "0.2"}) as server:
        yield server


@pytest.fixture
def server(running):
    return running.clear()


@pytest.fixture
def one(tmp_path, a):
    return Adapter(tmp_path / "one", a, 1)


@pytest.fixture
def two(tmp_path, a):
    return Adapter(tmp_path / "two", a, 2, r=8, lora_alpha=3, use_rslora=True, target_modules=["q_proj", "up_proj"])


@pytest.mark.parametrize("transport", ["auto", "broadcast"])
def test_a_peft_model_is_published_verified_rolled_back_and_removed(server, one, two, transport):
    with server.publisher(transport=transport) as publisher:
        receipt = publisher.publish(one.model, "one", adapter="policy")
        assert receipt.bytes_sent < 2 * sum(tensor.nbytes for tensor in one.tensors.values())
        server.assert_adapter("policy", one)
        publisher.publish_async(two.model, "two", adapter="policy").result(120)
        server.assert_adapter("policy", two)
        assert publisher.verify(two.model, adapter="policy") == publisher.verify(two.path, adapter="policy") == []
        assert "lora_alpha" in publisher.verify(one.model, adapter="policy")
        assert publisher.rollback(adapter="policy").version == "one"
        server.assert_adapter("policy", one)
        publisher.remove_adapter("policy")
        assert (publisher.status().adapters, publisher.status().version) == ({}, "a")


def test_the_sender_names_what_it_refuses(server, one, a, tmp_path):
    with server.publisher() as publisher:
        publisher.publish(one.path, "one", adapter="policy")
        for model, words in [
            (Adapter(tmp_path / "wide", a, 3, r=16).model, "--max-lora-rank 8"),
            (Adapter(tmp_path / "head", a, 3, target_modules=["q_proj", "lm_head"]).model, "lm_head"),
            (with_lora(make_model("llama", 0, hidden_size=96)), "hidden_size|expected shape"),
            (with_lora(make_model("llama", 0, num_hidden_layers=3)), "layers"),
        ]:
            with pytest.raises(UpdateRefused, match=words):
                publisher.publish(model, adapter="policy")
    server.assert_adapter("policy", one)


def test_the_commands(server, one, two):
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--url", server.url], env={"COLUMNS": "200"})

    for adapter in (one, two):
        assert f"\"{adapter.label}\" of the adapter 'policy'" in run("push", adapter.path, "--adapter=policy").output
    assert [run("verify", each.path, "--adapter=policy").exit_code for each in (one, two)] == [1, 0]
    assert run("status").output.splitlines()[-1].split()[:3] == ["adapter", "policy", "two"]
    assert "--adapter" in str(run("push", one.path).exception)
    assert run("rollback", "--adapter=policy").exit_code == 0
    server.assert_adapter("policy", one)
    assert run("remove-adapter", "policy").exit_code == 0 and server.status()["adapters"] == {}


def publish_sharded(url, wrapper, base, folder):
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), folder, is_trainable=True
    )
    model = WRAPPERS[wrapper](model.train())
    with Publisher(url) as publisher:
        return publisher.publish(model, wrapper, adapter="policy").version, publisher.verify(model, adapter="policy")


def test_sharded_trainers(server, a, one, two):
    with Ranks() as ranks:
        for wrapper, adapter in [("fsdp2", one), ("zero3", two), ("fsdp1 peft units", one), ("fsdp1 original", two)]:
            assert ranks.run(publish_sharded, server.url, wrapper, a.path, adapter.path) == [(wrapper, [])] * 2
            server.assert_adapter("policy", adapter, label=wrapper)


def test_a_server_follows_a_stores_adapter_and_its_base(server, followed, one, two, b):
    store = Store(followed)
    for adapter in (one, two):
        store.publish(adapter.model, adapter.label, adapter="kept")
        until(lambda label=adapter.label: server.status()["adapters"].get("kept", {}).get("version") == label)
        server.assert_adapter("kept", adapter)
    store.publish(b.path, "b")
    until(lambda: server.status()["version"] == "b")
    with server.publisher() as publisher:
        publisher.pull("one", adapter="kept")
    server.assert_adapter("kept", one, model=one.on(b))
