"""Reading an adapter from a PEFT model, a folder or a state dict, against what PEFT itself saves."""

import json
import os
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from liveweights import Store, UpdateRefused
from liveweights.core.peft import AdapterConfig
from liveweights.gather import gather
from liveweights.gather.adapter import AdapterTensors
from liveweights.trainer.schedule import Schedule
from tests.gather.ranks import Ranks
from tests.gather.test_sharded import WRAPPERS
from tests.gather.wrappers import assert_same, collect, nudge, with_lora
from tests.models import make_model

Q = "model.layers.0.self_attn.q_proj"


def read(weights, name="policy", config=None):
    source = AdapterTensors(weights, name, config)
    return gather(source, collect), AdapterConfig.parse(source.adapter_config)


def saved(model, name="default"):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
        return {key: t.clone() for key, t in load_file(next(Path(folder).rglob("*.safetensors"))).items()}


def llama(**config):
    return with_lora(make_model("llama", 0, torch.float32), **config)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"target_modules": "all-linear"}, 7 / 3),
        ({"target_modules": r".*\.1\..*_proj", "use_rslora": True}, 7 / 3**0.5),
        ({"target_modules": ["embed_tokens", "lm_head", "v_proj"], "lora_alpha": 12}, 4),
        ({"target_modules": ["q_proj"], "layers_to_transform": [0]}, 7 / 3),
    ],
)
def test_every_form_gives_what_peft_saves(config, scale, tmp_path):
    model = llama(**config)
    expected = saved(model)
    model.save_pretrained(tmp_path / "safe")
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    trained = {f"module.{name}": p for name, p in model.named_parameters() if p.requires_grad}
    forms = [
        read(model),
        read(tmp_path / "safe"),
        read(str(tmp_path / "safe/adapter_config.json")),
        read(tmp_path / "pickled"),
        read(iter(trained.items()), config=model.peft_config["default"]),
    ]
    modules = [
        name.removeprefix("base_model.model.") for name, each in model.named_modules() if hasattr(each, "lora_A")
    ]
    for tensors, found in forms:
        assert_same(tensors, expected)
        assert found.scale == pytest.approx(scale)
    assert forms[0][1].target_modules == modules


def test_the_adapter_of_that_name_is_taken_or_else_the_active_one():
    model = llama()
    model.add_adapter("ref", peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    assert_same(read(model)[0], saved(model))
    assert_same(read(model, "ref")[0], saved(model, "ref"))
    model.base_model.set_adapter(["default", "ref"])
    with pytest.raises(UpdateRefused, match="Several adapters are active: default, ref"):
        read(model)
    injected = make_model("llama", 0)
    injected.add_adapter(peft.LoraConfig(r=2))
    assert f"base_model.model.{Q}.lora_A.weight" in read(injected)[0]


def test_the_scale_is_the_one_that_the_forward_pass_uses():
    model = llama(use_rslora=True)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert read(model)[1].scale == pytest.approx(3.5 / 3**0.5)
    model.get_submodule(f"base_model.model.{Q}").set_scale("default", 2)
    with pytest.raises(UpdateRefused, match=f"{Q}.* differ in their scale"):
        read(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(modules_to_save=["lm_head"]), "modules_to_save"),
        (peft.LoraConfig(rank_pattern={"q_proj": 2}), "rank_pattern"),
        (peft.LoraConfig(alpha_pattern={"q_proj": 2}), "alpha_pattern"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_what_sglang_would_ignore_is_refused_by_name(config, message, tmp_path):
    model = peft.get_peft_model(make_model("llama", 0), config)
    model.save_pretrained(tmp_path)
    for weights in (model, tmp_path):
        with pytest.raises(UpdateRefused, match=message) as refusal:
            read(weights)
        assert refusal.value.kind == "adapter"


def test_what_is_no_adapter_or_can_be_read_in_two_ways_is_refused(tmp_path):
    model = llama()
    model.save_pretrained(folder := tmp_path / "step-1")
    model.save_pretrained(folder, safe_serialization=False)
    os.utime(folder / "adapter_model.safetensors", (0, 0))
    assert_same(read(folder)[0], saved(model))
    nudge(model).save_pretrained(folder, safe_serialization=False)
    assert_same(read(folder / "adapter_model.bin")[0], saved(model))
    for weights, message in [
        (make_model("llama", 0), "has no PEFT adapter"),
        (saved(model), "Give its LoraConfig"),
        (3, "Expected a PEFT model"),
        (tmp_path, "These folders in it do: step-1"),
        (tmp_path / "absent", "no such folder"),
        (folder, "adapter_model.bin is newer"),
    ]:
        with pytest.raises(UpdateRefused, match=message):
            read(weights)
    (folder / "adapter_model.bin").unlink()
    config = folder / "adapter_config.json"
    for text, message in [("{", "is not JSON"), ("[]", "Expected a LoraConfig"), (json.dumps({"r": 3}), "lora_alpha")]:
        config.write_text(text)
        with pytest.raises(UpdateRefused, match=message):
            read(folder)


def test_a_schedule_publishes_when_the_factors_or_their_scale_change(tmp_path):
    model = with_lora(make_model("llama", 0, tie_word_embeddings=True), target_modules=["embed_tokens", "q_proj"])
    schedule = Schedule(store := Store(tmp_path), adapter="policy")
    layer = model.get_submodule(f"base_model.model.{Q}")
    for step, weight in enumerate([layer.base_layer.weight] * 2 + [layer.lora_A["default"].weight]):
        weight.data += 1
        schedule.step(model, step)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        schedule.step(model, 3)
    assert [version.label for version in store.adapter("policy").versions()] == ["0", "2", "3"]


def sharded_adapter_equals_the_saved_one(wrapper):
    model = llama(target_modules=["q_proj", "down_proj", "embed_tokens"]).train()
    expected = saved(model)
    tensors, config = read(WRAPPERS[wrapper](model))
    assert_same(tensors, expected)
    assert config.scale == pytest.approx(7 / 3)


@pytest.mark.slow
def test_every_wrapper_gives_the_same_adapter():
    with Ranks() as ranks:
        for wrapper in ("ddp", "fsdp1 original", "fsdp2", "zero3"):
            ranks.run(sharded_adapter_equals_the_saved_one, wrapper)
