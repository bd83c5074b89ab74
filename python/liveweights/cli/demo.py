"""`liveweights demo`: a real server changes models, and then adapters, in the middle of an answer."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import torch
from rich.console import Console
from rich.text import Text

from liveweights import LiveWeightsError, Publisher, Receipt, UpdateRefused
from liveweights.adapters.process import ServerProcess
from liveweights.cli.options import describe
from liveweights.core.peft import factor_names
from liveweights.transport.disk import Checkpoint

MODELS = {"base": "HuggingFaceTB/SmolLM2-135M", "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}
COLOURS = {"base": "cyan", "instruct": "magenta", "zeros": "cyan", "tuned": "magenta"}
PROMPT = "Three reasons to learn a second language:"
TOKENS, SWAP_AT = 48, 16
ADAPTER, RANK, MODULE = "policy", 16, "down_proj"

console = Console(markup=False, highlight=False)
Tensors = dict[str, torch.Tensor]


def run() -> None:
    _step(f"Fetching {' and '.join(MODELS.values())}")
    base, instruct = (Checkpoint(name).tensors for name in MODELS.values())
    _step("Starting SGLang on the base model, once in bf16 and once in FP8, which takes about a minute")
    # One core is left for this process, which plays the trainer.
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) - 1))}
    lora = "--enable-lora", f"--max-lora-rank={RANK}", f"--lora-target-modules={MODULE}"
    with contextlib.ExitStack() as stack:
        servers = [
            stack.push(
                ServerProcess(MODELS["base"], "--weight-version=base", "--skip-server-warmup", *flags, env=threads)
            )
            for flags in (lora, ["--quantization=fp8"])
        ]
        plain, fp8 = (stack.enter_context(Publisher(server.wait_ready().url)) for server in servers)
        _update(plain, base, instruct)
        _swap_adapter(plain, base, instruct)
        _update_quantized(fp8, base, instruct)
        _step("What happened on the first server")
        for event in plain.history():
            console.print(str(event).partition(", by ")[0])


def _update(publisher: Publisher, base: Tensors, instruct: Tensors) -> None:
    # A first update compiles the copy loop and maps the shadow, which could outlast the answer.
    publisher.publish(base, version="base")
    _step("Swapping in the instruct model while an answer streams")
    _while_streaming(publisher, lambda: publisher.publish(instruct, "instruct"))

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


def _swap_adapter(publisher: Publisher, base: Tensors, instruct: Tensors) -> None:
    _step(f"Swapping a LoRA adapter while an answer streams: from zeros to the best rank {RANK} of instruct - base")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": [MODULE]}
    tuned: Tensors = {}
    for name in (name for name in base if name.endswith(f".{MODULE}.weight")):
        left, scales, right = torch.svd_lowrank(instruct[name].float() - base[name].float(), RANK)
        a, b = factor_names(name.removesuffix(".weight"))
        tuned |= {a: right.T, b: left * scales}
    publisher.publish({name: 0 * factor for name, factor in tuned.items()}, "zeros", adapter=ADAPTER, config=config)
    _while_streaming(publisher, lambda: publisher.publish(tuned, "tuned", adapter=ADAPTER, config=config), ADAPTER)
    _expect(publisher, "tuned", tuned, adapter=ADAPTER, config=config)


def _update_quantized(publisher: Publisher, base: Tensors, instruct: Tensors) -> None:
    _step("Publishing the instruct model in bf16 to the FP8 server, and rolling it back")
    console.print(describe(publisher.publish(instruct, "instruct")))
    _expect(publisher, "instruct", instruct)
    *_, answer = _stream(publisher, 8)
    console.print(PROMPT, Text(answer["text"], COLOURS["instruct"]), sep="")
    console.print(describe(publisher.rollback()))
    _expect(publisher, "base", base)


def _while_streaming(publisher: Publisher, publish: Callable[[], Receipt], adapter: str | None = None) -> None:
    console.print(PROMPT, end="")
    with ThreadPoolExecutor(1) as trainer:
        shown, update = "", None
        for chunk in _stream(publisher, TOKENS, adapter):
            meta = chunk["meta_info"]
            colour = COLOURS[meta["weight_versions"][-1]["version"]]
            console.print(chunk["text"][len(shown) :], end="", style=colour, soft_wrap=True)
            shown = chunk["text"]
            if update is None and meta["completion_tokens"] >= SWAP_AT:
                update = trainer.submit(publish)
    console.print("\n")
    for span in meta["weight_versions"]:
        console.print(f"Tokens {span['start']} to {span['end'] - 1}: {span['version']}", style=COLOURS[span["version"]])
    assert update is not None
    console.print(describe(update.result()))


def _stream(publisher: Publisher, tokens: int, adapter: str | None = None) -> Iterator[dict[str, Any]]:
    sampling = {"max_new_tokens": tokens, "temperature": 0, "repetition_penalty": 1.2, "ignore_eos": True}
    request = {"text": PROMPT, "stream": True, "sampling_params": sampling, "lora_path": adapter}
    url = f"{publisher.servers[0].url}/generate"
    with httpx.stream("POST", url, json=request, timeout=120, trust_env=False) as response:
        yield from (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))


def _expect(publisher: Publisher, label: str, weights: Tensors, **options: Any) -> None:
    different = publisher.verify(weights, **options)
    console.print(f"Tensors that differ from {label}: {len(different)}")
    if different:
        raise LiveWeightsError(f"The server should be serving {label}, and is not.")


def _step(title: str) -> None:
    console.print(f"\n{title}", style="bold")
