"""Adapters through `sglang.Engine`, which signals its parent and so gets a process of its own."""

import sys
from pathlib import Path

import pytest

from tests.server.harness import PROMPT, Version, logprobs, run_with_sglang
from tests.server.lora import LINEAR, TOLERANCE, Adapter, error, spans


@pytest.mark.slow
def test_engine_knows_adapters(tmp_path):
    result = run_with_sglang("-m", __name__, str(tmp_path), env={"SGLANG_HOST_IP": "127.0.0.1"})
    assert "all passed" in result.stdout, result.stdout[-5000:]


def drive(engine, one, two):
    def assert_serves(name, adapter, label):
        sampling = {"max_new_tokens": 3, "temperature": 0}
        answer = engine.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, lora_path=name)
        assert error(adapter.model, logprobs(answer)) < TOLERANCE and spans(answer) == [label]

    assert engine.publish_weights(one.model, "one", adapter="policy").adapter == "policy"
    assert_serves("policy", one, "one")
    engine.loop.run_until_complete(engine.async_publish_weights(two.path, "two", adapter="policy"))
    assert_serves("policy", two, "two")
    assert engine.verify_weights(two.model, adapter="policy") == []
    assert set(engine.verify_weights(one.model, adapter="policy")) == set(one.tensors)
    engine.rollback_weights(adapter="policy")
    assert_serves("policy", one, "one")

    assert engine.load_lora_adapter("folder", one.path).success
    assert engine.load_lora_adapter_from_tensors("tensors", two.tensors, two.config).success
    assert_serves("folder", one, "a")
    assert_serves("tensors", two, "a")
    refusal = engine.load_lora_adapter_from_tensors("dora", two.tensors, two.config | {"use_dora": True})
    assert not refusal.success and "use_dora" in refusal.error_message
    assert engine.unload_lora_adapter("tensors").success
    engine.remove_adapter("policy")
    assert list(engine.weight_status().adapters) == ["folder"]


def main(folder):
    import sglang

    a = Version(folder / "a", "llama", 0)
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": LINEAR}
    engine = sglang.Engine(model_path=a.path, weight_version="a", dtype="float32", **lora)
    try:
        drive(engine, Adapter(folder / "one", a, 1), Adapter(folder / "two", a, 2))
        print("all passed", flush=True)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
