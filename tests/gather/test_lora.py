import copy

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from liveweights.errors import UpdateRefused
from liveweights.gather import lora
from tests.gather.wrappers import TOKENS, assert_same, gathered, nudge, saved, with_lora
from tests.models import make_model

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 2}}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "tied": ("qwen3", {}),
    "tied and saved": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied and adapted": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts": ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}


def assert_computes_the_same(model, family, **config):
    plain = make_model(family, 9, torch.float32, **config)
    plain = type(plain).from_pretrained(None, config=plain.config, state_dict=gathered(model), dtype=torch.float32)
    torch.testing.assert_close(plain(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_merged_weights_compute_what_the_trainer_does(case):
    family, config = CASES[case]
    model = with_lora(make_model(family, 0, torch.float32), **config).eval()
    before = copy.deepcopy(model.state_dict())
    assert_computes_the_same(model, family)
    assert gathered(model).keys() == saved(make_model(family, 0)).keys()
    assert_same(model.state_dict(), before)


def test_bf16_is_rounded_once_as_peft_does():
    model = with_lora(make_model("llama", 0), target_modules="all-linear")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = gathered(model)
    assert_same(found, saved(model))


def test_biases_and_transposed_layers():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=30, bos_token_id=0, eos_token_id=0)
    model = with_lora(GPT2LMHeadModel(config), fan_in_fan_out=True)
    assert_same(gathered(model), saved(model), atol=1e-6)
    model = with_lora(make_model("llama", 0, torch.float32, attention_bias=True), lora_bias=True)
    assert_computes_the_same(model, "llama", attention_bias=True)


def test_the_state_of_the_adapters_is_followed():
    base = make_model("llama", 0, torch.float32)
    untouched = saved(base)
    model = with_lora(base, modules_to_save=["lm_head"]).eval()
    with model.disable_adapter():
        assert_same(gathered(model), untouched)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    assert_computes_the_same(model, "llama")
    model.set_adapter("other")
    assert_computes_the_same(model, "llama")
    model.set_adapter("default")
    expected = gathered(model)
    model.merge_adapter()
    assert_same(gathered(model), expected, atol=1e-6)


def test_two_active_adapters_injected_without_a_peft_model():
    model = make_model("llama", 0, torch.float32)
    for name in ("one", "two"):
        model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False), name)
    model.set_adapter(["one", "two"])
    assert_computes_the_same(model.eval(), "llama")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.integers(1, 40))
def test_any_block_size_gives_the_same_merge(inputs, outputs, rank, block):
    model = with_lora(torch.nn.Sequential(torch.nn.Linear(inputs, outputs)), target_modules=["0"], r=rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lora, "_BLOCK_ELEMENTS", block)
        found = gathered(model)
    assert_same(found, dict(model.merge_and_unload().state_dict()), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", peft.LoraConfig(use_dora=True), "layers.0.self_attn.q_proj: adapter 'default' is a DoraLinear"),
        ("llama", peft.IA3Config(), "of kind IA3"),
        ("llama", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "of kind PROMPT_TUNING"),
        ("llama", peft.LoraConfig(trainable_token_indices=[1]), "embed_tokens.*TrainableTokens"),
        ("llama", peft.LoraConfig(lora_bias=True), "needs an unquantized bias"),
        ("qwen3", peft.LoraConfig(modules_to_save=["lm_head"]), "lm_head.weight is tied to model.embed_tokens"),
        ("qwen3", peft.LoraConfig(target_modules=["embed_tokens"]), "embed_tokens.weight is tied to lm_head"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused_by_name(family, config, message):
    with pytest.raises(UpdateRefused, match=message) as refusal:
        gathered(peft.get_peft_model(make_model(family, 0), config))
    assert refusal.value.kind == "adapter"


def test_an_injected_layer_of_another_kind_is_refused():
    with pytest.raises(UpdateRefused, match=r"peft\.tuners\.ia3"):
        gathered(peft.inject_adapter_in_model(peft.IA3Config(), make_model("llama", 0)))


def test_an_untied_head_is_sent_once_the_config_says_so():
    model = with_lora(make_model("qwen3", 0, torch.float32), modules_to_save=["lm_head"]).eval()
    model.config.tie_word_embeddings = False
    assert_computes_the_same(nudge(model), "qwen3", tie_word_embeddings=False)


def test_a_peft_state_dict_is_refused():
    with pytest.raises(UpdateRefused, match="Publish the PEFT model itself"):
        gathered(with_lora(make_model("llama", 0)).state_dict())
