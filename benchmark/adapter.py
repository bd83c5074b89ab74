"""Swapping a rank-16 LoRA adapter under load, against stock's save, unload and load. Then memory over many swaps.

`python -m benchmark.adapter [ROUNDS [SWAPS]]`
"""

import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time

import httpx
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from liveweights import Publisher
from tests.server.senders import post
from tests.waiting import until

NAME, RANK = "policy", 16
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CLIENTS, TOKENS = 2, 8


class Load:
    """Clients that each ask the adapter for one answer after another, and when each token came."""

    def __init__(self, url, clients=CLIENTS, tokens=TOKENS):
        self.url, self.tokens, self.times, self.asked, self.failed = url, tokens, [], 0, 0
        self._stop = threading.Event()
        self._clients = [threading.Thread(target=self._ask) for _ in range(clients)]

    def __enter__(self):
        for client in self._clients:
            client.start()
        self.wait(3)
        return self

    def __exit__(self, *exception):
        self._stop.set()
        while any(client.is_alive() for client in self._clients):
            rig.call(self.url, "/abort_request", abort_all=True)
            time.sleep(0.05)

    def wait(self, tokens):
        count = len(self.times) + tokens
        until(lambda: len(self.times) >= count, 120)

    def _ask(self):
        sampling = rig.GREEDY | {"max_new_tokens": self.tokens}
        request = {"input_ids": rig.PROMPT, "lora_path": NAME, "stream": True, "sampling_params": sampling}
        with httpx.Client(timeout=600, trust_env=False, verify=False) as http:
            while not self._stop.is_set():
                count = 0
                with http.stream("POST", f"{self.url}/generate", json=request) as response:
                    for line in response.iter_lines():
                        if line.startswith("data: {") and "meta_info" in (chunk := json.loads(line[5:])):
                            self.times.append(time.perf_counter())
                            count = chunk["meta_info"]["completion_tokens"]
                if not self._stop.is_set():
                    self.asked += 1
                    self.failed += count < self.tokens


def train(model):
    """Every factor changes, as in a step."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.02)


def stock_swap(url, model, folder):
    model.save_pretrained(folder, save_embedding_layers=False)
    post(url, "/unload_lora_adapter", lora_name=NAME)
    reply = post(url, "/load_lora_adapter", lora_name=NAME, lora_path=folder)
    # A request that came after the unload has made SGLang load the folder by itself.
    assert reply.is_success or "already loaded" in reply.text, reply.text


def under_load(url, swap, model, rounds):
    with Load(url) as load:
        times = []
        for _ in range(rounds):
            train(model)
            times.append(rig.seconds(swap))
            load.wait(3)
    return statistics.median(times), load


def extra_wait(url, swap, model, rounds):
    """Medians over the swaps: by how much the longest gap between tokens exceeds a decode step, and that step."""
    waits, steps = [], []
    with Load(url, clients=1, tokens=4000) as load:
        for _ in range(rounds):
            train(model)
            load.wait(6)
            first = len(load.times)
            swap()
            load.wait(2)
            gaps = [later - earlier for earlier, later in itertools.pairwise(load.times[first - 5 :])]
            steps.append(statistics.median(gaps[:4]))
            waits.append(max(gaps[4:]) - steps[-1])
    return statistics.median(waits), statistics.median(steps)


def answer(url):
    request = {"input_ids": rig.PROMPT, "sampling_params": rig.GREEDY | {"max_new_tokens": 2}, "return_logprob": True}
    reply = rig.call(url, "/generate", **request, lora_path=NAME, extra_key=str(time.monotonic_ns()))
    return reply.json()["meta_info"]["output_token_logprobs"]


def main(rounds=5, swaps=1000):
    path, _ = rig.smollm()
    base = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=32, target_modules=MODULES))
    flags = "--enable-lora", f"--max-lora-rank={RANK}", "--lora-target-modules", *MODULES
    with contextlib.ExitStack() as stack:
        theirs, ours = stack.enter_context(rig.servers(path, *flags))
        folder, publisher = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(Publisher(ours.url))
        ways = {
            "stock's save, unload and load": (theirs.url, lambda: stock_swap(theirs.url, model, folder)),
            "liveweights": (ours.url, lambda: publisher.publish(model, adapter=NAME)),
        }
        train(model)
        idle = rig.race({name: lambda _, swap=swap: swap() for name, (_, swap) in ways.items()}, rounds)
        assert answer(ours.url) == answer(theirs.url)
        size = publisher.publish(model, adapter=NAME).bytes_sent

        heading(f"An adapter of {size / 1e6:.0f} MB: from the trainer until served, on an idle server")
        for name, seconds in idle.items():
            show(name, ms(seconds))

        heading(f"The same while {CLIENTS} clients ask it for {TOKENS} tokens at a time")
        busy = {name: under_load(url, swap, model, rounds) for name, (url, swap) in ways.items()}
        for name, (seconds, load) in busy.items():
            show(f"{name} ({load.failed} of {load.asked} requests failed)", ms(seconds))
        (stock, _), (seconds, load) = busy.values()
        judge("against stock", stock / seconds, at_least=3)
        judge("failed requests", load.failed, at_most=0, form="{}")
        wait, step = extra_wait(*ways["liveweights"], model, rounds)
        judge(f"longest extra wait for a token, {ms(wait)}, in decode steps of {ms(step)}", wait / step, at_most=1)

        heading(f"The server's memory over {swaps} swaps")
        sizes = []
        for _ in range(swaps):
            publisher.publish(model, adapter=NAME)
            sizes.append(rig.anonymous(ours))
        assert publisher.verify(model, adapter=NAME) == []
        tenths = [statistics.median(sizes[swaps * n // 10 : swaps * (n + 1) // 10]) for n in range(10)]
        show("MB above the first swap, in each tenth", " ".join(f"{(each - sizes[0]) / 1e6:.0f}" for each in tenths))
        grown = tenths[-1] - tenths[0]
        judge(f"from the first tenth to the last, in adapters of {size / 1e6:.0f} MB", grown / size, at_most=2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
