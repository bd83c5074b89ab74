"""After an update, a server says exactly what stock SGLang says after starting on that checkpoint."""

import contextlib

import pytest

from tests.server.harness import STOCK, Server


@pytest.fixture(scope="module")
def cold(b):
    """By TP size, the output of a cold start on `b`."""
    with contextlib.ExitStack() as stack:
        servers = {size: stack.push(Server(b, f"--tp-size={size}", env=STOCK)) for size in (1, 2)}
        return {size: server.__enter__().output(12) for size, server in servers.items()}


def from_disk(server, version):
    server.ok("/update_weights_from_disk", model_path=version.path, weight_version=version.label)


def by_shared_memory(server, version):
    server.publish(version)


def by_broadcast(server, version):
    with server.publisher(transport="broadcast") as publisher:
        publisher.publish(version.tensors, version.label)


UPDATES = [from_disk, by_shared_memory, by_broadcast]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("server", ["tp1", "tp2", "dp2", "guarded"], indirect=True)
def test_llama(server, update, cold, a, b):
    status, before = server.status(), server.output(12)
    update(server, b)
    # Requests go to the replicas in turn.
    assert [server.output(12) for _ in range(2)] == [cold[status["tp_size"]]] * 2 != [before] * 2
    server.assert_serves(b)
    server.ok("/rollback_weights")
    assert [server.output(12) for _ in range(2)] == [before] * 2
    server.assert_serves(a)


@pytest.mark.parametrize(
    ("family", "tp_size", "staging"),
    [
        pytest.param("qwen3", 1, "plan", marks=pytest.mark.slow),
        ("qwen3_moe", 2, "plan"),
        pytest.param("gemma2", 1, "plan", marks=pytest.mark.slow),
        ("deepseek_v3", 1, "plan"),
    ],
)
def test_family(make_version, family, tp_size, staging):
    old, new = (make_version(f"seed-{seed}", family, seed, moe_intermediate_size=64) for seed in (0, 1))
    with contextlib.ExitStack() as stack:
        server = stack.push(Server(old, f"--tp-size={tp_size}"))
        with Server(new, f"--tp-size={tp_size}", env=STOCK) as stock:
            expected = stock.output(12)
        before = server.__enter__().output(12)
        assert before != expected
        assert server.status()["models"]["target"]["staging"] == staging

        for update in UPDATES:
            update(server, new)
            assert server.output(12) == expected
            server.assert_serves(new)
            server.ok("/rollback_weights")
            assert server.output(12) == before

        # What is staged and then refused must not leak into derived tensors.
        broken = new.tensors
        broken[list(broken)[-1]].view(-1)[-1] = float("nan")
        with server.publisher() as publisher:
            with pytest.raises(Exception, match="NaN"):
                publisher.publish(broken)
            assert server.output(12) == before

            publisher.sleep()
            publisher.wake()
            publisher.publish(new.tensors)
            assert server.output(12) == expected

        # A bucket for each tensor, which parts DeepSeek's two `a_proj`.
        server.publish(old)
        server.ok("/begin_weight_update")
        for name, tensor in new.tensors.items():
            server.send_tensors({name: tensor}).raise_for_status()
        assert server.output(12) == before
        server.ok("/end_weight_update")
        assert server.output(12) == expected
