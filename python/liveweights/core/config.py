"""The fields of a model's config.json that change what it computes, though no tensor's name or shape shows them."""

from collections.abc import Mapping
from typing import Any

_FIELDS = (
    # Attention.
    *("num_attention_heads", "num_key_value_heads", "sliding_window", "use_sliding_window", "layer_types"),
    *("query_pre_attn_scalar", "attention_multiplier", "attn_logit_softcapping", "clip_qkv"),
    *("partial_rotary_factor", "rope_local_base_freq", "rope_interleave", "no_rope_layers"),
    # Norms, activations and scales.
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "hidden_act", "hidden_activation", "swiglu_limit"),
    *("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "final_logit_softcapping"),
    # Routing among experts.
    *("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "scoring_func"),
)
_PARTS = ("text_config", "vision_config")


def differences(
    served: Mapping[str, Any], sent: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """By field, the served and the sent value where they differ. `overrides` are the server's, and are let through.

    A field that one side lacks has a default that only transformers knows, so it is not compared.
    """
    if served.get("vision_config") and "patch_size" in sent and not any(part in sent for part in _PARTS):
        sent = {"vision_config": sent}  # A partial update, from the model's vision tower alone.
    ours, theirs = _flatten(served), _flatten(sent)
    # One override of RoPE's scaling replaces all of it. Overrides may or may not name the part that they are for.
    overridden = {_group(field) for field in _flatten(overrides, defaults=False)}
    return {
        field: (ours[field], theirs[field])
        for field in ours
        if field in theirs and ours[field] != theirs[field] and _group(field) not in overridden
    }


def _group(field: str) -> str:
    return "rope_scaling" if "rope_scaling." in field else field.rpartition(".")[2]


def _flatten(config: Mapping[str, Any], defaults: bool = True) -> dict[str, Any]:
    fields = {name: config[name] for name in _FIELDS if config.get(name) is not None} | _rope(config, defaults)
    if config.get("use_sliding_window") is False:  # Qwen's files keep a window that transformers drops as it loads.
        fields.pop("sliding_window", None)
    # transformers renames these as it loads a file, and a model that it saves must still equal its own checkpoint.
    if isinstance(kinds := fields.get("layer_types"), list | tuple):
        fields["layer_types"] = ["sliding" if "sliding" in str(kind) else "other" for kind in kinds]
    fields |= {name: "gelu" for name, value in fields.items() if value == "gelu_pytorch_tanh"}
    for part in _PARTS:
        if isinstance(config.get(part), Mapping):
            prefix = "" if part == "text_config" else f"{part}."  # Older files have the text model at the top.
            fields |= {prefix + name: value for name, value in _flatten(config[part], defaults).items()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def _rope(config: Mapping[str, Any], defaults: bool) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 puts both in `rope_parameters`."""
    spellings = [config.get("rope_parameters"), config.get("rope_scaling")]
    new, old = (dict(each) if isinstance(each, Mapping) else {} for each in spellings)
    fields = {}
    if isinstance(new.get("full_attention"), Mapping):  # Gemma 3 has parameters for each type of layer.
        fields["rope_local_base_freq"] = (new.get("sliding_attention") or {}).get("rope_theta")
        new = dict(new["full_attention"])
    scaling = {"rope_theta": config.get("rope_theta")} | new | old
    kind = old.get("rope_type") or old.get("type") or new.get("rope_type") or new.get("type")
    kind = "longrope" if "long_factor" in scaling else kind  # Phi-3's files have called it "su" and "yarn".
    for name in ("rope_theta", "partial_rotary_factor"):
        fields[name] = scaling.pop(name, None)
    if kind or (defaults and fields["rope_theta"]):
        # Qwen2-VL's files say "mrope", which transformers reads as the default.
        scaling |= {"type": None, "rope_type": "default" if kind in (None, "mrope") else kind}
    fields |= {f"rope_scaling.{name}": value for name, value in scaling.items()}
    return {name: value for name, value in fields.items() if value is not None}
