"""Settings for `ServerProcess` in end-to-end tests. The CPU platform needs no flag for anything else."""

# Environments. They combine: `env=STOCK | OVERLAP`.
STOCK = {"SGLANG_PLUGINS": "liveweights_cpu"}  # SGLang's own weight updates: the platform without the plugin
OVERLAP = {"LIVEWEIGHTS_CPU_OVERLAP": "1"}  # the scheduler loop that GPUs use

# For `make_checkpoint(folder, "llama", seed, **DRAFT_CONFIG)`: the target's vocabulary, in another shape.
DRAFT_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def standalone_draft(draft_path):
    """Flags for a STANDALONE draft. On a CPU both models are then served in float32, unless `--dtype` is given."""
    return [
        "--speculative-algorithm=STANDALONE",
        f"--speculative-draft-model-path={draft_path}",
        "--speculative-num-steps=2",
        "--speculative-eagle-topk=1",
        "--speculative-num-draft-tokens=3",
    ]
