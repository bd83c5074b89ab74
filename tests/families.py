"""A tiny seeded model of each family in docs/models.md, and its checkpoint in the layout of the published ones."""

import copy
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models import COMMON, FAMILIES, make_tokenizer

_DENSE = COMMON | {"head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _DENSE | _WINDOW | {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
_GLM = _DENSE | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "use_qk_norm": True}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_interleaved": True}
_QWEN_VL = _DENSE | {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}}
_QWEN3_5 = _DENSE | {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
    "head_dim": 32,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64}
# They take the last ids of the vocabulary.
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}


def _with_qwen_tower(text, **tower):
    tower |= _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    ids = {"image_token_id": 296, "video_token_id": 297, "vision_start_token_id": 298, "vision_end_token_id": 299}
    return {"text_config": text, "vision_config": tower | {"patch_size": 4}, **ids}


CONFIGS = {
    "LlamaForCausalLM": COMMON,
    "Qwen2ForCausalLM": COMMON,
    "Qwen3ForCausalLM": _DENSE | {"tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": _DENSE | _EXPERTS,
    "Qwen3_5ForConditionalGeneration": _with_qwen_tower(_QWEN3_5, deepstack_visual_indexes=[]),
    "Qwen3_5MoeForConditionalGeneration": _with_qwen_tower(
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}, deepstack_visual_indexes=[]
    ),
    "Qwen3VLForConditionalGeneration": _with_qwen_tower(_QWEN_VL, deepstack_visual_indexes=[0]),
    "Qwen3VLMoeForConditionalGeneration": _with_qwen_tower(_QWEN_VL | _EXPERTS, deepstack_visual_indexes=[0]),
    "Glm4MoeForCausalLM": _GLM | {"attention_bias": True},
    "GptOssForCausalLM": _DENSE | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Gemma3ForCausalLM": _GEMMA,
    "Gemma3ForConditionalGeneration": {
        "text_config": _GEMMA,
        "vision_config": _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
        | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": 297,
        "boi_token_index": 298,
        "eoi_token_index": 299,
    },
    "DeepseekV3ForCausalLM": COMMON | FAMILIES["deepseek_v3"] | {"moe_intermediate_size": 64},
}


def build(architecture, seed, **changes):
    """Made from its config, as a sharded trainer makes it. Every tensor depends on `seed`."""
    cls = getattr(transformers, architecture)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = cls._from_config(cls.config_class(**copy.deepcopy(CONFIGS[architecture] | changes)), dtype="bfloat16")
        for name, tensor in model.state_dict().items():
            noise = torch.randn(tensor.shape)
            if name == "lm_head.weight" and model.config.tie_word_embeddings:
                continue
            if tensor.dim() == 1:  # Around transformers' own start: some norms start at 1, and others at 0.
                tensor.copy_((tensor + noise * (1 if "sinks" in name else 0.1)).bfloat16())
            elif "embed_tokens" in name:
                tensor.copy_(noise * 0.1)
            else:
                tensor.copy_(noise / tensor.shape[-1] ** 0.5)
    return model.eval()


def save(model, folder, more=None):
    """What a server starts on. Where the published checkpoints differ from what transformers writes, it is as they."""
    folder, kind = Path(folder), model.config.model_type
    model.save_pretrained(folder, save_original_format=kind != "qwen3_5_moe")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if kind == "qwen3_vl_moe":
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    if kind == "gemma3":
        tensors = {re.sub(r"^vision_tower\.", "vision_tower.vision_model.", n): t for n, t in tensors.items()}
    save_file(tensors | (more or {}), folder / "model.safetensors", {"format": "pt"})
    _processor(model.config).save_pretrained(folder)
    return folder


def _processor(config):
    if not hasattr(config, "vision_config"):
        return make_tokenizer()
    if config.model_type == "gemma3":
        tokenizer = make_tokenizer(COMMON["vocab_size"] - len(_GEMMA_TOKENS))
        tokenizer.add_tokens(list(_GEMMA_TOKENS.values()), special_tokens=True)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=dict(_GEMMA_TOKENS), eos_token="</s>"
        )
        return transformers.Gemma3Processor(transformers.Gemma3ImageProcessor(), tokenizer, image_seq_length=4)
    tokenizer = make_tokenizer(COMMON["vocab_size"] - len(_QWEN_TOKENS))
    tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=4), transformers.Qwen3VLVideoProcessor(patch_size=4)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos)


def mtp_layer(architecture, seed):
    """The layer that GLM and DeepSeek checkpoints hold after their last. transformers' model has no place for it."""
    from transformers.core_model_loading import revert_weight_conversion

    layers, width = COMMON["num_hidden_layers"], COMMON["hidden_size"]
    longer, prefix = build(architecture, seed + 100, num_hidden_layers=layers + 1), f"model.layers.{layers}."
    saved = revert_weight_conversion(longer, longer.state_dict())
    return {name: tensor.clone() for name, tensor in saved.items() if name.startswith(prefix)} | {
        f"{prefix}enorm.weight": saved["model.layers.0.input_layernorm.weight"],
        f"{prefix}hnorm.weight": saved["model.layers.1.input_layernorm.weight"],
        f"{prefix}eh_proj.weight": saved["lm_head.weight"][: 2 * width].T.contiguous(),
        f"{prefix}embed_tokens.weight": saved["model.embed_tokens.weight"],
        f"{prefix}shared_head.norm.weight": saved["model.norm.weight"],
        f"{prefix}shared_head.head.weight": saved["lm_head.weight"],
    }


def eagle_draft(seed, folder):
    """An EAGLE draft of the Llama here, as a module and in `folder`: one layer, after a projection of two states."""
    llama, width = build("LlamaForCausalLM", seed + 100, num_hidden_layers=1), COMMON["hidden_size"]
    draft = torch.nn.ModuleDict({"embed_tokens": llama.model.embed_tokens, "layers": llama.model.layers})
    del draft.layers[0].input_layernorm
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        draft["fc"] = torch.nn.Linear(2 * width, width, dtype=torch.bfloat16)
    make_tokenizer().save_pretrained(folder)
    config = llama.config.to_dict() | {"architectures": ["LlamaForCausalLMEagle"]}
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(draft.state_dict(), Path(folder, "model.safetensors"), {"format": "pt"})
    return draft
