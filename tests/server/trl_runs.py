"""Trains with the TRL on the path, against a running server: `python -m tests.server.trl_runs URL MODEL OUT`."""

import inspect
import itertools
import sys
from types import SimpleNamespace

import torch

from liveweights import Publisher
from liveweights.adapters.trl import WeightTransfer, use_sglang


def reward(completion_ids, **_):
    return [sum(token % 2 for token in tokens) / len(tokens) for tokens in completion_ids]


def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *lengths, softmax_scale, **_):
    """Stands in for FlashAttention 3, which needs a GPU."""
    outputs = []
    for (q0, q1), (k0, k1) in zip(*(itertools.pairwise(c.tolist()) for c in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        mask = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril((k1 - k0) - (q1 - q0))
        heads = (x.transpose(0, 1) for x in (q[q0:q1], k[k0:k1], v[k0:k1]))
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=softmax_scale, enable_gqa=True)
        )
    return torch.cat(outputs, 1).transpose(0, 1)


def logged(trainer, *keys):
    return [value for row in trainer.state.log_history for key, value in row.items() if key in keys]


def main(url, path, out):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
    from trl.chat_template_utils import qwen3_chat_template
    from trl.generation import vllm_generation

    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"{n}?"}] for n in range(16)]})
    common = {
        "output_dir": out,
        "vllm_server_base_url": url,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "max_steps": 3,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    server_mode = common | {"use_vllm": True, "vllm_mode": "server", "temperature": 0.8}
    server_mode["model_init_kwargs"] = {"dtype": "float32"}
    lora = {"r": 2, "target_modules": ["q_proj", "down_proj"]}
    publisher, real_client = Publisher(url), vllm_generation.VLLMClient

    def assert_trained_and_served(trainer, version):
        assert publisher.status().version == version
        assert publisher.verify(trainer.model) == []
        assert publisher.verify(path) != []

    for kind, config, more in (
        (GRPOTrainer, GRPOConfig, {}),
        (GRPOTrainer, GRPOConfig, {"peft_config": LoraConfig(**lora)}),
        (RLOOTrainer, RLOOConfig, {}),
    ):
        with use_sglang():
            trainer = kind(path, reward, args=config(**server_mode), train_dataset=data, **more)
        assert vllm_generation.VLLMClient is real_client
        trainer.train()
        trainer.vllm_generation.sync_weights()  # TRL syncs before a step's rollouts, so never after the last.
        assert_trained_and_served(trainer, "4")
        if kind is GRPOTrainer:
            gaps = logged(trainer, "sampling/sampling_logp_difference/mean")
            assert len(gaps) == 3 and max(gaps) < 0.05, gaps

    from trl.experimental import async_grpo

    home = trl if hasattr(trl, "AsyncGRPOTrainer") else async_grpo
    trainer_module = sys.modules[home.AsyncGRPOTrainer.__module__]
    packing = sys.modules[trainer_module.register_tree_attention.__module__]
    packing._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attention)
    trainer_module.get_peak_flops_per_device = lambda *_: None  # It asks for the GPU's name, for a metric.
    common |= {"token_budget": 256, "max_staleness": 1}
    if "weight_transfer" in inspect.signature(home.AsyncGRPOTrainer).parameters:
        args = home.AsyncGRPOConfig(**common, top_k=-1)
        tokenizer = trainer.processing_class
        tokenizer.chat_template = qwen3_chat_template  # This version parses replies only for templates that it knows.
        with use_sglang():
            trainer = home.AsyncGRPOTrainer(path, reward, args, data, tokenizer, weight_transfer=WeightTransfer(url))
    else:
        args = home.AsyncGRPOConfig(**common, temperature=0.8, max_concurrent_rollouts=8)
        with use_sglang():
            trainer = home.AsyncGRPOTrainer(path, reward, args, data, peft_config=LoraConfig(**lora))
    trainer.train()
    assert_trained_and_served(trainer, str(trainer.model_version))
    assert trainer.model_version == 4
    # The first step's rollouts all come from the weights that it trains.
    assert abs(logged(trainer, "ratio", "sampling/importance_sampling_ratio/mean")[0] - 1) < 0.05, (
        trainer.state.log_history
    )
    print(f"trained with TRL {trl.__version__}")


if __name__ == "__main__":
    main(*sys.argv[1:])
