"""The size and speed of deltas, and a store's size on disk, on SmolLM2-135M-Instruct."""

import copy
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import zstandard
from transformers import AutoModelForCausalLM

from examples import grpo
from liveweights.adapters.colocated import ColocatedEngine
from liveweights.core import delta
from liveweights.store import Store

GRPO_STEPS = 3
LEARNING_RATES = (grpo.LEARNING_RATE, 1e-6)

State = dict[str, torch.Tensor]


def served(model: torch.nn.Module) -> State:
    return {name: parameter.detach().to(torch.bfloat16, copy=True) for name, parameter in model.named_parameters()}


def bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.int16).numpy()


def nbytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def drift(state: State, rng: np.random.Generator) -> None:
    """Move 1% of the values, at random, by one step (80%) or two."""
    for tensor in state.values():
        where = rng.choice(tensor.numel(), rng.binomial(tensor.numel(), 0.01), replace=False)
        bits(tensor)[where] += rng.choice(np.array([1, -1, 2, -2], np.int16), len(where), p=[0.4, 0.4, 0.1, 0.1])


def encoded_size(base: State, new: State) -> int:
    blobs = {name: delta.encode(base[name], tensor) for name, tensor in new.items()}
    return sum(new[name].nbytes if blob is None else len(blob) for name, blob in blobs.items())


def xor_zstd_size(base: State, new: State) -> int:
    """slime's scheme: a level-1 frame for each tensor that changed."""
    masks = (bits(base[name]) ^ bits(tensor) for name, tensor in new.items())
    return sum(len(zstandard.compress(mask.data, 1)) for mask in masks if mask.any())


def one_percent(old: State) -> tuple[float, float, float]:
    """How many times smaller than the model a delta is, and the seconds to encode it and to copy the model."""
    base, new = ({name: tensor.clone() for name, tensor in old.items()} for _ in range(2))
    drift(new, np.random.default_rng(0))
    encodes, copies = [], []
    for _ in range(9):
        start = time.perf_counter()
        for name, tensor in old.items():
            np.copyto(bits(base[name]), bits(tensor))  # One thread, as in the encoder, into memory already touched.
        middle = time.perf_counter()
        size = encoded_size(base, new)
        encodes.append(time.perf_counter() - middle)
        copies.append(middle - start)
    return nbytes(old) / size, statistics.median(encodes), statistics.median(copies)


def stored(state: State) -> tuple[float, float]:
    """Copies of the model that 25 versions take, and how many times smaller than it a stored delta is."""
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        for step in range(25):
            drift(state, rng)
            store.publish(state, version=step)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        deltas = [version.size for version in store.versions() if not version.keyframe]
    return size / nbytes(state), nbytes(state) / statistics.mean(deltas)


def grpo_steps(model: torch.nn.Module, engine: ColocatedEngine, rate: float) -> Iterator[State]:
    """The bf16 weights after each of the example's first steps."""
    optimizer, rng = grpo.make_optimizer(model, rate), random.Random(0)
    for version in range(GRPO_STEPS):
        engine.update_weights(model, version)
        grpo.learn(model, optimizer, *grpo.roll_out(engine, rng))
        yield served(model)


def entropy_size(base: State, new: State) -> float:
    """The entropy, in bytes, of each tensor's steps: the limit for a coder that takes them one by one, with no base."""
    total = 0.0
    for name, tensor in new.items():
        steps = bits(tensor) - bits(base[name])
        counts = np.unique(steps[steps != 0], return_counts=True)[1]
        counts = np.append(counts, steps.size - counts.sum())
        total -= (counts * np.log2(np.maximum(counts, 1) / steps.size)).sum() / 8
    return total


def real_steps(model: torch.nn.Module, engine: ColocatedEngine, rate: float) -> tuple[float, float, float, float]:
    """The mean share of values that a step changes, and its bytes as XOR plus zstd, as entropy and as a delta."""
    base, rows = served(model), []
    for new in grpo_steps(model, engine, rate):
        changed = sum(np.count_nonzero(bits(base[name]) != bits(tensor)) for name, tensor in new.items())
        share = 2 * changed / nbytes(new)
        rows.append((share, xor_zstd_size(base, new), entropy_size(base, new), encoded_size(base, new)))
    return tuple(np.mean(rows, axis=0))


def report(measure: str, result: str, target: str, met: bool) -> None:
    print(f"| {measure} | {result} | {target} | {'met' if met else 'MISSED'} |", flush=True)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(grpo.MODEL, dtype=torch.float32)
    print("| Measure | Result | Target | |\n|---|---|---|---|")
    ratio, encode, memcpy = one_percent(served(model))
    report("delta at 1% changed", f"{ratio:.0f}x smaller than the model", "140x or more", ratio >= 140)
    timing = f"{encode / memcpy:.2f} memcpys ({encode * 1e3:.0f} ms against {memcpy * 1e3:.0f} ms)"
    report("finding and encoding the changes", timing, "3 or fewer", encode <= 3 * memcpy)
    copies, ratio = stored(served(model))
    report("stored delta at 1%, with its manifest", f"{ratio:.0f}x smaller", "140x or more", ratio >= 140)
    report("25 versions at 1% on disk", f"{copies:.2f} copies of the model", "under 4", copies < 4)
    with ColocatedEngine(grpo.MODEL, "--random-seed=0", keep_copy=False) as engine:
        for rate in LEARNING_RATES:
            share, peer, entropy, ours = real_steps(copy.deepcopy(model), engine, rate)
            report(
                f"the example's first {GRPO_STEPS} steps at lr {rate:g}, {share:.2%} changed a step",
                f"{ours / peer:.2f} of XOR plus zstd ({ours / 1e3:.0f} kB against {peer / 1e3:.0f} kB; "
                f"the entropy of the steps is {entropy / peer:.2f})",
                "0.5 or less",
                ours <= peer / 2,
            )


if __name__ == "__main__":
    main()
