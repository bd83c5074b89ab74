"""Adapters through the real `control` and `worker`, with failures that a real server cannot be made to have."""

import gc
import json
import random

import pytest
from safetensors.torch import save_file

from liveweights.worker.lora import AdapterVersion
from tests import toy, toy_lora
from tests.standin import StandIn

A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture
def swap(tmp_path):
    def swap(server, name, seed, **options):
        folder = tmp_path / str(seed)
        folder.mkdir(exist_ok=True)
        save_file(toy_lora.weights(seed), folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(toy_lora.config()))
        source = {"type": "disk", "path": str(folder)}
        return server.post("/publish_weights", {"source": source, "adapter": name, "version": str(seed), **options})

    return swap


def served(server, name):
    """The tokens that the adapter adds, on all ranks."""
    return {rank.pool.token(name) if name in rank.pool.slots else None for rank in server.ranks}


def versions_in_memory():
    return sum(type(each) is AdapterVersion for each in gc.get_objects())


def token(seed):
    return toy_lora.token(toy_lora.weights(seed), toy_lora.config())


@pytest.mark.parametrize(
    ("shape", "step"), [({"tp": 2}, "prepare"), ({"tp": 2}, "serve"), ({"replicas": 2}, "prepare")]
)
def test_a_rank_that_fails_leaves_the_old_adapter_on_all(swap, shape, step):
    with StandIn(lora=True, **shape) as server:
        swap(server, "policy", 1).raise_for_status()
        pool = server.ranks[-1].pool

        def fail_once(*arguments):
            delattr(pool, step)
            raise MemoryError

        for name, expected in (("policy", token(1)), ("new", None)):
            setattr(pool, step, fail_once)
            assert swap(server, name, 2).status_code == 400
            assert served(server, name) == {expected}
        assert {name: each["version"] for name, each in server.status()["adapters"].items()} == {"policy": "1"}
        assert server.token("policy") == toy.token(toy.weights(0), size=server.tp) + token(1)


def test_digests_come_from_the_slot_on_every_rank(swap):
    with StandIn(lora=True, tp=2) as server:
        swap(server, "policy", 1).raise_for_status()
        server.ranks[1].pool.slots["policy"][0][A][0, 0] += 1
        digests = server.post("/weight_digests", {"adapter": "policy"}).json()["tensors"]
        assert [name for name, digest in digests.items() if digest is None] == [A]
        assert server.status()["adapters"]["policy"]["digest"] is None


def test_random_operations_agree_with_a_model_and_keep_two_versions_an_adapter(swap):
    chooser, current, previous = random.Random(0), {}, {}
    gc.collect()
    held_elsewhere = versions_in_memory()
    with StandIn(lora=True) as server:
        for seed in range(1, 60):
            name, action = chooser.choice("xy"), chooser.choice(["swap", "swap", "abort", "rollback", "remove"])
            if action == "swap":
                swap(server, name, seed, in_flight=chooser.choice(["keep", "drain", "abort"])).raise_for_status()
                previous[name], current[name] = current.get(name), seed
            elif action == "abort":
                swap(server, name, seed, commit=False).raise_for_status()
                server.post("/abort_weight_update").raise_for_status()
            elif action == "rollback":
                assert server.post("/rollback_weights", {"adapter": name}).is_success == (name in previous)
                current[name] = previous.pop(name, current.get(name))
            else:
                assert server.post("/remove_adapter", {"adapter": name}).is_success == bool(current.pop(name, None))
                previous.pop(name, None)
            for each in "xy":
                assert served(server, each) == {current.get(each) and token(current[each])}
        pool = server.ranks[0].manager.rank.adapters
        assert {name: str(seed) for name, seed in current.items() if seed} == {
            name: status.version for name, status in pool.status().items()
        }
        assert versions_in_memory() <= 4 + held_elsewhere
