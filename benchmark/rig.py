"""What the benchmarks share: models, servers, clocks and the table of results."""

import contextlib
import ctypes
import json
import statistics
import threading
import time
from pathlib import Path

import httpx
import huggingface_hub
import psutil
import torch

from liveweights.adapters.process import ServerProcess
from liveweights.transport.disk import Checkpoint
from tests.server.harness import STOCK
from tests.server.senders import post, succeeded
from tests.waiting import until

OUT = Path("out")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = [1, 17, 42, 99, 250, 7, 133, 64]


def smollm():
    """The folder that servers start on, and two real versions of the model in this process's own memory."""
    folders = [
        huggingface_hub.snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=["*.json", "*.txt", "*.safetensors"])
        for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct")
    ]
    return folders[0], [cloned(Checkpoint(folder).tensors) for folder in folders]


def cloned(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@contextlib.contextmanager
def servers(path, *flags, stock=1, ours=1):
    """So many servers without the plugin, then so many with it. An idle one uses no CPU."""
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        environments = [ONE_THREAD | STOCK] * stock + [ONE_THREAD] * ours
        started = [stack.push(ServerProcess(path, *flags, env=env)) for env in environments]
        yield [server.wait_ready() for server in started]


def call(url, route, **fields):
    return succeeded(post(url, route, **fields))


def generate(url, tokens):
    request = {"input_ids": PROMPT, "sampling_params": GREEDY | {"max_new_tokens": tokens}}
    return call(url, "/generate", **request).json()["output_ids"]


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def race(contestants, rounds):
    """The median seconds of each function, which gets the round's number. They take turns, after a round to warm up."""
    times = [{name: seconds(work, round) for name, work in contestants.items()} for round in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in contestants}


def memcpy_seconds(size):
    source, target = torch.ones(size, dtype=torch.uint8), torch.zeros(size, dtype=torch.uint8)
    return race({"copy": lambda _: ctypes.memmove(target.data_ptr(), source.data_ptr(), size)}, 5)["copy"]


def pss(server):
    """Of all its processes, in bytes."""
    return sum(psutil.Process(pid).memory_full_info().pss for pid in server.pids())


def anonymous(server):
    """The private memory of its processes. It leaves out files, and the ring, which is the trainer's."""
    return sum((info := psutil.Process(pid).memory_info()).rss - info.shared for pid in server.pids())


class Peak:
    """The largest `value` of a function, which a thread calls every few milliseconds."""

    def __init__(self, read):
        self.value, self._read, self._done = 0, read, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(0.002):
            self.value = max(self.value, self._read())


class Stream:
    """One long answer, and the time at which each of its tokens arrived."""

    def __init__(self, url):
        self.url, self.times = url, []
        self._reader = threading.Thread(target=self._read)

    def __enter__(self):
        self._reader.start()
        self.wait(5)
        return self

    def __exit__(self, *exception):
        call(self.url, "/abort_request", abort_all=True)
        self._reader.join()

    def wait(self, tokens):
        count = len(self.times) + tokens
        until(lambda: len(self.times) >= count, 600)

    def _read(self):
        request = {"input_ids": PROMPT, "stream": True, "sampling_params": GREEDY | {"max_new_tokens": 4000}}
        with httpx.stream("POST", f"{self.url}/generate", json=request, timeout=600, trust_env=False) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    new = json.loads(line[5:])["meta_info"]["completion_tokens"] - len(self.times)
                    self.times += [time.perf_counter()] * new


def heading(text):
    print(f"\n{text}")


def show(label, value):
    print(f"  {label:<66}{value:>14}")


def ms(seconds):
    return f"{seconds * 1000:.1f} ms"


def judge(label, value, *, at_least=None, at_most=None, form="{:.2f}x"):
    """A result beside its target."""
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {form.format(at_least)}" if at_most is None else f"at most {form.format(at_most)}"
    print(f"  {label:<66}{form.format(value):>14}   {'met' if met else 'MISSED'}: {target}")
