"""A bf16 trainer publishes to quantized servers, which then hold what compressed-tensors makes of its weights."""

import pytest
import torch

from liveweights import Publisher
from liveweights.errors import Kind, UpdateRefused
from tests.quantized import QuantizedVersion, quantize_tensors
from tests.server.harness import PROMPT, Q, Server, assert_greedy

slow = pytest.mark.slow


def versions(folder, family, form):
    return (QuantizedVersion(folder / f"seed-{seed}", family, seed, form) for seed in (0, 1))


@pytest.mark.parametrize(
    ("family", "form", "tp_size"),
    [
        ("qwen3_moe", "fp8-block", 1),
        pytest.param("qwen3", "fp8-ue8m0", 2, marks=slow),
        pytest.param("qwen3_moe", "fp8-channel", 1, marks=slow),
        pytest.param("llama", "fp8-static", 1, marks=slow),
        pytest.param("qwen3_moe", "int4", 2, marks=slow),
    ],
)
def test_a_bf16_model_is_served_quantized(tmp_path, family, form, tp_size):
    old, new = versions(tmp_path, family, form)
    with Server(old, f"--tp-size={tp_size}") as server, server.publisher() as publisher:
        before, model = server.output(), new.bf16_model()
        assert publisher.verify(old.bf16_model()) == [] != publisher.verify(model)
        receipt = publisher.publish(model)
        assert publisher.verify(new.tensors) == publisher.verify(model.state_dict()) == []
        assert_greedy(new, PROMPT, after := server.output())
        share = receipt.bytes_sent / sum(tensor.nbytes for tensor in new.bf16_tensors.values())
        assert share < (0.35 if form == "int4" else 0.6)  # The embeddings stay in bf16.

        poisoned = old.bf16_tensors
        poisoned[Q][5, 5] = torch.nan
        with pytest.raises(UpdateRefused, match=Q) as refusal:
            publisher.publish(poisoned)
        assert refusal.value.kind == Kind.FINITE and server.output() == after

        publisher.publish_async(old.bf16_path).result()
        assert server.output() == before
        publisher.rollback()
        assert server.output() == after


@slow
def test_deltas_and_catching_up_are_in_the_quantized_form(tmp_path):
    old, new = versions(tmp_path, "qwen3", "fp8-block")
    stepped = new.bf16_tensors
    stepped[Q][::50, ::7] *= 0.5
    with Server(old) as first, Server(old) as second, Publisher([first.url, second.url], delta=True) as publisher:
        whole = publisher.publish(new.bf16_model(), "1")
        delta = publisher.publish(stepped, "2")
        assert delta.delta and delta.bytes_sent < whole.bytes_sent / 20
        expected = quantize_tensors(stepped, "fp8-block")[0]
        assert publisher.verify(expected) == []
        for source in (stepped, None):
            second.publish(old)
            assert publisher.level(source).caught_up == [second.url]
            assert publisher.verify(expected) == []
