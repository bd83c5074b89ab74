"""Tiny Megatron-Core models, and two accounts of their weights that owe nothing to liveweights.

These functions run on `MegatronRanks`. They import Megatron themselves, since the tests' own process cannot.
"""

import copy
import re
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoConfig

from tests.models import COMMON, FAMILIES

PROMPT = [1, 17, 42, 99, 250, 7, 133, 299]


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    chunks: int = 1
    ep: int = 1
    etp: int | None = None
    vocabulary: int = 384
    """With its padding."""

    def __str__(self):
        return "-".join(f"{key}{value}" for key, value in self._asdict().items() if value != self._field_defaults[key])


def hf_config(family, **fields):
    return AutoConfig.for_model(family, **copy.deepcopy(COMMON | FAMILIES[family] | fields))


def build(config, layout, seed=0, dtype=torch.float32, te_names=True, **settings):
    """This rank's chunks. Every shard has values of its own, and its replicas have the same."""
    from megatron.core import parallel_state as mpu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    sizes = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.chunks if layout.chunks > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }
    if sizes != _sizes:
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        _sizes.update(sizes)
    fields = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "qk_layernorm": config.model_type != "llama",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": config.attention_bias,
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
    }
    if config.model_type == "qwen3_moe":
        fields |= {
            "num_moe_experts": config.num_experts,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_pre_softmax": not config.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "allgather",
        }
    own = TransformerConfig(**sizes, **fields | settings)
    spec = get_gpt_layer_local_spec(own.num_moe_experts, qk_layernorm=own.qk_layernorm, normalization="RMSNorm")
    if not te_names:
        spec.submodules.sharded_state_dict_keys_map = {}
    chunks = []
    for index in range(layout.chunks):
        stage = index * layout.pp + mpu.get_pipeline_model_parallel_rank()
        chunk = GPTModel(
            own,
            spec,
            layout.vocabulary,
            len(PROMPT),
            pre_process=stage == 0,
            post_process=stage == layout.chunks * layout.pp - 1,
            parallel_output=False,
            share_embeddings_and_output_weights=config.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=config.rope_parameters["rope_theta"],
            vp_stage=index if layout.chunks > 1 else None,
        )
        _fill(chunk, seed, mpu)
        chunks.append(chunk.eval())
    return chunks


_sizes = {}


def _fill(chunk, seed, mpu):
    for name, parameter in chunk.named_parameters():
        if chunk.share_embeddings_and_output_weights:
            name = name.replace("output_layer", "embedding.word_embeddings")
        name = re.sub(r"(?<=layers\.)\d+", lambda found: str(chunk.decoder.layers[int(found[0])].layer_number), name)
        if "experts" in name:
            shard = mpu.get_expert_model_parallel_rank(), mpu.get_expert_tensor_parallel_rank()
        else:
            shard = getattr(parameter, "tensor_model_parallel", False) and mpu.get_tensor_model_parallel_rank()
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {shard or 0}".encode()))
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(0.15 * noise + ("norm" in name))


def logits(chunks):
    """Megatron's own forward pass over `PROMPT`, on the ranks of the last stage. Its schedules need a GPU."""
    from megatron.core import parallel_state as mpu

    tokens, positions = torch.tensor([PROMPT]), torch.arange(len(PROMPT))[None]
    mask = torch.ones(1, 1, len(PROMPT), len(PROMPT), dtype=torch.bool).triu(1)
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(len(PROMPT), 1, chunk.config.hidden_size, dtype=chunk.config.params_dtype)
            dist.recv(hidden, mpu.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        with torch.no_grad():
            output = chunk(tokens, positions, mask)
        if chunk.post_process:
            return output[0]
        dist.send(output.contiguous(), mpu.get_pipeline_model_parallel_next_rank())


def export(chunks, config, layout):
    """mbridge's iterator."""
    from mbridge import AutoBridge

    bridge = AutoBridge.from_config(config)
    bridge.make_vocab_size_divisible_by = 1
    bridge.vocab_size, bridge.padded_vocab_size = config.vocab_size, layout.vocabulary
    return bridge.export_weights([_WithTeNames(chunk) for chunk in chunks])


class _WithTeNames:
    """A chunk whose parameters are named as under Transformer Engine, the only way that mbridge knows."""

    def __init__(self, chunk):
        self.chunk, self.decoder = chunk, chunk.decoder

    def named_parameters(self):
        for name, parameter in self.chunk.named_parameters():
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            if not self.chunk.config.num_moe_experts:
                name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
            yield re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name), parameter

    def state_dict(self):
        return dict(self.named_parameters())
