"""Experts as a trainer fuses them and as the server pads them."""

import pytest

from tests.server.harness import STOCK, Server


@pytest.mark.parametrize("tp_size", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_state_dict_is_served_into_padded_experts(make_version, tp_size):
    """On a CPU, SGLang pads each rank's experts to a multiple of 32 columns."""
    old, new = (make_version(f"seed-{seed}", "qwen3_moe", seed, moe_intermediate_size=48) for seed in (0, 1))
    with Server(new, f"--tp-size={tp_size}", env=STOCK) as stock:
        expected = stock.output(12)
    with Server(old, f"--tp-size={tp_size}") as server, server.publisher() as publisher:
        before, model = server.output(12), new.model()
        assert before != expected
        assert sorted(publisher.verify(model.state_dict())) == sorted(new.tensors)
        for weights in (model.state_dict(), model.named_parameters()):
            assert publisher.publish(weights).staging == "plan"
            assert server.output(12) == expected
            assert publisher.verify(new.tensors) == publisher.verify(model.state_dict()) == []
            publisher.rollback()
            assert server.output(12) == before
        publisher.sleep()
        publisher.wake()
        publisher.publish(model.state_dict())
        assert server.output(12) == expected
