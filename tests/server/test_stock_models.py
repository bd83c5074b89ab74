"""Servers that need more than a copy: one started without weights, tied embeddings, and DeepSeek's derived tensors."""

import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from tests.server.harness import NORM, STOCK, Q, Server
from tests.server.senders import transaction
from tests.server.stock import BUCKETS, TRANSPORTS, accepted, checksum, connect, refused

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
Q_A = Q.replace("q_proj", "q_a_proj")


@pytest.fixture(scope="module")
def tied(make_version):
    return make_version("tied-a", "qwen3", 0), make_version("tied-b", "qwen3", 1)


def start_dummy(version, folder):
    """At TP 2, from a folder without weights, so its manifest comes from the configuration."""
    shutil.copytree(version.path, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return Server(SimpleNamespace(path=folder, label="none"), "--load-format=dummy", "--tp-size=2")


@pytest.fixture
def untouched(tied, tmp_path):
    with start_dummy(tied[0], tmp_path / "model") as server:
        yield server


@pytest.fixture(scope="module")
def dummy(tied, tmp_path_factory):
    with start_dummy(tied[0], tmp_path_factory.mktemp("dummy") / "model") as server:
        yield server


def test_a_dummy_server_has_a_manifest_and_takes_its_first_update(untouched, tied):
    server, (first, second) = untouched, tied
    assert server.status()["models"]["target"]["dummy"] and len(server.output()) == 4
    assert server.ok("/weight_manifest")["tensors"].keys() == first.tensors.keys()
    sender = connect(server, "tensor")
    refused(sender.send({f"policy.{NORM}": first.tensors[NORM]}), NORM)
    accepted(sender.send({NORM: first.tensors[NORM]}))
    assert server.status()["models"]["target"]["dummy"]
    # With no load_format of its own, stock would fill the model with random values again.
    server.ok("/update_weights_from_disk", model_path=second.path, weight_version=second.label)
    assert not server.status()["models"]["target"]["dummy"]
    server.assert_serves(second)


@pytest.mark.parametrize("route", TRANSPORTS)
def test_tied_embeddings_are_one_tensor_under_either_name(dummy, route, tied):
    server, (first, second) = dummy, tied
    with connect(server, route) as sender:
        accepted(sender.send(second.tensors | {HEAD: second.tensors[EMBEDDING]}, weight_version=second.label))
        server.assert_serves(second)
        renamed = {HEAD if name == EMBEDDING else name: tensor for name, tensor in first.tensors.items()}
        accepted(sender.send(renamed, weight_version=first.label))
        server.assert_serves(first)

        refused(sender.send(second.tensors | {HEAD: first.tensors[EMBEDDING]}), HEAD, EMBEDDING, "tied")
        server.ok("/begin_weight_update")
        accepted(sender.send(second.tensors))
        refused(sender.send({HEAD: first.tensors[EMBEDDING]}), HEAD, EMBEDDING, "tied")
        refused(server.post("/end_weight_update"))
    server.assert_serves(first)


@pytest.fixture(scope="module")
def deepseek(make_version):
    """With what a cold start on `cold` gave."""
    cold, other = make_version("cold", "deepseek_v3", 0), make_version("other", "deepseek_v3", 1)
    with Server(cold) as server:
        yield SimpleNamespace(server=server, cold=cold, other=other, output=server.output(), sum=checksum(server))


@pytest.mark.parametrize(
    ("route", "in_transaction"), [*((route, True) for route in TRANSPORTS), *((route, False) for route in BUCKETS)]
)
def test_a_pair_that_loads_together_may_come_in_different_buckets(deepseek, route, in_transaction):
    server, tensors = deepseek.server, deepseek.cold.tensors
    server.publish(deepseek.other)
    old = server.output()
    late = {name: tensors.pop(name) for name in list(tensors) if ".kv_a_proj_with_mqa." in name}
    with connect(server, route) as sender:
        if in_transaction:
            with transaction(server.url):
                accepted(sender.send(tensors))
                accepted(sender.send(late))
                assert server.output() == old
        else:
            accepted(sender.send(tensors))
            assert server.status()["models"]["target"]["not_rewritten"] == len(late)
            accepted(sender.send(late))
    assert server.status()["models"]["target"]["not_rewritten"] == 0
    assert (server.output(), checksum(server)) == (deepseek.output, deepseek.sum)
    assert old != deepseek.output


def test_half_of_the_pair_is_not_dropped_in_silence(deepseek, make_version):
    server = deepseek.server
    server.publish(deepseek.other)
    half = {Q_A: deepseek.cold.tensors[Q_A]}
    with transaction(server.url):
        accepted(connect(server, "tensor").send(half))
    mixed = deepseek.other.tensors | half
    save_file(mixed, f"{(cold := make_version('mixed', 'deepseek_v3', 1)).path}/model.safetensors")
    with Server(cold, env=STOCK) as stock:
        assert checksum(server) == checksum(stock)
