"""The comparison of `benchmark.update`, at ten times the bytes and at forty times the tensors."""

import sys
import tempfile

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from benchmark.update import compare
from tests.models import COMMON, FAMILIES, make_tokenizer

ROUNDS = 3
MODELS = {
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 20, "vocab_size": 32000}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3_moe": {"hidden_size": 256, "moe_intermediate_size": 64, "num_hidden_layers": 28, "num_experts": 128},
}


def random_versions(folder, family):
    """Two sets of tensors, of which the first is also written to `folder`."""
    config = AutoConfig.for_model(family, **COMMON | FAMILIES[family] | MODELS[family])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shapes = {name: tensor.shape for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}
    noise = (torch.randn(1 << 27, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    versions = [
        {
            name: noise[seed + index :][: shape.numel()].clone().view(shape)
            for index, (name, shape) in enumerate(shapes.items())
        }
        for seed in (0, 1)
    ]
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    save_file(versions[0], f"{folder}/model.safetensors")
    return versions


def main():
    for family in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            # The tensor route would need memory for two more copies, or a handle for each of 10,000 tensors.
            ways = ["save and load", "broadcast"]
            versions, memcpys = random_versions(folder, family), 4 if family == "qwen3_moe" else None
            compare(folder, versions, ROUNDS, "--max-total-tokens=4096", stock_ways=ways, memcpys=memcpys)


if __name__ == "__main__":
    main()
