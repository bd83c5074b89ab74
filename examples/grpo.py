"""GRPO on SmolLM2-135M-Instruct, with rollouts from a real SGLang server: learn to reply with one given word.

With --lora it trains an adapter, and each step swaps only that.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import peft
import torch
from matplotlib.figure import Figure
from rich.progress import track
from transformers import AutoModelForCausalLM

from liveweights.adapters.colocated import ColocatedEngine
from liveweights.adapters.completion import Completion

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nReply with only the word {}.<|im_end|>\n<|im_start|>assistant\n"
# One token each, so that every prompt has the same length.
WORDS = (  # noqa: SIM905
    "apple river house green music water table light horse paper stone bread "
    "cloud night money glass train tree book fire king door bird rain"
).split()
LEARNING_RATE = 5e-5
LORA_RATE, LORA_RANK = 1e-3, 16
LORA_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PROMPTS, GROUP, MAX_TOKENS, CLIP = 4, 8, 4, 0.2


class Step(NamedTuple):
    reward: float
    gap: float
    noise: float
    sync_seconds: float
    seconds: float


def reward(text: str, word: str) -> float:
    """Half for saying the word, and the other half for saying nothing else."""
    return (1 + len(word) / len(text)) / 2 if word in text.lower() else 0.0


def roll_out(
    engine: ColocatedEngine, rng: random.Random, adapter: str | None = None
) -> tuple[list[Completion], torch.Tensor]:
    """A group of completions for each of a few words, and their rewards, a row for each group."""
    words = rng.sample(WORDS, PROMPTS)
    rollouts = engine.generate(
        [PROMPT.format(word) for word in words], n=GROUP, max_new_tokens=MAX_TOKENS, lora_path=adapter
    )
    return rollouts, torch.tensor([reward(c.text, words[i // GROUP]) for i, c in enumerate(rollouts)]).view(-1, GROUP)


def make_optimizer(model: torch.nn.Module, rate: float = LEARNING_RATE) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=rate, fused=True)


def learn(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, rollouts: list[Completion], rewards: torch.Tensor
) -> None:
    """One GRPO step, with the server's logprobs as the old policy's, and no KL term."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.flatten().repeat_interleave(torch.tensor([len(c.token_ids) for c in rollouts]))
    ratio = (logprobs(model, rollouts) - served(rollouts)).exp()
    loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def logprobs(model: torch.nn.Module, rollouts: list[Completion], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The model's logprobs of all sampled tokens, end to end, computed in `dtype` from the weights as they are served.

    Most steps are too small to show in bf16. The fp32 weights would be another policy than the one that sampled.
    """
    tokens = torch.tensor([c.prompt_ids + c.token_ids + [0] * (MAX_TOKENS - len(c.token_ids)) for c in rollouts])
    sampled = torch.arange(MAX_TOKENS) < torch.tensor([[len(c.token_ids)] for c in rollouts])
    weights = {name: parameter.bfloat16().to(dtype) for name, parameter in model.named_parameters()}
    options = {"logits_to_keep": MAX_TOKENS, "use_cache": False}
    logits = torch.func.functional_call(model, weights, tokens[:, :-1], options).logits
    return -torch.nn.functional.cross_entropy(
        logits[sampled].float(), tokens[:, -MAX_TOKENS:][sampled], reduction="none"
    )


def served(rollouts: list[Completion]) -> torch.Tensor:
    return torch.tensor([value for c in rollouts for value in c.logprobs])


@torch.no_grad()
def gap_and_noise(model: torch.nn.Module, rollouts: list[Completion]) -> tuple[float, float]:
    """How far from the trainer's fp32 logprobs are the server's, and the trainer's own when it computes in bf16."""
    exact = logprobs(model, rollouts)
    gap, noise = served(rollouts) - exact, logprobs(model, rollouts, torch.bfloat16) - exact
    return gap.abs().mean().item(), noise.abs().mean().item()


def plot(steps: list[Step], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([step.reward for step in steps], marker=".")
    left.set(title="Mean reward", xlabel="step", ylim=(0, 1.02))
    right.plot([step.sync_seconds for step in steps], marker=".")
    right.set(title="Sync time", xlabel="step", ylabel="seconds", ylim=(0, None))
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lora", action="store_true", help="train a LoRA adapter, and leave the base as it is")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    flags, adapter, rate = ["--random-seed", args.seed], None, LEARNING_RATE
    if args.lora:
        torch.manual_seed(args.seed)  # For the adapter's first values.
        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=LORA_MODULES)
        model, adapter, rate = peft.get_peft_model(model, config), "policy", LORA_RATE
        flags += ["--enable-lora", "--max-lora-rank", LORA_RANK, "--lora-target-modules", *LORA_MODULES]
    optimizer, rng, steps = make_optimizer(model, rate), random.Random(args.seed), []
    print("Starting the server...", flush=True)
    with ColocatedEngine(MODEL, *flags, keep_copy=False) as engine:
        for version in track(range(args.steps), "GRPO"):
            started = time.perf_counter()
            engine.update_weights(model, version, adapter=adapter)
            synced = time.perf_counter()
            rollouts, rewards = roll_out(engine, rng, adapter)
            assert {label for c in rollouts for label in c.versions} == {str(version)}
            seconds = time.perf_counter() - started

            gap, noise = gap_and_noise(model, rollouts[::GROUP])  # A check, which is left out of the step's time.

            checked = time.perf_counter()
            learn(model, optimizer, rollouts, rewards)
            seconds += time.perf_counter() - checked
            steps.append(step := Step(rewards.mean().item(), gap, noise, synced - started, seconds))
            print(
                f"step {version:2}  reward {step.reward:.2f}  logprob gap {gap:.3f}, bf16 noise {noise:.3f}  "
                f"sync {step.sync_seconds:.2f} of {seconds:.1f} s  {rollouts[0].text!r}",
                flush=True,
            )

    plot(steps, path := Path("out", f"grpo{'-lora' * args.lora}-seed{args.seed}.png"))
    means, gaps, noises, syncs, times = zip(*steps, strict=True)
    print(f"Reward: first {means[0]:.2f}, last {means[-1]:.2f}")
    print(f"Served logprobs against the trainer's: {mean(gaps):.3f} a token, {max(gaps):.3f} in the worst step")
    print(f"bf16 noise in the trainer itself:      {mean(noises):.3f} a token, {max(noises):.3f} in the worst step")
    print(f"Syncing: {sum(syncs) / sum(times):.2%} of the steps' time ({sum(syncs):.1f} of {sum(times):.0f} s)")
    print(f"Plot: {path}")


if __name__ == "__main__":
    main()
