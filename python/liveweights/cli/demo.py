"""`liveweights demo`: a real server changes models in the middle of an answer."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import torch
from rich.console import Console

from liveweights import LiveWeightsError, Publisher, UpdateRefused
from liveweights.adapters.process import ServerProcess
from liveweights.cli.options import describe
from liveweights.transport.disk import Checkpoint

MODELS = {"base": "HuggingFaceTB/SmolLM2-135M", "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}
COLOURS = {"base": "cyan", "instruct": "magenta"}
PROMPT = "Three reasons to learn a second language:"
TOKENS, SWAP_AT = 60, 20

console = Console(markup=False, highlight=False)


def run() -> None:
    _step(f"Fetching {' and '.join(MODELS.values())}")
    base, instruct = (Checkpoint(name).tensors for name in MODELS.values())
    _step("Starting SGLang on the base model, which takes about a minute")
    # One core is left for this process, which plays the trainer.
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) - 1))}
    with (
        ServerProcess(MODELS["base"], "--weight-version", "base", env=threads) as server,
        Publisher(server.url) as publisher,
    ):
        # A first update compiles the copy loop and maps the shadow, which could outlast the answer.
        publisher.publish(base, version="base")
        _swap_while_streaming(server.url, publisher, instruct)

        _step("Proving what is served, from serving memory")
        _expect(publisher, "instruct", instruct)
        console.print(f"Tensors that differ from base: {len(publisher.verify(base))}")

        _step("Sending an update with one tensor of the wrong shape")
        name = "model.layers.0.self_attn.q_proj.weight"
        try:
            publisher.publish({**base, name: torch.cat([base[name], base[name]])}, version="broken")
        except UpdateRefused as refusal:
            console.print(f"Refused: {refusal}", style="yellow")
        _expect(publisher, "instruct", instruct)

        _step("Rolling back")
        console.print(describe(publisher.rollback()))
        _expect(publisher, "base", base)


def _swap_while_streaming(url: str, publisher: Publisher, weights: dict[str, torch.Tensor]) -> None:
    _step("Swapping in the instruct model while an answer streams")
    console.print(PROMPT, end="")
    with ThreadPoolExecutor(1) as trainer:
        shown, update = "", None
        for chunk in _stream(url):
            meta = chunk["meta_info"]
            console.print(chunk["text"][len(shown) :], end="", style=COLOURS[meta["weight_version"]], soft_wrap=True)
            shown = chunk["text"]
            if update is None and meta["completion_tokens"] >= SWAP_AT:
                update = trainer.submit(publisher.publish, weights, "instruct")
    console.print("\n")
    for span in meta["weight_versions"]:
        console.print(f"Tokens {span['start']} to {span['end'] - 1}: {span['version']}", style=COLOURS[span["version"]])
    assert update is not None
    console.print(describe(update.result()))


def _stream(url: str) -> Iterator[dict[str, Any]]:
    sampling = {"max_new_tokens": TOKENS, "temperature": 0, "repetition_penalty": 1.2, "ignore_eos": True}
    request = {"text": PROMPT, "stream": True, "sampling_params": sampling}
    with httpx.stream("POST", f"{url}/generate", json=request, timeout=120, trust_env=False) as response:
        yield from (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))


def _expect(publisher: Publisher, label: str, weights: dict[str, torch.Tensor]) -> None:
    different = publisher.verify(weights)
    console.print(f"Tensors that differ from {label}: {len(different)}")
    if different:
        raise LiveWeightsError(f"The server should be serving {label}, and is not.")


def _step(title: str) -> None:
    console.print(f"\n{title}", style="bold")
