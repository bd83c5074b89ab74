"""Tiny seeded models of real architectures, with a tokenizer. Nothing is downloaded."""

import copy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

COMMON = {
    "vocab_size": 300,  # not a multiple of 64, so SGLang pads the embedding
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_pytorch_tanh",  # published checkpoints have it, and SGLang reads it
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 32,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        # As in the published model. On a CPU, SGLang builds this model with no other kind of RoPE.
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}


def make_model(family, seed, dtype=torch.bfloat16, **config):
    """A transformers model in which every tensor depends on `seed`. The global random state is left alone."""
    config = AutoConfig.for_model(family, **copy.deepcopy(COMMON | FAMILIES[family] | config))
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if "norm" in name:
            # Gemma adds the 1 itself. Sharper attention keeps Qwen, which normalizes q and k, out of short loops.
            tensor.copy_(0.1 * noise + (family != "gemma2") + 0.5 * name.endswith(("q_norm.weight", "k_norm.weight")))
        elif tensor.dim() == 1:
            tensor.copy_(0.1 * noise)
        elif "embed_tokens" in name:
            # Small beside the layers' output, or a tied head would only ever repeat the last token.
            tensor.copy_(noise * (0.02 if family == "gemma2" else 0.1))
        else:
            tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5)
    return model.eval()


def make_tokenizer(vocab_size=COMMON["vocab_size"]):
    """One token a byte, and filler up to `vocab_size` so that whatever a model says can be decoded."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{index}>" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )


def make_checkpoint(folder, family, seed, **config):
    """Write `make_model(family, seed, **config)` and its tokenizer into `folder`, and return that."""
    model = make_model(family, seed, **config)
    model.save_pretrained(folder)
    make_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return Path(folder)
