"""A PEFT model published to bases that are quantized, tied or loaded with arithmetic, and an update of those bases."""

import pytest

from tests.quantized import QuantizedVersion
from tests.server import harness, lora
from tests.server.harness import Version, logprobs
from tests.server.lora import ATTENTION, LINEAR, Adapter, LoraServer, error, spans

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "form", "tp_size"),
    [
        ("qwen3", "fp8-block", 1),
        ("llama", "online", 1),
        ("llama", "int4", 2),
        ("gemma2", None, 1),
        ("qwen3_moe", None, 1),
    ],
)
def test_adapters_and_their_base_are_updated_apart(tmp_path, family, form, tp_size):
    a, b = (
        QuantizedVersion(tmp_path / label, family, seed, form) if form else Version(tmp_path / label, family, seed)
        for seed, label in enumerate("ab")
    )
    modules = ATTENTION if "moe" in family else LINEAR
    one, two, two_on_b = (
        Adapter(tmp_path / label, base, seed, target_modules=modules)
        for label, base, seed in (("one", a, 1), ("two", a, 2), ("two-on-b", b, 2))
    )
    flags = [*a.flags, "--dtype=bfloat16"] if form else []
    tolerance = harness.TOLERANCE if form else lora.TOLERANCE

    def assert_serves(adapter, label):
        answer = server.generate(lora_path="policy")
        errors = {each: error(each.model, logprobs(answer)) for each in (one, two, two_on_b)}
        assert [each.label for each in errors if errors[each] < tolerance] == [adapter.label], errors.values()
        assert spans(answer) == [label]

    with LoraServer(a, *flags, f"--tp-size={tp_size}", modules=modules) as server, server.publisher() as publisher:
        for adapter in (one, two):
            publisher.publish(adapter.model, adapter.label, adapter="policy")
            assert_serves(adapter, adapter.label)
        assert publisher.publish(b.path, "b").staging != "in_place"
        assert_serves(two_on_b, "two")
        assert publisher.verify(b.path) == publisher.verify(two.model, adapter="policy") == []
        publisher.rollback()
        assert_serves(two, "two")
        publisher.sleep(keep_weights=True)
        publisher.wake()
        publisher.rollback(adapter="policy")
        assert_serves(one, "one")
